"""Aligns the terms that read a group of variables, so that they can be added into one table.

That table has a *common axis* for each plate of the group's first variable. Each term is
transposed, shifted or scattered onto the common axes, so that the entries which read the same block
lie at the same position. Each position can then be summed out apart from the others, except along
the axis of a chain.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from .tables import At, Read, Tabulated, Variable, num_values


class Placement(NamedTuple):
    """A term, and where it lies on the common axes.

    Attributes:
        anchor: For each common axis, where the term's entries lie along it.
        reads: The term's reads, restated in the common axes.
    """

    term: Tabulated
    anchor: list[At]
    reads: list[Read]


class Group(NamedTuple):
    """Variables that are summed out together. They form a chain along the axis `time`, if any."""

    variables: list[Variable]
    placements: list[Placement]
    time: int | None

    @property
    def reads(self) -> list[Read]:
        return list(dict.fromkeys(read for one in self.placements for read in one.reads))

    def window(self, variable: Variable) -> list[Read]:
        """Returns a variable's reads. In a chain, that is each step from the first to the last."""
        reads, time = [read for read in self.reads if read.variable is variable], self.time
        if time is None:
            return reads
        shifts = [at.shift for read in reads for at in read.indices if at.axis == time]
        return [
            reads[0].moved(lambda at, shift=shift: At(time, shift) if at.axis == time else at)  # type: ignore[misc]
            for shift in range(min(shifts), max(shifts) + 1)
        ]

    @property
    def others(self) -> list[Read]:
        """Returns the terms' reads of variables outside the group."""
        return [read for read in self.reads if read.variable not in self.variables]

    @property
    def names(self) -> list[Read]:
        """Returns the leading axes of the group's total: its own windows, then the other reads."""
        return [*(read for one in self.variables for read in self.window(one)), *self.others]

    @property
    def cost(self) -> tuple[bool, int]:
        """Returns a key for sorting: whether the group is a chain, then the size of its total."""
        first = self.variables[0]
        return self.time is not None, num_values(self.names) * math.prod(first.shape) // first.block


def group_around(variable: Variable, terms: list[Tabulated]) -> Group | None:
    """Returns a group of the variable, any others in its chain, and the terms that read them.

    Returns None if a term has an axis that the variable lacks, or reads it in no simple order.
    """
    frames = {variable: Read(variable, tuple(map(At, range(len(variable.plates)))))}
    time = None
    while True:
        placements = [
            _place(term, frames)
            for term in terms
            if any(read.variable in frames for read in term.reads)
        ]
        if any(one is None for one in placements):
            return None
        group = Group(list(frames), placements, time)  # type: ignore[arg-type]
        for read in (read for read in group.reads if read.variable in frames):
            for at, expected in zip(read.indices, frames[read.variable].indices):
                is_another_chain = at != expected and time not in (None, at.axis)
                if at.axis != expected.axis or at.lookup or is_another_chain:
                    return None
                time = time if at == expected else at.axis
        joining = [
            x for x in group.others if time is not None and any(at.axis == time for at in x.indices)
        ]
        if not joining:
            return group._replace(time=time)
        axes = [at.axis for at in joining[0].indices]
        if len(axes) != len(variable.plates) or set(axes) != set(range(len(axes))):
            return None
        frames[joining[0].variable] = joining[0]


def _place(term: Tabulated, frames: dict[Variable, Read]) -> Placement | None:
    """Places a term on the common axes by its latest read of the group, or returns None.

    `frames` has, for each variable of the group, the read that relates its plates to those axes.
    """
    own = (read for read in term.reads if read.variable in frames)
    latest = max(own, key=lambda read: [at.shift for at in read.indices])
    variable, frame = latest.variable, frames[latest.variable].indices
    order = sorted(range(len(frame)), key=lambda i: frame[i].axis)
    if any(latest.indices[i].lookup and frame[i].shift for i in order):
        return None
    anchor = [
        latest.indices[i]._replace(shift=latest.indices[i].shift - frame[i].shift) for i in order
    ]
    lengths = [variable.shape[variable.plates[i]] for i in order]
    if sorted(at.axis for at in anchor if at.axis is not None) != list(range(len(term.shape))):
        return None
    reads = [_in_common_axes(read, anchor, lengths) for read in term.reads]
    return None if None in reads else Placement(term, anchor, reads)  # type: ignore[arg-type]


def _in_common_axes(read: Read, anchor: list[At], lengths: list[int]) -> Read | None:
    """Returns a read restated in the common axes, which have these `lengths`, or else None."""
    index: list[At] = []
    for at, plate in zip(read.indices, read.variable.plates):
        matches = [axis for axis, base in enumerate(anchor) if base.axis == at.axis]
        if at.axis is None:  # A fixed index is put on a common axis of its plate's length.
            free = (axis for axis in matches if all(x.axis != axis for x in index))
            matches = [axis for axis in free if lengths[axis] == read.variable.shape[plate]]
        if not matches:
            index.append(at)
            continue
        base = anchor[matches[0]]
        if base.lookup is None:
            index.append(At(matches[0], at.shift - base.shift, at.lookup))
        elif at == base or at.axis is None:
            index.append(At(matches[0]) if at == base else at)
        else:
            return None
    return Read(read.variable, tuple(index))


def total(group: Group) -> Tabulated:
    """Returns the sum of the group's terms. A label beyond its variable's ends is held at 0."""
    first, names = group.variables[0], group.names
    spans = [range(first.shape[plate]) for plate in first.plates]
    for term, anchor, _ in group.placements:
        for axis, at in enumerate(anchor):
            if at.lookup is None:
                stop = at.shift + (1 if at.axis is None else term.shape[at.axis])
                spans[axis] = range(min(spans[axis].start, at.shift), max(spans[axis].stop, stop))
    shape = tuple(map(len, spans))
    array = sum(_spread(one, spans).over(names) for one in group.placements)
    for place, read in enumerate(names[: len(names) - len(group.others)]):
        for at, plate in zip(read.indices, read.variable.plates):
            span, length = spans[at.axis], read.variable.shape[plate]
            if span.start + at.shift < 0 or span.stop + at.shift > length:
                index = _along(jnp.arange(span.start, span.stop) + at.shift, len(shape) - at.axis)
                label = _along(jnp.arange(read.size), len(names) + len(shape) - place)
                array += jnp.where(((index < 0) | (index >= length)) & (label > 0), -jnp.inf, 0.0)

    def from_start(at: At) -> At:
        return at if at.axis is None else at._replace(shift=at.shift + spans[at.axis].start)

    return Tabulated(shape, array, tuple(names)).moved(from_start)


def _along(vector: jnp.ndarray, from_end: int) -> jnp.ndarray:
    """Reshapes a vector so that it broadcasts along the axis `-from_end`."""
    return vector.reshape(-1, *[1] * (from_end - 1))


def _spread(placement: Placement, spans: list[range]) -> Tabulated:
    """Returns a term laid out over the `spans` of the common axes, and padded with zeros."""
    term, anchor, reads = placement
    leading = len(reads)
    order = [leading + at.axis for at in anchor if at.axis is not None]
    array = jnp.expand_dims(
        term.whole().transpose(*range(leading), *order),
        [leading + i for i, at in enumerate(anchor) if at.axis is None],
    )
    for axis, (at, span) in enumerate(zip(anchor, spans), leading):
        rows = jnp.moveaxis(array, axis, 0)
        if at.lookup:
            places = at.lookup.at(jnp.arange(len(rows)) + at.shift) - span.start
            zeros = jnp.zeros((len(span), *rows.shape[1:]), rows.dtype)
            rows = zeros.at[places].add(rows, mode="clip")
        else:
            ends = (at.shift - span.start, span.stop - at.shift - len(rows))
            rows = jnp.pad(rows, [ends] + [(0, 0)] * (rows.ndim - 1)) if any(ends) else rows
        array = jnp.moveaxis(rows, 0, axis)
    return Tabulated(tuple(map(len, spans)), array, term.names).renamed(reads)
