"""Writes a scheduled graph as LLVM's assembly, with explicit vectors, and has LLVM compile it."""
