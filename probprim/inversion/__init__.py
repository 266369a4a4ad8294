"""Solves a program for its latents, given what it returns or records."""
