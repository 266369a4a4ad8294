"""What a site needs from a distribution: its shape, draws, density and support."""
