"""Sequential Monte Carlo: by tempering, and along the steps of a scan."""
