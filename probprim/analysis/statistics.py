"""Finds the reductions that `jax.numpy` makes of a model's data, and gives them the fit's results.

A pass over the jaxpr follows the values that depend on no site. One call, such as `jnp.std`, may
make several equations, so its result is recorded only when something outside that call reads it.
The program is then staged again, with the recorded results as constants.

The reductions of NumPy, pandas and polars are seen as they run, in `data/reductions.py`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import cond_p, scan_p, while_p

from .._util import compat, stack
from .._util.compat import Atom, Equation, Jaxpr
from ..core.control_flow import Walked
from ..core.site import Key, Named
from ..core.staging import Program, restage
from ..core.structure import may_hold_data
from ..core.walker import Walker, unchanged
from ..data import notes, statistics
from ..data.arrays import on_device
from ..data.masked import Masked
from ..jaxpr import calls
from ..jaxpr.axes import pooled_axes
from .random_centres import record_random_centres

# The array to use for each variable that a reduction makes. Under the `id` of an equation is the
# same for the jaxprs inside it.
Results = dict[Any, Any]
_PRODUCTS = ("dot_general", "dot", "matmul", "inner", "vdot")


def with_statistics(program: Program) -> Program:
    """Returns the program with a constant in place of each reduction over the rows of its data."""
    with notes.taking() as noted:
        notes.report(program.facts)
        results = _results(program, program.code.jaxpr, {})
        record_random_centres(program)
    program = dataclasses.replace(program, facts=noted.facts)
    return restage(lambda: _Replacing(program, results).run()[0]) if results else program


@dataclasses.dataclass(eq=False)
class _Data:
    """A value that depends on no site. It is computed only if a reduction needs it.

    Attributes:
        num_rows: The length of the array that it was computed from, or None if there is none.
        is_counter: Whether that array is a range, and so none of the user's data.
        reducer: The function that has reduced it over those rows, while its call lasts.
        is_order: Whether `argsort` made it, so that another `argsort` would give ranks.
        site: The site that it was computed from, if a draw may take the place of that site's data.
    """

    array: Any = None
    num_rows: int | None = None
    is_counter: bool = False
    reducer: stack.LibraryCall | None = None
    is_order: bool = False
    site: str | None = None
    origin: tuple[Equation, list["_Data"], int] | None = None  # Its operands, and which output.

    def computed(self) -> Any:
        """Computes and returns the value's array, or None if it comes from traced data."""
        pending = [self]
        while pending:
            last = pending[-1]
            if last.origin is None:
                pending.pop()
            elif waiting := [x for x in last.origin[1] if x.origin]:
                pending += waiting
            else:
                eqn, operands, place = last.origin
                last.origin = None
                if all(x.array is not None for x in operands):
                    with jax.core.eval_context():
                        last.array = compat.rebind(eqn, [x.array for x in operands])[place]
        return self.array


def _results(program: Program, closed: Jaxpr, given: dict[Atom, _Data]) -> Results:
    """Records the reductions in a jaxpr, and returns the arrays to use in their place.

    `given` has those of the jaxpr's inputs that are data.
    """
    jaxpr = compat.open_jaxpr(closed)[0]
    data = dict(given)
    results = Results()
    makers: dict[Atom, Equation] = {}

    def constant(atom: Atom) -> _Data:
        slot = program.code.slots.get(id(atom))
        array = atom.val if slot is None else program.data[slot]
        return _Data(array if compat.is_readable(array) else None, *atom.aval.shape[:1])

    def read(atom: Atom, call: stack.LibraryCall | None) -> _Data | None:
        """Returns an atom's data, or None, and records its reduction if `call` is another call."""
        if isinstance(atom, core.Literal):
            return constant(atom)
        if atom in data and data[atom].reducer not in (None, call):
            if data[atom].site:
                _compare(data.pop(atom), atom, makers[atom], jaxpr)
                return None
            data[atom] = _heeded(data[atom], atom, makers[atom])
            if data[atom].array is not None:
                results[atom] = data[atom].array
        return data.get(atom)

    data.update((var, constant(var)) for var in jaxpr.constvars)
    for eqn in jaxpr.eqns:
        variables = [x for x in eqn.invars if not isinstance(x, core.Literal)]
        is_data = all(x in data for x in variables) and not eqn.effects
        is_reducing = any(data[x].reducer for x in variables if x in data)
        may_matter = is_data and (is_reducing or pooled_axes(eqn)) and not may_hold_data(eqn)
        call = stack.library_call(eqn) if may_matter else None
        if not (is_data or is_reducing or may_hold_data(eqn)):
            continue
        operands = [read(x, call) for x in eqn.invars]
        is_data &= None not in operands
        if "site" in eqn.params:
            data.update(_values_of_site(program, eqn, operands))
        for inner, inputs in _inner_jaxprs(eqn, operands):
            if found := _results(program, inner, inputs):
                results.setdefault(id(eqn), {}).update(found)
        if is_data:
            for place, var in enumerate(eqn.outvars):
                data[var] = _made(eqn, operands, place, call)  # type: ignore[arg-type]
                makers[var] = eqn
    for atom in jaxpr.outvars:
        read(atom, None)
    return results


def _values_of_site(program: Program, eqn: Equation, operands: list) -> dict[Atom, _Data]:
    """Returns a site's value as data, if it was recorded, set, or observed with gaps to impute."""
    spec, known = eqn.params["site"], notes.current().known
    if len(eqn.outvars) != 1 or not any(operands) or not (observation := spec.observation):
        return {}
    place = spec.fields.spread(range(len(operands)))[observation[0]]
    value = operands[place]
    if value is None or eqn.invars[place].aval.shape != eqn.outvars[0].aval.shape:
        return {}
    is_set = spec.name in dict(program.facts.labels.interventions or ()) and not known.statistics
    is_imputed = spec.observed and Masked in spec.fields.classes()
    if is_set or is_imputed or any(x.of == statistics.of_site(spec.name) for x in known.statistics):
        return {eqn.outvars[0]: dataclasses.replace(value, site=spec.name)}
    return {eqn.outvars[0]: value} if spec.kind == "deterministic" else {}


def _compare(reduced: _Data, var: Atom, maker: Equation, jaxpr: Jaxpr) -> None:
    """Records a reduction of a site's value, if another site's density depends on it.

    Its result in the fit may have differed from draw to draw, so it cannot be kept.
    """
    reached, own = {var}, reduced.computed()
    for eqn in jaxpr.eqns:
        if any(x in reached for x in eqn.invars if not isinstance(x, core.Literal)):
            reached.update(eqn.outvars)
            if eqn.effects and eqn.primitive.name != "deterministic":
                name, of = reduced.reducer.name, statistics.of_site(str(reduced.site))  # type: ignore[union-attr]
                source = stack.equation_source(maker)
                statistics.heeded(name, of, [own], source=source, is_traced=own is None)
                return


def _inner_jaxprs(eqn: Equation, operands: list) -> Iterator[tuple[Jaxpr, dict[Atom, _Data]]]:
    """Yields each of the user's functions in an equation, with the data that it is given whole."""
    if not may_hold_data(eqn):
        return
    passed = [operands] * len(compat.inner_jaxprs(eqn))
    if eqn.primitive is scan_p:
        passed = [compat.split_scan_operands(eqn, operands)[0]]
    elif eqn.primitive is cond_p:
        passed = [operands[1:]] * len(passed)
    elif eqn.primitive is while_p:
        test, body, _ = calls.split_while_operands(eqn, operands)
        passed = [test if x is eqn.params["cond_jaxpr"] else body for x in compat.inner_jaxprs(eqn)]
    for inner, inputs in zip(compat.inner_jaxprs(eqn), passed):
        axes = eqn.params.get("in_axes", [None] * len(inputs))
        each = zip(compat.open_jaxpr(inner)[0].invars, inputs, axes)
        yield inner, {var: x for var, x, axis in each if x is not None and axis is None}


def _made(
    eqn: Equation, operands: list[_Data], place: int, call: stack.LibraryCall | None
) -> _Data:
    """Returns output number `place` of an equation on data, which is part of the library `call`."""
    made = _Data(origin=(eqn, operands, place))
    made.site = next((x.site for x in operands if x.site), None)
    if eqn.primitive.name == "iota":
        return dataclasses.replace(made, num_rows=eqn.params["shape"][0], is_counter=True)
    arrays = sorted((x for x in operands if x.num_rows is not None), key=lambda x: x.is_counter)
    is_one_row = eqn.primitive.name == "squeeze" and 0 in eqn.params["dimensions"]
    is_one_row |= eqn.primitive.name == "unstack" and eqn.params["axis"] == 0
    if call is not None and any(x.reducer == call for x in operands):
        made.reducer = call
    if not arrays or (is_one_row and arrays[0].num_rows != 1):
        return made
    made.num_rows, made.is_counter = arrays[0].num_rows, arrays[0].is_counter
    if call is None or made.reducer:
        return made
    made.is_order = call.name == "argsort"
    if made.is_counter:
        is_reduction = statistics.is_centre(call.name)
    else:
        is_reduction = statistics.ties_rows(call.name) or (made.is_order and arrays[0].is_order)
        is_reduction |= call.name in _PRODUCTS
        is_reduction |= eqn.primitive.name == "scatter-add" and eqn.invars[1].aval.size > 1
    shape = max((x.aval.shape for x in eqn.invars), key=math.prod)
    axes, source = pooled_axes(eqn), stack.equation_source(eqn)
    if is_reduction and statistics.is_over_rows(call.name, shape, made.num_rows or 0, axes, source):
        made.reducer = call
    return made


def _heeded(reduced: _Data, var: Atom, maker: Equation) -> _Data:
    """Records a reduction, and returns the result to go on with, which has no array if traced."""
    own, name = reduced.computed(), reduced.reducer.name  # type: ignore[union-attr]
    result = np.zeros(var.aval.shape, var.aval.dtype) if own is None else np.asarray(own)
    fitted = statistics.heeded(
        name,
        statistics.UNNAMED,
        result,
        source=stack.equation_source(maker),
        is_traced=own is None,
    )
    is_known = own is not None or fitted is not result
    array = on_device(np.asarray(fitted, var.aval.dtype)) if is_known else None
    return _Data(array, reduced.num_rows, reduced.is_counter)


class _Replacing(Walker):
    """A walker that goes on with the given results, in place of those that it computes."""

    def __init__(self, program: Program, results: Results):
        super().__init__(program, unchanged)
        self._results = [results]

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
        self._results.append(self._results[-1].get(id(eqn), {}))
        walked = super().enter(eqn, operands, key, values)
        self._results.pop()
        return walked

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        known = self._results[-1]
        if eqn.outvars and all(var in known for var in eqn.outvars):
            return [known[var] for var in eqn.outvars]
        outs = super().apply(eqn, operands, results)
        return [known.get(var, out) for var, out in zip(eqn.outvars, outs)]
