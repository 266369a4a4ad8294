"""What `check` looks for in the data of a model."""
