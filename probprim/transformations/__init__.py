"""The public transformations, and their parts. Most are one handler for the walker."""
