"""What can be proved from a jaxpr, and the rewrites that follow from it."""
