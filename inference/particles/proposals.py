"""Draws one particle's latents, from the model or from a proposal, and weighs them.

The weight is the likelihood, times the ratio of the model's density to the proposal's for each
latent that was proposed. For a gradient, most draws are held fixed and their log density joins the
log weight with a value of zero, which is the score-function estimator.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

import probprim as pp
from probprim._util.surrogates import with_value

from . import prior


def slope_of(x: jax.Array) -> jax.Array:
    """Returns zero, with the derivatives of x. Unless one is taken, x is never computed."""
    return with_value(x, jnp.zeros_like(x))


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


def require_fitting(model: Callable, proposal: Callable, check: bool) -> None:
    """Refuses a proposal that draws a site which is no latent, or misses part of a support."""
    wanted = pp.graph(model)().sites
    for name, own in pp.graph(proposal)().sites.items():
        if not _is_latent(own):
            continue
        if name not in wanted or not _is_latent(wanted[name]):
            problem = f"the proposal draws {name!r}, which is no latent of the model."
            raise pp.ModelError(problem, own.source, "Use the model's names.")
        for given, needed in zip(_supports(own.support), _supports(wanted[name].support)):
            if given.is_discrete != needed.is_discrete or (check and _falls_short(given, needed)):
                raise pp.ModelError(
                    f"the proposal for {name!r} has the support {given}, and the model {needed}.",
                    own.source,
                    "Propose every value that the model can draw. If the likelihood is zero at "
                    "the others, pass check=False.",
                )


def is_discrete_latent(site: Any) -> bool:
    return _is_latent(site) and any(x.is_discrete for x in _supports(site.support))


def _is_latent(site: Any) -> bool:
    return site.kind == "sample" and not site.observed


def _supports(tree: Any) -> list[constraints.Constraint]:
    """Returns the constraint on one entry of each array in a site's tree of supports."""
    each = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, constraints.Constraint))
    return [getattr(one, "base_constraint", one) for one in each]


def _falls_short(given: Any, needed: Any) -> bool:
    """Returns whether the support `given` is known to lack some values of `needed`."""
    if constraints.is_dependent(given) or constraints.is_dependent(needed):
        return needed is constraints.real  # A support that has parameters has an end.
    (low, high), (least, most) = (
        (getattr(x, "lower_bound", -np.inf), getattr(x, "upper_bound", np.inf))
        for x in (given, needed)
    )
    return low > least or high < most


def _drawn(
    model: Callable, given: dict, key: jax.Array, has_gradient: bool
) -> tuple[pp.Trace, Any]:
    """Returns a trace with the `given` values, and the score of the other draws.

    The score is zero, with the derivatives through which the draws' distribution enters a gradient.
    The draws are held fixed, except for a continuous one whose support may move, which the score
    would miss.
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
    """Returns whether a continuous support has parameters, so that its ends may move."""
    return any(constraints.is_dependent(one) and not one.is_discrete for one in _supports(support))
