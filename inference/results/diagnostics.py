"""Warnings about a set of draws, each with its remedy."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from ..runtime.arrays import read
from . import divergences
from .summary import Summary

# The limits that Vehtari et al. (2021) recommend. Stricter ones would warn about sound runs, and
# looser ones would pass estimates that cannot be trusted.
_MAX_R_HAT = 1.01
_MIN_ESS = 400
# With this effective sample size, the R-hat of four chains reaches 1.01 once in a hundred runs.
# Above it, a high R-hat is no reason to prolong a run.
_AMPLE_ESS = 1000
# The least ESS that is assumed of half a chain, in allowing for chance in R-hat. Chains that
# disagree have a low ESS, which must not excuse them. It equals `_MIN_ESS` over the eight halves of
# four chains.
_LEAST_OF_A_HALF = 50
# Rounding of this size, in the energy or in standard deviations, biases the draws noticeably. It is
# a round choice: a lower one would send harmless runs to float64.
_MAX_ROUNDING = 0.1
# The latest draws, from which a latent's spread is estimated. A rough figure is enough.
_ENOUGH_DRAWS = 100


class Ends(NamedTuple):
    """The state in which the chains stopped, and the number of superchains that they form, or 0."""

    is_started: jax.Array
    position: jax.Array
    log_density: jax.Array
    scales: jax.Array
    num_superchains: int


class Settings(NamedTuple):
    """The facts about how a run was made that its warnings depend on.

    `of_kernel(stats, latents, places)` gives the warnings about its transitions, where `places`
    describe the values of the latents at which any divergences gather.
    """

    latents: tuple[str, ...]
    is_transported: bool
    of_kernel: Callable[[dict[str, Any], dict[str, Any], list[str]], Iterable[str]]


def warnings_about(
    summary: Summary, stats: dict[str, Any], samples: dict[str, Any], ends: Ends, settings: Settings
) -> Iterator[str]:
    """Yields every warning about a run: of its transitions, its mixing and its rounding."""
    if not np.all(ends.is_started):
        yield (
            "The chains did not run, and their draws are NaN: no point of finite density was "
            "found, or resume was given other data. Run it outside jit and vmap to see why."
        )
        return
    yield from about_transitions(stats, samples, settings)
    yield from about_mixing(summary, stats["step_size"].shape[-2:], ends.num_superchains)
    moved = [samples.get(name) for name in settings.latents] if settings.is_transported else []
    yield from _about_rounding(ends, jax.tree.leaves(moved), stats["step_size"].ndim - 1)


def about_mixing(summary: Summary, shape: tuple[int, ...], num_superchains: int) -> Iterator[str]:
    """Yields the warnings about R-hat and the ESS, for draws whose `shape` is (chain, draw).

    The limit on R-hat is raised by what chance alone would give one of so many quantities.
    """
    num_chains, length = shape
    if num_superchains:
        # Even independent draws leave the means of small superchains apart.
        allowance = max(4, _by_chance(num_superchains, len(summary)))
        excess: Any = allowance * num_superchains / (num_chains * length)
        yield from _about_agreement(summary, "r_hat_nested", (_MAX_R_HAT**2 + excess) ** 0.5)
    else:
        ess = np.minimum(summary.column("ess_bulk"), summary.column("ess_tail"))
        excess = _by_chance(2 * num_chains, len(summary)) / np.fmax(
            ess / (2 * num_chains), _LEAST_OF_A_HALF
        )
        yield from _about_agreement(summary, "r_hat", np.fmax(_MAX_R_HAT, (1 + excess) ** 0.5))
    yield from _about_sample_size(summary)


def would_mix_within(factor: float, summary: Summary, stats: dict[str, Any]) -> bool:
    """Returns whether the chains have not mixed, but would if they were `factor` times as long.

    A longer run cures no divergence. Nor is it needed for a quantity with a high effective sample
    size, whose R-hat passes the limit only by chance.
    """
    bulk = summary.column("ess_bulk")
    least = np.fmin.reduce(np.fmin(bulk, summary.column("ess_tail")), initial=np.inf)
    disagrees = (summary.column("r_hat") >= _MAX_R_HAT) & (bulk < _AMPLE_ESS)
    is_short = least < _MIN_ESS or disagrees.any()
    return bool(is_short and factor * least >= _MIN_ESS and not np.any(stats["diverging"]))


def about_transitions(
    stats: dict[str, Any], samples: dict[str, Any], settings: Settings
) -> Iterable[str]:
    """Returns the kernel's own warnings, after telling it where any divergences gather."""
    latents = {name: samples[name] for name in settings.latents if name in samples}
    flags = np.asarray(stats.get("diverging", False), bool)
    return settings.of_kernel(
        stats, latents, divergences.places(latents, flags) if flags.any() else []
    )


def _by_chance(num_means: int, num_quantities: int) -> float:
    """Returns a bound on the variance of `num_means` means, as a multiple of its expectation.

    The chance that any of the quantities exceeds the bound is at most 1 in `num_quantities`.
    """
    level = 1 / max(num_quantities**2, 2)
    return special.chdtri(num_means - 1, level) / (num_means - 1)


def _about_agreement(summary: Summary, column: str, limits: Any) -> Iterator[str]:
    """Yields a warning if the R-hat in `column` reaches its limit for any quantity."""
    labels, r_hat = list(summary), summary.column(column)
    if (high := r_hat >= limits).any():
        worst = np.where(high, r_hat, 0).argmax()
        name = "R-hat" if column == "r_hat" else "Nested R-hat"
        yield (
            f"{name} is {r_hat[worst]:.3f} for {labels[worst]}, and higher than chance allows for "
            f"{high.sum()} of {len(labels)} quantities: the chains disagree. Run longer "
            "(num_warmup, num_samples). If it stays high, look for several modes."
        )


def _about_sample_size(summary: Summary) -> Iterator[str]:
    labels, bulk, tail = list(summary), summary.column("ess_bulk"), summary.column("ess_tail")
    ess = np.minimum(bulk, tail)
    if (low := ess < _MIN_ESS).any():
        worst = np.nanargmin(ess)
        yield (
            f"The effective sample size is {ess[worst]:.0f} for {labels[worst]}, and under "
            f"{_MIN_ESS} for {low.sum()} of {len(labels)} quantities. Raise num_samples, or go on "
            "with inference.resume."
        )
    if (unknown := np.isnan(ess)).any():
        yield (
            f"Convergence cannot be judged for {labels[unknown.argmax()]}: it has draws that are "
            "not finite, or too few in some chain. Check how it is computed, or raise num_samples."
        )


def _about_rounding(ends: Ends, transported: list, axis: int) -> Iterator[str]:
    """Yields a warning if a precision below float64 rounds the energy or a latent too coarsely.

    `transported` has draws along `axis`, of latents whose rounding the positions do not show.
    """
    position, log_density, scales = read((ends.position, ends.log_density, ends.scales))
    if position.dtype == np.float64:
        return
    in_energy = np.spacing(np.abs(log_density)).max()
    in_position = (np.spacing(np.abs(position)) / scales).max()
    for draws in map(np.asarray, transported):
        latest = np.moveaxis(draws, axis, 0)[-_ENOUGH_DRAWS:]
        spread = np.where(np.ptp(latest, 0) > 0, latest.std(0, float), np.inf)
        in_position = max(in_position, (np.spacing(np.abs(latest[-1])) / spread).max(initial=0))
    if max(in_energy, in_position) < _MAX_ROUNDING:
        return
    seen = (
        f"the log density, of size {np.abs(log_density).max():.2g}, to steps of {in_energy:.2g}"
        if in_energy > in_position
        else f"a latent to steps of {in_position:.2g} standard deviations"
    )
    yield (
        f"{position.dtype} rounds {seen}, which spoils the energy. Call "
        'jax.config.update("jax_enable_x64", True) first, or centre and scale the data.'
    )
