"""Finds the peak of a system's density by Newton's method, and factors its curvature there.

Each step solves with the exact Hessian, and is halved until the density rises. Where minus that
Hessian is not positive, the next step leaves out its negative rows, and so surely leads uphill. The
peak's derivative comes from the implicit function theorem, and not from the steps.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..flat.expressions import Value
from ..flat.graph import compute
from ..jaxpr.tangents import moving_positions, varying_only
from .curvature import Coupled
from .elimination import Factor, factor
from .ordering import Ordering
from .system import LinearResidual, System

# The limits on Newton's steps, and on the halvings of one step, are round choices. From a poor
# start, the method takes about one step for each unit of a log rate. Lower limits would give NaN
# where there is a peak, and higher ones only delay a failure.
_MOST_STEPS, _MOST_HALVINGS = 200, 40
# A step that promises less gain in log density than this is in the quadratic region, and is taken
# whole. This is a judgement. With a larger value a step could overshoot unchecked, and with a
# smaller one the line search would compare heights that differ by little more than rounding.
_SMALL_GAIN = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class PeakSearch:
    """A log density that is quadratic in the `equations`, plus the `totals` of the other sites."""

    system: System
    equations: list[LinearResidual]
    totals: list[Value]
    coupled: list[Coupled]
    ordering: Ordering

    def log_density(self, inputs: list, v: jax.Array) -> jax.Array:
        """Returns the log density, but for terms that do not depend on the variables."""
        given = self._at(inputs, v)
        differences = compute(given, [one.difference for one in self.equations])
        squares = (
            (x / compute(given, [one.scale])[0] if one.scale else x) ** 2
            for one, x in zip(self.equations, differences)
        )
        return self._total(given) - 0.5 * sum(x.sum() for x in squares)

    def factor(self, inputs: list, v: jax.Array, share: Any = None) -> Factor:
        """Returns the factor of minus the Hessian at `v`.

        `share` scales the rows that count against the others. With 0, the matrix is surely
        positive.
        """
        given, at_v = dict(zip(self.system.inputs, inputs)), self._at(inputs, v)
        # Every predictor is held, since one may be computed from another of a different set.
        every = [x for one in self.coupled for x in one.predictors]
        at_v |= dict(zip(every, compute(at_v, every)))
        rows = self.system.rows(given, self.equations)
        for one in self.coupled:

            def total(values: list, predictors: tuple = one.predictors) -> Any:
                return self._total(at_v | dict(zip(predictors, values)))

            terms = self.system.linearize(given, one.predictors)[1]
            positive, negative = one.rows(terms, compute(at_v, one.predictors), total)
            rows += [positive, negative._replace(scale=share)]
        return factor(self.ordering.stages, rows)

    def slope(self, inputs: list, v: jax.Array) -> jax.Array:
        return jax.grad(self.log_density, 1)(inputs, v)

    def _total(self, given: dict[Value, Any]) -> Any:
        return sum(x.sum() for x in compute(given, self.totals))

    def _at(self, inputs: list, v: jax.Array) -> dict[Value, Any]:
        return self.system.at(dict(zip(self.system.inputs, inputs)), v)


class _Search(NamedTuple):
    """The state of Newton's method, whose last step promised this `gain`.

    If `is_exact`, the next step uses the true Hessian.
    """

    v: jax.Array
    num_steps: jax.Array
    gain: jax.Array
    is_exact: jax.Array
    has_ended: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def peak(problem: PeakSearch, inputs: list, start: jax.Array) -> jax.Array:
    """Returns the variables at the peak, or NaN if none is found."""
    eps = jnp.finfo(start.dtype).eps

    def step(old: _Search) -> _Search:
        height, slope = jax.value_and_grad(problem.log_density, 1)(inputs, old.v)
        direction = problem.factor(inputs, old.v, old.is_exact.astype(start.dtype)).divide(slope)
        gain = 0.5 * slope @ direction
        is_sound = gain >= 0
        rounding = 100 * eps * jnp.abs(height)
        is_near = gain < _SMALL_GAIN + rounding

        def has_failed(count: jax.Array) -> jax.Array:
            is_higher = problem.log_density(inputs, old.v + direction * 0.5**count) > height
            return is_sound & ~is_near & ~is_higher & (count < _MOST_HALVINGS)

        halvings = lax.while_loop(has_failed, lambda count: count + 1, jnp.zeros((), start.dtype))
        v = jnp.where(is_sound, old.v + direction * 0.5**halvings, old.v)
        # The next gain would be about the square of this one, unless rounding has set a floor.
        has_ended = (
            old.is_exact & is_sound & ((gain < eps**0.75) | (is_near & (gain > old.gain / 2)))
        )
        count = jnp.where(is_sound | old.is_exact, old.num_steps + 1, _MOST_STEPS)
        return _Search(v, count, jnp.where(old.is_exact, gain, jnp.inf), is_sound, has_ended)

    first = (jnp.int32(0), jnp.array(jnp.inf, start.dtype), jnp.array(True), jnp.array(False))
    last = lax.while_loop(
        lambda x: ~x.has_ended & (x.num_steps < _MOST_STEPS), step, _Search(start, *first)
    )
    return jnp.where(last.has_ended, last.v, jnp.nan)


@functools.partial(peak.defjvp, symbolic_zeros=True)
def _peak_jvp(problem: PeakSearch, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Returns the peak and its tangent, from the condition that the slope there stays zero.

    This rule is itself differentiable, to any order.
    """
    inputs, v = primals[0], peak(problem, *primals)
    moving = moving_positions(tangents[0])
    slope = varying_only(lambda *inputs: problem.slope(list(inputs), v), inputs, moving)
    change = jax.jvp(slope, [inputs[i] for i in moving], [tangents[0][i] for i in moving])[1]
    return v, problem.factor(inputs, v).divide(change)
