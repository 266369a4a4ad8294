"""Draws one particle's latents, from the model or from a proposal, and weighs them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import constraints

import probprim as pp

from . import prior


@jax.custom_jvp
def slope_of(x: jax.Array) -> jax.Array:
    """Zero, with the derivative of x. Unless that is taken, x is never computed."""
    return jnp.zeros_like(x)


slope_of.defjvp(lambda primals, tangents: (slope_of(*primals), tangents[0]))


def propose(
    model: Callable, proposal: Callable | None, key: jax.Array, has_gradient: bool
) -> tuple[pp.Trace, Any, jax.Array]:
    """Returns the model's trace, the proposal's output, and the log weight."""
    if proposal is None:
        run, score = _drawn(model, {}, key, has_gradient)
        return run, None, prior.log_likelihood(run) + score
    guess, guess_score = _drawn(proposal, {}, key, has_gradient)
    run, score = _drawn(model, guess.values, key, has_gradient)
    log_weight = prior.log_likelihood(run) + score + guess_score
    for name in guess.values:
        log_weight += run.log_probs[name].sum() - guess.log_probs[name].sum()
        # A proposal that takes another branch than the model has no weight that would be right.
        if (is_active := run.active[name]).shape == guess.active[name].shape:
            log_weight = jnp.where((is_active == guess.active[name]).all(), log_weight, jnp.nan)
    return run, guess.output, log_weight


def _drawn(
    model: Callable, given: dict, key: jax.Array, has_gradient: bool
) -> tuple[pp.Trace, Any]:
    """Also returns the score of the draws, through which their distribution enters a gradient.

    They are held, but for a continuous one whose support may move, which the score would miss.
    """
    run = pp.trace(pp.substitute(model, given) if given else model)(key)
    if not has_gradient:
        return run, 0.0
    sites = pp.graph(model)().sites
    held = [x for x in run.values if x not in given and not _may_move(sites[x].support)]
    values = given | {name: jax.lax.stop_gradient(run.values[name]) for name in held}
    run = pp.trace(pp.substitute(model, values))(key)
    return run, slope_of(sum((run.log_probs[name].sum() for name in held), jnp.zeros(())))


def _may_move(support: Any) -> bool:
    each = jax.tree.leaves(support, is_leaf=lambda x: isinstance(x, constraints.Constraint))
    return any(constraints.is_dependent(one) and not one.is_discrete for one in each)
