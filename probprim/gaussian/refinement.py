"""Keeps the digits of Gaussian variables that lie far from zero, compared with their spread.

Near 101,325, float32 counts in steps of 0.008, which is coarse for a chain that drifts by 0.1. So
the rows are factored twice, as in iterative refinement. The first solution becomes a centre, and
the second is a small distance from it, which has digits to spare. In exact arithmetic the second
pass changes nothing, whatever the centre is, so no derivative goes through the first.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from ..flat.expressions import Value, upstream
from ..flat.graph import compute
from ..jaxpr.doubles import in_double
from .blocks import SparseRows
from .system import LinearResidual, System

# A level this many times the roughness of its observations has cost float32 two of its digits. A
# prior's mean of _FAR_MEAN or more is taken for such a level, since the observations may be traced.
# Both are round choices. Lower ones refine needlessly, and higher ones let rounding through.
_FAR_IN_ROUGHNESS = 32
_FAR_MEAN = 1000
# The test reads at most this many entries along each axis, so that it is quick on large data. This
# is a round choice. Far fewer would make the medians noisy.
_MOST_ROWS_READ = 1024


def is_far_from_zero(system: System, data: list) -> bool:
    """Returns whether the observations, or the constants in the priors, suggest a large offset.

    Refinement can double the cost of a transport, and changes only its rounding. So a wrong guess
    costs speed, and leaves the coordinates as they are.
    """
    if system.unknown.aval.dtype == np.float64:
        return False

    def read_by(results: list[Value], inputs: list[Value]) -> list:
        """Returns the readable arrays of the data, among `inputs`, on which `results` depend."""
        leaves = set(upstream(results, lambda _: False)[1])
        return [x for value, x in zip(inputs, data) if value in leaves and compat.is_readable(x)]

    in_priors = read_by([one.difference for one in system.priors], system.inputs)
    means = (np.asarray(x) for x in in_priors if not np.ndim(x))
    observed = read_by(system.sites.observations, system.sites.data)
    return any(_FAR_MEAN <= abs(x) < np.inf for x in means) or any(map(_is_level, observed))


def _is_level(array: Any) -> bool:
    """Returns whether the entries are far larger than their second differences along some axis."""
    values = np.array(np.asarray(array)[(slice(_MOST_ROWS_READ),) * np.ndim(array)], float)
    values[~np.isfinite(values) | (values == 0)] = np.nan  # These may stand for missing entries.
    for axis in range(values.ndim):
        bends = np.abs(np.diff(values, 2, axis))
        bends = bends[bends > 0]
        if bends.size and np.nanmedian(np.abs(values)) > _FAR_IN_ROUGHNESS * np.median(bends):
            return True
    return False


def lost_in_rounding(
    system: System,
    given: dict[Value, Any],
    priors: Sequence[tuple[LinearResidual, SparseRows]],
    centre: jax.Array,
    distance: jax.Array,
) -> jax.Array:
    """Returns the log density of Gaussian priors at `centre + distance`, less what the model finds.

    The model sees only the rounded sum, and rounds its own arithmetic too.
    """
    seen = compute(system.at(given, centre + distance), [one.difference for one, _ in priors])
    parts = jnp.pad(jnp.stack([centre, distance]), [(0, 0), (1, 0)])
    total = jnp.zeros(())
    # The model's square has an error too, which must not make a peak of a funnel's neck.
    share = 1 - 8 * jnp.finfo(centre.dtype).eps
    for rounded, (_, rows) in zip(seen, priors):
        exact = in_double(_differences, rows.weights, parts[:, rows.places], rows.offsets)
        scale = 1 if rows.scale is None else rows.scale
        terms = share * (scale * rounded.ravel()) ** 2 - (scale * exact.ravel()) ** 2
        total += 0.5 * terms.sum()
    return total


def _differences(weights: jax.Array, parts: jax.Array, offsets: jax.Array) -> jax.Array:
    return (weights * parts.sum(0)[:, None]).sum(0) + offsets
