"""Defines tables, which hold an array's value for every value of the variables that it reads.

Each entry of an array usually reads only a few entries of the variables, as `mu[z]` reads `z[i]` at
position i. A `Read` states that rule once for all positions, so a table needs one leading axis for
each read, and not one for each entry of a variable. In this folder, a *plate* is an axis of a
variable that is taken one entry at a time, and a *block* is the entries that are taken together.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# The most joint values that a table may hold for each of its entries. It is a round choice: a lower
# limit refuses more sums, and a sum's time and memory grow in proportion to its largest table.
MOST_VALUES = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An array of labels from 0 up to `count`, which is to be summed over.

    The entries along its `joint` axes form one block, and are summed together. `scale` is its
    weight if it is in a minibatch.
    """

    name: str
    shape: tuple[int, ...]
    count: int
    joint: frozenset[int] = frozenset()
    scale: jax.Array | None = None

    @property
    def plates(self) -> list[int]:
        """Returns the axes that are neither joint nor of length 1."""
        return [i for i, n in enumerate(self.shape) if i not in self.joint and n != 1]

    @property
    def block(self) -> int:
        """Returns the number of entries in a block."""
        return math.prod(self.shape[i] for i in self.joint)

    @property
    def size(self) -> int:
        """Returns the number of joint values of a block."""
        return self.count**self.block

    def labels(self, numbers: jax.Array) -> jax.Array:
        """Returns the block of labels that each number below `size` encodes, on a new last axis."""
        return numbers[..., None] // self.count ** jnp.arange(self.block) % self.count


@dataclasses.dataclass(frozen=True, eq=False)
class TabulatedScan:
    """The steps of a scan, computed side by side."""

    size: int


class Lookup(NamedTuple):
    """Indices that a column of another table holds, as `group` does in `z[group]`.

    Each index is clipped to an axis of this `length`, and then `offset` is added.
    """

    table: "Tabulated"
    column: int
    length: int
    offset: int

    def at(self, positions: jax.Array) -> jax.Array:
        """Returns the indices at these positions of the column."""
        column = self.table.whole()[..., self.column].ravel()
        return jnp.clip(column.take(positions, mode="clip"), 0, self.length - 1) + self.offset


class At(NamedTuple):
    """An index: `shift` plus the position along `axis`, if any, then through a `lookup`, if any.

    Where it is out of range, the table does not depend on the variable.
    """

    axis: Any  # A number, a `TabulatedScan` or None.
    shift: int = 0
    lookup: Lookup | None = None


class Read(NamedTuple):
    """The block of a variable that each entry reads, by an index for each of its plates."""

    variable: Variable
    indices: tuple[At, ...]

    @property
    def size(self) -> int:
        return self.variable.size

    def moved(self, move: Callable[[At], At]) -> "Read":
        """Returns the read with `move` applied to each of its indices."""
        return Read(self.variable, tuple(map(move, self.indices)))


# What a leading axis of a table runs over: the values of a block, or the steps of a scan.
Name = Read | TabulatedScan
# A set of variables' axes, each as a variable and the number of the axis.
Axes = frozenset[tuple[Variable, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Tabulated:
    """An array's value for every joint value of the blocks that its entries read.

    Attributes:
        shape: The shape of the array in the jaxpr.
        array: The values, with a leading axis for each name. An axis of `shape` has length 1 here
            if the values are constant along it. It is None if the table is too large, or if an
            entry reads a whole axis of some variable.
        names: What each leading axis runs over.
        mixed: The axes of variables that some entry reads whole.
        parts: If there are any, tables that add up to the same total as this one, and that each
            read fewer variables.
    """

    shape: tuple[int, ...]
    array: Any
    names: tuple[Name, ...] = ()
    mixed: Axes = frozenset()
    parts: tuple["Tabulated", ...] = ()

    @staticmethod
    def of(variable: Variable, array: Any = None) -> "Tabulated":
        """Returns a table of the variable's shape, in which each entry reads its own block."""
        return Tabulated(variable.shape, array, (Read(variable, tuple(map(At, variable.plates))),))

    @property
    def reads(self) -> list[Read]:
        return [name for name in self.names if isinstance(name, Read)]

    def is_constant(self, axis: int) -> bool:
        return self.array.shape[len(self.names) + axis] == 1

    def whole(self, shape: Sequence[int] | None = None) -> jax.Array:
        """Returns the array with its constant axes broadcast to `shape`, or to the table's own."""
        leading = self.array.shape[: len(self.names)]
        return jnp.broadcast_to(self.array, (*leading, *(self.shape if shape is None else shape)))

    def without_array(self) -> "Tabulated":
        return Tabulated(self.shape, None, self.names, self.mixed)

    def moved(self, move: Callable[[At], At]) -> "Tabulated":
        """Applies `move` to every index. Reads that become equal then share an axis."""
        names = [name.moved(move) if isinstance(name, Read) else name for name in self.names]
        return self.renamed(names)

    def renamed(self, names: Sequence[Name]) -> "Tabulated":
        """Gives the leading axes new names, and takes the diagonal of any whose names are equal."""
        array, names = self.array, list(names)
        for i in reversed(range(len(names))):
            if (first := names.index(names[i])) < i:
                del names[i]
                if array is not None:
                    array = jnp.moveaxis(jnp.diagonal(array, 0, first, i), -1, first)
        return Tabulated(self.shape, array, tuple(names), self.mixed)

    def over(self, names: Sequence[Name]) -> jax.Array:
        """Returns the array with a leading axis for each of `names`, of length 1 for new ones."""
        order = [self.names.index(name) for name in names if name in self.names]
        array = self.array.transpose(*order, *range(len(order), self.array.ndim))
        return jnp.expand_dims(array, [i for i, name in enumerate(names) if name not in self.names])

    def filled(self, names: Sequence[Name]) -> jax.Array:
        """Returns the array that `over` does, with every axis broadcast to its full length."""
        return jnp.broadcast_to(self.over(names), (*(name.size for name in names), *self.shape))


def all_names(tables: Iterable[Tabulated]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for table in tables for name in table.names))


def num_values(names: Iterable[Name]) -> int:
    """Returns the number of joint values of the reads among `names`."""
    return math.prod(name.size for name in names if isinstance(name, Read))


def is_too_large(names: Iterable[Name]) -> bool:
    return num_values(names) > MOST_VALUES


def axes_read_along(table: Tabulated, axis: int | TabulatedScan) -> Axes:
    """Returns the variables' axes whose index changes along this axis of the table."""
    return frozenset(
        (read.variable, plate)
        for read in table.reads
        for plate, at in zip(read.variable.plates, read.indices)
        if at.axis == axis
    )
