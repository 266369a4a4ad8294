"""Errors, the cache of compiled code and other plumbing. The algorithms may import it too."""
