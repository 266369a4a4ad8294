"""Summarises the draws of a fit, with the diagnostics of their chains."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probprim._util.labels import Labels
from probprim._util.quantities import (
    ELEMENTS_AT_ONCE,
    Interval,
    Quantity,
    describe,
    describe_active,
    in_batches,
    quantities,
    stacked,
)
from probprim._util.summary import Summary

from ..runtime import executors, machine
from ..runtime.arrays import namespace, read
from . import convergence

_DIAGNOSTICS = ("mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat")
_USUAL_INTERVAL = Interval()
COLUMNS = (*_USUAL_INTERVAL.columns, *_DIAGNOSTICS)
# An accelerator takes batches of this many numbers, if there are enough draws to fill one. It is a
# round choice, 32 MiB in float32. A much smaller summary would not repay its compilation, and a
# much larger batch would take more of the device's memory.
_ELEMENTS_ON_A_DEVICE = 2**23


def summarize(
    samples: dict[str, Any],
    active: dict[str, Any],
    num_run_axes: int,
    *,
    labels: Labels = Labels(),
    interval: Interval = _USUAL_INTERVAL,
    brief: bool = False,
    num_superchains: int = 0,
    independent: bool = False,
    most_rows: int | None = None,
) -> Summary:
    """Returns a row for each scalar of `samples`, which are shaped (runs..., chain, draw, ...).

    Args:
        active: By site, flags for the draws in which the site's branch was taken. Only those draws
            are summarised. A site without flags is active in every draw.
        num_run_axes: The number of axes before the chains, which `vmap` added.
        brief: Whether to give only ESS and R-hat, which are taken as perfect where they are plainly
            fine.
        num_superchains: If this is not 0, the table also has the nested R-hat.
        independent: Whether the draws come from no chain, and so get no diagnostics.
        most_rows: If this is given, only so many of the first rows are computed.
    """
    rows = list(itertools.islice(quantities(samples, active, num_run_axes, labels), most_rows))
    checks: tuple[str, ...] = _DIAGNOSTICS[-3:] if brief else _DIAGNOSTICS
    checks = () if independent else checks + ("r_hat_nested",) * bool(num_superchains)
    described = None if brief else interval
    names = (described.columns if described else ()) + checks

    def part(batch: list[Quantity]) -> np.ndarray:
        draws, active = stacked(batch)
        with np.errstate(all="ignore"):
            if brief:
                return _brief_table(draws, active, checks, num_superchains)
            table = describe_active(draws, active, interval)
            if not checks:
                return table
            return np.concatenate([table, _of_active_draws(draws, active, checks, num_superchains)])

    def part_on_device(batch: list[Quantity]) -> np.ndarray:
        if not all(map(_is_ordinary, batch)):
            return part(batch)
        # The last batch is filled up, so that all have one shape.
        draws = np.array([batch[i % len(batch)].draws for i in range(len(batches[0]))])
        table = executors.current().call(_on_device, (described, checks, num_superchains), draws)
        return read(table)[:, : len(batch)].astype(float)

    is_large = sum(row.draws.size for row in rows) >= _ELEMENTS_ON_A_DEVICE
    is_on_device = is_large and not machine.is_cpu()
    batches = in_batches(rows, _ELEMENTS_ON_A_DEVICE if is_on_device else ELEMENTS_AT_ONCE)
    parts = list(map(part_on_device, batches)) if is_on_device else _on_cores(part, batches)
    return Summary.of(rows, names, parts)


def _on_cores(fun: Callable, batches: list) -> list:
    return machine.on_all_cores(fun, batches) if len(batches) > 1 else list(map(fun, batches))


def _is_ordinary(row: Quantity) -> bool:
    """Returns whether all of a quantity's draws are active, and JAX's precision holds them."""
    is_held = np.can_cast(row.draws.dtype, jax.dtypes.canonicalize_dtype(float))
    return bool(row.active.all()) and is_held


def _on_device(
    interval: Interval | None, checks: tuple[str, ...], num_superchains: int, draws: Any
) -> Any:
    """Returns the table of a batch, shaped (column, quantity), as one program of JAX's."""
    draws = draws.astype(float)
    tables = [describe(draws.reshape(len(draws), -1), interval)] if interval else []
    tables += [_diagnostics(draws, checks, num_superchains)] if checks else []
    return jax.numpy.concatenate(tables)


def _brief_table(
    draws: np.ndarray, active: np.ndarray, names: tuple[str, ...], num_superchains: int
) -> np.ndarray:
    """Returns ESS and R-hat: infinity and 1 where a quantity is plainly mixed, else exact."""
    table = np.array([[np.inf if "ess" in name else 1.0] * len(draws) for name in names])
    is_unclear = ~(convergence.is_plainly_mixed(draws, num_superchains) & active.all((1, 2)))
    if is_unclear.any():
        table[:, is_unclear] = _of_active_draws(
            draws[is_unclear], active[is_unclear], names, num_superchains
        )
    return table


def _of_active_draws(
    draws: np.ndarray, active: np.ndarray, names: tuple[str, ...], num_superchains: int
) -> np.ndarray:
    """Returns the table of `_diagnostics`, from only the draws that are active."""
    table = _diagnostics(draws, names, num_superchains)
    for i in np.flatnonzero(~active.all((1, 2))):
        # Diagnostics need chains of one length, so each gives as many draws as the shortest has.
        chains = [chain[flags] for chain, flags in zip(draws[i], active[i])]
        even = np.array([chain[: min(map(len, chains))] for chain in chains])
        table[:, i] = _diagnostics(even[None], names, num_superchains)[:, 0]
    return table


def _diagnostics(chains: np.ndarray, names: tuple[str, ...], num_superchains: int) -> np.ndarray:
    """Returns the diagnostics in `names`, shaped (name, quantity), from NumPy's or JAX's arrays.

    A diagnostic is NaN if some draw is not finite, or if the chains are too short for it.
    """
    columns: dict[str, np.ndarray] = {}
    xp = namespace(chains)
    is_finite = xp.isfinite(chains).all((1, 2))
    if num_superchains and chains.size:
        columns["r_hat_nested"] = xp.where(
            is_finite, convergence.nested_r_hat(chains, num_superchains), np.nan
        )
        # Chains too short for an estimate are worth at least a draw each.
        columns["ess_bulk"] = columns["ess_tail"] = xp.where(is_finite, chains.shape[1], np.nan)
    if "r_hat" in names and chains.shape[2] >= convergence.MIN_DRAWS:
        r_hat, bulk_ess = convergence.r_hat_and_bulk_ess(chains)
        measures = {"r_hat": r_hat, "ess_bulk": bulk_ess, "ess_tail": convergence.tail_ess(chains)}
        if "mcse_mean" in names:
            measures["mcse_mean"] = convergence.mcse_mean(chains)
            measures["mcse_sd"] = convergence.mcse_sd(chains)
        columns |= {name: xp.where(is_finite, x, np.nan) for name, x in measures.items()}
    return xp.array([columns.get(name, xp.full(len(chains), np.nan)) for name in names])
