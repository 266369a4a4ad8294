"""Draws the entries of a site that its samples lack, given those that they have.

The whole site is drawn afresh, and that draw is then corrected. Independent entries are simply
replaced by the known ones. A random walk keeps its known steps and takes fresh ones after them. A
Gaussian is a triangular map of standard normals, so with the known entries ordered first, they fix
the first normals and the fresh draw supplies the rest.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist
from numpyro.distributions import transforms

from ..._util.errors import ModelError
from ...core.site import Key, Site
from ...distributions import parts
from ...jaxpr.layout import PyTree
from ..given_values import Gap, Given

_GAUSSIANS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_WRAPPERS = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)


def completed(site: Site, key: Key, given: Given) -> PyTree:
    """Returns a site's given draw, with new entries drawn, or drawn afresh if it was inactive."""
    value = given.value
    if not any(given.gaps) and given.was_inactive is None:
        return value
    fresh, tree = jax.tree.flatten(site.sample(key))
    leaves = jax.tree.leaves(value)
    if given.known is not None and any(given.gaps):
        owners = [
            d for d in parts.split(site.dist)[0] for _ in jax.tree.leaves(parts.value_type(d))
        ]
        each = zip(owners, fresh, leaves, given.known, given.gaps)
        leaves = [_conditional(site, *one) for one in each]
    if given.was_inactive is not None:
        # A zero outside the support was certainly no draw.
        is_zero = jnp.all(jnp.array([(x == 0).all() for x in leaves]))
        is_void = given.was_inactive | (is_zero & ~jnp.isfinite(site.log_prob(value)).all())
        leaves = [jnp.where(is_void, new, old) for new, old in zip(fresh, leaves)]
    return jax.tree.unflatten(tree, leaves)


def _conditional(
    site: Site,
    d: parts.Part,
    fresh: jax.Array,
    value: jax.Array,
    known: jax.Array,
    gaps: Sequence[Gap],
) -> jax.Array:
    """Turns a `fresh` draw of `d` into one given the `known` entries of `value`."""
    while isinstance(d, _WRAPPERS):
        d = d.base_dist
    rank = d.event_dim if isinstance(d, dist.Distribution) else value.ndim
    if not (within := [gap for gap in gaps if gap.axis >= -rank]):
        return jnp.where(known, value, fresh)
    if isinstance(d, dist.TransformedDistribution) and not any(
        x.domain.event_dim for x in d.transforms
    ):
        onto = transforms.ComposeTransform(d.transforms)
        base = _conditional(site, d.base_dist, onto.inv(fresh), onto.inv(value), known, gaps)
        return jnp.where(known, value, onto(base))
    if isinstance(d, dist.GaussianRandomWalk) and within[0].is_at_end and not within[0].drops_some:
        steps = jnp.where(known, jnp.diff(value, prepend=0.0), jnp.diff(fresh, prepend=0.0))
        return jnp.where(known, value, steps.cumsum(-1))
    if not isinstance(d, _GAUSSIANS):
        raise ModelError(
            f"site {site.name!r} has new entries inside one draw of a {type(d).__name__}, whose "
            "conditional is not known.",
            site.source,
            "Write it with independent draws, or as a MultivariateNormal. For a random walk, put "
            "the new rows after all those of the fit.",
        )
    if within[0].drops_some:
        raise ModelError(
            f"the new entries of site {site.name!r} depend on all the fitted ones, but the data "
            "lack some of their labels.",
            site.source,
            "Add rows with those labels to the new data.",
        )
    gaussian = functools.partial(_gaussian_conditional, within[0].is_at_end)
    vectorised = jnp.vectorize(gaussian, signature="(n),(n,n),(n),(n),(n)->(n)")
    loc = jnp.broadcast_to(d.loc, value.shape)
    return jnp.where(known, value, vectorised(loc, d.scale_tril, fresh, value, known))


def _gaussian_conditional(
    is_at_end: bool,
    loc: jax.Array,
    tril: jax.Array,
    fresh: jax.Array,
    value: jax.Array,
    known: jax.Array,
) -> jax.Array:
    """Returns a draw of N(loc, tril tril') given the `known` entries of `value`.

    With the known entries ordered first, they fix the first of the standard normals behind the
    draw. `is_at_end` says that the new entries come last already, so `tril` needs no reordering.
    """
    order = jnp.argsort(~known, stable=True)
    if not is_at_end:
        tril = jnp.linalg.qr(tril[order].T, mode="r").T
    offsets = (jnp.stack([jnp.where(known, value, loc), fresh]) - loc)[:, order]
    of_known, of_fresh = solve_triangular(tril, offsets.T, lower=True).T
    white = jnp.where(known[order], of_known, of_fresh)
    return loc + (tril @ white)[jnp.argsort(order)]
