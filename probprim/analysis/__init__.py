"""What can be proved about a program: what depends on what, missing values and bad data."""
