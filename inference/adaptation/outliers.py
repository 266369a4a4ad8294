"""Finds the outlying places that the pilots of a quick warm-up reached, where a mode may lie.

A lone pilot may find a mode, and may leave it again. So each pilot remembers the farthest place at
which its density was good, and superchains start from the farthest of all. If those places are
modes, the superchains do not forget them until the chains have mixed between the modes.

A pilot that takes no accept step also strays into tails, such as that of a hierarchy's scale near
zero, from which a chain returns slowly. A place is taken to be in a tail if the way back to the
other pilots is uphill, and then no superchain starts there.
"""

import jax
import jax.numpy as jnp
from jax import lax
from scipy import stats

from probprim import Target

# A place is outlying beyond this many of the pilots' standard deviations. It is a round choice.
# Nearer places are within reach of any superchain.
_OUTLYING = 3
# The points at which each way back is tried, and the fall in log density that makes a valley. Both
# are round choices. Fewer points could step over a valley, and a shallower one parts no modes.
_NUM_POINTS, _VALLEY = 8, 1.0


def farthest(places: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the place that is farthest from the pilots' `positions`. A row of NaN is no place."""
    return places[_distances(places, *_centre_and_scale(positions)).argmax()]


def beyond_valleys(
    target: Target, places: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the numbers of the farthest places in order, and whether each is beyond a valley.

    The way back moves only a place's outlying coordinates. So few places are tried that this takes
    one density for each pilot.
    """
    centre, scale = _centre_and_scale(positions)
    tried = jnp.argsort(-_distances(places, centre, scale))[: len(places) // _NUM_POINTS]
    near = jnp.clip(places[tried], centre - _OUTLYING * scale, centre + _OUTLYING * scale)
    ways = lax.collapse(jnp.linspace(places[tried], near, _NUM_POINTS), 0, 2)
    heights = jax.vmap(target.log_density)(ways).reshape(_NUM_POINTS, -1)
    is_uphill = (heights > lax.cummax(heights) - _VALLEY).all(0)
    return tried, ~is_uphill & jnp.isfinite(places[tried]).all(1)


def _centre_and_scale(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each coordinate's median and standard deviation, as its quartiles give them."""
    low, centre, high = jnp.nanquantile(positions, jnp.array([0.25, 0.5, 0.75]), axis=0)
    return centre, (high - low) / (2 * stats.norm.ppf(0.75))


def _distances(places: jax.Array, centre: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns how far each place is in its farthest coordinate, or -1 if it is no place."""
    distances = jnp.nan_to_num(jnp.abs(places - centre) / scale).max(1)
    return jnp.where(jnp.isfinite(places).all(1), distances, -1)
