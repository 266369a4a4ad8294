"""`Posterior`: the result of MCMC."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import jax

from probprim import InferenceWarning, ModelError

from .chain import Chain
from .diagnostics import doubts
from .plan import Plan
from .summary import Summary, summarize


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that `resume` needs, besides the model and its data."""

    chains: Chain
    plan: Plan = field(metadata={"static": True})
    latents: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    site_order: tuple[str, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from MCMC. Each array is shaped (chain, draw, ...).

    Attributes:
        samples: The latents and deterministic values, by name.
        stats: What the kernel reported, under ArviZ's names, and the step size.
        active: By name, whether the site's branch was taken. Where it was not, the draw is zero.
        num_gradients: The gradients that this call used, in all chains, warm-up included.
        state: What `resume` continues from.
    """

    samples: dict[str, Any]
    stats: dict[str, jax.Array]
    active: dict[str, jax.Array]
    num_gradients: jax.Array
    state: State

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.stats["step_size"].shape))
        return f"Posterior({shape} draws of {', '.join(_in_program_order(self))})"

    def summary(self) -> Summary:
        """A table of means, quantiles and diagnostics, over the draws that were active.

        It raises an `InferenceWarning` for each reason to doubt them. After `vmap`, each run has
        its own rows.
        """
        return review(self, brief=False, stacklevel=3)


def review(posterior: Posterior, *, brief: bool, stacklevel: int) -> Summary:
    if isinstance(posterior.num_gradients, jax.core.Tracer):
        raise ModelError(
            "summary() was called inside jit or vmap.", None, "Return the posterior, then call it."
        )
    num_run_axes = posterior.stats["step_size"].ndim - 2
    groups = posterior.state.plan.num_superchains
    samples = _in_program_order(posterior)
    summary = summarize(
        samples, posterior.active, num_run_axes, brief=brief, num_superchains=groups
    )
    for doubt in doubts(summary, posterior.stats, posterior.state.chains, groups):
        warnings.warn(doubt, InferenceWarning, stacklevel=stacklevel)
    return summary


def _in_program_order(posterior: Posterior) -> dict[str, Any]:
    samples = posterior.samples
    return {name: samples[name] for name in posterior.state.site_order if name in samples}
