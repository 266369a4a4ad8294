"""Gathers the columns, the side tables and the axes of sites that must share their labels.

Each finding of `LabelFlow` is a link, such as that between a column and the axis that it indexes,
or between a side table and an axis that it meets. A group is a connected set of links. Its members
are the places of columns among the data, and the `Origin`s of axes.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._util.labels import Label, Labels, Row
from ..core.staging import Program
from ..data import notes
from ..data.columns import Coded
from ..data.indexes import Index
from .by_label import paths_of
from .label_columns import keyed_objects, labelling_side
from .label_flow import Indexing, LabelFlow, Origin, preferred
from .side_tables import Side, Sources, chosen, read_by_position


class SiteAxis(NamedTuple):
    """An axis, counted from the end, of the array at `path` in a site that has this `role`."""

    path: str
    axis: int
    size: int
    role: str


@dataclass(frozen=True)
class LabelGroup:
    """The columns, axes of sites and side tables that share one row of labels.

    The keys of `columns` are their places among the data.
    """

    columns: dict[int, Coded]
    indexings: list[Indexing]
    axes: list[SiteAxis]
    sides: dict[Origin, Side]
    site_origins: frozenset[Origin]

    @property
    def has_latent(self) -> bool:
        return any(one.role == "latent" for one in self.axes)

    @property
    def name(self) -> str | None:
        """Returns the name of the first column, or else of the first side table's index."""
        names = [x.name for x in self.columns.values()]
        names += [x.index.name for x in self.sides.values()]
        return names[0]

    def row_in(self, labels: Labels) -> Row | None:
        """Returns a record's labels for one of the group's axes, or else one of its columns."""
        return _row_in(labels, self.axes, self.columns.values())


def _row_in(labels: Labels, axes: list[SiteAxis], columns: Iterable[Coded]) -> Row | None:
    rows, named = {one[:2]: one.labels for one in labels.axes}, dict(labels.columns)
    by_site = (rows.get(one[:2]) for one in axes)
    by_column = (named.get(column.name or "") for column in columns)
    return next(filter(None, (*by_site, *by_column)), None)


def used_labels(columns: Iterable[Coded]) -> set[Label]:
    """Returns the labels that some row has. Categories may include others."""
    used: set[Label] = set()
    for column in columns:
        counts = np.bincount(column.codes.ravel(), minlength=len(column.labels))
        used.update(itertools.compress(column.labels, counts))
    return used


def joined(links: Iterable[set[Hashable]]) -> list[set[Hashable]]:
    """Returns the unions of the sets that overlap, directly or through others."""
    groups: list[set[Hashable]] = []
    for link in links:
        union = link.union(*(group for group in groups if not group.isdisjoint(link)))
        groups = [group for group in groups if group.isdisjoint(link)] + [union]
    return groups


def watched_indexes(
    sources: Sources, columns: Mapping[int, Coded]
) -> dict[int, list[Index]] | None:
    """Returns the indexes that could label an axis or be mispaired, by the place of their array.

    The result is None if no object has such an index, so that the jaxpr need not be searched.
    """
    by_length = collections.defaultdict(list)
    for _, indexes in sources.objects:
        for index in indexes:
            by_length[len(index.entries)].append(index)
    mixed = {n for n, (first, *rest) in by_length.items() if not all(map(first.equals, rest))}

    def matters(index: Index) -> bool:
        if len(index.entries) in mixed or index.kind == "text":
            return True
        return bool(columns) and index.kind != "positions"

    chosen_objects = [(x, indexes) for x, indexes in sources.objects if any(map(matters, indexes))]
    texts = [x for _, indexes in chosen_objects for x in indexes if x.kind == "text"]
    labelled: list[Coded | Index] = [*columns.values(), *texts]
    labels = {label for x in labelled for label in x.labels} if notes.current().rows else set()
    chosen_objects += keyed_objects(labels, {x.name for x in labelled})
    watched: dict[int, list[Index]] = collections.defaultdict(list)
    for value, indexes in chosen_objects:
        for slot in sources.slots_of(value):
            watched[slot] += indexes
    return dict(watched) if chosen_objects else None


def groups_of(
    program: Program,
    flow: LabelFlow,
    columns: dict[int, Coded],
    sources: Sources,
    watched: Mapping[int, list[Index]],
) -> tuple[list[LabelGroup], list[tuple[list[Side], list[Side]]]]:
    """Returns the groups, and the pairs of labelled axes that meet without both being in a group.

    The pairs are for `alignment.require_aligned` to check. Each half of a pair has a `Side` for
    every object that has the numbers of that axis's array. `columns` and `watched` are keyed by
    place among the data, and `watched` is what `watched_indexes` returns.
    """
    every = _candidates(program, flow, watched)
    # An object's own index is tried first. An axis that no such index labels is `keyed` if a column
    # of the table that its rows came from might label it instead.
    candidates = {x: plain for x in every if (plain := [y for y in every[x] if not y.index.key])}
    links: list[set[Hashable]] = [{slot, (x.name or slot, x.labels)} for slot, x in columns.items()]
    links += [{one.column, *one.origins} for one in flow.indexings]
    links += [set(origins) for origins in flow.contracted]
    indexed = [members for members in joined(links) if not members.isdisjoint(columns)]
    labelling = {}
    for origin, sides in candidates.items():
        met = [x for x in indexed if origin in x or not x.isdisjoint(flow.meetings[origin])]
        used = used_labels(x for slot, x in columns.items() if any(slot in one for one in met))
        kept = [side for side in sides if _is_side_table(side, used, sources)]
        if kept:
            labelling[origin] = kept
    keyed = {
        origin: by_key
        for origin, sides in every.items()
        if origin not in labelling and (by_key := [x for x in sides if x.index.key])
    }
    reach = joined(links + _links(flow, [*labelling, *keyed], indexed)) if keyed else []
    for members in (x for x in reach if not x.isdisjoint(keyed)):
        labelling |= _by_columns(flow, members, keyed, labelling, columns, sources)
    links += _links(flow, list(labelling), indexed)
    groups = []
    for members in joined(links):
        own = {origin: x for origin, x in labelling.items() if origin in members}
        if own or not members.isdisjoint(columns):
            groups += _group(program, flow, members, columns, own)
    grouped = {origin for group in groups for origin in group.sides}
    pairs = {
        frozenset((origin, other))
        for origin in candidates
        for other in flow.meetings[origin] & candidates.keys()
        if other != origin and not {origin, other} <= grouped
    }
    order = {origin: place for place, origin in enumerate(candidates)}
    in_order = sorted(sorted(map(order.__getitem__, pair)) for pair in pairs)
    each = list(candidates.values())
    return groups, [(each[i], each[j]) for i, j in in_order]


def _links(
    flow: LabelFlow, origins: list[Origin], indexed: list[set[Hashable]]
) -> list[set[Hashable]]:
    """Links each of these axes of the data with the others, the sites and the indexed axes."""
    linkable = set(origins).union(*indexed)
    return [{x, *(y for y in flow.meetings[x] if y.is_of_site or y in linkable)} for x in origins]


def _by_columns(
    flow: LabelFlow,
    members: set[Hashable],
    keyed: dict[Origin, list[Side]],
    labelling: dict[Origin, list[Side]],
    columns: dict[int, Coded],
    sources: Sources,
) -> dict[Origin, list[Side]]:
    """Returns the members whose table has a column with the labels of the other members.

    Each comes with the `Side` of that column, in a list of one.
    """
    own = [column for slot, column in columns.items() if slot in members]
    indexes = [sides[-1].index for origin, sides in labelling.items() if origin in members]
    used = used_labels(own)
    in_order = [x for column in own for x in column.labels if x in used]
    wanted = list(dict.fromkeys(in_order or (indexes[0].labels if indexes else ())))
    names = {x.name for x in own} | {x.name for x in indexes}
    found = {}
    for origin in (x for x in keyed if x in members):
        if side := labelling_side(keyed[origin], wanted, names, sources):
            found[origin] = [side]
        elif not flow.by_position.isdisjoint({origin, *flow.meetings[origin]}):
            _require_order_of_chains(flow, keyed[origin], columns, sources)
    return found


def _require_order_of_chains(
    flow: LabelFlow, sides: list[Side], columns: dict[int, Coded], sources: Sources
) -> None:
    """Refuses a table whose rows are in another order than the labels along a running sum.

    The running sum stands between the table's rows and the column that indexes the sum, so the two
    are in different groups, and the rows would be read by position.
    """
    for one in (x for x in flow.indexings if not x.every_origin.isdisjoint(flow.ordered)):
        column = columns[one.column]
        side = labelling_side(sides, column.labels, {column.name}, sources)
        if side and len(side.index.labels) == one.length:
            labels = set(column.labels)
            shared = tuple(x for x in side.index.labels if x in labels)
            if len(shared) == len(labels) and shared != column.labels:
                raise read_by_position(side, column.labels)


def _candidates(
    program: Program, flow: LabelFlow, watched: Mapping[int, list[Index]]
) -> dict[Origin, list[Side]]:
    """Returns, for each axis of the data, the indexes of the objects that have its numbers."""
    candidates = {}
    for origin in flow.meetings:
        if origin in flow.stacked:
            candidates[origin] = [Side(Index("the table", -1, flow.stacked[origin], True), None)]
            continue
        atom, axis = origin.place  # type: ignore[misc]
        slot = program.code.slots[atom]  # type: ignore[has-type]
        position = axis - program.data[slot].ndim  # type: ignore[has-type]
        sides = [Side(index, slot) for index in watched[slot] if index.axis == position]
        if sides:
            candidates[origin] = sides
    return candidates


def _is_side_table(side: Side, used: set[Label], sources: Sources) -> bool:
    """Returns whether an index labels its axis, along which columns have the labels in `used`."""
    index = side.index
    if not index.names(used) or not (used or index.is_unique):
        return False
    # Constant numbers, such as zeros, are too common to show which object they came from.
    is_covering = bool(used) and used <= set(index.labels)
    is_telling = index.is_of_columns or side.slot is None or sources.varies(side.slot, index.axis)
    return is_telling or is_covering


def _group(
    program: Program,
    flow: LabelFlow,
    members: set[Hashable],
    columns: dict[int, Coded],
    sides: dict[Origin, list[Side]],
) -> list[LabelGroup]:
    """Returns the group of these members in a list, which is empty if they need no labels."""
    own = {slot: column for slot, column in columns.items() if slot in members}
    indexings = [one for one in flow.indexings if one.column in own]
    axes = _site_axes(program, flow, members)
    if not own:
        has_draws = any(one.role == "latent" for one in axes)
        is_needed = has_draws or _row_in(program.facts.labels, axes, ()) is not None
    else:
        is_text = next(iter(own.values())).values is None
        is_needed = bool(indexings) or (is_text and not flow.as_numbers.keys().isdisjoint(own))
    if not is_needed:
        return []
    expected = used_labels(own.values()) if sides else set()
    expected = expected or set(_row_in(notes.current().known, axes, ()) or ())  # type: ignore[arg-type]
    site_origins = frozenset(x for x in members if isinstance(x, Origin) and x.is_of_site)
    one_each = {origin: chosen(x, expected) for origin, x in sides.items()}
    return [LabelGroup(own, indexings, axes, one_each, site_origins)]


def _site_axes(program: Program, flow: LabelFlow, members: set[Hashable]) -> list[SiteAxis]:
    """Returns the axes of sites that have an origin among these members."""
    axes = []
    for (name, leaf, axis), origins in flow.site_axes.items():
        entry = program.sites[name]
        # A value that is recorded straight from the data has no other origin than its own site.
        is_member = not members.isdisjoint(
            origins if entry.role == "deterministic" else preferred(origins)
        )
        if is_member and entry.role != "hidden" and len(entry.shapes[leaf]) >= -axis:
            axes.append(SiteAxis(paths_of(entry)[leaf], axis, entry.shapes[leaf][axis], entry.role))
    return axes
