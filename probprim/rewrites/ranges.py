"""Finds which latents are discrete, and what values the finite ones can take."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.cache import cached
from ..analysis.dependence import read_constants, site_supports
from ..core.site import Named, Site
from ..core.staging import Code, Program, compiled
from ..distributions import parts, supports
from .sums.tables import MOST_VALUES


def discrete_names(program: Program) -> list[str]:
    specs = (program.sites[name].spec for name in program.sites.names("latent"))
    return [spec.name for spec in specs if all(x.dtype.kind in "biu" for x in spec.leaves)]


def has_mixture(code: Code) -> bool:
    """Returns whether an observed site is a mixture, or some discrete latent is an array."""
    observed = (code.sites[name].spec.fields.classes() for name in code.sites.names("observed"))
    latents = (code.sites[name] for name in discrete_names(Program([], code)))
    mixtures = {dist.MixtureSameFamily, dist.MixtureGeneral}
    return any(map(mixtures.intersection, observed)) or any(any(x.shapes) for x in latents)


def finite_ranges(program: Program) -> dict[str, tuple[range, ...]]:
    """Returns the range of each leaf of each finite latent.

    A latent is left out if another latent or traced data decide its bounds, or if it has too many
    values to sum over.
    """
    if not discrete_names(program):
        return {}
    ranges = dict(_static_ranges(program.code, program.data_types))
    if None in ranges.values():
        numbered = list(enumerate(program.data))
        traced = {i: None for i, x in numbered if isinstance(x, jax.core.Tracer)}
        with jax.core.eval_context():
            data = [jnp.zeros(x.shape, x.dtype) if i in traced else x for i, x in numbered]
            known = jax.device_get(_bounds_from_data(Program(data, program.code), traced))
        ranges |= {name: _as_ranges(ends) for name, ends in known.items()}
    return {name: one for name, one in ranges.items() if one and max(map(len, one)) <= MOST_VALUES}


def _as_ranges(ends: list) -> tuple[range, ...]:
    """Returns, for each leaf's (lower bounds, upper bounds), the range that covers them all."""
    return tuple(range(int(np.min(low)), int(np.max(high)) + 1) for low, high in ends)


@cached
def _static_ranges(code: Code, data_types: tuple) -> dict[str, tuple[range, ...] | None]:
    """Returns the ranges of each latent with a finite support, or None if its bounds are arrays."""
    program, ranges = Program(list(data_types), code), {}
    for name, by_branch in site_supports(program, discrete_names(program)).items():
        by_leaf = [list(map(supports.integer_bounds, leaf)) for leaf in zip(*by_branch)]
        if all(ends is not None for leaf in by_leaf for ends in leaf):
            is_static = supports.is_static(by_leaf)
            ranges[name] = _as_ranges([zip(*leaf) for leaf in by_leaf]) if is_static else None
    return ranges


@compiled
def _bounds_from_data(program: Program, traced: dict[int, None]) -> Named:
    """Returns the widest (low, high) of each leaf, for the latents whose bounds known data decide.

    The keys of `traced` are the positions of the data whose values are not known.
    """
    names = _static_ranges(program.code, program.data_types)

    def widest(site: Site, earlier: list | None) -> list | None:
        if site.name not in names:
            return None
        bounds: Iterable = map(supports.integer_bounds, parts.all_supports(site.dist))
        ends = [(jnp.min(low), jnp.max(high)) for low, high in bounds]
        pairs = zip(ends, earlier or ends)
        return [(jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])) for a, b in pairs]

    return read_constants(program, widest, {*program.sites.names("latent"), *traced}, names)
