"""Makes a log density cheaper to evaluate, without changing its value."""
