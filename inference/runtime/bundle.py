"""Packs many arrays into one of each dtype.

Each result of a program slows its compilation and its calls.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """The leaves of a pytree, end to end along the last axis. Leading axes may be added."""

    vectors: dict[str, Any]
    tree: Any = field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})

    def open(self) -> Any:
        """Returns the pytree, with any axes that the vectors have gained in front of each leaf."""
        starts, leaves = dict.fromkeys(self.vectors, 0), []
        for kind, shape in self.leaves:
            start, vector = starts[kind], self.vectors[kind]
            starts[kind] += math.prod(shape)
            leaves.append(vector[..., start : starts[kind]].reshape(vector.shape[:-1] + shape))
        return self.tree.unflatten(leaves)


def bundle(pytree: Any) -> Bundle:
    leaves, tree = jax.tree.flatten(pytree)
    leaves = list(map(jnp.asarray, leaves))
    by_kind: dict[str, list] = {}
    for leaf in leaves:
        by_kind.setdefault(str(leaf.dtype), []).append(leaf.ravel())
    vectors = {kind: jnp.concatenate(pieces) for kind, pieces in by_kind.items()}
    return Bundle(vectors, tree, tuple((str(leaf.dtype), leaf.shape) for leaf in leaves))
