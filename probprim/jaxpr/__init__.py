"""Tools for any jaxpr, which know nothing of sites."""
