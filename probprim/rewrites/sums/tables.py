"""`Tabulated`: an array's value for every value of the few variables that each of its entries reads."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# The most joint values that a table may hold.
MOST_VALUES = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An array of labels from 0 up to `count`. Along its `joint` axes they are summed together."""

    name: str
    shape: tuple[int, ...]
    count: int
    joint: frozenset[int] = frozenset()
    scale: jax.Array | None = None

    @property
    def plates(self) -> list[int]:
        return [i for i, n in enumerate(self.shape) if i not in self.joint and n != 1]

    @property
    def block(self) -> int:
        return math.prod(self.shape[i] for i in self.joint)

    @property
    def size(self) -> int:
        return self.count**self.block

    def labels(self, numbers: jax.Array) -> jax.Array:
        """For each number below `size`, the labels of its block, along a new last axis."""
        return numbers[..., None] // self.count ** jnp.arange(self.block) % self.count


@dataclasses.dataclass(frozen=True, eq=False)
class TabulatedScan:
    """The steps of a scan, computed side by side."""

    size: int


class Lookup(NamedTuple):
    """Indices that a column of another table holds, as in `z[group]`."""

    table: "Tabulated"
    column: int
    length: int
    offset: int

    def at(self, positions: jax.Array) -> jax.Array:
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
        return Read(self.variable, tuple(map(move, self.indices)))


Name = Read | TabulatedScan
Axes = frozenset[tuple[Variable, int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Tabulated:
    """`array` has a leading axis for each name. Its own axes have length 1 where it is constant.

    It is None if it is too large, or if an entry reads a whole axis of some variable. That axis
    is then in `mixed`. The `parts`, if any, are tables that add up to the same total as this one,
    and that each read fewer variables.
    """

    shape: tuple[int, ...]
    array: Any
    names: tuple[Name, ...] = ()
    mixed: Axes = frozenset()
    parts: tuple["Tabulated", ...] = ()

    @staticmethod
    def of(variable: Variable, array: Any = None) -> "Tabulated":
        return Tabulated(variable.shape, array, (Read(variable, tuple(map(At, variable.plates))),))

    @property
    def reads(self) -> list[Read]:
        return [name for name in self.names if isinstance(name, Read)]

    def is_constant(self, axis: int) -> bool:
        return self.array.shape[len(self.names) + axis] == 1

    def whole(self, shape: Sequence[int] | None = None) -> jax.Array:
        leading = self.array.shape[: len(self.names)]
        return jnp.broadcast_to(self.array, (*leading, *(self.shape if shape is None else shape)))

    def without_array(self) -> "Tabulated":
        return Tabulated(self.shape, None, self.names, self.mixed)

    def moved(self, move: Callable[[At], At]) -> "Tabulated":
        """Applies `move` to every index. Reads that become equal then share an axis."""
        names = [name.moved(move) if isinstance(name, Read) else name for name in self.names]
        return self.renamed(names)

    def renamed(self, names: Sequence[Name]) -> "Tabulated":
        array, names = self.array, list(names)
        for i in reversed(range(len(names))):
            if (first := names.index(names[i])) < i:
                del names[i]
                if array is not None:
                    array = jnp.moveaxis(jnp.diagonal(array, 0, first, i), -1, first)
        return Tabulated(self.shape, array, tuple(names), self.mixed)

    def over(self, names: Sequence[Name]) -> jax.Array:
        """The array, with a leading axis for each of these names, of length 1 for new ones."""
        order = [self.names.index(name) for name in names if name in self.names]
        array = self.array.transpose(*order, *range(len(order), self.array.ndim))
        return jnp.expand_dims(array, [i for i, name in enumerate(names) if name not in self.names])

    def filled(self, names: Sequence[Name]) -> jax.Array:
        return jnp.broadcast_to(self.over(names), (*(name.size for name in names), *self.shape))


def all_names(tables: Iterable[Tabulated]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for table in tables for name in table.names))


def num_values(names: Iterable[Name]) -> int:
    return math.prod(name.size for name in names if isinstance(name, Read))


def is_too_large(names: Iterable[Name]) -> bool:
    return num_values(names) > MOST_VALUES


def axes_read_along(table: Tabulated, axis: int | TabulatedScan) -> Axes:
    return frozenset(
        (read.variable, plate)
        for read in table.reads
        for plate, at in zip(read.variable.plates, read.indices)
        if at.axis == axis
    )
