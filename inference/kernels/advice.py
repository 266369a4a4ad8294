"""The warnings about a kernel's transitions, with remedies that name the kernel's own options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .gibbs import acceptance_of_blocks
from .kernel import Kernel, diagnosed, recipe_of


def _share_of(stats: dict[str, Any], name: str) -> str | None:
    """Returns how many transitions raised a flag, in words, or None if none did."""
    flags = np.asarray(stats.get(name, False))
    return f"{flags.sum()} of {flags.size} transitions" if flags.any() else None


def _has_stuck_chains(acceptance: np.ndarray) -> bool:
    """Returns whether some chain never moved, given acceptance rates shaped (chain, draw).

    Among hundreds of chains, one may reject a few transitions in a row by chance. So with fewer
    than ten draws, over 1% of the chains must be stuck.
    """
    is_stuck = acceptance.max(-1) < 1e-6
    return is_stuck.mean() > (0.01 if acceptance.shape[-1] < 10 else 0)


@dataclass(frozen=True)
class Advice:
    """The run's options, so that a warning suggests only remedies that were not tried.

    `is_as_written` says that the user or the pilot chains turned down a transport.
    """

    kernel: Kernel
    is_as_written: bool

    def warnings(
        self, stats: dict[str, Any], latents: dict[str, Any], places: list[str]
    ) -> Iterator[str]:
        """Yields a warning for each kind of trouble in the transitions' `stats`.

        `places` describe where among the `latents` any divergences gather.
        """
        if diverged := _share_of(stats, "diverging"):
            where = f"They gather where {' and '.join(places)}. " if places else ""
            yield (
                f"{diverged} diverged, so the draws may miss part of the posterior. {where}"
                f"Try {self._untried(stats, latents, bool(places))}."
            )
        if saturated := _share_of(stats, "reached_max_treedepth"):
            deeper = f"max_tree_depth={np.asarray(stats.get('tree_depth', 10)).max() + 2}"
            yield (
                f"{saturated} reached the maximum tree depth, so the chains move slowly. Check "
                "that the posterior is proper, then try a longer warm-up, or "
                f"{self._call_with('a higher max_tree_depth', deeper, latents)}."
            )
        if _has_stuck_chains(np.asarray(stats.get("acceptance_rate", [[1.0]]))):
            yield "A chain never moved. Try a longer warm-up, or another init=."
        yield from diagnosed(self.kernel, stats)

    def _untried(self, stats: dict[str, Any], latents: dict[str, Any], has_places: bool) -> str:
        """Returns the remedies for divergences that the run has not tried, in words."""
        of_blocks = acceptance_of_blocks(self.kernel)
        tried = of_blocks or self.kernel.target_acceptance
        if "swap_rate" in stats:  # A ladder tunes a step size for each rung, and ignores the run's.
            return "a kernel with a higher target_acceptance"
        if "acceptance_rate" not in stats or tried is None:
            return "a smaller step_size"
        remedies = ['reparameterize="always"'] if self.is_as_written else []
        if of_blocks:  # No transport is made while discrete latents are in the chain.
            remedies = ["pp.noncenter(model)"]
        higher = [rate for rate in (0.95, 0.99) if rate > tried]
        if higher:
            option = f"target_acceptance={higher[0]}"
            remedies.append(self._call_with("smaller steps", option, latents))
        elif stats["step_size"].dtype != np.float64:
            remedies.append("jax_enable_x64")
        prior = "a prior that keeps away from there" if has_places else "priors with lighter tails"
        return ", or ".join([*remedies, prior])

    def _call_with(self, aim: str, option: str, latents: dict[str, Any]) -> str:
        """Returns the advice to give the kernel an option, with the call that does so."""
        if acceptance_of_blocks(self.kernel):
            names = (str(x) for x, y in latents.items() if jax.tree.leaves(y)[0].dtype.kind == "f")
            kernel = f"inference.gibbs({{{tuple(names)!r}: inference.nuts({option})}})"
        elif recipe := recipe_of(self.kernel):
            kernel = f"inference.{recipe['name']}({option})"
        else:
            return f"{aim}, as with {option} in the kernel"
        return f"{aim}, as with inference.mcmc(model, {kernel})"
