"""Orders the entries of finite latents, so that a sum over all of them holds only a few at a time.

Entries that some term ties together form a component, such as one animal's states over time. The
components lie end to end in lanes, which are summed side by side, with one entry at each step. An
entry holds a slot from its own step until the last at which a term reads it, as a variable holds a
register. No term reads two entries of one slot, so one run of the model for each joint value of the
slots shows every value that any term can take.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ...core.staging import Program
from .reads import Reads, places

# The most joint values of the slots. The model runs once for each, at every draw. It is a round
# choice: a higher limit costs time and memory, and a lower one leaves more latents as they were
# drawn.
MOST_JOINT_VALUES = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SlotSchedule:
    """How to sum over some latents. A step's number is its place in `new_slots.ravel()`.

    Attributes:
        latents: The names of the latents that are summed over.
        sites: The sites that have a term which reads those latents.
        sizes: The number of terms of each of those sites.
        counts: The number of values of each slot.
        starts: The lowest value of each entry.
        slots: The slot of each entry.
        new_slots: By position and lane, the slot that passes to a new entry there.
        components: The component of each step, or -1 past the end of a lane.
        steps: For each term of the `sites`, the step by which it has all its entries. For a term
            that reads none, it is the number of steps.
    """

    latents: tuple[str, ...] = field(metadata={"static": True})
    sites: tuple[str, ...] = field(metadata={"static": True})
    sizes: tuple[int, ...] = field(metadata={"static": True})
    counts: tuple[int, ...] = field(metadata={"static": True})
    starts: np.ndarray
    slots: np.ndarray
    new_slots: np.ndarray
    components: np.ndarray
    steps: np.ndarray


class SlotPlan(NamedTuple):
    """A schedule, if any latent is summed, and the latents that are too entangled to be."""

    schedule: SlotSchedule | None
    entangled: tuple[str, ...] = ()


class _TooWide(Exception):
    """The slots would have too many joint values while they hold these entries."""

    def __init__(self, entries: np.ndarray):
        self.entries = entries


def plan_sums(program: Program, ranges: Mapping[str, tuple[range, ...]]) -> SlotPlan:
    """Plans the sum over as many as possible of the finite latents in `ranges`.

    `ranges` has, by name, the range of values of each array of a latent. Three kinds are left out:
    a latent that decides whether another exists, one that all the points read alike, as they do a
    parameter, and one that is tied to too many others. The points are the terms of the observed
    sites and the factors. Only the third kind is reported as `entangled`.

    Which entries each term reads is found by turns. A probe shows the lowest and the highest entry
    of each slot that a term reads, and the slots are then dealt again to keep those apart. When the
    probes show nothing new, no term reads a second entry in any slot.
    """
    if not ranges:
        return SlotPlan(None)
    reads, sites = Reads(program, list(ranges)), program.sites
    leaves = [pair for name in ranges for pair in zip(ranges[name], sites[name].shapes)]
    starts, counts = np.repeat(
        [(one.start, len(one)) for one, _ in leaves], [math.prod(x) for _, x in leaves], 0
    ).T
    points = places(reads.terms, sites.names("observed", "factor"))
    names, entangled = list(ranges), []
    is_summed = np.ones(reads.num_entries, bool)

    def leave_out(name: str) -> None:
        names.remove(name)
        is_summed[places(reads.entries, [name])] = False

    while (entry := reads.deciding_entry(is_summed)) is not None:
        leave_out(reads.owner_of(entry))
    found = None
    while is_summed.any():
        entries = np.flatnonzero(is_summed)
        found = _probed(reads, np.where(is_summed, 0, -1)) if found is None else found
        known = found[:, entries]
        if shared := _read_by_all(program, reads, known[points], entries):
            leave_out(shared)
            found = None
            continue
        try:
            slot_counts, slots, new_slots, components, steps = _arranged(known, counts[entries])
        except _TooWide as error:
            owners = list(map(reads.owner_of, entries[error.entries]))
            weights = np.log(counts[entries[error.entries]])
            entangled.append(max(owners, key=lambda x: weights[np.equal(owners, x)].sum()))
            leave_out(entangled[-1])
            found = None
            continue
        every_slot = np.full(reads.num_entries, -1)
        every_slot[entries] = slots
        more = found + _probed(reads, every_slot)
        if more.nnz == found.nnz:
            is_reading = np.diff(known.indptr) > 0
            reading = tuple(x for x, span in reads.terms.items() if is_reading[_cut(span)].any())
            steps = steps[places(reads.terms, reading)]
            arrays = (starts[entries], slots, new_slots, components, steps)
            sizes = tuple(len(reads.terms[name]) for name in reading)
            schedule = SlotSchedule(
                tuple(names), reading, sizes, slot_counts, *(x.astype(np.int32) for x in arrays)
            )
            return SlotPlan(schedule, tuple(entangled))
        found = more
    return SlotPlan(None, tuple(entangled))


def _cut(span: range) -> slice:
    return slice(span.start, span.stop)


def _probed(reads: Reads, slots: np.ndarray) -> sparse.csr_array:
    """Returns flags, by term and entry, for each term's first and last read in each slot."""
    found = sparse.csr_array((reads.num_terms, reads.num_entries), dtype=bool)
    for slot in range(slots.max(initial=-1) + 1):
        for entries in reads.extremes(np.where(slots == slot, np.arange(len(slots)), -1)):
            terms = np.flatnonzero(entries >= 0)
            found += sparse.csr_array((entries[terms] >= 0, (terms, entries[terms])), found.shape)
    return found


def _read_by_all(
    program: Program, reads: Reads, known: sparse.csr_array, entries: np.ndarray
) -> str | None:
    """Returns a latent of which one entry is read by every point that reads any of the entries."""
    num_readers = np.count_nonzero(np.diff(known.indptr))
    is_common = np.bincount(known.indices, minlength=len(entries)) == num_readers
    for name in map(reads.owner_of, entries[is_common] if num_readers else ()):
        if num_readers > 1 or program.sites[name].shapes == [()]:
            return name
    return None


def _arranged(known: sparse.csr_array, counts: np.ndarray) -> tuple:
    """Returns the `counts`, `slots`, `new_slots`, `components` and `steps` of a schedule.

    `known` flags the entries that each term reads, and `counts` has each entry's number of values.
    """
    ties = sparse.csr_matrix(known.T @ known)
    components = csgraph.connected_components(ties, directed=False)[1]
    # A breadth-first order follows a chain, and takes a hub before the entries that hang on it.
    order = csgraph.reverse_cuthill_mckee(ties, symmetric_mode=True)[::-1]
    order = order[np.argsort(components[order], kind="stable")]
    sizes = np.bincount(components)
    lane_of_component = np.unique((np.cumsum(sizes) - sizes) // sizes.max(), return_inverse=True)[1]
    lanes, positions = lane_of_component[components], np.empty_like(order)
    positions[order] = np.arange(len(order)) - np.searchsorted(lanes[order], lanes[order])
    grid = np.full((positions.max() + 1, lanes.max() + 1), -1)
    grid[positions, lanes] = np.arange(len(order))

    terms, entries = known.nonzero()
    steps, last_read = np.full(known.shape[0], -1), positions.copy()
    np.maximum.at(steps, terms, (positions.astype(int) * grid.shape[1] + lanes)[entries])
    np.maximum.at(last_read, entries, steps[terms] // grid.shape[1])
    slot_counts, slots = _dealt_slots(grid, last_read, counts)
    new_slots = np.where(grid < 0, 0, slots[grid])
    step_components = np.where(grid < 0, -1, components[grid]).ravel()
    return slot_counts, slots, new_slots, step_components, np.where(steps < 0, grid.size, steps)


def _dealt_slots(
    grid: np.ndarray, last_read: np.ndarray, counts: np.ndarray
) -> tuple[tuple[int, ...], np.ndarray]:
    """Gives each entry the first free slot of its lane that has as many values as the entry.

    `grid` has the entry at each position and lane, or -1. `last_read` has the last position at
    which each entry is read. Returns the number of values of each slot, and the slot of each entry.
    """
    slot_counts: list[int] = []
    slots, holders = np.empty_like(counts), np.zeros((grid.shape[1], 0), int)
    for position, row in enumerate(grid):
        lanes = np.flatnonzero(row >= 0)
        entries = row[lanes]
        while True:
            is_held = (holders[lanes] >= 0) & (last_read[holders[lanes]] >= position)
            is_free = ~is_held & (counts[entries, None] == np.array(slot_counts, int))
            if is_free.any(1).all():
                break
            i = is_free.any(1).argmin()
            slot_counts.append(int(counts[entries[i]]))
            if math.prod(slot_counts) > MOST_JOINT_VALUES:
                raise _TooWide(np.append(holders[lanes[i], is_held[i]], entries[i]))
            holders = np.pad(holders, [(0, 0), (0, 1)], constant_values=-1)
        slots[entries] = is_free.argmax(1)
        holders[lanes, slots[entries]] = entries
    return tuple(slot_counts), slots
