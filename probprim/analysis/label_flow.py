"""Finds the axes that columns of labels index, and the sites that share those axes.

One pass over the jaxpr carries two kinds of mark. `_Codes` says that an array holds a column's
codes, and survives the equations that only move entries. `_Axis` says that an axis has the entries
of the axis at some `Origin`, and survives those that keep the axis. Where codes index an array, the
column labels the origins of the indexed axis. The pass also notes where entries are mixed or read
by position, since such an axis cannot safely be put in another order.
"""

import collections
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import primitives

from .._util import compat, stack
from .._util.compat import Atom, Equation, Jaxpr
from ..core.primitives import vmapped_p
from ..data.table import names_in
from ..jaxpr.axes import follow
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.evaluation import evaluate_jaxpr
from .dependence import SiteFlow
from .site_axes import outlines

# These move the entries of their first operand about, and change none.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev", "copy", "unstack"}
_MOVES |= {"gather", "dynamic_slice", "split", "tile", "device_put", "stop_gradient"}

# These mix the entries along an axis in a way that does not depend on their order.
_SYMMETRIC = ("reduce_", "dot_general", "cholesky", "eigh", "lu")


class Origin(NamedTuple):
    """Where an axis was made: at a site or a loop around one, or else at any other equation."""

    is_of_site: bool
    place: Hashable


class _Axis(NamedTuple):
    """A mark that the axis at `position`, counted from the end, has the entries of `origin`."""

    origin: Origin
    position: int


class _Codes(NamedTuple):
    """A mark that an array holds a column's codes.

    In a gather's indices, the codes are for indexed axis number `part`.
    """

    column: int
    part: int = 0


class Indexing(NamedTuple):
    """One use of a column's codes as an index, along an axis of this `length`.

    `origins` are the `preferred` origins of that axis, and `source` is the user's line.
    """

    column: int
    origins: frozenset[Origin]
    length: int
    source: str | None
    every_origin: frozenset[Origin] = frozenset()  # With those that `origins` passes over.


class Observation(NamedTuple):
    """A site that observes a column's codes."""

    name: str
    num_outcomes: int | None
    source: str


class LabelFlow(SiteFlow):
    """A flow that follows codes and axes through a jaxpr, and keeps what it finds.

    `columns` gives the number of each column by the `id` of the atom that holds its codes.

    `watched` has the `id` of each atom that may hold an object with labels of its own.

    Attributes:
        indexings: Each use of a column as an index.
        site_axes: The origins of each axis, by its site's name, leaf and place from the end.
        contracted: Groups of origins whose axes a matrix product pairs up.
        as_numbers: For each column whose codes are computed with, the line that does so.
        mixed: The origins of axes whose entries meet each other, as in a sum or along a scan.
        touched: The columns that the model took out of a table's row.
        observed: For each column that is an observation, its site.
        compared: Groups of columns that are tested for equality, with the line of the test.
        ranked: The same for tests of order, such as `<`.
        ordered: The origins of axes along which something runs, as a random walk does.
        by_position: The origins of axes whose entries are told apart by their positions.
        reduced: The origins of axes that are summed over, or reduced in some other way.
        meetings: For the origin of each axis of a watched atom, those with which it is paired.
        stacked: For each matrix that a `Table` made, the origin and the names of its columns.
    """

    def __init__(self, columns: Mapping[int, int], watched: Collection[int] = ()):
        self._columns, self._watched = columns, watched
        # NumPyro's tests of a parameter leave equations that mix its entries, but serve nothing.
        self._is_used = True
        # The origins of the axis of each loop or `vmap` around the current equation.
        self._frames: list[frozenset[Origin]] = []
        # For an origin, how many entries each slice of its axis has cut from the two ends.
        self._cuts: dict[Origin, set[tuple[int, int]]] = collections.defaultdict(set)
        self.indexings: list[Indexing] = []
        self.site_axes: dict[tuple[str, int, int], set[Origin]] = collections.defaultdict(set)
        self.contracted: list[frozenset[Origin]] = []
        self.as_numbers: dict[int, str | None] = {}
        self.mixed: set[Origin] = set()
        self.touched: set[int] = set()
        self.observed: dict[int, Observation] = {}
        self.compared: list[tuple[set[int], str | None]] = []
        self.ranked: list[tuple[set[int], str | None]] = []
        self.ordered: set[Origin] = set()
        self.by_position: set[Origin] = set()
        self.reduced: set[Origin] = set()
        self.meetings: dict[Origin, set[Origin]] = {}
        self.stacked: dict[Origin, list[str]] = {}

    def run(self, closed: Jaxpr, args: Sequence[Marks], control: Marks = NO_MARKS) -> list[Marks]:
        def constant(atom: Atom, _: object) -> Marks:
            axes = _fresh(False, id(atom), atom.aval.ndim)
            if id(atom) in self._watched:
                for mark in axes:
                    self.meetings.setdefault(mark.origin, set())
            if id(atom) not in self._columns:
                return axes
            codes = Marks({_Codes(self._columns[id(atom)])})
            return codes | axes if id(atom) in self._watched else codes

        def apply(eqn: Equation, ins: list[Marks]) -> list[Marks]:
            outer, self._is_used = self._is_used, self._is_used and id(eqn) in used
            outs = self.through(control, eqn, ins)
            self._is_used = outer
            return outs

        used = _used_equations(closed)
        return evaluate_jaxpr(closed, args, apply, constant)

    def note_numbers(self, marks: Iterable[Marks], source: str | None) -> None:
        """Notes that the line `source` computes with any codes among these marks."""
        for codes in _codes(NO_MARKS.union(*marks)):
            self.as_numbers.setdefault(codes.column, source)

    def _meet(self, origins: frozenset[Origin]) -> None:
        """Notes that these axes are paired up, for each of them that is watched."""
        if not self.meetings or len(origins) < 2:
            return
        for origin in origins:
            if origin in self.meetings:
                self.meetings[origin] |= origins

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive is primitives.cond_p:
            self.note_numbers(ins[:1], stack.equation_source(eqn))
            ins = [NO_MARKS, *ins[1:]]
        if eqn.primitive is vmapped_p:
            in_axes, out_axes = eqn.params["in_axes"], eqn.params["out_axes"]
        elif eqn.primitive is primitives.scan_p:
            _, carry, xs = compat.split_scan_operands(eqn, ins)
            in_axes = [None] * (len(ins) - len(xs)) + [0] * len(xs)
            out_axes = [None] * len(carry) + [0] * (len(eqn.outvars) - len(carry))
        else:
            return super().through(control, eqn, ins)
        mapped = [
            (x, i - v.aval.ndim) for x, i, v in zip(ins, in_axes, eqn.invars) if i is not None
        ]
        origins = frozenset({Origin(True, id(eqn))}).union(*(_origins(*pair) for pair in mapped))
        if eqn.primitive is primitives.scan_p and carry:
            self.mixed |= origins
            self.by_position |= preferred(origins)
            self.ordered |= preferred(origins)
        self._meet(origins)
        self._frames.append(origins)
        lanes = [_without_axis(*one) for one in zip(ins, in_axes, eqn.invars)]
        outs = super().through(control, eqn, lanes)
        self._frames.pop()
        return [_with_axis(*one, origins) for one in zip(outs, out_axes, eqn.outvars)]

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        outs = []
        self.note_numbers(ins, spec.source)
        shapes = [x.aval.shape for x in eqn.invars] if len(ins) == len(eqn.invars) else []
        is_record = spec.kind == "deterministic" and len(ins) == len(spec.leaves)
        for number, (leaf, outline) in enumerate(zip(spec.leaves, outlines(spec, shapes))):
            # A Cholesky factor that is a latent would not stay triangular in another order.
            inherited = Marks(
                _Axis(origin, one.axis)
                for one in outline.shared
                for origin in _origins(ins[one.operand], one.own_axis)
                if not one.is_of_matrix or origin in self.meetings
            )
            marks = _fresh(True, (spec.name, number), leaf.ndim)
            if outline.chain_axis is not None:
                self.ordered |= _origins(marks, outline.chain_axis)
            marks |= _axes(ins[number]) if is_record else inherited
            for codes in _codes(NO_MARKS.union(*(ins[i] for i in outline.observation))):
                one = Observation(spec.name, outline.num_outcomes, spec.source)
                self.observed[codes.column] = one
            for axis in range(-leaf.ndim, 0):
                self._meet(_origins(marks, axis))
                self.site_axes[spec.name, number, axis] |= _origins(marks, axis)
            for depth, origins in enumerate(reversed(self._frames), 1):
                self.site_axes[spec.name, number, -leaf.ndim - depth] |= origins
            outs.append(marks)
        return outs

    def apply(self, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        made = NO_MARKS
        if eqn.primitive.name == "iota":
            made = Marks(
                {_Axis(Origin(False, id(eqn)), eqn.params["dimension"] - len(eqn.params["shape"]))}
            )
        if eqn.primitive is primitives.dot_general_p:
            for pair in zip(*eqn.params["dimension_numbers"][0]):
                sides = [_origins(x, i - v.aval.ndim) for x, i, v in zip(ins, pair, eqn.invars)]
                self._meet(sides[0] | sides[1])
                self.contracted.append(frozenset().union(*map(preferred, sides)))
        has_codes = any(map(_codes, ins))
        if has_codes:
            made = self._with_codes(eqn, ins)
        if eqn.primitive.name == "iota" and (names := names_in(str(eqn.source_info.name_stack))):
            origin = Origin(False, id(eqn))
            self.stacked[origin] = names
            self.meetings.setdefault(origin, set())
        # For each marked axis of the operands: its origin, and its axis in the result or None.
        moved = [
            (mark.origin, follow(eqn, i, var.aval.ndim + mark.position))
            for i, (var, marks) in enumerate(zip(eqn.invars, ins))
            for mark in _axes(marks)
        ]
        if not has_codes and self._is_used:
            self._note_losses(eqn, ins, moved)
            made |= self._mixing(eqn, ins, moved)
        if self.meetings and len(ins) > 1:
            for axis in {axis for _, axis in moved} - {None}:
                self._meet(frozenset(origin for origin, i in moved if i == axis))
        return [
            made | {_Axis(origin, i - var.aval.ndim) for origin, i in moved if i is not None}
            for var in eqn.outvars
        ]

    def _note_losses(self, eqn: Equation, ins: list[Marks], moved: list[tuple]) -> None:
        """Notes how the equation treats the axes that it does not keep."""
        name, lost = eqn.primitive.name, {origin for origin, axis in moved if axis is None}
        if name.startswith("reduce_"):
            self.reduced |= lost
        if not lost or name.startswith(_SYMMETRIC):
            return
        for var, marks in zip(eqn.invars, ins):
            for position in {x.position for x in _axes(marks) if x.origin in lost}:
                if var.aval.shape[position] > 1:
                    self.by_position |= preferred(_origins(marks, position))
        if name == "slice":
            self._note_window(eqn, lost)

    def _note_window(self, eqn: Equation, lost: set[Origin]) -> None:
        """Notes an axis as ordered once it has been cut both ways, as by `x[1:] - x[:-1]`."""
        ends = zip(
            eqn.invars[0].aval.shape, eqn.params["start_indices"], eqn.params["limit_indices"]
        )
        cuts = {(start, size - limit) for size, start, limit in ends if limit - start > 1}
        for origin in (x for x in lost if x.is_of_site):
            self._cuts[origin] |= cuts
            if self._cuts[origin] >= {(1, 0), (0, 1)}:
                self.ordered.add(origin)

    def _mixing(self, eqn: Equation, ins: list[Marks], moved: list[tuple]) -> Marks:
        """Notes the axes that the equation mixes, and marks those that it makes of them."""
        if eqn.primitive.name.startswith("scatter"):  # It singles out some positions.
            indexed = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
            self.mixed.update(*(_origins(ins[0], i - eqn.invars[0].aval.ndim) for i in indexed))
        lost = {x for x, axis in moved if axis is None and (x.is_of_site or x in self.ordered)}
        if not lost:
            return NO_MARKS
        rank, kept = eqn.outvars[0].aval.ndim, {axis for _, axis in moved}
        made = Marks(x for x in _fresh(False, id(eqn), rank) if x.position + rank not in kept)
        self.mixed |= lost | {x.origin for x in made}
        is_running = eqn.primitive.name.startswith("cum") or not lost.isdisjoint(self.ordered)
        if is_running and not eqn.primitive.name.startswith(("gather", *_SYMMETRIC)):
            self.ordered |= {x.origin for x in made}
        return made

    def _with_codes(self, eqn: Equation, ins: list[Marks]) -> Marks:
        """Notes what the equation does with codes, and returns the marks that its results gain."""
        name, source = eqn.primitive.name, stack.equation_source(eqn)
        is_internal = stack.is_normalising_an_index(eqn)
        if name == "copy":
            self.touched |= {x.column for x in _codes(ins[0])}
        if name in ("gather", "dynamic_slice") or name.startswith("scatter"):
            return _codes(ins[0]) | self._indexes(eqn, ins, source)
        if name == "concatenate" and is_internal:
            return Marks(x._replace(part=i) for i, marks in enumerate(ins) for x in _codes(marks))
        is_integer = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
        if name in (*_MOVES, "concatenate", "stack") or is_internal:
            return _codes(NO_MARKS.union(*ins)) if is_integer or not is_internal else NO_MARKS
        if name == "convert_element_type" and is_integer:
            return _codes(ins[0])
        if name in ("eq", "ne") and all(map(_codes, ins)):
            self.compared.append(({x.column for marks in ins for x in _codes(marks)}, source))
            return NO_MARKS
        if name in ("lt", "le", "gt", "ge") and all(map(_codes, ins)):
            self.ranked.append(({x.column for marks in ins for x in _codes(marks)}, source))
        # `one_hot` compares the codes with the positions along a new axis.
        ranges = [x for marks in ins for x in _axes(marks) if not _codes(marks)]
        if name == "eq" and len(ranges) == 1 and not stack.is_users_own_operation(eqn):
            length = eqn.outvars[0].aval.shape[ranges[0].position]
            origins = frozenset({ranges[0].origin})
            self.indexings += [
                Indexing(x.column, origins, length, source) for m in ins for x in _codes(m)
            ]
            return NO_MARKS
        self.note_numbers(ins, source)
        return NO_MARKS

    def _indexes(self, eqn: Equation, ins: list[Marks], source: str | None) -> Marks:
        """Notes each axis that codes index in a gather, a dynamic slice or a scatter.

        Returns the marks that the result gains, which only a scatter's does.
        """
        dims, shape = eqn.params.get("dimension_numbers"), eqn.invars[0].aval.shape
        is_scatter = eqn.primitive.name.startswith("scatter")
        if dims is None:
            uses = [(x, axis) for axis, marks in enumerate(ins[1:]) for x in _codes(marks)]
        else:
            indexed = dims.scatter_dims_to_operand_dims if is_scatter else dims.start_index_map
            uses = [(x, indexed[x.part]) for x in _codes(ins[1])]
            self.note_numbers(ins[2:], source)
        made = set()
        for codes, axis in uses:
            own = _Axis(Origin(False, (id(eqn.invars[0]), axis)), axis - len(shape))
            every = _origins(ins[0], own.position) | {own.origin}
            one = Indexing(codes.column, preferred(every), shape[axis], source, every)
            self.indexings.append(one)
            self._meet(every)
            made.add(own)
        return Marks(made) if is_scatter else NO_MARKS


def preferred(origins: Iterable[Origin]) -> frozenset[Origin]:
    """Returns the origins that are of sites, or all the origins if none is.

    One array of constants may serve axes that have nothing in common.
    """
    origins = frozenset(origins)
    return frozenset(x for x in origins if x.is_of_site) or origins


def _used_equations(closed: Jaxpr) -> set[int]:
    """Returns the `id` of each equation that has an effect, or whose results are needed."""
    jaxpr = compat.open_jaxpr(closed)[0]
    needed, used = set(map(id, jaxpr.outvars)), set()
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            used.add(id(eqn))
            needed.update(map(id, eqn.invars))
    return used


def _fresh(is_of_site: bool, place: Hashable, rank: int) -> Marks:
    """Returns a mark with a new origin for each axis of an array that is made at `place`."""
    return Marks(_Axis(Origin(is_of_site, (place, i)), i - rank) for i in range(rank))


def _axes(marks: Marks) -> Marks:
    return Marks(x for x in marks if isinstance(x, _Axis))


def _codes(marks: Marks) -> Marks:
    return Marks(x for x in marks if isinstance(x, _Codes))


def _origins(marks: Marks, position: int) -> frozenset[Origin]:
    """Returns the origins of the axis at `position`, counted from the end."""
    return frozenset(x.origin for x in _axes(marks) if x.position == position)


def _without_axis(marks: Marks, axis: int | None, var: Atom) -> Marks:
    """Returns the marks of one slice of `var`, inside a loop or `vmap` over `axis`."""
    if axis is None:
        return marks
    gone = axis - var.aval.ndim
    kept = (x for x in _axes(marks) if x.position != gone)
    return _codes(marks) | {x._replace(position=x.position + (x.position < gone)) for x in kept}


def _with_axis(marks: Marks, axis: int | None, var: Atom, origins: frozenset[Origin]) -> Marks:
    """Returns the marks of the slices stacked into `var`, whose new `axis` has these origins."""
    if axis is None:
        return marks
    new = axis - var.aval.ndim
    moved = {x._replace(position=x.position - (x.position <= new)) for x in _axes(marks)}
    return _codes(marks) | moved | {_Axis(origin, new) for origin in origins}
