"""Rewrites a model's latents: sums, integrals, complete conditionals, angles and bounds."""
