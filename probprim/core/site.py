"""`Site`: one random choice, factor or recorded value, as a handler sees it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from .._util.errors import ModelError
from ..data import notes
from ..data.arrays import as_array, require_finite
from ..data.masked import Masked, is_masked
from ..distributions import images, parts, samplers, scoring, shapes
from ..distributions.parts import Shape
from ..jaxpr.layout import PyTree
from . import stacking
from .primitives import SiteSpec, bind_site
from .stacking import map_alike, sum_alike

Key = jax.Array | None
# Pytrees by the name of their site.
Named = dict[str, PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One site, without the axes of any `vmap` or `scan` around it.

    Attributes:
        name: Its full name.
        kind: "sample", "factor" or "deterministic".
        source: The line of the user's code that made it.
        dist: The distribution, enlarged to the site's shape. None unless the kind is "sample".
        obs: The observation, the factor's log weight or the recorded value. None for a latent.
        mask: The `mask=` of `sample`. It is already applied to `obs`.
        substitute: The value that `substitute` gave to a latent, if any.
        scale: What `log_prob` is multiplied by, as in a `minibatch`. None stands for 1.

    >>> def score_zero(site, key, value):
    ...     return 0.0, site.log_prob(0.0)
    >>> _, scores = pp.interpret(lambda: pp.sample("x", dist.Normal()), score_zero)(None, {})
    >>> round(float(scores["x"]), 3)
    -0.919
    """

    name: str
    kind: Literal["sample", "factor", "deterministic"]
    source: str
    dist: PyTree = None
    obs: PyTree = None
    mask: Any = None
    substitute: PyTree = None
    _sample_shape: Shape = ()
    # In a `site/missing` latent, which draws stand for a missing value.
    _needed: Any = None
    scale: Any = None

    def sample(self, key: jax.Array | None) -> PyTree:
        """Returns a fresh draw, or the substituted value. For the other kinds, it returns `obs`."""
        if self.kind != "sample":
            return self.obs
        if self.substitute is not None:
            return self.substitute
        if key is None:
            raise ModelError(
                f"site {self.name!r} cannot be drawn without a key.",
                self.source,
                "Pass a key to the interpreted model, or a value for this site.",
            )
        leaves, tree = parts.split(self.dist)
        if len(leaves) == 1:
            return tree.unflatten([self._draw(leaves[0], key)])
        keys = jax.random.split(key, len(leaves))

        def draw(i: int, part: parts.Part) -> PyTree:
            # Without the barrier, XLA would compile the generator again for each leaf.
            value = self._draw(part, keys[i])
            return jax.lax.optimization_barrier(value) if isinstance(i, jax.Array) else value

        return tree.unflatten(map_alike(draw, list(enumerate(leaves)), as_outputs=True))

    def log_prob(self, value: PyTree) -> jax.Array:
        """Returns the log density of each draw in `value`: -inf outside the support, 0 if masked.

        It is the log weight for a factor, and 0 for a recorded value.
        """
        if self.kind == "deterministic":
            return jnp.zeros(())
        if self.kind == "factor":
            terms = jax.tree.leaves(self.obs)
            weight = terms[0] if len(terms) == 1 else sum(map(jnp.sum, terms))
            return scaled(self, jnp.asarray(weight, float))
        return score(self, value, trusted=False)

    def emit(self, **changes: Any) -> PyTree:
        """Makes this site again in the surrounding model, with some attributes changed.

        Returns the site's value there. This is how a handler turns a model into another model.
        """
        site = dataclasses.replace(self, **changes)
        site = _checked_choice(site) if site.kind == "sample" else _checked_record(site)
        value = site.obs if site.kind == "deterministic" else parts.value_types(site.dist)
        leaves, tree = jax.tree.flatten(value)
        if site.name in notes.current().relaxed:
            leaves = [jax.ShapeDtypeStruct(x.shape, jnp.result_type(float)) for x in leaves]
        operands, fields = stacking.flatten(
            (site.dist, site.obs, site.mask, site.substitute, site._needed, site.scale)
        )
        spec = SiteSpec(
            name=site.name,
            kind=site.kind,
            observed=site.kind == "sample" and site.obs is not None,
            is_partial=site._needed is not None,
            fields=fields,
            sample_shape=site._sample_shape,
            tree=tree,
            leaves=tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves),
            source=site.source,
        )
        return jax.tree.unflatten(tree, bind_site(spec, operands))

    def _draw(self, part: parts.Part, key: jax.Array) -> PyTree:
        """Draws from one of the site's distributions, and casts the draw to its declared type."""
        try:
            draw = samplers.sample(part, key)
        except (NotImplementedError, ImportError) as error:
            raise ModelError(
                f"site {self.name!r} cannot be simulated: its distribution is improper, or has "
                f"no sampler. {error}".strip(),
                self.source,
                "Give it a proper prior, or a value with pp.substitute.",
            ) from error
        wanted = parts.value_type(part)
        if isinstance(wanted, jax.ShapeDtypeStruct) and jnp.shape(draw) != wanted.shape:
            raise shapes.stale_shape_error(part, f"site {self.name!r}", self.source)
        return jax.tree.map(lambda x, like: jnp.asarray(x).astype(like.dtype), draw, wanted)


# Given a site, its key and the value passed for it, returns the site's value and any result.
Handler = Callable[[Site, Key, PyTree], tuple[PyTree, PyTree]]


def rebuild(spec: SiteSpec, operands: Sequence[Any]) -> Site:
    """Returns the `Site` that an equation with this spec and these operands stands for."""
    dist, obs, mask, substitute, needed, scale = stacking.unflatten(spec.fields, operands)
    fields = (dist, obs, mask, substitute, spec.sample_shape, needed, scale)
    return Site(spec.name, spec.kind, spec.source, *fields)


def scaled(site: Site, log_prob: jax.Array) -> jax.Array:
    """Multiplies a log density by the site's `scale`, if it has one."""
    return log_prob if site.scale is None else site.scale * log_prob


def activity(site: Site) -> jax.Array:
    """Returns flags for the site's draws that count, given that its branch is taken."""
    return jnp.array(True) if site._needed is None else site._needed


def score(site: Site, value: PyTree, *, trusted: bool) -> jax.Array:
    """Returns `Site.log_prob` of a random choice. The support of a `trusted` value is untested."""
    if site._needed is not None and not is_masked(value):
        needed = jnp.expand_dims(site._needed, tuple(range(site._needed.ndim, jnp.ndim(value))))
        value = Masked(value, jnp.broadcast_to(needed, jnp.shape(value)))
    leaves, tree = parts.split(site.dist)

    def of_part(part: parts.Part, part_value: PyTree) -> jax.Array:
        term = scoring.score(part, part_value, trusted=trusted)
        if term.shape != parts.batch_shape(part):
            raise ModelError(
                f"the log density of site {site.name!r} has shape {term.shape}, but its "
                f"distribution has batch_shape {parts.batch_shape(part)}.",
                site.source,
                "Score a value of the site's own shape, and build the distribution beside "
                "pp.sample, not outside the vmap or scan that holds it.",
            )
        return term

    def of_draws(part: parts.Part, part_value: PyTree) -> jax.Array:
        term = of_part(part, part_value)
        return term.sum(range(len(site._sample_shape), term.ndim))

    if jax.tree_util.treedef_is_leaf(tree):
        return scaled(site, of_part(leaves[0], value))
    return scaled(site, sum_alike(of_draws, list(zip(leaves, tree.flatten_up_to(value)))))


def _checked_choice(site: Site) -> Site:
    """Checks a random choice, and returns it with its distribution fitted to any observation.

    The mask is applied to the observation, and an observed site loses any substituted value.
    """
    name, source, mask = site.name, site.source, site.mask
    shapes.check_distribution(site.dist, name, source)
    for part in parts.split(site.dist)[0]:
        images.require_known_density(part, name, source)
    if site.obs is None:
        return site
    tree = jax.tree.structure(parts.value_types(site.dist))
    obs = jax.tree.unflatten(tree, shapes.as_value(site.obs, tree, name, source))
    fit = functools.partial(shapes.fit_to_observation, name=name, source=source)
    dist = parts.map_parts(fit, site.dist, obs)
    if mask is not None:
        obs = parts.map_parts(lambda d, x: shapes.apply_mask(d, x, mask, name, source), dist, obs)
    for part, value in parts.paired(dist, obs):
        scoring.refuse_partial_events(part, value, name, source)
    shape = _grown_sample_shape(site, dist)
    return dataclasses.replace(site, dist=dist, obs=obs, substitute=None, _sample_shape=shape)


def _grown_sample_shape(site: Site, enlarged: PyTree) -> Shape:
    """Returns the site's sample shape, once an observation has `enlarged` its distribution.

    Axes that the observation adds to every part count as further draws of the whole tree.
    """
    before, after = (map(parts.batch_shape, parts.split(d)[0]) for d in (site.dist, enlarged))
    added = len(site._sample_shape)
    shared = {new[: len(new) - len(old) + added] for old, new in zip(before, after)}
    return shared.pop() if len(shared) == 1 else ()


def _checked_record(site: Site) -> Site:
    """Checks a factor or a deterministic site, and returns it with arrays as its value."""
    what = f"the value of {site.kind} {site.name!r}"
    require_finite(site.obs, what, site.source)
    leaves, tree = jax.tree.flatten(site.obs, is_leaf=is_masked)
    arrays = [as_array(leaf, what, site.source) for leaf in leaves]
    if any(map(is_masked, arrays)):
        remedy = "Only an observation can have a mask."
        raise ModelError(f"{what} is a masked array.", site.source, remedy)
    obs = jax.tree.unflatten(tree, arrays)
    scale = site.scale if site.kind == "factor" else None
    return Site(site.name, site.kind, site.source, obs=obs, scale=scale)
