"""The log density of one part, with its support, its parameters' limits and masks applied."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .._util.errors import ModelError, describe_first
from ..data.masked import hide_where_false, is_masked, unmasked
from ..jaxpr.layout import PyTree
from . import parts, stable, supports
from .shapes import broadcasts_to
from .supports import event_axes, support_of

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
    """Returns one log density for each event. A `trusted` value is known to lie in the support.

    A value outside the support, or a parameter outside its limits, gives -inf. A missing event
    gives 0, and one that is partly missing gives NaN.
    """
    if not isinstance(part, dist.Distribution):
        return _score_users(part, value, trusted)
    value = jax.tree.map(jnp.asarray, value) if is_masked(value) else jnp.asarray(value)
    base, value = without_masks(part, value)
    if is_masked(value):
        whole, touched = value.present.all(event_axes(base)), value.present.any(event_axes(base))
        x = supports.replace_events(whole, value.data, support_of(base))
        log_prob = _score_plain(_without_gradient_where(~whole, base), x, trusted)
        log_prob = _hide(log_prob, whole, touched)
    else:
        log_prob = _score_plain(base, value, trusted)
    grouped = tuple(range(base.event_dim - part.event_dim, 0))
    return log_prob.sum(grouped) if grouped else log_prob


def without_masks(d: dist.Distribution, value: Any) -> tuple[dist.Distribution, Any]:
    """Returns the innermost distribution, and `value` with each `.mask()` around it applied."""
    while isinstance(d, parts.WRAPPERS):
        if isinstance(d, dist.MaskedDistribution):
            flags = jnp.expand_dims(d._mask, event_axes(d))
            value = hide_where_false(value, jnp.broadcast_to(flags, value.shape))
        d = d.base_dist
    return d, value


def partly_missing(d: dist.Distribution, present: Any) -> Any:
    """Returns whether each event of the unwrapped `d` has both present and missing entries."""
    return present.any(event_axes(d)) & ~present.all(event_axes(d))


PARTLY_MISSING = "has a multivariate draw that is only partly missing"
MASK_WHOLE = "Mask such a draw whole, or write the distribution of the coordinates that are seen."


def refuse_partial_events(part: parts.Part, value: PyTree, name: str, source: str) -> None:
    """Raises a `ModelError` if a multivariate event of `value` is only partly missing.

    A traced mask cannot be refused here. `check` names it, and the density is NaN.
    """
    is_known = is_masked(value) and isinstance(value.present, np.ndarray)
    if not (is_known and isinstance(part, dist.Distribution)):
        return
    if (is_bad := partly_missing(parts.unwrapped(part), value.present)).any():
        problem = f"site {name!r} {PARTLY_MISSING}: {describe_first(is_bad, value.present)}"
        raise ModelError(problem, source, MASK_WHOLE)


def valid_parameters(distribution: dist.Distribution) -> dict[str, jax.Array]:
    """Returns, by name, where each parameter that is cheap to test meets its constraint."""
    return {
        name: supports.contains(constraint, value)
        for name, (value, constraint) in parts.parameters(distribution).items()
        if isinstance(supports.elementwise(constraint), _CHEAP_TO_TEST)
    }


def has_classes(part: parts.Part) -> bool:
    """Returns whether the density may use its value as an index, which must then be an integer."""
    if not isinstance(part, dist.Distribution):
        return False
    d = parts.unwrapped(part)
    if isinstance(d, dist.MixtureGeneral):
        return all(map(has_classes, d.component_distributions))
    if isinstance(d, dist.MixtureSameFamily):
        return has_classes(d.component_distribution)
    is_stable = parts.replacement(stable.LOG_DENSITIES, d, "log_prob") is not None
    is_count = is_stable and not isinstance(d, dist.CategoricalProbs | dist.OrderedLogistic)
    return isinstance(support_of(d), constraints.integer_interval) and not is_count


def _hide(log_prob: jax.Array, whole: jax.Array, touched: jax.Array) -> jax.Array:
    """Returns `log_prob` for `whole` events, NaN for those only `touched`, and 0 for the rest."""
    # An event with only some coordinates missing would need a marginal density.
    return jnp.where(whole, log_prob, jnp.where(touched, jnp.nan, 0.0))


def _score_plain(d: dist.Distribution, x: jax.Array, trusted: bool) -> jax.Array:
    """Does what `score` does, for an unwrapped distribution and a value with no mask."""
    support = support_of(d)
    tests = list(valid_parameters(d).values())
    if not support.is_discrete:
        x = x.astype(jnp.result_type(x, float))
    if not (trusted or supports.is_whole_line(support)):
        x = x.astype(jnp.result_type(x, int))
        tests.append(supports.contains(support, x))
        x = supports.replace_events(tests[-1], x, support)
    if isinstance(support, constraints.integer_interval):
        # A count that is given as a float stays one, so that it keeps its derivative.
        is_real = jnp.issubdtype(x.dtype, jnp.floating) and not has_classes(d)
        x = x.astype(float if is_real else int)
    log_prob = jnp.asarray(stable.log_prob(d, x, score), jnp.result_type(x, float))
    if not trusted and isinstance(support, constraints.greater_than):
        # Where a formula breaks down at the very end of its support, the density there is 0.
        tests.append((x > support.lower_bound) | ~jnp.isnan(log_prob))
    if not tests:
        return log_prob
    # A test may have axes of its own, as that of a mixture's or a vector's parameters does.
    tests = [x if broadcasts_to(x.shape, log_prob.shape) else x.all() for x in tests]
    return jnp.where(functools.reduce(jnp.logical_and, tests), log_prob, -jnp.inf)


def _without_gradient_where(hidden: jax.Array, d: dist.Distribution) -> dist.Distribution:
    """Returns `d` with no gradient through the parameters of its `hidden` entries.

    That keeps a bad parameter of a hidden entry, such as a scale of 0, out of every gradient.
    """
    if d.event_shape:
        return d
    d = copy.copy(d)
    for name, (value, constraint) in parts.parameters(d).items():
        if not constraints.is_dependent(constraint) and constraint.event_dim == 0:
            vars(d)[name] = jnp.where(hidden, jax.lax.stop_gradient(value), value)
    return d


def _score_users(part: parts.Part, value: PyTree, trusted: bool) -> jax.Array:
    """Does what `score` does, for a user's own distribution, whose whole value is one event."""
    if isinstance(part, parts.Repeated):
        return part.vectorize(lambda one: _score_users(part.base, one, trusted))(value)
    masks = [leaf.present for leaf in jax.tree.leaves(value, is_leaf=is_masked) if is_masked(leaf)]
    whole = jnp.array([mask.all() for mask in masks]).all() if masks else True
    leaves, tree = jax.tree.flatten(unmasked(value))
    inside = jnp.array(True)
    for i, support in enumerate(parts.leaf_supports(part, jax.tree.unflatten(tree, leaves))):
        test: Any = True if trusted else supports.contains(support, leaves[i])
        if masks or not trusted:
            leaves[i] = supports.replace_events(test & whole, jnp.asarray(leaves[i]), support)
        inside &= jnp.all(test)
    log_prob = jnp.where(inside, jnp.sum(part.log_prob(jax.tree.unflatten(tree, leaves))), -jnp.inf)
    if not masks:
        return log_prob
    touched = jnp.array([len(masks) < len(leaves), *(mask.any() for mask in masks)]).any()
    return _hide(log_prob, jnp.asarray(whole), touched)
