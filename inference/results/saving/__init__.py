"""The container of a saved result. The format is a promise, and docs/results.md describes it."""
