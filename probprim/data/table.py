"""`Table`: a table's columns as arrays, for a site to observe or a `vmap` or `scan` to read."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed, nearest
from .._util.stack import user_source

_SCOPE = "probprim_columns_"


def names_in(name_stack: str) -> list[str] | None:
    """Returns the column names that `Table.__getitem__` wrote into a name stack, or None."""
    found = re.search(_SCOPE + "([0-9a-f]+)", name_stack)
    return json.loads(bytes.fromhex(found[1])) if found else None


def no_column(wanted: Any, names: list, source: str) -> ModelError:
    """Returns the error for a name that is not among a table's columns."""
    problem = f"the table has no column {wanted!r}."
    hint = _hint(str(wanted), [str(name) for name in names])
    return ModelError(problem, source, f"{hint} It has {listed(names)}.".strip())


def _hint(wanted: str, names: list[str]) -> str:
    """Returns the likeliest reason why a table lacks a column, or an empty string."""
    by_bare_name = {name.strip().lower(): name for name in names}
    if wanted.lower() in by_bare_name:
        return f"Did you mean {by_bare_name[wanted.lower()]!r}?"
    for separator in ",;\t|":
        if any(wanted in name.split(separator) for name in names):
            return (
                f"The file was not split into columns: read it with sep={separator!r} in pandas, "
                f"or separator={separator!r} in polars."
            )
    # These are the names that pandas and polars give to blank cells after the first in a header.
    if any(name.startswith(("Unnamed: ", "_duplicated_")) for name in names[1:]):
        return (
            "If the file has lines above its header, read it with skiprows= in pandas, or "
            "skip_rows= in polars."
        )
    match = nearest(wanted, names)
    return f"Did you mean {match!r}?" if match else ""


@jax.tree_util.register_pytree_node_class
class Table(Mapping):
    """A table's columns as arrays, which are read by item or by attribute.

    A column that could not be made an array raises its error only if it is used. `coded` names the
    columns that hold the codes of labels.
    """

    def __init__(self, columns: dict[Any, Any], coded: frozenset = frozenset()):
        self._columns = columns  # An unusable column holds the text of its error.
        self._coded = coded

    def tree_flatten(self) -> tuple[list, tuple]:
        problems = tuple(
            (name, x if isinstance(x, str) else None) for name, x in self._columns.items()
        )
        arrays = [x for x in self._columns.values() if not isinstance(x, str)]
        return arrays, (problems, self._coded)

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: list) -> "Table":
        problems, coded = static
        remaining = iter(arrays)
        return cls({name: problem or next(remaining) for name, problem in problems}, coded)

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list | jax.Array):
            matrix = jnp.stack([self[one] for one in name], axis=-1)
            if not all(isinstance(one, str) for one in name):
                return matrix
            # The range marks the axis of the columns, and its scope takes their names to the jaxpr.
            with jax.named_scope(_SCOPE + json.dumps(name).encode().hex()):
                places = jax.lax.iota(jnp.int32, len(name))
            return jnp.where(places >= 0, matrix, matrix)
        if name not in self._columns:
            raise no_column(name, list(self._columns), user_source())
        column = self._columns[name]
        if isinstance(column, str):
            raise ModelError(column)
        # The copy shows in the jaxpr that the model has asked for this column of labels.
        return jnp.copy(column) if name in self._coded else column

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(
                f"{name!r} is not a column. Inside a plate, vmap or scan, a table offers only its "
                "columns and .to_numpy()."
            )
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator:
        return iter(self._columns)

    def __len__(self) -> int:
        """Returns the number of rows, as in pandas."""
        return len(jax.tree.leaves(self)[0])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    def to_numpy(self) -> jax.Array:
        """Returns all the columns side by side, in one JAX array."""
        return self[list(self._columns)]

    @property
    def values(self) -> jax.Array:  # type: ignore[override]
        return self.to_numpy()

    __jax_array__ = to_numpy

    def __matmul__(self, other: Any) -> jax.Array:
        return self.to_numpy() @ other
