"""Transports a latent by its own prior, given the latents that the model has drawn before it.

That needs no analysis of the model, so it serves where the Gaussian algebra does not: a chain whose
mean is not affine, a latent that sets another's scale, a pytree of mixed priors, or very many
sites. Each entry's prior is multiplied by a stand-in for its likelihood, and the entry is whitened
by that product. With no stand-in this is non-centring.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from ..analysis.uses import uses
from ..core.coordinates import SiteMap
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..distributions import parts
from ..distributions.icar import ICAR
from ..jaxpr.layout import PyTree
from . import families
from .elimination import rounded_away
from .sites import innermost

_ELEMENTWISE = (*families.LOCATION_SCALE, dist.LogNormal)
# The coordinates of these distributions are only scaled, since their entries are not independent.
_SCALED = (dist.GaussianRandomWalk, dist.ZeroSumNormal, ICAR)
_MULTIVARIATE = (dist.MultivariateNormal, dist.MultivariateStudentT)


class Likelihood(NamedTuple):
    """For one array of coordinates x, the stand-in exp(slope * x - curvature * x**2 / 2)."""

    slope: Any
    curvature: Any


def in_funnels(code: Code, transported: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the latents whose scale another latent sets, and which read no `transported` one."""
    sites, found = code.sites, {}
    latents = sites.names("latent")
    plain = [
        x for x in latents if not (sites[x].in_branch or sites[x].is_scaled or x in transported)
    ]
    for spec, forms, _ in uses(code.jaxpr, latents) if plain else ():
        numbers = [_scale_of(d) for d in innermost(spec)]
        if spec.name in plain and not spec.is_partial:
            found[spec.name] = any(x is not None and forms[x] is not None for x in numbers)
    readers = {x.spec.name for x in uses(code.jaxpr, transported)} if any(found.values()) else ()
    return tuple(name for name in latents if found.get(name) and name not in readers)


def _scale_of(d: parts.Part) -> Any:
    """Returns a distribution's scale or its triangular factor, or None if it cannot be moved."""
    if type(d) in _MULTIVARIATE:
        return d.scale_tril
    if type(d) is dist.ZeroSumNormal:
        return parts.unwrapped(d.base_dist).scale
    return d.scale if type(d) in (*_ELEMENTWISE, *_SCALED) else None


def moved(
    program: Program, coordinates: Named, likelihoods: dict[str, list], is_inverse: bool
) -> tuple[Named, jax.Array]:
    """Takes white coordinates to the model's own, or if `is_inverse`, the other way.

    `likelihoods` has a `Likelihood` or None for each array of each latent that is to be moved.
    Returns the new coordinates of those latents, and the log determinant of the forward map.
    """

    def visit(site: Site, key: Key, given: tuple | None) -> tuple[PyTree, PyTree]:
        if given is None:
            return site.obs, None
        (arrays, stand_ins), own = given, SiteMap(site)
        if stand_ins is None:
            return own.constrain(arrays)[0], None
        each = zip(map(parts.unwrapped, own.parts), arrays, stand_ins)
        new, log_dets = zip(*(_moved(*one, is_inverse) for one in each))
        return own.constrain(arrays if is_inverse else list(new))[0], (list(new), sum(log_dets))

    given = {name: (arrays, likelihoods.get(name)) for name, arrays in coordinates.items()}
    results = run_program(program, visit, None, given)[1]
    log_det = sum((results[name][1].sum() for name in likelihoods), jnp.zeros(()))
    return {name: results[name][0] for name in likelihoods}, log_det


def _moved(
    d: parts.Part, x: jax.Array, likelihood: Likelihood | None, is_inverse: bool
) -> tuple[jax.Array, jax.Array]:
    """Moves one array of coordinates, and returns it with the forward map's log determinant."""
    if (scale := _scale_of(d)) is None:
        return x, jnp.zeros(())
    loc = 0.0 if type(d) in _SCALED else d.loc
    if type(d) in _MULTIVARIATE:
        shape = x.shape[:-1] + scale.shape[-2:]
        stand_in = likelihood or Likelihood(jnp.zeros_like(x), jnp.zeros_like(x))
        one = jnp.vectorize(_multivariate, excluded={5}, signature="(n),(n,n),(n),(n),(n)->(n),()")
        new, log_det = one(x, jnp.broadcast_to(scale, shape), loc + 0 * x, *stand_in, is_inverse)
        return new, log_det.sum()
    if type(d) in (dist.GaussianRandomWalk, ICAR):  # These have one scale for a whole event.
        scale = jnp.expand_dims(scale, -1)
    if likelihood is not None:
        scale = scale * jax.lax.rsqrt(1 + scale**2 * likelihood.curvature)
        loc = loc + scale**2 * (likelihood.slope - likelihood.curvature * loc)
    log_det = jnp.broadcast_to(jnp.log(scale), x.shape).sum()
    if is_inverse:
        return (x - loc) / scale, log_det
    new = loc + scale * x
    return new, log_det + rounded_away(x, new, 1 / scale)


def _multivariate(
    x: jax.Array, tril: jax.Array, loc: jax.Array, slope: Any, curvature: Any, is_inverse: bool
) -> tuple[jax.Array, jax.Array]:
    """Does what `_moved` does, for one vector whose prior is `loc + tril @ noise`.

    Given the stand-in, the noise has the precision `lower @ lower.T`.
    """
    lower = jnp.linalg.cholesky(jnp.eye(len(x)) + (curvature * tril.T) @ tril)
    shift = solve_triangular(lower, (slope - curvature * loc) @ tril, lower=True)
    log_det = jnp.log(jnp.diagonal(tril) / jnp.diagonal(lower)).sum()
    if is_inverse:
        return solve_triangular(tril, x - loc, lower=True) @ lower - shift, log_det
    return loc + tril @ solve_triangular(lower, x + shift, 1, lower=True), log_det
