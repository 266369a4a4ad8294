"""Gives each axis that text or categories index one set of labels, and codes the columns by it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import jax
import numpy as np

from .._util.errors import ModelError, listed, usage_error, user_source
from .._util.labels import Label, LabelledAxis, Labels, Row, path_text
from ..core.inventory import Entry
from ..core.staging import Program
from ..data import notes
from ..data.arrays import on_device
from ..data.columns import Coded, misread_numbers
from ..data.notes import Facts
from .label_flow import Indexing, LabelFlow, preferred

_EXTEND = (
    "Name the latents that have that axis in predict(model, extend=[...]), to draw the new "
    "entries, or drop those rows."
)


def paths_of(entry: Entry) -> list[str]:
    """The name of each array in a site's value, as a summary shows it."""
    leaves = jax.tree.leaves_with_path(entry.spec.tree.unflatten(entry.spec.leaves))
    return [entry.spec.name + path_text(path) for path, _ in leaves]


def with_labels(program: Program) -> Program:
    """The program with its columns of labels coded alike wherever they index the same axis."""
    noted = notes.current().columns
    columns = {i: noted[id(x)][1] for i, x in enumerate(program.data) if id(x) in noted}
    if not columns:
        return program
    flow = LabelFlow({atom: slot for atom, slot in program.code.slots.items() if slot in columns})
    flow.note_numbers(flow.run(program.code.jaxpr, []), user_source())
    for slot, column in columns.items():
        _require_sound_use(flow, slot, column)
    data, labels = list(program.data), Labels()
    for members in _groups(flow, columns):
        slots = [slot for slot in columns if slot in members]
        indexings = [one for one in flow.indexings if one.column in slots]
        group = [columns[slot] for slot in slots]
        if not indexings and (
            group[0].values is not None or flow.as_numbers.keys().isdisjoint(slots)
        ):
            continue
        axes = _site_axes(program, flow, members)
        row = _row(group, indexings, axes)
        is_mixed = any(not flow.mixed.isdisjoint(one.every_origin) for one in indexings)
        if indexings and (is_mixed or not any(role == "latent" for *_, role in axes)):
            _require_same_places(group[0], _known_row(group, axes), row, indexings[0].source)
        for slot, column in zip(slots, group):
            data[slot] = _recoded(column, row, data[slot], slot in flow.as_numbers)
        name = group[0].name
        labels |= Labels(
            tuple(
                LabelledAxis(path, axis, name, row)
                for path, axis, size, _ in axes
                if size == len(row)
            ),
            tuple({column.name: row for column in group if column.name}.items()),
        )
    _require_agreement(program.facts.labels, labels)
    return dataclasses.replace(program, data=data, facts=program.facts | Facts(labels))


def _require_sound_use(flow: LabelFlow, slot: int, column: Coded) -> None:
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
    if not is_used and column.values is None and (slot in flow.touched or not column.is_optional):
        raise usage_error(
            f"{column.what} enters a plate, vmap or scan, but is no index there. JAX holds only "
            "its codes, so a comparison with text would always be false.",
            "Compare it outside, and pass the flags in. If it is not needed, leave it out.",
        )


def _groups(flow: LabelFlow, columns: dict[int, Coded]) -> list[set[Hashable]]:
    """The columns and the origins of axes that must share their labels."""
    links: list[set[Hashable]] = [{slot, (x.name or slot, x.labels)} for slot, x in columns.items()]
    links += [{one.column, *one.origins} for one in flow.indexings]
    links += [set(origins) for origins in flow.contracted]
    groups: list[set[Hashable]] = []
    for link in links:
        joined = link.union(*(group for group in groups if not group.isdisjoint(link)))
        groups = [group for group in groups if group.isdisjoint(link)] + [joined]
    return [group for group in groups if not group.isdisjoint(columns)]


def _site_axes(
    program: Program, flow: LabelFlow, members: set[Hashable]
) -> list[tuple[str, int, int, str]]:
    """The path, the position, the length and the site's role, for each axis of this group."""
    axes = []
    for (name, leaf, axis), origins in flow.site_axes.items():
        entry = program.sites[name]
        # A value that is recorded straight from the data has no other origin than its own site.
        is_member = not members.isdisjoint(
            origins if entry.role == "deterministic" else preferred(origins)
        )
        if is_member and entry.role != "hidden" and len(entry.shapes[leaf]) >= -axis:
            axes.append((paths_of(entry)[leaf], axis, entry.shapes[leaf][axis], entry.role))
    return axes


def _used(column: Coded) -> list[Label]:
    counts = np.bincount(column.codes.ravel(), minlength=len(column.labels))
    return [label for label, count in zip(column.labels, counts) if count]


def _row(
    group: list[Coded], indexings: list[Indexing], axes: list[tuple[str, int, int, str]]
) -> Row:
    """The label of each position along the axis."""
    labels, used = _merged([x.labels for x in group]), {x for one in group for x in _used(one)}
    length = min((one.length for one in indexings), default=None)
    known = _known_row(group, axes)
    if known is not None and length in (None, len(known)):
        if used <= set(known):
            return known
        if length is None:
            unseen = [x for x in labels if x in used and x not in known]
            raise unseen_labels(group[0].what, unseen, None)
    if length is None:
        return tuple(labels)
    # Whole numbers that are all positions along the axis stay those positions.
    are_numbers = all(x.values is not None for x in group)
    if (
        are_numbers
        and set(labels) <= set(range(length))
        and (known is None or len(labels) < length)
    ):
        return tuple(range(length))
    if len(labels) > length:
        labels = [label for label in labels if label in used]
    if len(labels) > length:
        whats = " and ".join(dict.fromkeys(x.what for x in group))
        raise ModelError(
            f"an axis of length {length} is indexed by {whats}, with {len(labels)} labels: "
            f"{listed(labels)}.",
            min(indexings, key=lambda one: one.length).source,
            "Give the axis an entry for each label, as with .nunique(). Columns that index the "
            "same axis share its labels.",
        )
    return (*labels, *[None] * (length - len(labels)))


def _require_same_places(column: Coded, known: Row | None, row: Row, source: str | None) -> None:
    """An entry that is computed from others keeps its meaning only if all keep their places."""
    if known is None or row[: len(known)] == known:
        return
    lacking = [label for label in known if label is not None and label not in row]
    change = f"lacks {listed(lacking)}" if lacking else "has its labels in other places"
    raise ModelError(
        f"{column.what} {change}, but the entries that it indexes depend on each other or on their "
        "order, so they cannot be matched with the samples by label.",
        source,
        "Put the new rows after those of the fit, as with pd.concat([old, new]), and name the "
        "sites that grow in extend=. New labels must come last, if need be by a Categorical.",
    )


def _known_row(group: list[Coded], axes: list[tuple[str, int, int, str]]) -> Row | None:
    """The labels that the axis had in the samples that `predict` was given."""
    known = notes.current().known
    by_site = (known[path].get(axis) for path, axis, *_ in axes if path in known)
    by_column = (dict(known.columns).get(column.name or "") for column in group)
    return next(filter(None, (*by_site, *by_column)), None)


def _merged(rows: Sequence[Sequence[Label]]) -> list[Label]:
    """In the order of a column that has them all, or else sorted."""
    every = {label for row in rows for label in row}
    whole = next((row for row in rows if len(row) == len(every)), None)
    return (
        list(whole) if whole else sorted(every, key=lambda label: (isinstance(label, str), label))
    )


def _recoded(column: Coded, row: Row, old: jax.Array, is_number_too: bool) -> jax.Array:
    places = {label: place for place, label in enumerate(row)}
    codes = np.array([places.get(label, 0) for label in column.labels], old.dtype)[column.codes]
    if column.values is not None and is_number_too and not np.array_equal(codes, column.values):
        raise usage_error(
            f"{column.what} is both an index, by its labels, and a number.",
            "Pass it twice: once as categories, and once as numbers.",
        )
    return on_device(codes)


def _require_agreement(inner: Labels, outer: Labels) -> None:
    rows = collections.defaultdict(set)
    for one in (*inner.axes, *outer.axes):
        rows[one.path, one.axis].add(one.labels)
    if clashes := [path for (path, _), distinct in rows.items() if len(distinct) > 1]:
        raise usage_error(
            f"site {clashes[0]!r} has one set of labels inside a frozen or rewritten model, and "
            "another outside it.",
            "Give both columns the same categories.",
        )


def unseen_labels(what: str, labels: Iterable[Label | None], source: str | None) -> ModelError:
    problem = f"{what} has labels that the samples lack: {listed(labels)}."
    return ModelError(problem, source or user_source(), _EXTEND)
