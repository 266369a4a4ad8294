"""Exact sums over the integer arguments of a function, at a cost that its jaxpr shows to be low."""
