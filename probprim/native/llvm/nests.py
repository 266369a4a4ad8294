"""Writes one nest of loops, whose innermost loop takes a vector of elements at a time.

If the vectors do not divide that loop's length, the last one is moved back to overlap the one
before. So every lane holds a real element, and nothing past the end is read or written. The lanes
that come twice write the same values again, and give a sum or the like its neutral element.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from ..graph.arithmetic import neutral
from ..graph.loop_order import LANES
from ..graph.nodes import Map, Node, Store
from ..graph.schedule import Nest
from ..graph.views import StridedView, whole
from .assembly import INDEX, Register, vector_of, where
from .operations import LONG, OPERATIONS
from .storage import Address, Storage

# A body of this few steps mostly waits for its previous pass, so it takes two vectors at a time. It
# is a judgement: doubling a longer body would lengthen the code for little gain.
_SHORT_BODY = 6
# A long operation, such as a logarithm, is about as much work as this many additions. It is a round
# estimate, and sets only the width of the vectors.
_LONG_WORK = 20


def write_nest(nest: Nest, storage: Storage, stored: set[Node], vector_bytes: int) -> None:
    """Writes the code of one nest. Of its maps, only those in `stored` are written to memory.

    A scalar's result stays in a register.
    """
    if nest.domain:
        _Loops(nest, storage, stored, vector_bytes).write()
        return
    (step,) = nest.members
    if isinstance(step, Map) and step.operation != "gather":
        operands = map(storage.scalar, step.operands)
        storage.registers[step] = OPERATIONS[step.operation](*operands).astype(step.dtype)
    else:
        _Loops(nest, storage, stored, vector_bytes).write()


class _Loops:
    """The writer of one nest's loops.

    Attributes:
        outputs: The maps whose results go to memory, each with a view of that memory.
        axes: The innermost axis of the domain in each loop, from the outermost loop inwards.
        lengths: The number of elements that each loop covers.
        counters: The counter of each loop that is open.
        vectors: The register of each view that has been read or computed.
        bases: For a pointer and strides in bytes, that pointer as the counters have moved it.
    """

    def __init__(self, nest: Nest, storage: Storage, stored: set[Node], vector_bytes: int):
        self.nest, self.storage, self.function = nest, storage, storage.function
        self.maps = {step: None for step in nest.members if isinstance(step, Map)}
        self.stores = [step for step in nest.members if isinstance(step, Store)]
        self.outputs = {x: whole(x, nest.domain) for x in self.maps if x in stored and nest.domain}
        views = [view for step in nest.members for view in step.operands]
        views += [*self.outputs.values(), *(store.place for store in self.stores)]
        self.axes, self.lengths = _merged_axes(nest.domain, views)

        lanes = 1 if nest.is_serial else self._best_lanes(views, vector_bytes)
        # The lanes are at most the largest power of two that fits in the innermost loop.
        self.lanes = min(lanes, 1 << (self.lengths[-1].bit_length() - 1))

        self.counters: list[Register] = []
        self.is_fresh: Register | None = None  # It is false in the lanes that come a second time.
        self.vectors: dict[StridedView, Register] = {}
        self.bases: dict[tuple, str] = {}

    def _best_lanes(self, views: list[StridedView], vector_bytes: int) -> int:
        """Returns how many elements the innermost loop should take at a time.

        Elements that lie apart are moved one by one, in code that grows with the vector. So a loop
        that has those takes narrow vectors, unless it has enough arithmetic to gain from wide ones.
        """
        floats = (view.dtype.itemsize for view in views if view.dtype.kind == "f")
        lanes = vector_bytes // min(floats, default=4)
        num_apart = sum(self._step_of(view) not in (0, 1) for view in set(views))
        num_apart += sum(
            x.operation == "gather" and self._step_of(x.operands[1]) != 0 for x in self.maps
        )
        work = len(self.stores) + sum(_LONG_WORK if x.operation in LONG else 1 for x in self.maps)
        if not num_apart:
            is_doubled = len(self.nest.members) <= _SHORT_BODY and self.lengths[-1] >= 8 * lanes
            return 2 * lanes if is_doubled else lanes
        return min(lanes, max(LANES, 1 << (work // num_apart).bit_length()))

    def write(self) -> None:
        """Writes the loops.

        An operand that is constant along the innermost loop is read before that loop begins. A
        reduction into a place that is constant along it is kept in a register, and stored after it.
        """
        for node in self.outputs:
            self.storage.allocate(node)
        sums = [store for store in self.stores if store.combine and not self._varies(store)]
        with contextlib.ExitStack() as outer_loops:
            for length in self.lengths[:-1]:
                self.counters += outer_loops.enter_context(self.function.counting(length, 1))
            for step in self.nest.members:
                for view in _elementwise_operands(step):
                    if not self._step_of(view):
                        self._read(view)
            with self._inner_loop([self._neutral(store) for store in sums]) as totals:
                for step in self.nest.members:
                    if isinstance(step, Map):
                        self._compute(step)
                    elif step in sums:
                        place = sums.index(step)
                        totals[place] = self._combined(step, totals[place])
                    else:
                        self._store(step)
            for store, total in zip(sums, totals):
                self._finish_sum(store, total)

    @contextlib.contextmanager
    def _inner_loop(self, totals: list[Register]) -> Iterator[list[Register]]:
        """Opens the innermost loop, and yields the running totals for the caller to replace."""
        length, lanes, bases = self.lengths[-1], self.lanes, dict(self.bases)
        with self.function.counting(length, lanes, *totals) as carries:
            counter, *totals = carries
            self.counters.append(counter)
            if length % lanes:
                self.counters[-1] = counter.intrinsic("umin", length - lanes)
                if any(store.combine for store in self.stores):
                    repeats = (counter - self.counters[-1]).astype(np.int32).repeated(lanes)
                    self.is_fresh = repeats <= self.function.vector(range(lanes), repeats.dtype)
            yield totals
            carries[1:] = totals
        self.counters.pop()
        self.bases = bases

    def _step_of(self, view: StridedView) -> int:
        """Returns the view's stride along the innermost loop."""
        return view.strides[self.axes[-1]] if self.axes else 0

    def _varies(self, store: Store) -> bool:
        """Returns whether the place that a store writes moves along the innermost loop."""
        return any(self._step_of(view) for view in (store.place, store.offsets) if view)

    def _pointer(self, view: StridedView, lane: int = 0, offsets: StridedView | None = None) -> str:
        """Returns the address of the view's element in this lane of the present pass."""
        base, offset = self.storage.address(view)
        size = view.dtype.itemsize
        strides = tuple(view.strides[axis] * size for axis in self.axes)
        if (base, strides) not in self.bases:
            moved = base
            for counter, stride in zip(self.counters, strides):
                if stride:
                    moved = self._moved(moved, counter, stride)
            self.bases[base, strides] = moved
        base = self.bases[base, strides]
        if offsets is not None:
            base = self._moved(base, self._lane(offsets, lane).astype(INDEX), size)
        return self.storage.pointer(Address(base, offset + lane * self._step_of(view) * size))

    def _moved(self, pointer: str, count: Register, stride: int) -> str:
        """Returns `pointer`, moved on by `count` steps of `stride` bytes."""
        count = count if stride > 0 else -count
        return self.function.assign(f"getelementptr [{abs(stride)} x i8], ptr {pointer}, {count}")

    def _lane(self, view: StridedView, lane: int) -> Register:
        """Returns the view's element in one lane of the present pass, as a scalar."""
        if view.is_uniform:
            return self.storage.scalar(view)
        if view.node in self.maps:
            return self.vectors[view].lane(lane)
        return self.function.load(self._pointer(view, lane), view.dtype)

    def _read(self, view: StridedView) -> Register:
        """Returns the view's vector in the present pass, which is loaded only on its first use."""
        if view not in self.vectors:
            if self._step_of(view):
                self.vectors[view] = self._load(view)
            else:
                self.vectors[view] = self._lane(view, 0).repeated(self.lanes)
        return self.vectors[view]

    def _load(self, view: StridedView, offsets: StridedView | None = None) -> Register:
        """Loads a vector from memory: at once if its elements are neighbours, or else by lanes."""
        is_scattered = offsets is not None and self._step_of(offsets)
        if self.lanes == 1 or (self._step_of(view) == 1 and not is_scattered):
            return self.function.load(self._pointer(view, 0, offsets), view.dtype, self.lanes)
        pointers = (self._pointer(view, lane, offsets) for lane in range(self.lanes))
        return vector_of([self.function.load(x, view.dtype) for x in pointers], self.lanes)

    def _compute(self, node: Map) -> None:
        if node.operation == "gather":
            value = self._load(*node.operands)
        else:
            value = OPERATIONS[node.operation](*map(self._read, node.operands)).astype(node.dtype)
        self.vectors[whole(node, node.domain)] = value
        if node in self.outputs:
            self.function.store(value, self._pointer(self.outputs[node]))
        elif not node.domain:
            self.storage.registers[node] = value

    def _store(self, store: Store) -> None:
        place, offsets = store.place, store.offsets
        if store.combine:
            value = self._combined(store, self._load(place, offsets))
        else:
            value = self._read(store.values)
        if store.mask:
            value = where(self._read(store.mask), value, self._load(place, offsets))
        if self._step_of(place) == 1:
            self.function.store(value, self._pointer(place, 0, offsets))
        else:
            for lane in range(self.lanes):
                self.function.store(value.lane(lane), self._pointer(place, lane, offsets))

    def _neutral(self, store: Store) -> Register:
        dtype = store.place.dtype
        return self.function.constant(neutral(str(store.combine), dtype), dtype, self.lanes)

    def _combined(self, store: Store, total: Register) -> Register:
        """Returns `total` combined with the store's values, except in lanes that come twice."""
        value = self._read(store.values)
        if self.is_fresh is not None:
            value = where(self.is_fresh, value, self._neutral(store))
        return OPERATIONS[str(store.combine)](total, value)

    def _finish_sum(self, store: Store, total: Register) -> None:
        """Combines the lanes of a total with each other, and then with what is in its place."""
        combine = OPERATIONS[str(store.combine)]
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
        pointer = self._pointer(store.place, 0, store.offsets)
        self.function.store(combine(self.function.load(pointer, total.dtype), total), pointer)


def _elementwise_operands(step: Map | Store) -> list[StridedView]:
    """Returns the operands that are read as vectors, which an offset and its source are not."""
    if isinstance(step, Store):
        return [view for view in (step.values, step.mask) if view]
    return [] if step.operation == "gather" else list(step.operands)


def _merged_axes(domain: tuple[int, ...], views: list[StridedView]) -> tuple[list[int], list[int]]:
    """Merges neighbouring axes through which every view runs evenly.

    Returns the innermost axis of each loop, and the loop's length.
    """
    axes: list[int] = []
    lengths: list[int] = []
    for axis, length in enumerate(domain):
        if axes and all(view.strides[axis - 1] == view.strides[axis] * length for view in views):
            axes[-1], lengths[-1] = axis, lengths[-1] * length
        else:
            axes.append(axis)
            lengths.append(length)
    return axes, lengths or [1]
