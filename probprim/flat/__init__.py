"""A function as one flat graph of steps, what is affine in it, and the kinds of a scan's carry."""
