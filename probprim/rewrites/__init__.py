"""Exact rewrites of a model: non-centring, and sums and integrals over its latents."""
