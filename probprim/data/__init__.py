"""The boundary at which data, as people hold them, become arrays."""
