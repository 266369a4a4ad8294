"""A graph of array operations, in which a change of layout costs nothing."""
