"""Runs a guide inside the program of an objective, and scores its draws.

The *score* is the derivative of log q at a fixed point, and its mean is zero. Taking it out of a
gradient is "sticking the landing" (Roeder et al. 2017), which leaves no noise once the guide is
exact. It is found as the whole derivative of log q, less the part that passes through the draws,
and so needs no access to the guide's parameters.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

import probprim as pp
from probprim._util.declared import AUXILIARY
from probprim._util.gradients import differential, has_pathwise_gradient

Named = dict[str, Any]


class GuideRun(NamedTuple):
    """One run of a guide. Each dict is by site, and no term is summed.

    Attributes:
        draws: What was drawn: a value, or what that was transformed from.
        log_q: The log densities of the values.
        of_draws: The log densities of the draws.
        scales: The weight of each site that is scaled, as in a minibatch.
    """

    values: Named
    draws: Named
    log_q: Named
    of_draws: Named
    scales: Named

    @property
    def latents(self) -> Named:
        """The values that are the model's."""
        return {name: x for name, x in self.values.items() if AUXILIARY not in name}


def parts_of(site: pp.Site) -> list[Any]:
    """Returns the distributions of a site, which may have a pytree of them."""
    return jax.tree.leaves(site.dist, is_leaf=lambda node: hasattr(node, "log_prob"))


def unwrapped(d: Any) -> Any:
    """Returns a distribution without any `expand` or `to_event` around it."""
    wrappers = dist.ExpandedDistribution | dist.Independent
    return unwrapped(d.base_dist) if isinstance(d, wrappers) else d


def is_point_mass(site: pp.Site) -> bool:
    return any(isinstance(unwrapped(part), dist.Delta) for part in parts_of(site))


def _as_transformed(site: pp.Site) -> tuple[list, Any]:
    """Returns the transforms of a site's distribution, and their base in its full shape."""
    d = unwrapped(site.dist)
    is_transformed = isinstance(d, dist.TransformedDistribution) and has_pathwise_gradient(d)
    if not is_transformed or site.substitute is not None:
        return [], site.dist
    shape = site.dist.shape()
    for transform in reversed(d.transforms):
        shape = transform.inverse_shape(shape)
    return d.transforms, d.base_dist.expand(shape[: len(shape) - d.base_dist.event_dim])


def run(
    guide: Callable,
    draws: Named | None = None,
    *,
    key: jax.Array | None = None,
    skipped: Collection[str] = (),
) -> GuideRun:
    """Runs a frozen guide, with any `draws` that are given.

    The others are made with the `key` or, if there is none, as sites of the surrounding program.
    The `skipped` sites are left out, so no other may depend on them.
    """
    has_key = key is not None

    def visit(site: pp.Site, key: Any, drawn: Any) -> tuple[Any, Any]:
        if site.kind == "deterministic" or site.name in skipped:
            return site.sample(key), None
        transforms, base = _as_transformed(site)
        own = dataclasses.replace(site, dist=base)
        if drawn is None or is_point_mass(site):
            drawn = own.sample(key) if has_key or is_point_mass(site) else own.emit()
        # A draw is scored as it is made, since a saturated transform cannot be inverted.
        of_draws = own.log_prob(drawn)
        value, log_q = drawn, [of_draws]
        for transform in transforms:
            before, value = value, transform(value)
            log_det = transform.log_abs_det_jacobian(before, value)
            log_q.append(-log_det * (1.0 if site.scale is None else site.scale))
        return value, (value, drawn, log_q, of_draws, site.scale)

    results = pp.interpret(guide, visit)(key if has_key else jax.random.key(0), draws)[1]
    made = {str(name): x for name, x in results.items() if x is not None}
    return GuideRun(
        *({name: x[i] for name, x in made.items() if x[i] is not None} for i in range(5))
    )


def total(tree: Any) -> jax.Array:
    """Returns the sum of all the numbers in a pytree."""
    return sum((x.sum() for x in jax.tree.leaves(tree)), jnp.zeros(()))


def real_draws(draws: Named) -> tuple[list[jax.Array], Callable[[list], Named]]:
    """Returns the arrays of floats among the draws, and a function that puts others in for them."""
    leaves, tree = jax.tree.flatten(draws)
    places = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]

    def replaced(arrays: list) -> Named:
        new = dict(zip(places, arrays))
        return jax.tree.unflatten(tree, [new.get(i, x) for i, x in enumerate(leaves)])

    return [leaves[i] for i in places], replaced


def score(
    guide: Callable, made: GuideRun, names: Collection[str], skipped: Collection[str] = ()
) -> jax.Array:
    """Returns zero, with the score of the named sites for its derivative."""
    names = [name for name in names if name in made.of_draws]
    arrays, replaced = real_draws(made.draws)

    def log_q(arrays: list) -> jax.Array:
        again = run(guide, replaced(arrays), skipped=skipped)
        return total([again.of_draws[name] for name in names])

    slopes = jax.grad(log_q)(arrays) if arrays and names else []
    whole = [differential(jnp.ones(()), made.of_draws[name]) for name in names]
    return total(whole) - total(list(map(differential, slopes, arrays)))


def has_point_masses(guide: Callable) -> bool:
    """Returns whether any site of a frozen guide has a `Delta` distribution."""
    found = []

    def note(site: pp.Site, key: Any, _: Any) -> tuple[Any, None]:
        found.append(site.kind == "sample" and is_point_mass(site))
        return site.sample(key), None

    jax.eval_shape(lambda: pp.interpret(guide, note)(jax.random.key(0), {})[1])
    return any(found)


def log_prob_at_a_fixed_point(guide: Callable) -> jax.Array:
    """Returns a number that depends on the guide, and on no random generator."""

    def visit(site: pp.Site, key: Any, _: Any) -> tuple[Any, jax.Array]:
        value = site.obs if site.dist is None else site.dist.support.feasible_like(site.sample(key))
        value = site.sample(key) if site.kind == "sample" and is_point_mass(site) else value
        return value, site.log_prob(value).sum()

    return total(pp.interpret(guide, visit, summed=True)(jax.random.key(0), {})[1])
