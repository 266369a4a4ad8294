"""Markov chain Monte Carlo: from a model and a kernel to a `Posterior`."""
