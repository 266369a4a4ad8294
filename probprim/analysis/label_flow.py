"""Finds the axes that columns of labels index, and the sites that share those axes."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Atom, Equation, Jaxpr
from ..core.primitives import vmapped_p
from ..jaxpr.axes import follow
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.evaluation import evaluate_jaxpr
from .dependence import SiteFlow

# These move the entries of their first operand about, and change none.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev", "copy", "unstack"}
_MOVES |= {"gather", "dynamic_slice", "split", "tile", "device_put", "stop_gradient"}


class Origin(NamedTuple):
    """Where an axis was made: at a site or a loop around one, or else at any other equation."""

    is_of_site: bool
    place: Hashable


class _Axis(NamedTuple):
    """The axis at `position`, counted from the end, has the same entries as that of `origin`."""

    origin: Origin
    position: int


class _Codes(NamedTuple):
    """The array holds a column's codes. In a gather's indices, they are for axis number `part`."""

    column: int
    part: int = 0


class Indexing(NamedTuple):
    column: int
    origins: frozenset[Origin]
    length: int
    source: str | None
    every_origin: frozenset[Origin] = frozenset()  # With those that `origins` passes over.


class LabelFlow(SiteFlow):
    """`columns` gives the number of each column by the `id` of the atom that holds its codes.

    Attributes:
        site_axes: By a site's name, the number of a leaf, and an axis from the end.
        contracted: Groups of origins whose axes a matrix product pairs up.
        as_numbers: For each column whose codes are computed with, the line that does so.
        mixed: The origins of axes whose entries meet each other, as in a sum or along a scan.
        touched: The columns that the model took out of a table's row.
    """

    def __init__(self, columns: Mapping[int, int]):
        self._columns = columns
        self._frames: list[frozenset[Origin]] = []
        self.indexings: list[Indexing] = []
        self.site_axes: dict[tuple[str, int, int], set[Origin]] = collections.defaultdict(set)
        self.contracted: list[frozenset[Origin]] = []
        self.as_numbers: dict[int, str | None] = {}
        self.mixed: set[Origin] = set()
        self.touched: set[int] = set()

    def run(self, closed: Jaxpr, args: Sequence[Marks], control: Marks = NO_MARKS) -> list[Marks]:
        def constant(atom: Atom, _: object) -> Marks:
            if id(atom) in self._columns:
                return Marks({_Codes(self._columns[id(atom)])})
            return _fresh(False, id(atom), atom.aval.ndim)

        return evaluate_jaxpr(
            closed, args, lambda eqn, ins: self.through(control, eqn, ins), constant
        )

    def note_numbers(self, marks: Iterable[Marks], source: str | None) -> None:
        for codes in _codes(NO_MARKS.union(*marks)):
            self.as_numbers.setdefault(codes.column, source)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive is primitives.cond_p:
            self.note_numbers(ins[:1], compat.equation_source(eqn))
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
        self._frames.append(origins)
        lanes = [_without_axis(*one) for one in zip(ins, in_axes, eqn.invars)]
        outs = super().through(control, eqn, lanes)
        self._frames.pop()
        return [_with_axis(*one, origins) for one in zip(outs, out_axes, eqn.outvars)]

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec, outs = eqn.params["site"], []
        self.note_numbers(ins, spec.source)
        operands = list(zip(eqn.invars, ins)) if len(ins) == len(eqn.invars) else []
        is_record = spec.kind == "deterministic" and len(ins) == len(spec.leaves)
        for number, leaf in enumerate(spec.leaves):
            # A parameter of the value's own shape has the same axes.
            alike = [
                x for var, x in operands if var.aval.shape == leaf.shape and len(spec.leaves) == 1
            ]
            inherited = ins[number] if is_record else NO_MARKS.union(*alike)
            marks = _fresh(True, (spec.name, number), leaf.ndim) | _axes(inherited)
            for axis in range(-leaf.ndim, 0):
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
                sides = (_origins(x, i - v.aval.ndim) for x, i, v in zip(ins, pair, eqn.invars))
                self.contracted.append(frozenset().union(*map(preferred, sides)))
        if has_codes := any(map(_codes, ins)):
            made = self._with_codes(eqn, ins)
        moved = [
            (mark.origin, follow(eqn, i, var.aval.ndim + mark.position))
            for i, (var, marks) in enumerate(zip(eqn.invars, ins))
            for mark in _axes(marks)
        ]
        if not has_codes:
            made |= self._mixing(eqn, ins, moved)
        return [
            made | {_Axis(origin, i - var.aval.ndim) for origin, i in moved if i is not None}
            for var in eqn.outvars
        ]

    def _mixing(self, eqn: Equation, ins: list[Marks], moved: list[tuple]) -> Marks:
        """Notes the axes that the equation mixes, and marks those that it makes of them."""
        if eqn.primitive.name.startswith("scatter"):  # It singles out some positions.
            indexed = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
            self.mixed.update(*(_origins(ins[0], i - eqn.invars[0].aval.ndim) for i in indexed))
        lost = {origin for origin, axis in moved if axis is None and origin.is_of_site}
        if not lost:
            return NO_MARKS
        rank, kept = eqn.outvars[0].aval.ndim, {axis for _, axis in moved}
        made = Marks(x for x in _fresh(False, id(eqn), rank) if x.position + rank not in kept)
        self.mixed |= lost | {x.origin for x in made}
        return made

    def _with_codes(self, eqn: Equation, ins: list[Marks]) -> Marks:
        """Notes what the equation does with codes, and returns the marks that its results gain."""
        name, source = eqn.primitive.name, compat.equation_source(eqn)
        is_internal = compat.is_normalising_an_index(eqn)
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
        # `one_hot` compares the codes with the positions along a new axis.
        ranges = [x for marks in ins for x in _axes(marks) if not _codes(marks)]
        if name == "eq" and len(ranges) == 1 and not compat.is_users_own_operation(eqn):
            length = eqn.outvars[0].aval.shape[ranges[0].position]
            origins = frozenset({ranges[0].origin})
            self.indexings += [
                Indexing(x.column, origins, length, source) for m in ins for x in _codes(m)
            ]
            return NO_MARKS
        self.note_numbers(ins, source)
        return NO_MARKS

    def _indexes(self, eqn: Equation, ins: list[Marks], source: str | None) -> Marks:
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
            made.add(own)
        return Marks(made) if is_scatter else NO_MARKS


def preferred(origins: Iterable[Origin]) -> frozenset[Origin]:
    """Those of sites, if any. One array of constants may serve axes that have nothing in common."""
    origins = frozenset(origins)
    return frozenset(x for x in origins if x.is_of_site) or origins


def _fresh(is_of_site: bool, place: Hashable, rank: int) -> Marks:
    return Marks(_Axis(Origin(is_of_site, (place, i)), i - rank) for i in range(rank))


def _axes(marks: Marks) -> Marks:
    return Marks(x for x in marks if isinstance(x, _Axis))


def _codes(marks: Marks) -> Marks:
    return Marks(x for x in marks if isinstance(x, _Codes))


def _origins(marks: Marks, position: int) -> frozenset[Origin]:
    return frozenset(x.origin for x in _axes(marks) if x.position == position)


def _without_axis(marks: Marks, axis: int | None, var: Atom) -> Marks:
    if axis is None:
        return marks
    gone = axis - var.aval.ndim
    kept = (x for x in _axes(marks) if x.position != gone)
    return _codes(marks) | {x._replace(position=x.position + (x.position < gone)) for x in kept}


def _with_axis(marks: Marks, axis: int | None, var: Atom, origins: frozenset[Origin]) -> Marks:
    if axis is None:
        return marks
    new = axis - var.aval.ndim
    moved = {x._replace(position=x.position - (x.position <= new)) for x in _axes(marks)}
    return _codes(marks) | moved | {_Axis(origin, new) for origin in origins}
