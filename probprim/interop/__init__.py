"""Converts models that were written for other libraries."""
