"""`Masked`: an array with missing entries that, unlike NumPy's, can cross `vmap` and `scan`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import usage_error
from ..jaxpr.layout import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Masked:
    """An array whose `data` count only where `present` is true.

    Elsewhere the model sees `fill`, if there is one.
    """

    data: Any
    present: Any
    fill: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> "Masked":
        return jax.tree.map(lambda x: x.T, self)

    def reshape(self, *shape: Any) -> "Masked":
        return jax.tree.map(lambda x: x.reshape(*shape), self)

    def __getitem__(self, index: Any) -> "Masked":
        return jax.tree.map(lambda x: jnp.asarray(x)[index], self)

    def __iter__(self) -> Iterator["Masked"]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self.data)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        """Raises the error for computing with missing entries, in place of each operator."""
        raise usage_error(
            "the model computes with a masked array, whose missing entries have no value.",
            'Give it a distribution first, as in x = pp.sample("x", d, obs=x), and compute with '
            "what that returns. Its missing entries are then inferred.",
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __array__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = refuse  # type: ignore[assignment]
    __hash__ = object.__hash__


def is_masked(value: object) -> bool:
    return isinstance(value, Masked)


def hide_where_false(value: Any, present: Any) -> Masked:
    """Returns the value masked wherever `present` is false, as well as where it already was."""
    if is_masked(value):
        return Masked(value.data, value.present & present, value.fill)
    return Masked(value, present)


def unmasked(tree: PyTree) -> PyTree:
    """Returns the tree with each masked array replaced by the values that the model sees."""

    def plain(x: Any) -> Any:
        if not is_masked(x):
            return x
        return x.data if x.fill is None else jnp.where(x.present, x.data, x.fill)

    return jax.tree.map(plain, tree, is_leaf=is_masked)
