"""Builds the flat graph that the solver works on, and finds an interval around each value.

The intervals show where an operand is never negative, so that a square or an absolute value can be
inverted. They also give the supports of the results.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives
from jax.scipy import special

from .._util import compat, stack
from .._util.compat import Equation
from ..flat.affinity import MOVES
from ..flat.expressions import Step, Value
from ..flat.graph import FlatGraph
from .functions import IDENTITIES, INF, MONOTONE, name_of

Interval = tuple[float, float]
ANYTHING = (-INF, INF)


@jax.jit
def ndtr(x: jax.Array) -> jax.Array:
    """Computes the normal CDF as one call, which `MONOTONE` knows by this name."""
    return special.ndtr(x)


class WholeFunctions(FlatGraph):
    """A flat graph that keeps each scan and each monotone function as one step.

    A `cond` becomes a choice among the results of its branches.
    """

    def _apply(self, rewrite: bool, eqn: Equation, operands: list[Value]) -> list[Value]:
        if eqn.primitive is primitives.scan_p or name_of(eqn) in MONOTONE:
            return self._record(eqn, operands, [None] * len(eqn.outvars))
        outs = super()._apply(rewrite, eqn, operands)
        if eqn.primitive.name == "mul" and (argument := _argument_of_ndtr(outs[0])):
            return self.call(ndtr, argument)
        return outs


def _argument_of_ndtr(value: Value) -> Value | None:
    """Returns x if the value is the normal CDF of x, and otherwise None.

    JAX writes that CDF as half of a choice between `1 + erf` and two uses of `erfc`.
    """
    path = ("select_n", "add", "erf", "mul")
    for name in path:
        value = next((x for x in value.operands if x.operation == name), value)
        if value.operation != name:
            return None
    assert value.step is not None
    call = stack.library_call(value.step.eqn)
    return value.operands[0] if call is None or call.name in ("ndtr", "cdf") else None


def moved_operands(step: Step) -> list[int]:
    """Returns the positions of the operands whose entries a step moves. The others are indices."""
    with_indices = {
        "gather": [0],
        "dynamic_slice": [0],
        "dynamic_update_slice": [0, 1],
        "scatter": [0, 2],
    }
    return with_indices.get(step.eqn.primitive.name, list(range(len(step.operands))))


class Intervals:
    """Bounds all the entries of a value, by interval arithmetic on the numbers that can be read.

    `limits` has, for each latent, a lower and an upper bound: a number or another value.
    """

    def __init__(self, data: Mapping[Value, Any], limits: Mapping[Value, tuple]):
        self._data, self._limits = data, limits
        self._found: dict[Value, Interval] = {}

    def of(self, value: Value | float) -> Interval:
        """Returns a lower and an upper bound that hold for every entry of the value."""
        if not isinstance(value, Value):
            return float(value), float(value)
        if value not in self._found:
            with np.errstate(all="ignore"):
                low, high = self._find(value)
            self._found[value] = ANYTHING if math.isnan(low) or math.isnan(high) else (low, high)
        return self._found[value]

    def _find(self, value: Value) -> Interval:
        if value in self._limits:
            return self.of(self._limits[value][0])[0], self.of(self._limits[value][1])[1]
        if value.step is None:
            array = self._data.get(value, value.known)
            is_readable = array is not None and compat.is_readable(array) and value.size
            return _hull(np.ravel(array)) if is_readable else ANYTHING
        step, name = value.step, name_of(value.step.eqn)
        if name in MOVES or name == "select_n":
            places = moved_operands(step)
            if name == "select_n":  # The first operand only chooses among the others.
                places = places[1:]
            return _hull([x for i in places for x in self.of(step.operands[i])])
        if name in IDENTITIES and value.aval.dtype.kind in ("f", step.operands[0].aval.dtype.kind):
            return self.of(step.operands[0])
        if name in MONOTONE:
            return _image(step, self.of(step.operands[0]))
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](step.eqn, *map(self.of, step.operands))
        return ANYTHING


def _hull(numbers: Any) -> Interval:
    return float(np.min(numbers)), float(np.max(numbers))


def _image(step: Step, interval: Interval) -> Interval:
    """Returns the interval to which a monotone step maps this one."""
    _, low, high = MONOTONE[name_of(step.eqn)]
    if interval == ANYTHING:
        return low, high
    like = step.operands[0].aval
    with jax.core.eval_context():
        ends = [compat.rebind(step.eqn, [np.full(like.shape, x, like.dtype)])[0] for x in interval]
    first, last = _hull([np.ravel(x)[0] for x in ends])
    return (low, high) if math.isnan(first) else (first, last)


def _corners(operation: Callable, _: Equation, *intervals: Sequence[float]) -> Interval:
    """Returns the interval that covers `operation` at every combination of the intervals' ends."""
    # Zero times infinity stands for a product of zero and a finite number.
    results = [operation(*map(np.float64, xs)) for xs in itertools.product(*intervals)]
    return _hull(np.nan_to_num(results, posinf=INF, neginf=-INF))


def _power(exponent: float, base: Interval) -> Interval:
    if base[0] >= 0 or (exponent > 0 and exponent % 2 == 1):
        return _hull(np.power(base, exponent))
    return (0, INF) if exponent % 2 == 0 else ANYTHING


def _sum(_: Equation, terms: Interval) -> Interval:
    """Bounds a sum of any number of terms, each of which lies in the interval `terms`."""
    return terms[0] if terms[0] >= 0 else -INF, terms[1] if terms[1] <= 0 else INF


# By primitive, a function from the equation and its operands' intervals to the result's interval.
_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "add": lambda _, a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda _, a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda _, a: (-a[1], -a[0]),
    "mul": functools.partial(_corners, np.multiply),
    "div": lambda eqn, a, b: _corners(np.multiply, eqn, a, _power(-1, b)),
    "square": lambda _, a: _power(2, a),
    "integer_pow": lambda eqn, a: _power(eqn.params["y"], a),
    "pow": lambda eqn, a, b: _corners(np.power, eqn, a, b) if a[0] >= 0 else ANYTHING,
    "cumsum": _sum,
    "reduce_sum": _sum,
}
