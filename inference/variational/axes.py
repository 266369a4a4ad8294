"""The principal axes of a block's gradients, for parameters that nothing has whitened.

The loss of a guide such as Beta(a, b) is a narrow valley: the ratio of a to b is known far better
than their sum. In each parameter's gradient, the noise from across the valley then hides the slope
along it, so Adam crawls and seems to have settled. The principal axes keep the two apart.

The axes span the smallest leaves of the parameters, as many as `MOST_PARAMS` allows.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

# Half the steps of the shortest block, since its gradients are all that is known of the axes.
MOST_PARAMS = 50
_WIDTHS_IN_A_STEP = 0.3
# Along an axis, a summed gradient of more standard errors than this is no noise.
_MOST_Z = 3
_NEGLIGIBLE_NATS = 0.02  # For each parameter, in a block.


class Path(NamedTuple):
    """A row for each step of a block, and a column for each parameter that the axes span."""

    positions: jax.Array
    gradients: jax.Array

    def with_step(self, place: jax.Array, position: Any, gradient: Any) -> "Path":
        def written(rows: jax.Array, tree: Any) -> jax.Array:
            leaves = jax.tree.leaves(tree)
            vector = ravel_pytree([leaves[i] for i in _spanned(leaves)])[0]
            return rows.at[place].set(vector.astype(rows.dtype))

        return Path(written(self.positions, position), written(self.gradients, gradient))


def first(params: Any) -> jax.Array | None:
    """The parameters' own axes, or None if every leaf is too large."""
    leaves = jax.tree.leaves(params)
    size = sum(leaves[i].size for i in _spanned(leaves))
    return jnp.eye(size) if size else None


def span_all(params: Any) -> bool:
    return sum(x.size for x in jax.tree.leaves(params)) <= MOST_PARAMS


def blank_path(axes: jax.Array, num_steps: int) -> Path:
    return Path(*jnp.zeros((2, num_steps, len(axes))))


def principal(path: Path, rate: float) -> tuple[jax.Array, jax.Array]:
    """Returns the axes as columns, and the path's gradients along them.

    An axis is shortened if a step of `rate` along it would be long beside the valley's width.
    """
    # Decomposing the gradients' covariance instead would square the condition number.
    _, sizes, directions = jnp.linalg.svd(path.gradients, full_matrices=False)
    # A parameter that has no gradient must not be moved by the rounding of the others'.
    axes = directions.T * (path.gradients != 0).any(0)[:, None]
    is_above_rounding = sizes > 8 * jnp.finfo(sizes.dtype).eps * sizes[0]
    gradients = path.gradients @ axes * is_above_rounding
    offsets = (path.positions - path.positions.mean(0)) @ axes
    width = jnp.sqrt(jnp.square(offsets).sum(0) / (gradients * offsets).sum(0))
    length = _WIDTHS_IN_A_STEP * width / rate
    is_level = jnp.abs(gradients.sum(0)) <= _MOST_Z * sizes
    lengths = jnp.where(is_level & (length > 0) & (length < 1), length, 1)
    return axes * lengths, gradients


def is_creeping(path: Path, params: Any) -> jax.Array:
    """Whether the axes span only part of the parameters, and their steps gained next to nothing.

    A network's biases follow its weights for as long as those overfit, and never come to rest.
    """
    size = path.positions.shape[1]
    gain = path.gradients.mean(0) @ (path.positions[0] - path.positions[-1])
    return (gain < _NEGLIGIBLE_NATS * size) & (not span_all(params))


def multiplied(matrix: jax.Array, tree: Any) -> Any:
    """The tree, with the parameters that the axes span multiplied by this matrix."""
    leaves, structure = jax.tree.flatten(tree)
    vector, unravel = ravel_pytree({i: leaves[i] for i in _spanned(leaves)})
    new = unravel((matrix @ vector).astype(vector.dtype))
    return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(leaves)])


def _spanned(leaves: list) -> list[int]:
    by_size = sorted(range(len(leaves)), key=lambda i: leaves[i].size)
    totals = itertools.accumulate(leaves[i].size for i in by_size)
    return sorted(i for i, total in zip(by_size, totals) if total <= MOST_PARAMS)
