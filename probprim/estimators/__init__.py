"""Unbiased estimates of a program's mean, whose derivatives are unbiased too."""
