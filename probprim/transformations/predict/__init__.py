"""Predictions from a fit: which of its draws still hold, and new draws for the other sites."""
