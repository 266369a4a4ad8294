"""Exact sums over the integer arguments of a function, where its jaxpr shows them to be cheap."""
