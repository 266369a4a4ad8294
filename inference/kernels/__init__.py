"""The protocol of a Markov kernel, and one kernel in each file."""
