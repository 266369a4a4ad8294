"""Translates a jaxpr into a graph, with one rule for each primitive.

Importing these modules enters their rules in the table of `translation`.
"""

from . import (
    control_flow,
    elementwise,
    layout,
    linalg,
    random,
    reductions,
    rejection,
    slicing,
    sorting,
)

__all__ = [
    "control_flow",
    "elementwise",
    "layout",
    "linalg",
    "random",
    "reductions",
    "rejection",
    "slicing",
    "sorting",
]
