"""The log density of one part, with its support, its parameters' limits and masks applied."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..core.data import is_masked, unmasked
from ..core.layout import PyTree
from . import parts, supports

# Matrix parameters are not tested: a bad one fails its own factorisation, and gives NaN.
_CHEAP_TO_TEST = (
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
    constraints.integer_greater_than,
    type(constraints.simplex),
    type(constraints.ordered_vector),
)


def score(part: parts.Part, value: PyTree, *, trusted: bool = False) -> jax.Array:
    """One log density for each event. A `trusted` value is known to lie in the support."""
    if not isinstance(part, dist.Distribution):
        return _score_users(part, value, trusted)
    present = value.present if is_masked(value) else None
    return _score(part, jnp.asarray(unmasked(value)), present, trusted)


def valid_parameters(distribution: dist.Distribution) -> dict[str, jax.Array]:
    return {
        name: supports.contains(constraint, value)
        for name, (value, constraint) in parts.parameters(distribution).items()
        if isinstance(supports.elementwise(constraint), _CHEAP_TO_TEST)
    }


def _score(d: dist.Distribution, x: jax.Array, present: Any, trusted: bool) -> jax.Array:
    """`present` is None, or says for each element of `x` whether it counts."""
    event_axes = tuple(range(-d.event_dim, 0))
    if isinstance(d, dist.ExpandedDistribution):
        return _score(d.base_dist, x, present, trusted)
    if isinstance(d, dist.Independent):
        grouped = tuple(range(-d.reinterpreted_batch_ndims, 0))
        return _score(d.base_dist, x, present, trusted).sum(grouped)
    if isinstance(d, dist.MaskedDistribution):
        shown = jnp.broadcast_to(jnp.expand_dims(d._mask, event_axes), x.shape)
        return _score(d.base_dist, x, shown if present is None else shown & present, trusted)
    if present is None:
        return _score_plain(d, x, trusted)

    whole, touched = present.all(event_axes), present.any(event_axes)
    x = supports.replace_events(whole, x, parts.support(d))
    log_prob = _score_plain(_without_gradient_where(~whole, d), x, trusted)
    return _hide(log_prob, whole, touched)


def _hide(log_prob: jax.Array, whole: jax.Array, touched: jax.Array) -> jax.Array:
    # An event with only some coordinates missing would need a marginal density.
    return jnp.where(whole, log_prob, jnp.where(touched, jnp.nan, 0.0))


def _score_plain(d: dist.Distribution, x: jax.Array, trusted: bool) -> jax.Array:
    support = parts.support(d)
    tests = list(valid_parameters(d).values())
    if not support.is_discrete:
        x = x.astype(jnp.result_type(x, float))
    if not (trusted or supports.is_whole_line(support)):
        x = x.astype(jnp.result_type(x, int))
        tests.append(supports.contains(support, x))
        x = supports.replace_events(tests[-1], x, support)
    if isinstance(support, constraints.integer_interval):
        x = x.astype(int)  # Classes are used as indices.
    log_prob = d.log_prob(x)
    if not tests:
        return log_prob
    # A test may have axes of its own, as that of a mixture's or a vector's parameters does.
    tests = [test if _fits(test, log_prob) else test.all() for test in tests]
    return jnp.where(functools.reduce(jnp.logical_and, tests), log_prob, -jnp.inf)


def _fits(test: jax.Array, log_prob: jax.Array) -> bool:
    sizes = zip(test.shape[::-1], jnp.shape(log_prob)[::-1])
    return test.ndim <= jnp.ndim(log_prob) and all(a in (1, b) for a, b in sizes)


def _without_gradient_where(hidden: jax.Array, d: dist.Distribution) -> dist.Distribution:
    """Keeps a bad parameter of a hidden entry, such as a scale of 0, out of every gradient."""
    if d.event_shape:
        return d
    d = copy.copy(d)
    for name, (value, constraint) in parts.parameters(d).items():
        if not constraints.is_dependent(constraint) and constraint.event_dim == 0:
            vars(d)[name] = jnp.where(hidden, jax.lax.stop_gradient(value), value)
    return d


def _score_users(part: parts.Part, value: PyTree, trusted: bool) -> jax.Array:
    if isinstance(part, parts.Repeated):
        return part.vectorize(lambda one: _score_users(part.base, one, trusted))(value)
    masks = [leaf.present for leaf in jax.tree.leaves(value, is_leaf=is_masked) if is_masked(leaf)]
    whole = jnp.array([mask.all() for mask in masks]).all() if masks else True
    leaves, tree = jax.tree.flatten(unmasked(value))
    inside = jnp.array(True)
    for i, support in enumerate(parts.leaf_supports(part, tree.unflatten(leaves))):
        test = True if trusted else supports.contains(support, leaves[i])
        if masks or not trusted:
            leaves[i] = supports.replace_events(test & whole, jnp.asarray(leaves[i]), support)
        inside &= jnp.all(test)
    log_prob = jnp.where(inside, jnp.sum(part.log_prob(tree.unflatten(leaves))), -jnp.inf)
    if not masks:
        return log_prob
    touched = jnp.array([len(masks) < len(leaves), *(mask.any() for mask in masks)]).any()
    return _hide(log_prob, jnp.asarray(whole), touched)
