"""Templates: the structures of sites, by which `like=` restores the classes that a file omits."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.labels import labelled, labels_of

from ..runtime import arguments
from .trees import restore


def of_model(model: Callable) -> dict[str, Any]:
    """Returns a template for each site of a frozen model: its pytree, with shapes for leaves."""

    def as_type(shape: tuple) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, bool)

    nodes = pp.graph(model)().sites.items()
    return {name: jax.tree.map(as_type, x.shape, is_leaf=arguments.is_shape) for name, x in nodes}


def by_name(templates: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Returns the `values` by site, each in the classes of its template if it has one."""
    restored = {
        name: restore(templates[name], x, repr(name)) if name in templates else x
        for name, x in values.items()
    }
    return labelled(restored, labels_of(values))


def require_names(like: Mapping, names: Any) -> None:
    for name in like:
        arguments.require_among("like", name, names, "name in the file")


def another_model() -> pp.ModelError:
    return usage_error(
        "like has another model or other data than the run that was saved.",
        "Give the same ones, as in like=functools.partial(model, *args).",
    )


def unusable(like: Any, choices: str) -> pp.ModelError:
    """Returns the error for a `like` of the wrong type, with the caller's other `choices`."""
    return usage_error(
        f"like is {like!r:.80}.",
        f"Give the model with its data, as in functools.partial(model, *args); {choices}.",
    )
