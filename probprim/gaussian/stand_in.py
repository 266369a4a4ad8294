"""A Gaussian stand-in for the terms of a density that are not Gaussian in the variables.

Those terms read the variables through predictors, such as a logit. Each entry of a predictor gets
the mean slope and curvature of the density at some points. Any stand-in gives an exact transport,
and a better one gives a rounder posterior.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._util import compat
from ..optimize.expressions import Value, upstream
from .dependence import SCALED
from .elimination import Rows
from .graph import compute
from .system import System, by_row


class StandIn(NamedTuple):
    """The mean of the variables, and for each predictor its mean slopes and curvatures."""

    centre: jax.Array
    slopes: list[jax.Array]
    curvatures: list[jax.Array]


def find_predictors(system: System, totals: Sequence[Value]) -> list[Value]:
    """The last values on the way to `totals` that are affine with fixed coefficients."""
    marks = system.marks

    def is_plain(x: Value) -> bool:
        return marks.is_affine(x) and SCALED not in marks[x]

    leaves = upstream(totals, lambda x: is_plain(x) or not marks.variables(x))[1]
    predictors = [x for x in leaves if is_plain(x) and x is not system.unknown]

    def is_derived(x: Value, is_first: bool = True) -> bool:
        """As `y * eta` is from `eta`, in a density that the user wrote out."""
        if not marks.variables(x) or (x in predictors and not is_first):
            return True
        is_elementwise = x.step is not None and compat.is_elementwise(x.step.eqn)
        return is_elementwise and all(is_derived(one, False) for one in x.operands)

    return [x for x in predictors if not is_derived(x)]


def empty(system: System, predictors: Sequence[Value]) -> StandIn:
    dtype = system.unknown.aval.dtype
    zeros = [np.zeros(x.size, dtype) for x in predictors]
    return StandIn(np.zeros(system.size, dtype), zeros, zeros)  # type: ignore[arg-type]


def fit(
    system: System,
    predictors: Sequence[Value],
    totals: Sequence[Value],
    locate: Callable[[jax.Array], tuple[dict[Value, Any], jax.Array]],
    points: jax.Array,
) -> StandIn:
    """`locate(point)` gives the system's inputs and the variables there.

    A curvature is the change in the slope across the spread of the points, so a kink has one too.
    """

    def moments(sums: Any, point: jax.Array) -> tuple[Any, None]:
        given, v = locate(point)
        values = compute(system.at(given, v), predictors)
        count, centre, means, squares = sums
        moved = [mean + (x - mean) / (count + 1) for x, mean in zip(values, means)]
        squares = [s + (x - a) * (x - b) for s, x, a, b in zip(squares, values, means, moved)]
        return (count + 1, centre + (v - centre) / (count + 1), moved, squares), None

    zeros = [jnp.zeros(x.shape, x.aval.dtype) for x in predictors]
    start = (jnp.zeros(()), jnp.zeros(system.size), zeros, zeros)
    count, centre, means, squares = lax.scan(moments, start, points)[0]
    spreads = [
        jnp.where(s > 0, jnp.sqrt(s / count), 0.002 * (1 + jnp.abs(mean)))
        for s, mean in zip(squares, means)
    ]

    def slopes(sums: Any, number: jax.Array) -> tuple[Any, None]:
        given, v = locate(points[number // 2])
        given = system.at(given, v)
        # Each point is moved in a random direction, and then in the opposite one.
        signs = [_signs(x.shape, i, number) for i, x in enumerate(predictors)]
        values = [x + s * d for x, s, d in zip(compute(given, predictors), signs, spreads)]

        def total(values: list[jax.Array]) -> Any:
            return sum(x.sum() for x in compute(given | dict(zip(predictors, values)), totals))

        terms = [(g, -g * s, g**2) for g, s in zip(jax.grad(total)(values), signs)]
        return jax.tree.map(lambda a, b: a + b / (2 * count), sums, terms), None

    sums = lax.scan(slopes, [(x, x, x) for x in zeros], jnp.arange(2 * len(points)))[0]
    curvatures = [
        # Where the density curves upwards or not at all, the information in its slope stands in.
        jnp.maximum(jnp.where(change > 0, change / spread, square), 1e-8 * square)
        for (_, change, square), spread in zip(sums, spreads)
    ]
    finite = [jnp.isfinite(w) & jnp.isfinite(one[0]) for w, one in zip(curvatures, sums)]
    return StandIn(
        jnp.nan_to_num(centre),
        [jnp.where(ok, one[0], 0).ravel() for ok, one in zip(finite, sums)],
        [jnp.where(ok, w, 0).ravel() for ok, w in zip(finite, curvatures)],
    )


def _signs(shape: tuple[int, ...], stream: int, number: jax.Array) -> jax.Array:
    """A hash of each position, which compiles far sooner than JAX's generator."""
    bits = jnp.arange(np.prod(shape, dtype=int), dtype=jnp.uint32) * np.uint32(0x9E3779B1)
    bits += (number // 2 * 64 + stream + 1).astype(jnp.uint32) * np.uint32(0x85EBCA77)
    bits = (bits ^ bits >> 15) * np.uint32(0xC2B2AE3D)
    is_up = ((bits ^ bits >> 13) * np.uint32(0x27D4EB2F) >> 31) != number % 2
    return jnp.where(is_up, 1.0, -1.0).reshape(shape)


def rows(
    system: System,
    given: dict[Value, Any],
    predictors: Sequence[Value],
    stand_in: StandIn,
    is_diagonal: bool,
) -> list[Rows]:
    """A set for each predictor. If `is_diagonal`, one for each array of variables instead."""
    matrices = [by_row(one) for one in system.linearize(given, predictors)[1]]
    # A predictor may be NaN in a row that is masked.
    matrices = [(places, jnp.nan_to_num(weights)) for places, weights in matrices]
    each = list(zip(matrices, stand_in.slopes, stand_in.curvatures))
    centre = jnp.pad(stand_in.centre, (1, 0))
    if is_diagonal:
        slope = curvature = jnp.zeros_like(centre)
        for (places, weights), slopes, curvatures in each:
            slope = slope.at[places].add(slopes[:, None] * weights)
            curvature = curvature.at[places].add(curvatures[:, None] * weights**2)
        own = [by_row(one) for one in system.linearize(given, system.variables)[1]]
        each = [(one, slope[one[0][:, 0]], curvature[one[0][:, 0]]) for one in own]
    made = []
    for (places, weights), slopes, curvatures in each:
        root = jnp.sqrt(curvatures)
        offsets = root * (weights * centre[places]).sum(1) + slopes / jnp.where(root > 0, root, 1)
        made.append(Rows(places, root[:, None] * weights, -offsets))
    return made
