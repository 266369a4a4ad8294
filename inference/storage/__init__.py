"""Saved results: the file format, and the check that a model is the one that was run."""
