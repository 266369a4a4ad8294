"""Separates a jaxpr's data from its structure, so that new data can reuse a compiled program."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives as jax_primitives

from .._util import compat, stack
from .._util.compat import Atom, Equation, Jaxpr
from .._util.fingerprint import PROBES, is_float
from ..data.arrays import on_device
from ..jaxpr.calls import CallPrimitive
from ..jaxpr.layout import PyTree
from . import site
from .plates import plate_name
from .primitives import SITE_PRIMITIVES, site_effect

# An index is compared with at most this many earlier ones of its kind, a round choice. More would
# make staging quadratic in the number of indices. With fewer, equal indices may get separate
# places, which hides from an analysis that they are the same.
_MOST_COMPARED = 32
_CONTROL_FLOW = (
    jax_primitives.scan_p,
    jax_primitives.cond_p,
    jax_primitives.while_p,
    jax_primitives.remat_p,
)


def may_hold_data(eqn: Equation) -> bool:
    """Returns whether the jaxprs inside an equation may have closed over the user's data."""
    if eqn.primitive is jax_primitives.jit_p and compat.is_users_function(eqn.params["jaxpr"]):
        return True
    is_control_flow = eqn.primitive in _CONTROL_FLOW and not eqn.params.get("branches_platforms")
    return is_control_flow or isinstance(eqn.primitive, CallPrimitive) or site_effect in eqn.effects


def user_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yields the jaxpr, and each jaxpr inside it that may hold data."""
    yield jaxpr
    for eqn in jaxpr.eqns:
        if may_hold_data(eqn):
            for inner in compat.inner_jaxprs(eqn):
                yield from user_jaxprs(inner)


def inner_functions(jaxpr: Jaxpr, in_plate: bool = False) -> Iterator[Jaxpr]:
    """Yields the inner jaxprs that may hold data, without the two wrappers that `plate` makes."""
    for eqn in filter(may_hold_data, jaxpr.eqns):
        is_plate = plate_name(eqn) is not None
        for inner in compat.inner_jaxprs(eqn):
            if not (is_plate or in_plate):
                yield inner
            yield from inner_functions(inner, is_plate)


def find_data(closed: Jaxpr) -> dict[int, Any]:
    """Returns a jaxpr's data, by the `id` of their atoms.

    The data are its constants, its float literals other than exponents, and the literal operands of
    sites and of casts.
    """
    data: dict[int, Any] = {}
    for inner in user_jaxprs(closed):
        jaxpr, consts = compat.open_jaxpr(inner)
        data.update(zip(map(id, jaxpr.constvars), on_device(list(consts))))
        atoms = [atom for atom in jaxpr.outvars if is_float(atom)]
        for eqn in jaxpr.eqns:
            if eqn.primitive is jax_primitives.pow_p:
                atoms.append(eqn.invars[0])  # A known exponent compiles to far faster code.
            elif site_effect in eqn.effects or eqn.primitive.name == "convert_element_type":
                atoms += eqn.invars
            else:
                atoms += filter(is_float, eqn.invars)
        literals: list[Atom] = [atom for atom in atoms if isinstance(atom, core.Literal)]
        data.update((id(atom), np.asarray(atom.val, atom.aval.dtype)) for atom in literals)
    return data


def in_slots(data: dict[int, Any], columns: Mapping[int, tuple]) -> tuple[list, dict[int, int]]:
    """Returns the distinct arrays of `data`, and for each key of `data` its array's place.

    Each mention of a column, as in `a[d.g] + b[d.g]`, makes a new array. Equal indices share one
    place, so that an analysis can see that they are the same. `columns` has the coded columns by
    `id`, as `data/notes.py` records them.
    """
    arrays: list = []
    slots: dict[int, int] = {}
    alike: dict[tuple, list[int]] = collections.defaultdict(list)
    for atom, x in data.items():
        others: list[int] = []
        if _may_be_an_index(x):
            coded = columns[id(x)][1] if id(x) in columns else None
            meaning = coded and (coded.what, coded.labels, coded.is_optional)
            others = alike[x.shape, x.dtype, meaning]
        slots[atom] = next((i for i in others if np.array_equal(arrays[i], x)), len(arrays))
        if slots[atom] == len(arrays):
            arrays.append(x)
            if len(others) < _MOST_COMPARED:
                others.append(slots[atom])
    return arrays, slots


def _may_be_an_index(x: Any) -> bool:
    # With a NumPy index come the flags that say which of its entries are negative.
    return (
        compat.is_readable(x) and x.size > 1 and getattr(x.dtype, "kind", None) in ("i", "u", "b")
    )


def plain_indexing(jaxpr: Jaxpr) -> tuple[bool, ...]:
    """Returns, for each gather and dynamic slice, whether plain `x[i]` made it.

    `check` tests only those, and `x.at[i].get()` makes the same equations.
    """
    eqns = (eqn for inner in user_jaxprs(jaxpr) for eqn in inner.eqns)
    reads = (eqn for eqn in eqns if eqn.primitive.name in ("gather", "dynamic_slice"))
    return tuple(map(stack.is_part_of_indexing, reads))


def hides_users_code(jaxpr: Jaxpr) -> bool:
    """Returns whether the user's code ran inside an equation that the walker does not enter."""
    eqns = (eqn for inner in user_jaxprs(jaxpr) for eqn in inner.eqns)
    return any(compat.hides_users_code(eqn) and not may_hold_data(eqn) for eqn in eqns)


def _distribution_probes(eqn: Equation) -> list[Callable]:
    """Returns functions that score and draw a site, if its distribution may run the user's code."""
    spec = eqn.params["site"]

    def density(*operands: jax.Array) -> jax.Array:
        value = spec.tree.unflatten([jnp.zeros(leaf.shape, leaf.dtype) for leaf in spec.leaves])
        return site.rebuild(spec, operands).log_prob(value)

    def draw(*operands: jax.Array) -> PyTree:
        return site.rebuild(spec, operands).sample(jax.random.key(0))

    return [density, draw] if any(map(may_run_users_code, spec.fields.classes())) else []


def may_run_users_code(cls: type) -> bool:
    """Returns whether instances of `cls` can be called or have a `log_prob`, and are the user's.

    Any class outside NumPyro and probprim counts, such as that of functions, or the user's own
    distribution, transform or constraint.
    """
    has_code = issubclass(cls, Callable) or hasattr(cls, "log_prob")  # type: ignore[arg-type]
    return has_code and not cls.__module__.startswith(("numpyro.", "probprim."))


PROBES[SITE_PRIMITIVES["sample"]] = _distribution_probes
