"""The units of the coordinates, so that a search near 1e12 or 1e-12 goes as one near 1 does.

A unit is the distance by which a coordinate is first moved. It need only be right to a factor of
a hundred, which an optimiser or a metric then learns.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ..runtime.arrays import namespace

# The factor by which a unit may be wrong, and still be learnt. One fit of a metric changes a scale
# by about this much at most. With a higher one searches stall in wrong units, and with a lower one
# ordinary models are rescaled for nothing.
LEARNABLE = 100.0
# A scale that one fit changes by more than this factor is still on its way. It is a judgement: a
# lower one mistakes noise for a trend, and a higher one misses a slow approach.
_QUICK_CHANGE = 3.0
# A prior narrower than this, such as N(0, 1000), is more often vague than in units of its own. The
# value keeps clear of the widths of such common priors, which would otherwise fall on either side
# by chance and get uneven units. A higher one ignores more priors that do have units.
_WIDEST_VAGUE = 4000.0


def unit_near(lengths: Any) -> Any:
    """Returns units for a prior's widths, with 1 for a width that is ordinary or is no guide."""
    xp = namespace(lengths)
    is_usual = (lengths < _WIDEST_VAGUE) & (lengths > 1 / LEARNABLE)
    is_useful = xp.isfinite(lengths) & (lengths > 0) & ~is_usual
    return xp.where(is_useful, power_of_two(lengths), 1)


def power_of_two(lengths: Any) -> Any:
    """Rounds lengths up to powers of two, by which scaling is exact."""
    xp = namespace(lengths)
    return xp.ldexp(xp.ones_like(lengths), xp.frexp(lengths)[1])


def widest_unit(x: jax.Array) -> jax.Array:
    """Returns the largest unit that a point suggests, if nothing else is known of the density."""
    return jnp.maximum(jnp.abs(x) / LEARNABLE, 1.0)


def first_scales(x: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns the scales of a chain's first steps from `x`.

    They are the standard deviations of a Gaussian that has this gradient, one unit from its mean.
    Flat directions start at the unit, and grow when explored. In a coordinate near 1e12, a step of
    1 would be lost in rounding, so there the unit is the distance over which the density changes.
    """
    steepness = jnp.where(jnp.isfinite(gradient), jnp.abs(gradient), 1.0)
    units = jnp.clip(1 / steepness, 1.0, widest_unit(x))
    return units * jax.lax.rsqrt(jnp.maximum(units * steepness, 1.0))


def are_changing(old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns whether one of a metric's scales is far from 1, and still moves quickly away."""
    is_growing = (new > LEARNABLE) & (new > _QUICK_CHANGE * old)
    is_shrinking = (new < LEARNABLE**-2) & (_QUICK_CHANGE * new < old)
    return (is_growing | is_shrinking).any()


def are_mistaken(units: Any, scales: Any) -> Any:
    """Returns whether the `scales` that were measured are too uneven in these `units` to learn."""
    ratios = scales / units
    return ratios.max() > LEARNABLE * namespace(ratios).minimum(ratios.min(), 1)
