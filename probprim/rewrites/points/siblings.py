"""Scores a point, or a group of points, given the others that share its finite latents.

That density is the ratio of two sums over those latents, one with the point's term and one without.
All the ratios come from the forward-backward algorithm, run along the lanes of a `SlotSchedule`.
Arrays here have the joint values of the slots on their first axis, unless they are scanned over.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.site import Named
from ...core.staging import Program
from ..sums.elimination import log_sum_exp
from .reads import flat, flat_terms, with_entries
from .schedule import SlotSchedule


class Rounds(NamedTuple):
    """The order in which groups are left out. Each round leaves one group out of each component.

    Attributes:
        of_terms: The round in which each term of the schedule is left out, or -1 for none.
        groups: By round and step, the group that is left out of that step's component, or -1.
    """

    of_terms: np.ndarray
    groups: np.ndarray


def rounds_for(schedule: SlotSchedule, groups: np.ndarray) -> Rounds:
    """Returns the rounds, given the group of each term of the schedule, or -1 where it has none."""
    components = np.append(schedule.components, np.int64(-1))[schedule.steps]
    is_left_out = (groups >= 0) & (components >= 0)
    pairs, which = np.unique(
        np.stack([components, groups], 1)[is_left_out], axis=0, return_inverse=True
    )
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    of_terms = np.full(len(groups), -1, np.int32)
    of_terms[is_left_out] = ranks[which.ravel()]
    by_component = np.full((ranks.max(initial=0) + 1, schedule.components.max() + 2), -1, np.int32)
    by_component[ranks, pairs[:, 0]] = pairs[:, 1]
    return Rounds(of_terms, by_component[:, schedule.components])


def tabulated(program: Program, latents: Named, schedule: SlotSchedule) -> jax.Array:
    """Returns the terms of all the schedule's sites, at each joint value of the slots."""

    def at(joint: jax.Array | np.ndarray) -> jax.Array:
        tried = with_entries(program, schedule.latents, joint[schedule.slots] + schedule.starts)
        by_site = flat_terms(program, latents | tried, schedule.latents)
        return flat([by_site[name][0] for name in schedule.sites])

    every = np.array(list(itertools.product(*map(range, schedule.counts))), np.int32)
    terms = jax.vmap(at)(every)
    return jnp.where(jnp.isnan(terms), -jnp.inf, terms)  # An impossible value often leads to NaN.


def given_siblings(
    terms: jax.Array, schedule: SlotSchedule, held_out: Named
) -> dict[str, jax.Array]:
    """Returns the log density of each term given all the others that are not `held_out`."""
    hidden = [held_out.get(x, jnp.zeros(n, bool)) for x, n in zip(schedule.sites, schedule.sizes)]
    counted = jnp.where(flat(hidden), 0.0, terms)
    totals, others = _sums_by_step(counted, schedule)
    if len(schedule.new_slots) > 1:
        lanes = _by_position(totals, schedule)
        before = _messages(lanes, schedule.new_slots[1:], schedule.counts)
        after = _messages(lanes[::-1], schedule.new_slots[:0:-1], schedule.counts)[::-1]
        around = jnp.moveaxis(before + after, 0, 1).reshape(len(terms), -1)
        others += around.take(schedule.steps, 1, mode="clip")
    others -= lax.stop_gradient(others.max(0))
    ratios = log_sum_exp(others + terms) - log_sum_exp(others)
    ratios = jnp.where(schedule.steps < schedule.new_slots.size, ratios, terms[0])
    return dict(zip(schedule.sites, lax.split(ratios, schedule.sizes)))


def of_groups(
    terms: jax.Array, schedule: SlotSchedule, rounds: Rounds, num_groups: int
) -> jax.Array:
    """Returns the joint log density of each group's terms that read a latent, given all others."""

    def log_sums(terms: jax.Array) -> jax.Array:
        """Returns a number for each step. Over a component, they add up to the log of its sum."""
        lanes = _by_position(_add_by_step(terms, schedule), schedule)
        forward = lanes + _messages(lanes, schedule.new_slots[1:], schedule.counts)
        return log_sum_exp(jnp.moveaxis(forward, 0, 1)).ravel()

    def leave_out(ratios: jax.Array, one: tuple) -> tuple[jax.Array, None]:
        number, groups = one
        without = log_sums(jnp.where(rounds.of_terms == number, 0.0, terms))
        return ratios + jax.ops.segment_sum(whole - without, groups, num_groups), None

    whole, numbers = log_sums(terms), jnp.arange(len(rounds.groups))
    return lax.scan(leave_out, jnp.zeros(num_groups, terms.dtype), (numbers, rounds.groups))[0]


def _add_by_step(terms: jax.Array, schedule: SlotSchedule) -> jax.Array:
    """Returns the total of each step's terms, shaped (joint value, step)."""
    return jax.ops.segment_sum(terms.T, schedule.steps, schedule.new_slots.size).T


def _by_position(totals: jax.Array, schedule: SlotSchedule) -> jax.Array:
    """Returns the steps' totals shaped (position, joint value, lane)."""
    return jnp.moveaxis(totals.reshape(-1, *schedule.new_slots.shape), 1, 0)


def _sums_by_step(terms: jax.Array, schedule: SlotSchedule) -> tuple[jax.Array, jax.Array]:
    """Returns the total of each step's terms, and for each term the total of the others there.

    A term that is -inf or nearly so cannot be subtracted from the total again, so the lowest of
    each step is kept apart.
    """
    steps, count = schedule.steps, schedule.new_slots.size

    def least(x: jax.Array) -> jax.Array:
        return jax.ops.segment_min(x.T, steps, count).T

    def for_terms(x: jax.Array) -> jax.Array:
        return x.take(steps, 1, mode="clip")

    numbers, fixed = jnp.arange(len(steps)), lax.stop_gradient(terms)
    chosen = least(jnp.where(fixed == for_terms(least(fixed)), numbers, len(steps)))
    chosen = jnp.minimum(chosen, len(steps))  # A step with no terms got the largest integer.
    is_lowest = numbers == for_terms(chosen)
    lowest = jnp.take_along_axis(terms, chosen, 1, mode="fill", fill_value=0)
    rest = _add_by_step(jnp.where(is_lowest, 0.0, terms), schedule)
    exchange = for_terms(lowest) - jnp.where(terms == -jnp.inf, 0.0, terms)
    return rest + lowest, for_terms(rest) + jnp.where(is_lowest, 0.0, exchange)


def _messages(totals: jax.Array, new_slots: np.ndarray, counts: tuple[int, ...]) -> jax.Array:
    """Returns, for each position, the log weights that the positions before it give to the slots.

    `new_slots` has the slot that is summed over between each position and the next.
    """

    def advance(message: jax.Array, one: tuple) -> tuple[jax.Array, jax.Array]:
        total, slot = one
        joint = (message + total - log_sum_exp(message + total)).reshape(*counts, -1)
        each = [
            jnp.broadcast_to(
                jnp.expand_dims(log_sum_exp(jnp.moveaxis(joint, i, 0)), i), joint.shape
            )
            for i in range(len(counts))
        ]
        message = lax.select_n(jnp.broadcast_to(slot, joint.shape), *each).reshape(total.shape)
        return message, message

    first = jnp.zeros_like(totals[0])
    return jnp.concatenate([first[None], lax.scan(advance, first, (totals[:-1], new_slots))[1]])
