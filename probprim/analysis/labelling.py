"""Gives each axis that has labels one row of them, and codes or orders the data by that row.

The model is staged with each column in codes of its own. `LabelFlow` finds what those codes index,
and `groups_of` gathers all that shares an axis. Each group's row is then chosen, as in the fit
where that is possible. Only the program's data are changed to suit the row, so new labels compile
nothing.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .._util.errors import ModelError, listed, usage_error
from .._util.labels import Label, LabelledAxis, Labels, Row
from .._util.stack import user_source
from ..core.staging import Program
from ..data import notes
from ..data.arrays import on_device
from ..data.columns import Coded, misread_numbers
from ..data.notes import Facts
from . import alignment, label_order, side_tables
from .by_label import unseen_labels
from .label_flow import LabelFlow, Observation
from .label_groups import LabelGroup, groups_of, joined, used_labels, watched_indexes
from .side_tables import Sources

_AFTER_THE_FIT = (
    "Put the new rows after those of the fit, as with pd.concat([old, new]), and name the sites "
    "that grow in extend=. New labels must come last, if need be by a Categorical."
)
_AS_IN_THE_FIT = "Give it the labels that it had in the fit, in the same order."


def with_labels(program: Program) -> Program:
    """Returns the program with its columns coded, and its side tables ordered, by their axes."""
    noted = notes.current().columns
    columns = {i: noted[id(x)][1] for i, x in enumerate(program.data) if id(x) in noted}
    sources = Sources(program, columns)
    watched = watched_indexes(sources, columns)
    if not columns and watched is None:
        alignment.require_aligned(sources, program.facts.labels, set(), [])
        return program
    slots = program.code.slots
    watched = watched or {}
    flow = LabelFlow(
        {atom: slot for atom, slot in slots.items() if slot in columns},
        {atom for atom, slot in slots.items() if slot in watched},
    )
    flow.note_numbers(flow.run(program.code.jaxpr, []), user_source())
    for slot, column in columns.items():
        _require_sound_use(flow, slot, column)
    groups, meetings = groups_of(program, flow, columns, sources, watched)
    data = list(program.data)
    labels = Labels()
    codings: dict[int, Row] = {}
    orders: dict[tuple[int, int], np.ndarray | None] = {}
    for group in groups:
        row = (_row_of_columns if group.columns else _row_of_sides)(group, flow, program)
        codings |= dict.fromkeys(group.columns, row)
        for origin, side in group.sides.items():
            if set(side.index.labels) == set(row):
                places = side_tables.places_in(side, row, origin in flow.by_position)
                if side.slot is not None:
                    orders[side.slot, side.index.axis] = places
        axes = (LabelledAxis(*x[:2], group.name, row) for x in group.axes if x.size == len(row))
        names = {column.name: row for column in group.columns.values() if column.name}
        labels |= Labels(tuple(axes), tuple(names.items()))
    codings |= _compared_codings(flow, columns, codings)
    _require_same_ranks(flow, columns, codings)
    for slot, row in codings.items():
        data[slot] = _recoded(columns[slot], row, data[slot], slot in flow.as_numbers)
    for (slot, axis), places in orders.items():
        if places is not None:
            data[slot] = on_device(np.asarray(data[slot]).take(places, axis))
    _require_agreement(program.facts.labels, labels)
    facts = program.facts | Facts(labels)
    alignment.require_aligned(sources, facts.labels, set(orders), meetings, bool(flow.ordered))
    return dataclasses.replace(program, data=data, facts=facts)


def _require_sound_use(flow: LabelFlow, slot: int, column: Coded) -> None:
    """Refuses a column of labels that the model computes with, or takes but makes no use of."""
    if slot in flow.as_numbers and not column.is_categorical:
        cells, source = column.cells, flow.as_numbers[slot]
        raise misread_numbers(cells, column.what, source) or ModelError(
            f"{column.what} is not an array of numbers, but the model computes with it. It begins "
            f"with {listed(cells.ravel()[:3])}.",
            source,
            "Use it as an index, or compare it with a label. For its codes, use "
            '.astype("category"). For dates, count from a start, as in (t - t.min()).dt.days.',
        )
    is_used = slot in flow.as_numbers or any(one.column == slot for one in flow.indexings)
    is_used |= any(slot in members for members, _ in flow.compared)
    is_taken = slot in flow.touched or not column.is_optional
    if not is_used and column.values is None and is_taken:
        raise usage_error(
            f"{column.what} enters a plate, vmap or scan, but is no index there, and is not tested "
            "with == or !=. JAX holds only its codes, so any other test would always be false.",
            "Test it outside, and pass the flags in. If it is not needed, leave it out.",
        )


def _row_of_columns(group: LabelGroup, flow: LabelFlow, program: Program) -> Row:
    """Returns the label of each position along an axis that columns index, or of each code."""
    first = next(iter(group.columns.values()))
    known = group.row_in(notes.current().known)
    settled = group.row_in(program.facts.labels)
    used = used_labels(group.columns.values())
    # A transformation inside this one may have put its values in the order of its own labels.
    wanted = settled if settled and used <= set(settled) else known
    observations = [flow.observed[slot] for slot in group.columns if slot in flow.observed]
    if group.sides:
        row = _row_with_sides(group, wanted)
    elif group.indexings:
        row = _row_of_axis(group, wanted)
    else:
        row = _row_of_codes(group, wanted, bool(observations))
    source = group.indexings[0].source if group.indexings else None
    source = source or next((one.source for one in observations), None)
    label_order.require_distinct((*(known or ()), *row), first.what, source)
    if first.values is None:
        for one in observations:
            _require_every_outcome(first, row, one)
    origins = frozenset().union(*(one.every_origin for one in group.indexings))
    if not origins.isdisjoint(flow.ordered):
        label_order.require_order(list(group.columns.values()), row, source)
    is_set = any(one.path in program.facts.labels for one in group.axes)
    is_matched = origins.isdisjoint(flow.mixed) and (group.has_latent or group.sides or is_set)
    if group.indexings and not is_matched:
        _require_same_places(first.what, known, row, source, _AFTER_THE_FIT)
    return row


def _row_of_codes(group: LabelGroup, known: Row | None, is_observed: bool) -> Row:
    """Returns the labels of columns that index nothing, in the order of their codes."""
    columns = list(group.columns.values())
    labels, used = _merged([x.labels for x in columns]), used_labels(columns)
    if known is None:
        return tuple(labels)
    unseen = _lacking([x for x in labels if x in used], known)
    if unseen and not (is_observed and notes.current().kept):  # `predict` reads no observation.
        raise unseen_labels(columns[0].what, unseen, None, "Drop those rows, or fit with them.")
    return (*known, *unseen)


def _row_of_axis(group: LabelGroup, known: Row | None) -> Row:
    """Returns the label of each position along an axis that columns index.

    A position that has no label holds None.

    `known` is the row that the axis had before, which is kept if it still fits.
    """
    columns = list(group.columns.values())
    labels, used = _merged([x.labels for x in columns]), used_labels(columns)
    shortest = min(group.indexings, key=lambda one: one.length)
    length = shortest.length
    if known is not None and length == len(known) and used <= set(known):
        return known
    # Whole numbers that are all positions along the axis stay those positions.
    are_numbers = all(x.values is not None for x in columns)
    if (
        are_numbers
        and set(labels) <= set(range(length))
        and (known is None or len(labels) < length)
    ):
        return tuple(range(length))
    if len(labels) > length:
        labels = [label for label in labels if label in used]
    if len(labels) > length:
        whats = " and ".join(dict.fromkeys(x.what for x in columns))
        label_order.require_distinct(labels, whats, shortest.source)
        raise ModelError(
            f"an axis of length {length} is indexed by {whats}, with {len(labels)} labels: "
            f"{listed(labels)}.",
            shortest.source,
            "Give the axis an entry for each label, as with .nunique(). Columns that index the "
            "same axis share its labels.",
        )
    return (*labels, *[None] * (length - len(labels)))


def _row_with_sides(group: LabelGroup, known: Row | None) -> Row:
    """Returns the labels of the side tables, in the order that the columns give them."""
    columns = list(group.columns.values())
    first, *others = group.sides.values()
    labels, used = _merged([x.labels for x in columns]), used_labels(columns)
    side_tables.require_labels(first, [x for x in labels if x in used], columns[0].what)
    for side in others:
        side_tables.require_labels(side, first.index.labels, first.index.what)
    every = set(first.index.labels)
    if known is not None and set(known) == every:
        return known
    own = [label for label in labels if label in every]
    return tuple(_sorted(every) if own == _sorted(own) else own + _sorted(every.difference(own)))


def _row_of_sides(group: LabelGroup, flow: LabelFlow, program: Program) -> Row:
    """Returns the labels of an axis that no column indexes, such as that of `b` in `X @ b`."""
    sides = list(group.sides.values())
    first = min(
        sides, key=lambda x: (x.slot is not None, not x.index.is_of_columns, bool(x.index.key))
    )
    row: Row = first.index.labels
    settled = group.row_in(program.facts.labels)
    if settled and set(settled) == set(row):
        row = settled
    for side in (x for x in sides if side_tables.disagrees(x, row)):
        side_tables.require_labels(side, first.index.labels, first.index.what)
    is_by_position = not flow.by_position.isdisjoint(group.site_origins)
    if is_by_position and not first.index.is_of_columns:  # A position could mean either order.
        for side in (x for x in sides if side_tables.disagrees(x, row)):
            raise side_tables.read_by_position(side, row)
    known = group.row_in(notes.current().known)
    is_summed = known and set(known) != set(row) and not flow.reduced.isdisjoint(group.site_origins)
    if is_by_position or is_summed:
        _require_same_places(first.index.what, known, row, None, _AS_IN_THE_FIT)
    return row


def _require_every_outcome(column: Coded, row: Row, site: Observation) -> None:
    """Refuses to observe too few categories, since the code of each depends on the others."""
    if len(row) < (site.num_outcomes or 2) and not notes.current().kept:
        outcomes = f"has {site.num_outcomes} outcomes" if site.num_outcomes else "takes their codes"
        raise ModelError(
            f"{column.what} has only the categories {listed(row)}, but site {site.name!r} "
            f"{outcomes}, so it is not known which each stands for.",
            site.source,
            'List them all in order, as in pd.Categorical(column, ["no", "yes"]) or a polars Enum. '
            'Or observe a flag, as in obs=column == "yes".',
        )


def _require_same_places(
    what: str, known: Row | None, row: Row, source: str | None, remedy: str
) -> None:
    """Refuses a row of labels that does not begin with the `known` row of the fit.

    An entry that is computed from others keeps its meaning only if all keep their places.
    """
    if known is None or row[: len(known)] == known:
        return
    lacking = _lacking(known, row)
    change = f"lacks {listed(lacking)}" if lacking else "has its labels in other places"
    raise ModelError(
        f"{what} {change}, but the entries that it indexes depend on each other or on their "
        "order, so they cannot be matched with the samples by label.",
        source or user_source(),
        remedy,
    )


def _compared_codings(
    flow: LabelFlow, columns: dict[int, Coded], codings: dict[int, Row]
) -> dict[int, Row]:
    """Returns one shared row of labels for each set of columns that are tested for equality.

    The result is by place among the data. It omits the columns in `codings`, which keep their
    codes.
    """
    rows: dict[int, Row] = {}
    links: list[set[Hashable]] = [set(members) for members, _ in flow.compared]
    members: Any
    for members in joined(links):
        fixed = {codings[slot]: columns[slot] for slot in members if slot in codings}
        if not fixed and all(columns[slot].values is not None for slot in members):
            continue  # Categories that are numbers, and index nothing, are compared as numbers.
        if len(fixed) > 1:
            raise ModelError(
                f"{' and '.join(x.what for x in fixed.values())} are compared, but they index "
                "axes with different labels, so their codes differ.",
                next(source for some, source in flow.compared if some <= members),
                "Compare them outside the plate, vmap or scan, and pass the flags in.",
            )
        row = next(iter(fixed), ())
        others = _lacking(dict.fromkeys(x for slot in members for x in columns[slot].labels), row)
        rows |= dict.fromkeys(members - codings.keys(), (*row, *others))
    return rows


def _require_same_ranks(
    flow: LabelFlow, columns: dict[int, Coded], codings: dict[int, Row]
) -> None:
    """Refuses a test such as `<` between columns of text whose codes mean different things."""
    for members, source in flow.ranked:
        texts = [slot for slot in sorted(members) if columns[slot].values is None]
        if len({codings.get(slot) for slot in texts}) > 1:
            raise ModelError(
                f"{' and '.join(columns[slot].what for slot in texts)} are compared by their "
                "order, but they have different categories.",
                source,
                "Give both columns the same categories.",
            )


def _lacking(labels: Iterable[Label | None], row: Row) -> list[Label]:
    """Returns those of `labels` that are not in `row`."""
    present = set(row)
    return [label for label in labels if label is not None and label not in present]


def _sorted(labels: Iterable[Label]) -> list[Label]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def _merged(rows: Sequence[Sequence[Label]]) -> list[Label]:
    """Returns the labels of all the rows, in the order of a row that has them all, or sorted."""
    every = {label for row in rows for label in row}
    whole = next((row for row in rows if len(row) == len(every)), None)
    return list(whole) if whole else _sorted(every)


def _recoded(column: Coded, row: Row, old: jax.Array, is_number_too: bool) -> jax.Array:
    """Returns a column's codes as places in `row`, in the type of its `old` codes."""
    places = {label: place for place, label in enumerate(row)}
    codes = np.array([places.get(label, 0) for label in column.labels], old.dtype)[column.codes]
    if column.values is not None and is_number_too and not np.array_equal(codes, column.values):
        raise usage_error(
            f"{column.what} is both an index, by its labels, and a number.",
            "Pass it twice: once as categories, and once as numbers.",
        )
    return on_device(codes)


def _require_agreement(inner: Labels, outer: Labels) -> None:
    """Refuses an axis whose labels inside a transformed model differ from those outside."""
    rows = collections.defaultdict(set)
    for one in (*inner.axes, *outer.axes):
        rows[one.path, one.axis].add(one.labels)
    clashes = [path for (path, _), distinct in rows.items() if len(distinct) > 1]
    if clashes:
        raise usage_error(
            f"site {clashes[0]!r} has one set of labels inside a transformed model, and another "
            "outside it.",
            "Give both columns the same categories.",
        )
