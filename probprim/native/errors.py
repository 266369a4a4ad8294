"""The signal by which any stage of the compiler hands a program over to XLA."""


class Unsupported(Exception):
    """The program is one for XLA. The message is the reason, as a clause such as "it holds fft"."""
