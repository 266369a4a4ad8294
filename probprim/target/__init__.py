"""A model as a density over one flat vector, and views of that density."""
