"""Chooses the order in which to eliminate variables, so that the work follows their structure.

Any order gives a factor of the same Gaussian, but the cost differs greatly. The search works on
whole arrays. Around a large array, it looks for axes that no row crosses, which make independent
groups, and for one along which rows read only near neighbours, which makes a chain. Arrays that fit
that layout join it. The search then recurses on the arrays that remain, and keeps the cheapest
order that it finds. One dense block of all the arrays is always among the candidates.

A "table" here has an entry for each variable, counted from 1, and -1 where none applies.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from .._util.cache import Fingerprint
from .stages import Input, Nested, Stage
from .triangular import WIDEST_UNROLLED

# The least cost of a stage, of a call of LAPACK and of an iteration of a scan, in arithmetic
# operations. These are judgements. Lower ones would favour many small stages, and higher ones a
# dense block. They decide the order, and so what the coordinates of a saved fit mean.
_STAGE, _CALL, _ITERATION = 1000, 5000, 200
# The most layouts that are tried for a stage, besides the dense one. This is a judgement: the
# search grows as a power of it, and with fewer it can miss the cheapest order.
_MOST_TRIED = 3
# The cost of a stage that cannot be carried out. It is beyond any real cost.
IMPOSSIBLE = 2**60


class Pattern(NamedTuple):
    """Which variables some rows read.

    Attributes:
        places: Shaped (trial, row, term), with a trial for each value of the data that was tried.
        arrays: The arrays of variables that the rows may read.
        is_static: Whether the places are the same for all data.
        is_fixed: Whether the rows depend on the data alone, so that they can be compressed once.
        repeats: How many rows each row in `places` stands for.
        is_constraint: Whether the rows must be zero. Each then determines one of the last
            variables, in their order, which are called states.
    """

    places: np.ndarray
    arrays: frozenset[int]
    is_static: bool
    is_fixed: bool
    repeats: int = 1
    is_constraint: bool = False


@dataclass(frozen=True, eq=False)
class Ordering:
    """The stages of a factorisation, and its rough `cost` in arithmetic operations."""

    stages: tuple[Stage, ...]
    cost: int

    def text(self) -> str:
        """Returns a description such as "85 groups of 2, then a block of 2"."""
        phrases = []
        for stage in self.stages:
            groups, steps, width = stage.variables.shape
            steps -= stage.num_states > 0
            chains = f"{groups:,} chains" if groups > 1 else "a chain"
            blocks = f"{groups:,} groups" if groups > 1 else "a block"
            phrases.append(
                f"{chains} of {steps:,} steps" if steps > 1 else f"{blocks} of {width:,}"
            )
        return ", then ".join(phrases)

    @property
    def width(self) -> int:
        """The number of variables in the widest block."""
        return max(stage.variables.shape[-1] for stage in self.stages)

    def fingerprint(self) -> Fingerprint:
        def describe(x: object) -> object:
            if isinstance(x, np.ndarray):
                return x.shape, x.tobytes()
            return tuple(map(describe, x)) if isinstance(x, tuple) else x

        return Fingerprint(describe(self.stages))


def order(
    shapes: Sequence[tuple[int, ...]], patterns: Sequence[Pattern], is_known: bool
) -> Ordering:
    """Returns the cheapest ordering found for arrays of these shapes.

    The `patterns` say which variables each set of rows reads. With `is_known`, they are of the real
    data, and so may be searched for a band.
    """
    return _Search(shapes, is_known, len(patterns)).best(
        frozenset(range(len(shapes))), list(patterns)
    )


class _Layout(NamedTuple):
    """The group and the time of each variable in `arrays`, and -1 for the others."""

    arrays: frozenset[int]
    groups: np.ndarray
    times: np.ndarray


class _Search:
    """The search for an ordering. It names each array of variables by its number."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], is_known: bool, num_given: int):
        starts = np.cumsum([1, *map(math.prod, shapes)])
        self._places = [
            np.arange(start, stop).reshape(shape)
            for start, stop, shape in zip(starts, starts[1:], shapes)
        ]
        self._count, self._is_known, self._num_given = starts[-1], is_known, num_given

    def best(self, arrays: frozenset[int], patterns: list[Pattern | None]) -> Ordering:
        """Returns the cheapest ordering found for `arrays`. A pattern that is used up is None."""
        if not arrays:
            return Ordering((), 0)
        whole = self._table(dict.fromkeys(arrays, 0))
        options: list[Ordering] = []
        for layout in (_Layout(arrays, whole, whole), *self._layouts(arrays, patterns)):
            stage, cost, left = self._stage(layout, patterns)
            if not options or cost < options[0].cost:
                rest = self.best(arrays - layout.arrays, left)
                options.append(Ordering((stage, *rest.stages), cost + rest.cost))
        return min(options, key=lambda one: one.cost)

    def _table(self, values: dict[int, np.ndarray | int]) -> np.ndarray:
        """Returns a table with the given entries for the variables of some arrays."""
        table = np.full(self._count, -1)
        for i, value in values.items():
            table[self._places[i]] = value
        return table

    def _position(self, i: int, axes: Sequence[int]) -> np.ndarray | int:
        """Returns the flat position along `axes` of each variable of array `i`."""
        shape = self._places[i].shape
        along = [np.indices(shape, sparse=True)[axis] for axis in axes]
        return np.ravel_multi_index(along, [shape[axis] for axis in axes]) if axes else 0

    def _layouts(self, arrays: frozenset[int], patterns: list[Pattern | None]) -> Iterator[_Layout]:
        """Returns a layout around each of the largest arrays that can be divided."""
        by_size = sorted(arrays, key=lambda i: (-self._places[i].size, i))
        tried: list[_Layout] = []
        least = 2
        for head in by_size:
            if self._places[head].size < least or len(tried) == _MOST_TRIED:
                break
            is_new = not any(head in one.arrays for one in tried)
            if is_new and (layout := self._around(head, by_size, patterns)):
                least = max(least, self._places[head].size - 2)
                tried.append(layout)
        return iter(tried)

    def _around(
        self, head: int, arrays: list[int], patterns: list[Pattern | None]
    ) -> _Layout | None:
        """Returns the groups and times of the array `head`, with any other arrays that fit them.

        The result is None if no axis divides `head`, and the data are not known.
        """
        shape = self._places[head].shape
        reading = _reading(patterns, {head})
        spreads = {
            axis: _spread(self._table({head: self._position(head, [axis])}), reading)
            for axis, size in enumerate(shape)
            if size > 1
        }
        free = [axis for axis, spread in spreads.items() if not spread]
        serial = [axis for axis, spread in spreads.items() if 0 < 3 * spread <= shape[axis]]
        serial = sorted(serial, key=lambda axis: -shape[axis] / spreads[axis])[:1]
        if not (free or serial):
            return self._banded(head, reading) if self._is_known else None
        groups, times = {head: self._position(head, free)}, {head: self._position(head, serial)}
        lag = max([0, *(spreads[axis] + 1 for axis in serial)])
        for i in arrays:
            sizes = [shape[axis] for axis in (*free, *serial)]
            if i == head or (axes := _matching(self._places[i].shape, sizes, len(free))) is None:
                continue
            more_groups = groups | {i: self._position(i, axes[: len(free)])}
            more_times = times | {i: self._position(i, axes[len(free) :])}
            reading = _reading(patterns, set(more_groups))
            if (
                any(i in one.arrays and one.arrays & groups.keys() for one in reading)
                and not _spread(self._table(more_groups), reading)
                and _spread(self._table(more_times), reading) <= lag
            ):
                groups, times = more_groups, more_times
        return _Layout(frozenset(groups), self._table(groups), self._table(times))

    def _banded(self, head: int, reading: list[Pattern]) -> _Layout:
        """Returns a sparse field as one chain, in the reverse order of Cuthill and McKee (1969)."""
        shape = self._places[head].shape
        own = self._table({head: np.arange(math.prod(shape)).reshape(shape)})
        matrices = []
        for places in (own[one.places[0]] for one in reading):
            rows, terms = np.nonzero(places >= 0)
            entries = (np.ones(len(rows), bool), (rows, places[rows, terms]))
            matrices.append(sparse.csr_array(entries, (len(places), math.prod(shape))))
        incidence = sparse.vstack(matrices)
        nodes = csgraph.reverse_cuthill_mckee((incidence.T @ incidence).tocsr(), True)
        times = self._table({head: np.argsort(nodes).reshape(shape)})
        return _Layout(frozenset({head}), self._table({head: 0}), times)

    def _stage(
        self, layout: _Layout, patterns: list[Pattern | None]
    ) -> tuple[Stage, int, list[Pattern | None]]:
        """Returns the stage for a layout, its cost, and the patterns that are left after it.

        The patterns are numbered as `elimination.py` numbers its sets of rows.
        """
        numbers = [i for i, one in enumerate(patterns) if one and one.arrays & layout.arrays]
        reading = _reading(patterns, layout.arrays)
        constraint = next((one for one in reading if one.is_constraint), None)
        oriented = constraint and _with_states_first(layout, constraint.places[0], reading)
        count = constraint.places.shape[1] if constraint else 0
        lag = _spread(layout.times, reading)
        variables, blocks, columns = _in_blocks(oriented or layout, lag, count)
        row_blocks = [np.maximum(blocks[one.places].max(-1), 0) for one in reading]
        num_states = 0
        if constraint and oriented:
            # A state is taken out in the step after its own, so the last needs one more step.
            num_states = count // variables[..., 0].size
            blocks = np.where(blocks < 0, -1, blocks + blocks // variables.shape[1])
            variables = np.pad(variables, [(0, 0), (0, 1), (0, 0)])
            row_blocks = [
                blocks[None, -count:] + 1
                if one is constraint
                else np.maximum(blocks[one.places].max(-1), 0)
                for one in reading
            ]
        num_groups, num_steps, _ = variables.shape
        row_groups = [x // num_steps for x in row_blocks]
        others = frozenset().union(*(one.arrays for one in reading)) - layout.arrays
        nested = {i: self._nested(i, reading, row_groups, num_groups) for i in sorted(others)}
        whole = [self._places[i].ravel() for i, one in nested.items() if one is None]
        shared = np.concatenate([np.zeros(0, int), *whole])
        columns[shared] = np.arange(len(shared))
        start = len(shared)
        neighbours = [np.broadcast_to(shared, (len(row_groups[0]), num_groups, len(shared)))]
        for (_, members), chosen in filter(None, nested.values()):
            columns[members] = start + np.arange(members.shape[1])
            start += members.shape[1]
            neighbours.append(members[chosen])
        inner = tuple(one[0] for one in nested.values() if one)
        stage = Stage(variables, blocks, columns, shared, inner, num_states=num_states)
        stage, cost, left = _with_inputs(stage, patterns, numbers, row_blocks, others, neighbours)
        inputs = (
            x if x.number < self._num_given else x._replace(places=None) for x in stage.inputs
        )
        cost = IMPOSSIBLE if constraint and not oriented else cost
        return stage._replace(inputs=tuple(inputs)), cost, left

    def _nested(
        self, i: int, reading: list[Pattern], row_groups: list[np.ndarray], num_groups: int
    ) -> tuple[Nested, np.ndarray] | None:
        """Returns array `i` as `Nested`, with the entry that each group reads in each trial.

        The result is None unless each of several groups reads only one entry along some axis.
        """
        places = self._places[i]
        for axis in sorted(range(places.ndim), key=lambda axis: -places.shape[axis]):
            if num_groups == 1 or places.shape[axis] == 1:
                return None
            entries = self._table({i: self._position(i, [axis])})
            chosen = np.zeros((len(row_groups[0]), num_groups), int)
            pairs = [(entries[one.places], x) for one, x in zip(reading, row_groups)]
            trials = np.arange(len(chosen))[:, None]
            for read, groups in pairs:
                np.maximum.at(chosen, (trials, groups), read.max(-1))
            if all(((x < 0) | (x == chosen[trials, at][..., None])).all() for x, at in pairs):
                members = np.moveaxis(places, axis, 0).reshape(places.shape[axis], -1)
                return Nested(entries, members), chosen
        return None


def _with_inputs(
    stage: Stage,
    patterns: list[Pattern | None],
    numbers: list[int],
    row_blocks: list[np.ndarray],
    others: frozenset[int],
    neighbours: list[np.ndarray],
) -> tuple[Stage, int, list[Pattern | None]]:
    """Returns the stage with its inputs, its cost, and the patterns that are left after it.

    `numbers` are those of the patterns that the stage reads, and `row_blocks` has the block of each
    of their rows, shaped (trial, row). `others` are the arrays that those rows also read, which
    later stages take out. `neighbours` has the variables of `others` that each group reads, in
    parts shaped (trial, group, column).

    In the returned patterns, those that were read are None. If there are `others`, new patterns
    follow for the rows that are passed on: one for each compressed set, and last one for the stage
    itself.

    To compress a set of rows is to factor it by block beforehand, which leaves each block as many
    rows as it has columns of its own. A set other than the constraints is compressed if its blocks
    depend on the data, if it is tall and fixed, or if padding its blocks to one height would more
    than quadruple it.
    """
    num_groups, num_steps, width = stage.variables.shape
    num_blocks, own = num_groups * num_steps, stage.num_own
    columns = own + stage.num_others + 1
    by_group = np.concatenate(neighbours, -1)[:, : num_groups if stage.nested else 1]
    left = [None if i in numbers else one for i, one in enumerate(patterns)]
    inputs, cost = [], _STAGE
    # The rows of each block begin with those carried along a chain, and those that fill gaps.
    depth = width * (num_steps > 1) + (stage.variables == 0).any() * width
    is_static = all(patterns[i].is_static for i in numbers) or not stage.nested  # type: ignore[union-attr]

    def passed_on(count: int, is_static: bool, is_fixed: bool) -> list[Pattern]:
        repeats = -(-count // by_group.shape[1])
        return [Pattern(by_group, others, is_static, is_fixed, repeats)] * bool(others)

    for number, blocks in zip(numbers, row_blocks):
        one = patterns[number]
        assert one is not None
        count = blocks.shape[1] * one.repeats
        members = _rows_by_block(blocks[0], num_blocks).T
        height = len(members) * one.repeats
        is_compressed = not one.is_constraint and (
            not (one.is_static or num_blocks == 1)
            or (height > 2 * own and one.is_fixed)
            or height * num_blocks > 4 * count + 8
        )
        if is_compressed:
            left += passed_on(count, not stage.nested, one.is_fixed)
        if not one.is_fixed:
            cost += count * (columns * (4 * own if is_compressed else 1) + one.places.shape[-1])
        depth += own if is_compressed else height
        inputs.append(
            Input(
                number,
                None if is_compressed else members,
                one.places[0].T if one.is_static else None,
                spans=one.is_constraint or _spread(stage.blocks, [one]) > 0,
                blocks=blocks[0] if one.is_constraint else None,
            )
        )
    left += passed_on(num_blocks * depth, is_static, False)
    cost += num_blocks * (2 * depth * own * columns + _CALL * (own > WIDEST_UNROLLED))
    cost += _ITERATION * (num_steps - 1)
    return stage._replace(inputs=tuple(inputs)), int(cost), left


def _reading(patterns: list[Pattern | None], arrays: set[int] | frozenset[int]) -> list[Pattern]:
    """Returns the unused patterns that may read any of these arrays."""
    return [one for one in patterns if one and one.arrays & arrays]


def _spread(table: np.ndarray, patterns: list[Pattern]) -> int:
    """Returns the largest difference in `table` between two variables that one row reads."""
    spreads = [0]
    for values in (table[one.places] for one in patterns):
        highest = values.max(-1, keepdims=True)
        spreads.append((highest - np.where(values < 0, highest, values)).max(initial=0))
    return int(max(spreads))


def _matching(shape: tuple[int, ...], sizes: list[int], num_exact: int) -> list[int] | None:
    """Returns a distinct axis of `shape` for each size, or None if some size has none.

    After the first `num_exact` sizes, an axis may be up to 2 longer or shorter.
    """
    axes: list[int] = []
    for i, size in enumerate(sizes):
        fits = (a for a, n in enumerate(shape) if abs(n - size) <= 2 * (i >= num_exact))
        if (axis := next((a for a in fits if a not in axes), None)) is None:
            return None
        axes.append(axis)
    return axes


def _with_states_first(
    layout: _Layout, places: np.ndarray, reading: list[Pattern]
) -> _Layout | None:
    """Returns the layout with its time so directed that a state comes before all that it reads.

    `places` are those of the constraints. The result is None if no direction will do, or if the
    blocks do not all hold the same number of states, each of one time.
    """
    states = np.arange(len(layout.times))[-len(places) :]
    if layout.groups[states].min() < 0 or _spread(layout.times, reading) != 1:
        return None
    counts = np.zeros((layout.groups.max() + 1, layout.times.max() + 1), int)
    np.add.at(counts, (layout.groups[states], layout.times[states]), 1)
    is_read = (layout.times[places] >= 0) & (places != states[:, None])
    for times in (layout.times, np.where(layout.times < 0, -1, layout.times.max() - layout.times)):
        least = times[states, None] + (places >= states[0])
        if not np.ptp(counts) and (times[places] >= least)[is_read].all():
            return layout._replace(times=times)
    return None


def _in_blocks(layout: _Layout, lag: int, num_states: int) -> tuple[np.ndarray, ...]:
    """Returns the `variables`, `blocks` and `columns` of the `Stage` for a layout.

    A block spans `lag` times, so that no row reads more than two blocks.
    """
    local = np.roll(np.flatnonzero(layout.groups >= 0), num_states)
    steps = layout.times[local] // max(lag, 1)
    shape = (layout.groups.max() + 1, steps.max() + 1)
    blocks, columns = np.full((2, len(layout.groups)), -1)
    blocks[local] = np.ravel_multi_index((layout.groups[local], steps), shape)
    members = np.append(local, 0)[_rows_by_block(blocks[local], math.prod(shape))]
    columns[members] = np.arange(members.shape[1])
    columns[0] = -1
    return members.reshape(*shape, -1), blocks, columns


def _rows_by_block(blocks: np.ndarray, num_blocks: int) -> np.ndarray:
    """Returns, for each block, the positions in `blocks` that hold its number.

    Short rows of the result are filled up with the position past the end.
    """
    counts, ordered = np.bincount(blocks, minlength=num_blocks), np.argsort(blocks, stable=True)
    rows = np.full((num_blocks, counts.max()), len(blocks))
    ranks = np.arange(len(blocks)) - np.repeat(counts.cumsum() - counts, counts)
    rows[blocks[ordered], ranks] = ordered
    return rows
