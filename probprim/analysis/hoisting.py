"""Splits off the part of a function that does not depend on its argument."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import primitives

from ..core import compat
from ..core.compat import Equation
from .exponentials import rewrite_exp
from .expressions import Expressions, Step, Value, evaluate, is_stored, upstream
from .sufficient import rewrite_sum

# Anything else is as quick to compute again in a scan as to read from memory.
_DEAR = {"lgamma", "digamma", "log", "log1p", "exp", "expm1", "pow", "erf", "erfc", "erf_inv"}
_DEAR |= {"sin", "cos", "tanh", "logistic", "cholesky", "triangular_solve", "dot_general"}


def hoist(fun: Callable[[Any], Any], example: Any, *, sufficient: bool) -> jax.tree_util.Partial:
    """`fun`, from an array to an array, with all that its closure decides done now.

    XLA leaves such work inside a loop, where `lgamma(y + 1)` can cost more than all the rest.
    """
    expressions = Expressions(functools.partial(_rewrite, sufficient))
    argument = Value(jax.core.ShapedArray(example.shape, example.dtype))
    results = expressions.call(fun, argument, rewrite=True)
    rest, stored = _remainder(expressions, [argument], results)
    return jax.tree_util.Partial(lambda arrays, x: rest(arrays, [x])[0], [x.known for x in stored])


def _rewrite(sufficient: bool, into: Expressions, eqn: Equation, operands: list[Value]) -> Any:
    if eqn.primitive is primitives.scan_p and not eqn.effects:
        return _out_of_scan(into, eqn, operands)
    return rewrite_exp(into, eqn, operands) or rewrite_sum(into, eqn, operands, sufficient)


def _remainder(
    expressions: Expressions, arguments: list[Value], results: list[Value]
) -> tuple[Callable[[list, list], list], list[Value]]:
    """What is left to do, as a function of stored values and the arguments; and those values."""
    effects = [step for step in expressions.steps if step.eqn.effects]
    steps, leaves = upstream(results, is_stored, effects)
    stored = [x for x in leaves if x.is_known and not x.is_literal]

    # The function is cached, so it gets copies that hold on to no array or tracer.
    @functools.cache
    def bare(value: Value) -> Value:
        return value if value.is_literal else Value(value.aval)

    steps = [Step(0, s.eqn, [*map(bare, s.operands)], [*map(bare, s.results)]) for s in steps]
    names, outputs = [*map(bare, [*stored, *arguments])], [*map(bare, results)]
    return functools.partial(_run, steps, names, outputs), stored


def _run(steps: list[Step], names: list[Value], outputs: list[Value], *arrays: list) -> list:
    return evaluate(steps, dict(zip(names, [*arrays[0], *arrays[1]])), outputs)


def _out_of_scan(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    """Computes the part of a scan's body that the data decide, for all steps at once."""
    consts, init, xs = compat.split_scan_operands(eqn, operands)
    body = eqn.params["jaxpr"]
    avals = [var.aval for var in compat.open_jaxpr(body)[0].invars]
    is_known = [x.is_known for x in consts] + [False] * len(init) + [x.is_known for x in xs]
    found: dict[str, Any] = {}

    def split(rows: list) -> tuple[list, list]:
        inner = Expressions(functools.partial(_rewrite, False))
        known = iter([*(x.known for x in consts if x.is_known), *rows])
        args = [inner.constant(next(known)) if k else Value(a) for k, a in zip(is_known, avals)]
        results = inner.inline(body, args, rewrite=True)
        found["rest"], stored = _remainder(inner, [x for x in args if not x.is_known], results)
        done = (step for step in inner.steps if step.results and step.results[0].is_known)
        found["pays"] = any(step.eqn.primitive.name in _DEAR for step in done)
        arrays = [x.known for x in stored]
        return (
            [None if compat.is_batched(x) else x for x in arrays],
            [x if compat.is_batched(x) else None for x in arrays],
        )

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    for_all = jax.vmap(split, out_axes=(None, 0), axis_size=options["length"])
    fixed, varying = for_all([x.known for x in xs if x.is_known])
    if not found["pays"]:
        return None
    later = [[x for x in consts if not x.is_known], init, [x for x in xs if not x.is_known]]
    flat, tree = jax.tree.flatten(later)

    def scan(*arrays: Any) -> Any:
        shared, start, inputs = jax.tree.unflatten(tree, arrays)

        def step(carry: list, row: Any) -> Any:
            stored = [b if a is None else a for a, b in zip(fixed, row[0])]
            outs = found["rest"](stored, [*shared, *carry, *row[1]])
            return outs[: len(init)], outs[len(init) :]

        return jax.lax.scan(step, start, (varying, inputs), **options)

    return into.call(scan, *flat)
