"""`Table`: what a model sees of a pandas DataFrame or an xarray Dataset."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed, nearest, usage_error


@jax.tree_util.register_pytree_node_class
class Table(Mapping):
    """Columns as arrays, by item or attribute. A column of text is an error only if it is used."""

    def __init__(self, columns: dict[Any, Any]):
        self._columns = columns  # An unusable column holds the text of its error.

    def tree_flatten(self) -> tuple[list, tuple]:
        problems = tuple(
            (name, x if isinstance(x, str) else None) for name, x in self._columns.items()
        )
        return [x for x in self._columns.values() if not isinstance(x, str)], problems

    @classmethod
    def tree_unflatten(cls, problems: tuple, arrays: list) -> "Table":
        remaining = iter(arrays)
        return cls({name: problem or next(remaining) for name, problem in problems})

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list | jax.Array):
            return jnp.stack([self[one] for one in name], axis=-1)
        if name not in self._columns:
            match = nearest(name, map(str, self._columns))
            hint = f"Did you mean {match!r}? " if match else ""
            raise usage_error(f"the table has no column {name!r}.", f"{hint}It has {listed(self)}.")
        if isinstance(column := self._columns[name], str):
            raise ModelError(column)
        return column

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._columns:
            raise AttributeError(
                f"{name!r} is not a column. Inside a model a DataFrame offers its columns, "
                "len(), .shape and .to_numpy()."
            )
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator:
        return iter(self._columns)

    def __len__(self) -> int:
        """The number of rows, as in pandas."""
        return len(jax.tree.leaves(self)[0])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    def to_numpy(self) -> jax.Array:
        """All columns side by side."""
        return self[list(self._columns)]

    @property
    def values(self) -> jax.Array:  # type: ignore[override]
        return self.to_numpy()

    def __matmul__(self, other: Any) -> jax.Array:
        return self.to_numpy() @ other
