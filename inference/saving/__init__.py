"""Saved runs. The format is a promise, and docs/results.md describes it."""
