"""The density of one observation, or of one group of them, without the latents that are its own."""
