"""What can be proved about a program: dependence, affinity, missing values and bad data."""
