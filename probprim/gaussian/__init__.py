"""Finds the latents that are Gaussian given the others, and factors their conditional."""
