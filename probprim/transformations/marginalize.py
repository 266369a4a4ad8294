"""`marginalize`: sum or integrate latents out, exactly."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from numpyro import distributions as dist

from ..analysis.missing import stage_whole
from ..core.branches import EveryBranch
from ..core.control_flow import Key, Named
from ..core.coordinates import Coordinates
from ..core.interpret import interpret
from ..core.language import deterministic
from ..core.records import Absorbed, Noise
from ..core.site import Site, scaled
from ..core.staging import Model, Program, compiled, require_model
from ..core.walker import unchanged
from ..distributions import parts, shapes
from ..jaxpr import layout
from ..jaxpr.layout import PyTree
from ..rewrites import plan
from ..rewrites.plan import Plan


def marginalize(model: Model, names: str | Sequence[str] | None = None) -> Model:
    """The model with these latents, by default the finite discrete ones, summed or integrated out.

    A continuous one must be conjugate: Normal with Normal children whose means are affine in it,
    Beta with Binomial children, or Gamma with Poisson children (Lai et al. 2023). The sites that
    depend on them become one factor. The latents stay as deterministic values, drawn jointly from
    their exact conditional, so traces, predictions and posteriors still hold them.

    >>> def model(y):
    ...     z = pp.sample("z", dist.Bernoulli(0.5), sample_shape=len(y))
    ...     pp.sample("y", dist.Normal(10.0 * z), obs=y)
    >>> run = pp.trace(pp.marginalize(model))(jax.random.key(0), [0.0, 10.0])
    >>> run.deterministic["z"].tolist(), round(float(run.log_density), 3)
    ([0, 1], -3.224)
    """
    require_model(model)
    chosen = None if names is None else [names] if isinstance(names, str) else list(names)

    def marginalized(*args: Any, **kwargs: Any) -> PyTree:
        return without(stage_whole(model, args, kwargs), chosen)

    return marginalized


def without(program: Program, names: Sequence[str] | None) -> PyTree:
    """Makes the sites of the marginal model."""
    program.sites.require_fixed_size()
    program.sites.check_names(dict.fromkeys(names or ()), "marginalize", ("latent",))
    chosen = plan.make(program, names)
    if not chosen.groups:
        return interpret(program, unchanged)(None, {})[0]
    values, idle = _make_the_rest(program, chosen)
    first = program.sites[chosen.names[0]].spec
    Site(
        f"{first.name}/marginal",
        "factor",
        first.source,
        obs=_log_marginal(program, chosen, values, idle),
    ).emit()
    noise = deterministic(f"{first.name}/noise", Noise(jnp.zeros(2, jnp.uint32)))
    return _record(program, chosen, values | _redraw(noise.words, program, chosen, values, idle))


def _make_the_rest(program: Program, chosen: Plan) -> tuple[Named, Named]:
    """The latents that stay, and the pseudo-priors of those whose branch is no longer known."""
    names, absorbed = chosen.names, chosen.absorbed

    def make(site: Site, key: Key, earlier: PyTree) -> tuple[PyTree, PyTree]:
        entry = program.sites[site.name]
        if earlier is not None:
            return earlier[0], earlier
        if site.name in names:  # No site that is made here depends on it.
            return entry.zeros(), None
        if entry.role != "latent":
            is_made = site.kind != "deterministic" and site.name not in absorbed
            return site.emit() if is_made else site.obs, None
        if site.name not in absorbed:
            value = site.emit()
            return value, (value, None)
        if any(map(parts.has_point_mass, parts.split(site.dist)[0])):
            Coordinates(site)  # It refuses.
        value = site.emit(dist=shapes.map_parts(_flat, site.dist))
        return value, (value, _pseudo_prior(site, value) if site.name in chosen.opened else None)

    found = EveryBranch(program, make, chosen.opened).run()
    values = {name: pair[0] for name, pair in found.items() if pair is not None}
    return values, {name: found[name][1] for name in chosen.opened}


def _flat(part: parts.Part) -> PyTree:
    if isinstance(part, dist.Distribution):
        return dist.ImproperUniform(parts.support(part), part.batch_shape, part.event_shape)
    types, tree = jax.tree.flatten(parts.value_type(part))
    found = zip(parts.leaf_supports(part, jax.tree.unflatten(tree, types)), types)
    return jax.tree.unflatten(tree, [dist.ImproperUniform(one, (), x.shape) for one, x in found])


def _pseudo_prior(site: Site, value: PyTree) -> jax.Array:
    """A point mass if it is discrete, and else a standard normal on its coordinates."""
    if all(one.is_discrete for one in parts.all_supports(site.dist)):
        pairs = zip(parts.all_supports(site.dist), jax.tree.leaves(value))
        is_there = jnp.array([(x == one.feasible_like(x)).all() for one, x in pairs]).all()
        return jnp.where(is_there, 0.0, -jnp.inf)
    coordinates = Coordinates(site)
    found = coordinates.unconstrain(value)
    return scaled(site, sum(norm.logpdf(x).sum() for x in found) - coordinates.constrain(found)[1])


@compiled
def _log_marginal(program: Program, chosen: Plan, values: Named, idle: Named) -> Any:
    return sum(
        group.log_marginal(program, _around(group, program, values), idle)
        for group in chosen.groups
    )


@compiled
def _redraw(words: jax.Array, program: Program, chosen: Plan, values: Named, idle: Named) -> Named:
    program, values, idle = jax.lax.stop_gradient((program, values, idle))
    keys = jax.random.split(
        jax.random.wrap_key_data(words, impl="threefry2x32"), len(chosen.groups)
    )
    each = (
        group.draw(key, program, _around(group, program, values), idle)
        for group, key in zip(chosen.groups, keys)
    )
    return functools.reduce(dict.__or__, each)


def _around(group: Any, program: Program, values: Named) -> Named:
    """With some value for the other groups' latents, which reach none of this one's sites."""
    others = (
        program.sites[x] for x in program.sites.names("latent") if x not in {*values, *group.names}
    )
    return values | {
        entry.spec.name: entry.spec.tree.unflatten(
            [jnp.ones(shape, x.dtype) for shape, x in zip(entry.shapes, entry.spec.leaves)]
        )
        for entry in others
    }


def _record(program: Program, chosen: Plan, values: Named) -> PyTree:
    names, absorbed, counts = chosen.names, chosen.absorbed, collections.Counter[str]()

    def record(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        if site.name in absorbed:
            counts[site.name] += 1
            label, fields = (
                Absorbed.name(site.name, counts[site.name]),
                layout.pack((site.dist, site.obs)),
            )
            Site(label, "deterministic", site.source, obs=Absorbed(fields)).emit()
        if site.kind == "deterministic" or site.name in names:
            return site.emit(kind="deterministic", obs=site.obs if value is None else value), None
        return site.obs if value is None else value, None

    return interpret(program, record)(None, values)[0]
