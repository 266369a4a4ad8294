"""Compiles a small jaxpr for the CPU as one LLVM function, which takes far less time than XLA.

`rules` translates the jaxpr into the arrays of `graph`, `llvm` writes that graph as machine code,
and `dispatch` chooses between this compiler and XLA. Nothing here knows of models.
"""
