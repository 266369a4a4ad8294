"""The public transformations, one in each file. Most are a handler for the walker."""
