"""The exact sums and integrals over a program's latents, and draws from their conditionals."""
