"""Variational inference, and the approximations that need no learning rate."""
