"""Tells what depends on what, by letting `vmap` do the bookkeeping through loops and branches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._util import compat
from ..jaxpr.layout import PyTree


def independent_of(fun: Callable[[jax.Array], dict[Any, PyTree]], probe: float = 0.0) -> dict:
    """Those entries of `fun(probe)` in whose making the scalar `probe` has no part at all."""

    def untouched(probe: jax.Array) -> dict:
        found = fun(probe).items()
        return {
            key: tree
            for key, tree in found
            if not any(map(compat.is_batched, jax.tree.leaves(tree)))
        }

    return jax.vmap(untouched, out_axes=None)(jnp.full(1, probe))


def tied_to(probe: jax.Array, tree: PyTree) -> PyTree:
    """The same values, now counted as depending on `probe`."""
    return jax.tree.map(lambda x: jnp.where(probe == probe, x, x), tree)
