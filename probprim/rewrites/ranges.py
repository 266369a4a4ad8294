"""Which latents are discrete, and what values the finite ones can take."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from ..analysis.dependence import independent_of, tied_to
from ..core.branches import EveryBranch
from ..core.control_flow import Key, Named
from ..core.site import Site
from ..core.staging import Program, compiled
from ..distributions import parts, supports
from ..jaxpr.layout import PyTree
from .sums.tables import MOST_VALUES

# For each finite latent, the range of each leaf.
Ranges = dict[str, tuple[range, ...]]


def discrete_names(program: Program) -> list[str]:
    sites = program.sites
    return [
        name
        for name in sites.names("latent")
        if all(x.dtype.kind in "biu" for x in sites[name].spec.leaves)
    ]


def bounds(support: supports.Constraint) -> tuple[Any, Any] | None:
    support = supports.elementwise(support)
    if support is constraints.boolean:
        return 0, 1
    is_finite = isinstance(support, constraints.integer_interval)
    return (support.lower_bound, support.upper_bound) if is_finite else None


def finite_ranges(program: Program) -> Ranges:
    """A bound that a latent or traced data decide is not known, so its site is left out.

    So is one with too many values to sum over.
    """
    if not discrete_names(program):
        return {}
    found = dict(_fixed_ranges(program.code, program.data_types))
    if any(one is None for one in found.values()):
        traced = {i: None for i, x in enumerate(program.data) if isinstance(x, jax.core.Tracer)}
        with jax.core.eval_context():
            data = [
                jnp.zeros(x.shape, x.dtype) if i in traced else x
                for i, x in enumerate(program.data)
            ]
            known = jax.device_get(_bounds(Program(data, program.code), traced))
        found |= {name: _as_ranges(ends) for name, ends in known.items()}
    return {name: one for name, one in found.items() if one and max(map(len, one)) <= MOST_VALUES}


def _as_ranges(ends: list) -> tuple[range, ...]:
    return tuple(range(int(np.min(low)), int(np.max(high)) + 1) for low, high in ends)


@functools.lru_cache(maxsize=16)
def _fixed_ranges(code: Any, data_types: tuple) -> dict[str, Any]:
    """Those of the finite latents, or None where they depend on arrays."""
    seen: dict[str, list] = {}

    def run(program: Program) -> None:
        names = discrete_names(program)

        def note(site: Site, key: Key, _: PyTree) -> tuple[PyTree, None]:
            if site.name in names:
                seen.setdefault(site.name, []).append(
                    list(map(bounds, parts.all_supports(site.dist)))
                )
            return code.sites[site.name].zeros(), None

        EveryBranch(program, note, names).run()

    jax.eval_shape(run, Program(list(data_types), code))
    return {
        name: None
        if any(isinstance(x, jax.Array) for x in jax.tree.leaves(each))
        else _as_ranges([tuple(zip(*leaf)) for leaf in zip(*each)])
        for name, each in seen.items()
        if all(ends is not None for branch in each for ends in branch)
    }


@compiled
def _bounds(program: Program, traced: dict[int, None]) -> Named:
    names = _fixed_ranges(program.code, program.data_types)

    def run(probe: jax.Array) -> Named:
        def note(site: Site, key: Key, before: PyTree) -> tuple[PyTree, PyTree]:
            entry, ends = program.sites[site.name], None
            if site.name in names:
                found: Any = map(bounds, parts.all_supports(site.dist))
                ends = [(jnp.min(low), jnp.max(high)) for low, high in found]
                ends = [
                    (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]))
                    for a, b in zip(ends, before or ends)
                ]
            return tied_to(probe, entry.zeros()) if entry.role == "latent" else site.obs, ends

        data = [tied_to(probe, x) if i in traced else x for i, x in enumerate(program.data)]
        found = EveryBranch(Program(data, program.code), note, names).run()
        return {name: found[name] for name in names}

    return independent_of(run)
