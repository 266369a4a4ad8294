"""The stages of a factorisation, which `ordering.py` chooses and `elimination.py` carries out.

A stage takes out some arrays of variables. They fall into independent groups, each a chain of small
blocks. What is left of their rows ties the other variables together, for later stages. A random
effect is a stage of chains with one block, and a dense matrix is one of a single block.
"""

from typing import Any, NamedTuple

import numpy as np

from ..optimize import prefixes
from .triangular import WIDEST_UNROLLED


class Nested(NamedTuple):
    """An array of which each group reads one entry along some axis.

    `entries` has that entry for each variable, or -1. `members` has the variables of each entry.
    """

    entries: np.ndarray
    members: np.ndarray


class Input(NamedTuple):
    """A set of rows that a stage reads.

    Attributes:
        number: The set's place among the given sets, followed by the sets that stages pass on.
        members: The members in each block, shaped (slot, block), or None if rows are compressed.
        places: The rows' places, if they are the same for all data.
        spans: Whether a row may read two blocks.
        blocks: If the rows are the constraints on the states, the block that each is put in.
    """

    number: int
    members: np.ndarray | None
    places: np.ndarray | None
    spans: bool
    blocks: Any = None

    @property
    def is_compressed(self) -> bool:
        return self.members is None

    @property
    def is_constraint(self) -> bool:
        return self.blocks is not None


class Stage(NamedTuple):
    """One stage of a factorisation: its variables by block, and the sets of rows that it reads.

    A row's columns are those of its block, then the `shared` variables, and then the `nested` ones.

    Attributes:
        variables: Shaped (group, step, column). A 0 fills a block that has too few.
        blocks: For each variable, the flat number of its block, or -1 if it is not taken out.
        columns: For each variable, its column in its block or among the other variables, or -1.
        shared: The variables that any group may read.
        num_states: How many of a block's first columns have no noise of their own.
    """

    variables: np.ndarray
    blocks: np.ndarray
    columns: np.ndarray
    shared: np.ndarray
    nested: tuple[Nested, ...]
    inputs: tuple[Input, ...] = ()
    num_states: int = 0

    @property
    def by_column(self) -> np.ndarray:
        """The variables, shaped (column, group, step)."""
        return np.moveaxis(self.variables, -1, 0)

    @property
    def num_blocks(self) -> int:
        return self.variables[..., 0].size

    @property
    def is_chain(self) -> bool:
        return self.variables.shape[1] > 1

    @property
    def num_own(self) -> int:
        """The number of blocks' columns in a row. In a chain, a row also reads the block before."""
        return self.variables.shape[2] * (1 + self.is_chain)

    @property
    def num_others(self) -> int:
        """The number of columns for variables that later stages take out."""
        return len(self.shared) + sum(one.members.shape[1] for one in self.nested)

    @property
    def widths(self) -> list[int]:
        """The widths of the pieces into which a block is cut. A parallel scan has fewer pieces."""
        _, num_steps, width = self.variables.shape
        if width * (1 + prefixes.may_pay(num_steps, 2 * width)) <= WIDEST_UNROLLED:
            return [1] * width
        return [x for x in (self.num_states, width - self.num_states) if x]
