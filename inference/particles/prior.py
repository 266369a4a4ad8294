"""Exact draws from the prior, on which the particle methods and the tests of samplers rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import probprim as pp


def drawable(model: Callable, who: str) -> Callable:
    """Returns a model that is like `model`, but refuses a prior that it cannot draw from exactly.

    Values from `substitute` are dropped, so a simulation draws from the prior that it scores. `who`
    names the caller in the error.
    """

    def vet(site: pp.Site, key: Any, value: Any) -> tuple[Any, None]:
        if site.kind != "sample" or site.obs is not None:
            return site.emit(), None
        if not _is_proper(site):
            raise pp.ModelError(
                f"{who} needs a proper prior, but that of site {site.name!r} is improper, masked, "
                "scaled or has no sampler.",
                site.source,
                "Give it a proper prior.",
            )
        return site.emit(substitute=None), None

    run = pp.interpret(model, vet)
    return lambda *args, **kwargs: run(None, {}, *args, **kwargs)[0]


def _is_proper(site: pp.Site) -> bool:
    """Returns whether a latent has a sampler, and is not improper, masked or scaled."""
    for part in jax.tree.leaves(site.dist, is_leaf=lambda x: isinstance(x, dist.Distribution)):
        while part is not None:
            if isinstance(part, dist.MaskedDistribution | dist.ImproperUniform):
                return False
            part = getattr(part, "base_dist", None)
    try:
        jax.eval_shape(lambda: site.sample(jax.random.key(0)))
    except pp.ModelError as error:
        if error.__cause__ is None:  # It is another fault, and has a better message.
            raise
        return False
    return site.scale is None


def log_likelihood(run: pp.Trace) -> jax.Array:
    """Returns the total log density of a trace's observations and factors."""
    terms = [x.sum() for name, x in run.log_probs.items() if name not in run.values]
    return sum(terms, jnp.zeros(()))
