"""Warnings about a set of draws, each with its remedy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from ..runtime.arrays import read
from . import divergences
from .summary import Summary

_MAX_R_HAT = 1.01
_MIN_ESS = 400
# With this effective sample size, the R-hat of four chains reaches 1.01 once in a hundred runs.
_AMPLE_ESS = 1000
# Chains that disagree have a low ESS, which must not excuse them.
_LEAST_OF_A_HALF = 50
# Rounding of this size, in the energy or in standard deviations, biases the draws noticeably.
_MAX_ROUNDING = 0.1
_ENOUGH_DRAWS = 100


class Ends(NamedTuple):
    """Where the chains stopped, and how many superchains they form, or 0."""

    is_started: jax.Array
    position: jax.Array
    log_density: jax.Array
    scales: jax.Array
    num_superchains: int


class Settings(NamedTuple):
    """What a run has tried. It `is_as_written` if the user or pilots turned down a transport.

    `kernel` is the name of the function that made the kernel, if that is one of the library's.
    """

    latents: tuple[str, ...]
    target_acceptance: float | None
    is_as_written: bool
    is_transported: bool
    kernel: str | None = None


def warnings_about(
    summary: Summary, stats: dict[str, Any], samples: dict[str, Any], ends: Ends, settings: Settings
) -> Iterator[str]:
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
    num_chains, length = shape
    if count := num_superchains:
        # Even independent draws leave the means of small superchains apart.
        excess = max(4, _by_chance(count, len(summary))) * count / (num_chains * length)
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
) -> Iterator[str]:
    def share(name: str) -> str | None:
        flags = np.asarray(stats.get(name, False))
        return f"{flags.sum()} of {flags.size} transitions" if flags.any() else None

    latents = {name: samples[name] for name in settings.latents if name in samples}
    if diverged := share("diverging"):
        places = divergences.places(latents, np.asarray(stats["diverging"], bool))
        yield (
            f"{diverged} diverged, so the draws may miss part of the posterior. "
            + f"They gather where {' and '.join(places)}. " * bool(places)
            + f"Try {_untried(stats, latents, settings, bool(places))}."
        )
    if saturated := share("reached_max_treedepth"):
        deeper = f"max_tree_depth={np.max(stats.get('tree_depth', 10)) + 2}"
        yield (
            f"{saturated} reached the maximum tree depth, so the chains move slowly. Check that "
            "the posterior is proper, then try a longer warm-up, or "
            f"{_call_with('a higher max_tree_depth', deeper, latents, settings)}."
        )
    if irreversible := share("irreversible"):
        yield (
            f"{irreversible} proposed a move that does not lead back, and were rejected. Make the "
            "involution its own inverse, with as many active continuous entries after as before, "
            "and return each latent whose branch it changes."
        )
    if "round_trips" in stats and not np.asarray(stats["round_trips"]).any(-1).all():
        yield (
            "In some chain no state made a round trip from the prior to the posterior, so the "
            "modes' weights and the evidence may be wrong. Raise num_temperatures, or num_samples."
        )
    if "acceptance_rate" in stats and (np.asarray(stats["acceptance_rate"]).max(-1) < 1e-6).any():
        yield "A chain never moved. Try a longer warm-up, or another init=."


def _untried(
    stats: dict[str, Any], latents: dict[str, Any], settings: Settings, has_places: bool
) -> str:
    if "swap_rate" in stats:  # A ladder tunes a step size for each rung, and ignores the run's.
        return "a kernel with a higher target_acceptance"
    if "acceptance_rate" not in stats or settings.target_acceptance is None:
        return "a smaller step_size"
    remedies = ['reparameterize="always"'] * settings.is_as_written
    if settings.kernel == "gibbs":  # No transport is made while discrete latents are in the chain.
        remedies = ["pp.noncenter(model)"]
    higher = [rate for rate in (0.95, 0.99) if rate > settings.target_acceptance]
    remedies += [
        _call_with("smaller steps", f"target_acceptance={rate}", latents, settings)
        for rate in higher[:1]
    ]
    remedies += ["jax_enable_x64"] * (not higher and stats["step_size"].dtype != np.float64)
    prior = "a prior that keeps away from there" if has_places else "priors with lighter tails"
    return ", or ".join([*remedies, prior])


def _call_with(aim: str, option: str, latents: dict[str, Any], settings: Settings) -> str:
    """Returns the advice to give the kernel an option, with the call that does so."""
    if settings.kernel is None:
        return f"{aim}, as with {option} in the kernel"
    kernel = f"inference.{settings.kernel}({option})"
    if settings.kernel == "gibbs":
        names = tuple(str(x) for x, y in latents.items() if jax.tree.leaves(y)[0].dtype.kind == "f")
        kernel = f"inference.gibbs({{{names!r}: inference.nuts({option})}})"
    return f"{aim}, as with inference.mcmc(model, {kernel})"


def _by_chance(num_means: int, num_quantities: int) -> float:
    """How many times its expectation the variance of some means can be, in one of many quantities.

    All stay under that but with a chance of 1 in `num_quantities`.
    """
    level = 1 / max(num_quantities**2, 2)
    return special.chdtri(num_means - 1, level) / (num_means - 1)


def _about_agreement(summary: Summary, column: str, limits: Any) -> Iterator[str]:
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


def _about_rounding(ends: Ends, moved: list, axis: int) -> Iterator[str]:
    """`moved` has draws along `axis`, of latents whose rounding the positions do not show."""
    position, log_density, scales = read((ends.position, ends.log_density, ends.scales))
    in_energy = np.spacing(np.abs(log_density)).max()
    in_position = (np.spacing(np.abs(position)) / scales).max()
    for draws in map(np.asarray, moved if position.dtype != np.float64 else ()):
        latest = np.moveaxis(draws, axis, 0)[-_ENOUGH_DRAWS:]
        spread = np.where(np.ptp(latest, 0) > 0, latest.std(0, float), np.inf)
        in_position = max(in_position, (np.spacing(np.abs(latest[-1])) / spread).max(initial=0))
    if position.dtype == np.float64 or max(in_energy, in_position) < _MAX_ROUNDING:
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
