"""The labels of a result's samples, as the field of a file."""

from collections.abc import Mapping
from typing import Any

import jax

from probprim._util.labels import (
    LabelledAxis,
    Labels,
    Row,
    Statistic,
    labelled,
    labels_of,
    path_text,
)

from .archive import require, texts


def saved_labels(samples: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the field in which a file holds the samples' labels. Most defaults are left out."""
    labels = labels_of(samples)
    axes = [[*one[:3], list(one.labels)] for one in labels.axes]
    columns = [[name, list(row)] for name, row in labels.columns]
    unlearnt = {"unlearnt": sorted(labels.unlearnt)} if labels.unlearnt else {}
    record = {
        "statistics": tuple(map(tuple, labels.statistics)),
        "orders": labels.orders,
        "interventions": labels.interventions,
        "predictors": labels.predictors,
        "observed": labels.observed,
        "gaps": labels.gaps,
        "rows": labels.rows,
    }
    noted = {name: x for name, x in record.items() if x != getattr(Labels(), name)}
    return {"labels": {"axes": axes, "columns": columns} | unlearnt | noted}


def with_saved_labels(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's samples with their labels, after checking that the labels fit."""
    samples, saved = dict(fields["samples"]), fields["labels"]
    axes = tuple(
        LabelledAxis(path, axis, column, _row(row)) for path, axis, column, row in saved["axes"]
    )
    leaves = ((x, *pair) for x, tree in samples.items() for pair in jax.tree.leaves_with_path(tree))
    shapes = {name + path_text(path): leaf.shape for name, path, leaf in leaves}
    for path, axis, column, row in axes:
        is_sound = (
            type(path) is str and type(axis) is int and axis < 0 and isinstance(column, str | None)
        )
        require(
            is_sound and (path not in shapes or shapes[path][axis] == len(row)),
            "labels fit no axis",
        )
    columns = tuple((texts([name])[0], _row(row)) for name, row in saved["columns"])
    labels = Labels(
        axes,
        columns,
        frozenset(texts(saved.get("unlearnt", []))),
        tuple(Statistic(*one) for one in saved.get("statistics", ())),
        saved.get("orders", ()),
        saved.get("interventions"),
        saved.get("predictors"),
        saved.get("observed"),
        saved.get("gaps", ()),
        saved.get("rows", ()),
    )
    # A damaged record fails here, and not when it is used.
    hash((labels | labels, labels.observed, labels.gaps, labels.rows))
    return labelled(samples, labels)


def _row(labels: list) -> Row:
    require(all(isinstance(x, str | int | None) for x in labels), "a label is no text or number")
    return tuple(labels)
