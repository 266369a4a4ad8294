"""Tools that tell whether an algorithm is right, and how it compares with others."""
