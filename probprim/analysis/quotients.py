"""Finds where arithmetic makes the sign of a value, as `x / abs(x)` does, and so makes a jump.

Each result is followed as a product with a factor `sign(v)**parity * abs(v)**degree` for each
earlier value v that it is a multiple of. A factor of odd parity and degree 0 is the sign of v.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from .._util import compat
from .._util.compat import Equation, Jaxpr
from ..core.structure import user_jaxprs
from ..jaxpr.calls import function_name
from ..jaxpr.evaluation import equation_key

# These primitives raise their operand to a fixed power, up to its sign, type and shape.
_EXPONENTS: dict[str, float] = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_EXPONENTS |= dict.fromkeys(("neg", "convert_element_type", "broadcast_in_dim"), 1)


class _Factor(NamedTuple):
    """A power of one value. `kink` is an equation that took that value's size, if any did."""

    is_odd: bool
    degree: float
    kink: Equation | None = None

    def times(self, other: "_Factor") -> "_Factor":
        is_odd = self.is_odd != other.is_odd
        return _Factor(is_odd, self.degree + other.degree, self.kink or other.kink)


# The factors of a result, by the numbers of their values.
_Product = dict[int, _Factor]


def sizes_that_make_signs(jaxpr: Jaxpr) -> set[int]:
    """Returns the `id` of each equation that plays the part of the `abs` in `x / abs(x)`."""
    factors = (x for one in user_jaxprs(jaxpr) for x in _factors(compat.open_jaxpr(one)[0]))
    return {id(x.kink) for x in factors if x.is_odd and not x.degree}


def _factors(jaxpr: Jaxpr) -> Iterator[_Factor]:
    """Yields the factors of each result in a jaxpr."""
    # Values that are computed in the same way share a number, as in `(x - c) / abs(x - c)`.
    numbers: dict[Hashable, int] = {}
    products: dict[int, _Product] = {}

    def number(key: Any) -> int:
        key = np.asarray(key.val).tobytes() if isinstance(key, core.Literal) else key
        return numbers.setdefault(key, len(numbers))

    for eqn in (x for x in jaxpr.eqns if len(x.outvars) == 1):
        operands = list(map(number, eqn.invars))
        own = numbers[eqn.outvars[0]] = number(equation_key(eqn, operands))
        product = _product(eqn, [products.get(x, {}) | {x: _Factor(True, 1)} for x in operands])
        products[own] = {x: factor for x, factor in product.items() if factor.degree}
        yield from product.values()


def _product(eqn: Equation, operands: list[_Product]) -> _Product:
    """Returns the factors of an equation's result, given those of its operands."""
    name = function_name(eqn)
    literals = [x.val for x in eqn.invars if isinstance(x, core.Literal) and not np.ndim(x.val)]
    if name in ("mul", "div"):
        left, right = operands[0], _power(eqn, operands[1], 1 if name == "mul" else -1)
        return left | right | {x: left[x].times(right[x]) for x in left.keys() & right.keys()}
    # The positive part of a value jumps in the same quotients as its size does.
    if name in ("abs", "relu") or (name in ("max", "min") and literals == [0]):
        return {x: _Factor(False, y.degree, eqn) for one in operands for x, y in one.items()}
    if name == "pow" and isinstance(eqn.invars[1], core.Literal) and literals:
        return _power(eqn, operands[0], float(literals[-1]))
    exponent = eqn.params["y"] if name == "integer_pow" else _EXPONENTS.get(name)
    return {} if exponent is None else _power(eqn, operands[0], exponent)


def _power(eqn: Equation, product: _Product, exponent: float) -> _Product:
    """Returns the factors of a power. A root leaves out the odd ones, which must be positive."""
    if exponent % 1:
        even = {x: y for x, y in product.items() if not y.is_odd}
        return {x: _Factor(False, y.degree * exponent, eqn) for x, y in even.items()}
    return {
        x: _Factor(y.is_odd and exponent % 2 == 1, y.degree * exponent, y.kink)
        for x, y in product.items()
    }
