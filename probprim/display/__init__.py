"""How a trace and a graph show themselves."""
