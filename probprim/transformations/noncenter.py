"""`noncenter`: draw location-scale latents in standard form."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist
from numpyro.distributions import transforms

from .._util.errors import ModelError
from ..core.inventory import Entry, Inventory
from ..core.site import Site
from ..core.staging import Model, require_model, stage
from ..core.walker import remake
from ..data import notes
from ..data.arrays import as_array
from ..distributions import parts
from ..jaxpr.layout import PyTree

_SCALARS = (
    dist.Normal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
    dist.SoftLaplace,
    dist.AsymmetricLaplace,
)
_VECTORS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.MultivariateStudentT)
_TRANSFORMED = (dist.LogNormal, dist.TransformedDistribution)


def noncenter(
    model: Model,
    names: str | Sequence[str] | None = None,
    *,
    centring: float | Mapping[str, PyTree] = 0.0,
) -> Model:
    """Returns the model in which these latents are drawn in standard form, as `name/raw`.

    By default every latent that can be is drawn so. The original names remain, as deterministic
    values. With a degree of centring c, a latent of location m and scale s is drawn with location
    c m and scale s^c (Gorinova, Moore and Hoffman 2020), so 0 is the standard form and 1 the
    original.

    Args:
        centring: One degree for all, or by name a degree for the site or for each of its elements.
            `inference.learn_centring` finds good ones. A site that it lacks gets 0.

    >>> model = pp.noncenter(lambda: pp.sample("x", dist.Normal(10.0, 2.0)))
    >>> float(pp.trace(pp.substitute(model, {"x/raw": 1.0}))(jax.random.key(0)).deterministic["x"])
    12.0
    """
    require_model(model)
    wanted = None if names is None else [names] if isinstance(names, str) else list(names)

    def noncentered(*args: Any, **kwargs: Any) -> PyTree:
        program = stage(model, args, kwargs)
        sites = program.sites
        by_name = centring if isinstance(centring, Mapping) else {}
        qualified = dict.fromkeys(x for x in sites.names("latent") if _qualifies(sites, x))
        chosen = qualified if wanted is None else wanted
        sites.check_names(dict.fromkeys([*chosen, *by_name]), "noncenter", ("latent",))
        if unfit := [x for x in [*chosen, *by_name] if x not in qualified or x not in chosen]:
            raise ModelError(
                f"noncenter was given {unfit[0]!r}, which has no location and scale, or is not "
                "among its `names`.",
                sites[unfit[0]].spec.source,
                "Leave it out. Those that have are Normal, StudentT, LogNormal and their like.",
            )
        given = {name: by_name.get(name, 0) if centring is by_name else centring for name in chosen}
        degrees = {name: _degrees(sites[name], x) for name, x in given.items()}
        kept = notes.current().kept
        return remake(program, {x: y for x, y in degrees.items() if x not in kept}, _standardized)

    return noncentered


def _qualifies(sites: Inventory, name: str) -> bool:
    """Returns whether a latent can be non-centred, which needs a location and a scale."""

    def has_form(d: parts.Part) -> bool:
        if type(d) in (dist.ExpandedDistribution, dist.Independent, *_TRANSFORMED):
            return has_form(d.base_dist)
        return type(d) in (*_SCALARS, *_VECTORS)

    entry, leaves = sites[name], parts.split([spec.outline for spec in sites.specs[name]])[0]
    return not (entry.in_while or entry.spec.is_partial) and any(map(has_form, leaves))


def _degrees(entry: Entry, given: PyTree) -> PyTree:
    """Returns a degree for each element of the site's value, or None for the standard form."""
    if isinstance(given, int | float) and given == 0:
        return None
    name, source, tree = entry.spec.name, entry.spec.source, entry.spec.tree
    is_one = isinstance(given, int | float | np.number) or getattr(given, "shape", None) == ()
    leaves = [as_array(given, "centring")] * tree.num_leaves if is_one else entry.arrays(given)
    for x, shape in zip(leaves, entry.shapes):
        is_inside = isinstance(x, jax.core.Tracer) or (abs(np.asarray(x) - 0.5) <= 0.5).all()
        if x.shape not in ((), shape) or not is_inside:
            raise ModelError(
                f"the centring of site {name!r}, whose shape is {shape}, is {given!r:.80}.",
                source,
                "Give one number from 0 to 1, or an array of them with the site's shape.",
            )
    return tree.unflatten(
        [jnp.broadcast_to(jnp.asarray(x, float), shape) for x, shape in zip(leaves, entry.shapes)]
    )


@dataclasses.dataclass(frozen=True)
class _Form:
    """The distribution of a raw latent, the map from that to the original one, and its inverse."""

    raw: parts.Part
    restore: Callable
    inverse: Callable


def _standardized(site: Site, degree: PyTree) -> PyTree:
    """Makes a site as a raw latent and a deterministic value, and returns that value."""
    leaves, tree = parts.split(site.dist)
    degrees = [None] * len(leaves) if degree is None else tree.flatten_up_to(degree)
    forms = tree.unflatten(map(_form, leaves, degrees))
    start = site.substitute
    if start is not None:
        start = jax.tree.map(lambda form, x: form.inverse(x), forms, start)
    raw_dist = jax.tree.map(lambda form: form.raw, forms)
    raw = site.emit(name=f"{site.name}/raw", dist=raw_dist, substitute=start)
    return site.emit(kind="deterministic", obs=jax.tree.map(lambda f, x: f.restore(x), forms, raw))


def _form(d: parts.Part, degree: jax.Array | None) -> _Form:
    """Returns the raw form of a distribution, or the identity if it has no location and scale.

    `degree` has the shape of the value, or is None for the standard form.
    """
    if type(d) in (dist.ExpandedDistribution, dist.Independent):
        form = _form(d.base_dist, degree)
        return dataclasses.replace(form, raw=_shaped(form.raw, d))
    if type(d) in _TRANSFORMED and d.base_dist.shape() == d.shape():
        form, onto = _form(d.base_dist, degree), transforms.ComposeTransform(d.transforms)
        return _Form(
            _shaped(form.raw, d),
            lambda x: onto(form.restore(x)),
            lambda y: form.inverse(onto.inv(y)),
        )
    if type(d) in _SCALARS:
        return _scalar_form(d, degree)
    return _vector_form(d, degree) if type(d) in _VECTORS else _Form(d, lambda x: x, lambda x: x)


def _shaped(raw: dist.Distribution, like: dist.Distribution) -> dist.Distribution:
    """Returns `raw` with the event shape of `like`, expanded to at least its batch shape."""
    grouped = like.event_dim - raw.event_dim
    batch = jnp.broadcast_shapes(raw.batch_shape, like.shape()[: len(like.shape()) - raw.event_dim])
    return raw.expand(batch).to_event(grouped)


@jax.jit  # Outside a call, the NaN would be among the model's data, like a missing predictor.
def _positive_or_nan(scale: jax.Array) -> jax.Array:
    """Returns the scale, or NaN where it is not positive, which the standard form never tests."""
    return jnp.where(scale > 0, scale, jnp.nan)


def _scalar_form(d: parts.Part, degree: jax.Array | None) -> _Form:
    whole = _positive_or_nan(d.scale)
    loc, scale = (0.0, 1.0) if degree is None else (degree * d.loc, whole**degree)
    ratio = whole / scale
    arguments = {name: getattr(d, name) for name in d.arg_constraints}
    raw = _shaped(type(d)(**arguments | {"loc": loc, "scale": scale}), d)
    return _Form(raw, lambda x: d.loc + ratio * (x - loc), lambda y: loc + (y - d.loc) / ratio)


def _vector_form(d: parts.Part, degree: jax.Array | None) -> _Form:
    """Returns the raw form of a multivariate distribution.

    The raw Cholesky factor moves from the identity to the original, row by row, with the degree.
    """
    identity = jnp.eye(d.event_shape[0])
    loc, tril = jnp.zeros(d.event_shape), identity
    if degree is not None:
        diagonal = jnp.diagonal(d.scale_tril, 0, -2, -1)[..., None]
        rows = identity + degree[..., None] * (d.scale_tril / diagonal - identity)
        loc, tril = degree * d.loc, diagonal ** degree[..., None] * rows

    def restore(x: jax.Array) -> jax.Array:
        return d.loc + jnp.matvec(d.scale_tril, x if degree is None else _divide(tril, x - loc))

    if type(d) is dist.MultivariateStudentT:
        raw = dist.MultivariateStudentT(d.df, loc, tril)
    elif degree is None:
        raw = dist.Normal(loc).to_event(1)
    else:
        raw = dist.MultivariateNormal(loc, scale_tril=tril)
    return _Form(
        _shaped(raw, d), restore, lambda y: loc + jnp.matvec(tril, _divide(d.scale_tril, y - d.loc))
    )


@functools.partial(jnp.vectorize, signature="(n,n),(n)->(n)")
def _divide(tril: jax.Array, x: jax.Array) -> jax.Array:
    """Returns the solution y of `tril @ y = x`."""
    return solve_triangular(tril, x, lower=True)
