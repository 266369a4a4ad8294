"""`Table`: a table's columns as arrays, for a site to observe or a `vmap` or `scan` to read."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed, nearest, usage_error


@jax.tree_util.register_pytree_node_class
class Table(Mapping):
    """Columns as arrays, by item or attribute. One that cannot be an array is an error if used."""

    def __init__(self, columns: dict[Any, Any], coded: frozenset = frozenset()):
        self._columns = columns  # An unusable column holds the text of its error.
        self._coded = coded

    def tree_flatten(self) -> tuple[list, tuple]:
        problems = tuple(
            (name, x if isinstance(x, str) else None) for name, x in self._columns.items()
        )
        return [x for x in self._columns.values() if not isinstance(x, str)], (
            problems,
            self._coded,
        )

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: list) -> "Table":
        remaining, (problems, coded) = iter(arrays), static
        return cls({name: problem or next(remaining) for name, problem in problems}, coded)

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list | jax.Array):
            return jnp.stack([self[one] for one in name], axis=-1)
        if name not in self._columns:
            match = nearest(name, map(str, self._columns))
            hint = f"Did you mean {match!r}? " if match else ""
            raise usage_error(f"the table has no column {name!r}.", f"{hint}It has {listed(self)}.")
        if isinstance(column := self._columns[name], str):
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

    __jax_array__ = to_numpy

    def __matmul__(self, other: Any) -> jax.Array:
        return self.to_numpy() @ other
