"""The signal by which any stage of the compiler hands a program over to XLA."""


class Unsupported(Exception):
    """The signal that a program is for XLA. Its message is a clause, such as "it holds fft"."""
