"""Tools for pytrees: primitives that take and return them, and lists of them."""
