"""Fits a Gaussian stand-in for the terms of a density that are not Gaussian in the variables.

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
from ..flat.expressions import Value, upstream
from ..flat.graph import compute
from .blocks import SparseRows
from .dependence import SCALED
from .system import System, flat, rows_of
from .terms import Terms


class StandIn(NamedTuple):
    """The mean of the variables, and for each predictor its mean slopes and curvatures."""

    centre: jax.Array
    slopes: list[jax.Array]
    curvatures: list[jax.Array]


def find_predictors(system: System, totals: Sequence[Value]) -> list[Value]:
    """Returns the last values on the way to `totals` that are affine with fixed coefficients."""
    marks = system.marks

    def is_plain(x: Value) -> bool:
        return marks.is_affine(x) and SCALED not in marks[x]

    leaves = upstream(totals, lambda x: is_plain(x) or not marks.variables(x))[1]
    predictors = [x for x in leaves if is_plain(x) and x is not system.unknown]

    def is_derived(x: Value, is_first: bool = True) -> bool:
        """Returns whether x is an elementwise function of other predictors.

        An example is `y * eta`, in a density that the user wrote out.
        """
        if not marks.variables(x) or (x in predictors and not is_first):
            return True
        is_elementwise = x.step is not None and compat.is_elementwise(x.step.eqn)
        return is_elementwise and all(is_derived(one, False) for one in x.operands)

    return [x for x in predictors if not is_derived(x)]


def empty(size: int, predictor_sizes: Sequence[int]) -> StandIn:
    """Returns the stand-in that ignores the likelihood."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    zeros = [np.zeros(x, dtype) for x in predictor_sizes]
    return StandIn(np.zeros(size, dtype), zeros, zeros)  # type: ignore[arg-type]


class Probe(NamedTuple):
    """The variables and the predictors' `values` at a point, and the log density of those."""

    variables: jax.Array
    values: list[jax.Array]
    total: Callable[[list[jax.Array]], Any]


def probe(
    system: System,
    predictors: Sequence[Value],
    totals: Sequence[Value],
    given: dict[Value, Any],
    v: jax.Array,
) -> Probe:
    """Returns the probe of a system at the variables `v`, with flat predictors."""
    given = system.at(given, v)

    def total(values: list[jax.Array]) -> Any:
        shaped = {one: x.reshape(one.shape) for one, x in zip(predictors, values)}
        return sum(x.sum() for x in compute(given | shaped, totals))

    return Probe(v, [x.ravel() for x in compute(given, predictors)], total)


def fit(probe_at: Callable[[jax.Array], Probe], points: jax.Array, blank: StandIn) -> StandIn:
    """Returns the stand-in around some points. `blank` is the `empty` one of its shapes.

    A curvature is the change in the slope across the spread of the points, so a kink has one too.
    """

    def moments(sums: Any, point: jax.Array) -> tuple[Any, None]:
        v, values, _ = probe_at(point)
        count, centre, means, squares = sums
        moved = [mean + (x - mean) / (count + 1) for x, mean in zip(values, means)]
        squares = [s + (x - a) * (x - b) for s, x, a, b in zip(squares, values, means, moved)]
        return (count + 1, centre + (v - centre) / (count + 1), moved, squares), None

    zeros = list(map(jnp.zeros_like, blank.slopes))
    start = (jnp.zeros(()), jnp.zeros_like(blank.centre), zeros, zeros)
    count, centre, means, squares = lax.scan(moments, start, points)[0]
    # A predictor that does not vary among the points is moved by a small share of its size.
    spreads = [
        jnp.where(s > 0, jnp.sqrt(s / count), 0.002 * (1 + jnp.abs(mean)))
        for s, mean in zip(squares, means)
    ]

    def slopes(sums: Any, number: jax.Array) -> tuple[Any, None]:
        _, values, total = probe_at(points[number // 2])
        # Each point is moved in a random direction, and then in the opposite one.
        signs = [_signs(len(x), i, number) for i, x in enumerate(values)]
        values = [x + s * d for x, s, d in zip(values, signs, spreads)]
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
        [jnp.where(ok, one[0], 0) for ok, one in zip(finite, sums)],
        [jnp.where(ok, w, 0) for ok, w in zip(finite, curvatures)],
    )


def _signs(size: int, stream: int, number: jax.Array) -> jax.Array:
    """Returns pseudo-random signs, which are opposite for the numbers 2k and 2k + 1.

    They come from a hash of each position, which compiles far sooner than JAX's generator.
    """
    bits = jnp.arange(size, dtype=jnp.uint32) * np.uint32(0x9E3779B1)
    bits += (number // 2 * 64 + stream + 1).astype(jnp.uint32) * np.uint32(0x85EBCA77)
    bits = (bits ^ bits >> 15) * np.uint32(0xC2B2AE3D)
    is_up = ((bits ^ bits >> 13) * np.uint32(0x27D4EB2F) >> 31) != number % 2
    return jnp.where(is_up, 1.0, -1.0)


class Quadratic(NamedTuple):
    """A stand-in as a function of the variables. `terms` has the `Terms` of each predictor."""

    terms: list[Terms]
    fitted: StandIn

    @staticmethod
    def of(
        system: System, given: dict[Value, Any], predictors: Sequence[Value], fitted: StandIn
    ) -> "Quadratic":
        terms = map(flat, system.linearize(given, predictors)[1])
        # A predictor may be NaN in a row that is masked.
        return Quadratic([Terms(x.places, jnp.nan_to_num(x.weights)) for x in terms], fitted)

    def slope(self) -> jax.Array:
        """Returns the slope at the centre. Its first entry is for place 0, which is no variable."""
        return self._gathered([x.weights * g for x, g in zip(self.terms, self.fitted.slopes)])

    def diagonal(self) -> jax.Array:
        """Returns the diagonal of the curvature. Its first entry is for place 0 too."""
        pairs = zip(self.terms, self.fitted.curvatures)
        return self._gathered([w * x.weights**2 for x, w in pairs])

    def curvature(self, v: jax.Array) -> jax.Array:
        """Returns the product of the curvature with a vector of variables."""
        v = jnp.pad(v, (1, 0))
        pairs = zip(self.terms, self.fitted.curvatures)
        parts = [x.weights * w * (x.weights * v[x.places]).sum(0) for x, w in pairs]
        return self._gathered(parts)[1:]

    def _gathered(self, parts: list[jax.Array]) -> jax.Array:
        """Adds up, by variable, an array for the terms of each predictor."""
        total = jnp.zeros(len(self.fitted.centre) + 1)
        for one, part in zip(self.terms, parts):
            total = total.at[one.places].add(part)
        return total


def rows(
    system: System,
    given: dict[Value, Any],
    predictors: Sequence[Value],
    stand_in: StandIn,
    is_diagonal: bool,
) -> list[SparseRows]:
    """Returns the stand-in as a set of rows for each predictor.

    If `is_diagonal`, there is a set for each array of variables instead.
    """
    whole = Quadratic.of(system, given, predictors, stand_in)
    each = list(zip(whole.terms, stand_in.slopes, stand_in.curvatures))
    if is_diagonal:
        slope, curvature = whole.slope(), whole.diagonal()
        own = map(flat, system.linearize(given, system.variables)[1])
        each = [(one, slope[one.places[0]], curvature[one.places[0]]) for one in own]
    made = []
    centre = jnp.pad(stand_in.centre, (1, 0))
    for (places, weights), slopes, curvatures in each:
        root = jnp.sqrt(curvatures)
        offsets = root * (weights * centre[places]).sum(0) + slopes / jnp.where(root > 0, root, 1)
        made.append(rows_of(places, root * weights, -offsets))
    return made
