"""The principal axes of a block's gradients, for parameters that nothing has whitened.

The loss of a guide such as Beta(a, b) is a narrow valley: the ratio of a to b is known far better
than their sum. In each parameter's gradient, the noise from across the valley then hides the slope
along it, so Adam crawls and seems to have settled. The principal axes keep the two apart.

The axes span the last leaves of the parameters, as many as `MOST_PARAMS` allows. A model's own
parameters come last, so they are covered even beside a large guide.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

# Half the steps of a block, since its gradients are all that is known of the axes.
MOST_PARAMS = 250
_WIDTHS_IN_A_STEP = 0.3
# Along an axis, a summed gradient of more standard errors than this is no noise.
_MOST_Z = 3


class Path(NamedTuple):
    """A row for each step of a block, and a column for each parameter that the axes span."""

    positions: jax.Array
    gradients: jax.Array

    def with_step(self, place: jax.Array, position: Any, gradient: Any) -> "Path":
        def written(rows: jax.Array, tree: Any) -> jax.Array:
            vector = ravel_pytree(_split(tree, rows.shape[1])[1])[0]
            return rows.at[place].set(vector.astype(rows.dtype))

        return Path(written(self.positions, position), written(self.gradients, gradient))


def first(params: Any) -> jax.Array | None:
    """The parameters' own axes, or None if the last leaf alone is too large."""
    totals = itertools.accumulate(x.size for x in reversed(jax.tree.leaves(params)))
    size = max((total for total in totals if total <= MOST_PARAMS), default=0)
    return jnp.eye(size) if size else None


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
    curvature = (gradients * offsets).sum(0) / jnp.square(offsets).sum(0)
    length = _WIDTHS_IN_A_STEP / (rate * jnp.sqrt(curvature))
    has_arrived = jnp.abs(gradients.sum(0)) <= _MOST_Z * sizes
    return axes * jnp.where(has_arrived & (length > 0) & (length < 1), length, 1), gradients


def multiplied(matrix: jax.Array, tree: Any) -> Any:
    """The tree, with the parameters that the axes span multiplied by this matrix."""
    others, last = _split(tree, len(matrix))
    vector, unravel = ravel_pytree(last)
    last = unravel((matrix @ vector).astype(vector.dtype))
    return jax.tree.unflatten(jax.tree.structure(tree), others + last)


def _split(tree: Any, size: int) -> tuple[list, list]:
    """Returns the other leaves, and the last ones, which hold `size` numbers."""
    leaves = jax.tree.leaves(tree)
    totals = list(itertools.accumulate(x.size for x in reversed(leaves)))
    start = len(leaves) - totals.index(size) - 1
    return leaves[:start], leaves[start:]
