"""Splits off the part of a function that does not depend on its argument, and does it once.

The function is interpreted as `Expressions`, which evaluates each step whose operands are known.
The other steps are offered to the rewrites of this folder as they are recorded. What remains is a
function of the argument and of some stored arrays, with the same value but for rounding.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
from jax.extend.core import primitives

from .._util import compat
from .._util.compat import Equation
from ..flat.expressions import Expressions, Step, Value, evaluate, is_stored, upstream
from .columns import pick_before_gather
from .exponentials import rewrite_exp
from .lanes import in_lanes
from .parallel import side_by_side
from .recurrences import rolled
from .scatters import avoid_scatters
from .stretches import scan_in_stretches
from .sufficient import Shortcuts, rewrite_sum

# These primitives are worth moving out of a scan. Any other is as quick to compute again in the
# scan as to read from memory.
_EXPENSIVE = {"lgamma", "digamma", "log", "log1p", "exp", "expm1", "pow", "erf", "erfc", "erf_inv"}
_EXPENSIVE |= {"sin", "cos", "tanh", "logistic", "cholesky", "triangular_solve", "dot_general"}
# Work on the latents is done for all of a scan's steps at once only if it takes little memory: it
# must be elementwise or in _LIGHT, and give at most _MOST_ELEMENTS for each step. That limit is a
# round choice. A higher one stores more for each step, and a lower one leaves more in the loop.
_LIGHT = {"reduce_sum", "broadcast_in_dim", "reshape", "squeeze"}
_MOST_ELEMENTS = 64
# A longer scan runs in stretches of this many steps, for the reason that `stretches.py` gives. This
# is a round choice. Shorter stretches add iterations of the outer loop.
_LONGEST_SCAN = 4096


def hoist(
    fun: Callable[[jax.Array], Sequence[jax.Array]],
    example: jax.ShapeDtypeStruct,
    shortcuts: Shortcuts,
) -> jax.tree_util.Partial:
    """Does now all the work of `fun` that does not depend on its argument.

    XLA would leave such work inside a loop, where `lgamma(y + 1)` can cost more than all the rest.
    `fun` returns several arrays. The result is a function `(x, wanted)` that computes only those
    at the indices `wanted`.
    """
    expressions = Expressions(functools.partial(_rewrite, shortcuts))
    argument = Value(jax.core.ShapedArray(example.shape, example.dtype))
    totals = expressions.call(fun, argument, rewrite=True)
    totals = in_lanes(expressions, argument, rolled(expressions, argument, totals))
    avoid_scatters(expressions, totals)
    rest, stored = _remainder(expressions, [argument], totals)
    arrays = [x.known for x in stored]
    return jax.tree_util.Partial(lambda arrays, x, wanted: rest(arrays, [x], wanted), arrays)


def _rewrite(
    shortcuts: Shortcuts, into: Expressions, eqn: Equation, operands: list[Value]
) -> list[Value] | None:
    if eqn.primitive is primitives.scan_p and not eqn.effects:
        return side_by_side(into, eqn, operands) or _out_of_scan(into, eqn, operands)
    cheaper = rewrite_exp(into, eqn, operands) or pick_before_gather(into, eqn, operands)
    return cheaper or rewrite_sum(into, eqn, operands, shortcuts)


@dataclasses.dataclass(frozen=True, eq=False)
class _Remainder:
    """The steps that are left after hoisting, as a function of the stored arrays and the arguments.

    A call runs only the steps that have effects, or that the outputs at the indices `wanted` need.
    """

    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]

    def __call__(self, stored: list, arguments: list, wanted: Sequence[int] | None = None) -> list:
        outputs = self.outputs if wanted is None else [self.outputs[i] for i in wanted]
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if step.eqn.effects or not needed.isdisjoint(step.results):
                needed.update(step.operands)
                steps.append(step)
        return evaluate(reversed(steps), dict(zip(self.inputs, [*stored, *arguments])), outputs)


def _remainder(
    expressions: Expressions, arguments: list[Value], results: list[Value]
) -> tuple[_Remainder, list[Value]]:
    """Returns the work that depends on the arguments, and the known values that it reads."""
    effects = [step for step in expressions.steps if step.eqn.effects]
    given = set(arguments)
    steps, leaves = upstream(results, lambda x: is_stored(x) or x in given, effects)
    stored = [x for x in leaves if x.is_known and not x.is_literal]

    # The function is cached, so it gets copies that hold on to no array or tracer.
    @functools.cache
    def bare(value: Value) -> Value:
        return value if value.is_literal else Value(value.aval)

    steps = [Step(0, s.eqn, [*map(bare, s.operands)], [*map(bare, s.results)]) for s in steps]
    return _Remainder(steps, [*map(bare, [*stored, *arguments])], [*map(bare, results)]), stored


def _out_of_scan(into: Expressions, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    """Rewrites a scan so that work which needs no carry is done first, for all steps at once.

    That is the work on the data alone, and expensive work on the latents. The new scan also does
    repeated work in its body only once, avoids scatters on an accelerator, and runs in stretches if
    it is long. Returns the scan's results, or None if there is nothing to gain.
    """
    consts, init, xs = compat.split_scan_operands(eqn, operands)
    body = eqn.params["jaxpr"]
    avals = [var.aval for var in compat.open_jaxpr(body)[0].invars]
    is_known = [x.is_known for x in consts] + [False] * len(init) + [x.is_known for x in xs]
    # The body in two parts, before the loop and inside it, if splitting it pays.
    halves: list[_Remainder] = []
    length, options = eqn.params["length"], {x: eqn.params[x] for x in ("reverse", "unroll")}

    def split(data: list) -> tuple[list, list]:
        """Splits the body, given one step's known `xs`, and fills in `halves` if that pays.

        Returns the arrays that the halves store, as a list for each half, twice over. The first
        result has the arrays that all steps share, and the second those that vary. Each has None in
        the places of the other's arrays.
        """
        inner = Expressions(functools.partial(_rewrite, Shortcuts()))
        known = iter([*(x.known for x in consts if x.is_known), *data])
        args = [inner.constant(next(known)) if k else Value(a) for k, a in zip(is_known, avals)]
        results = inner.inline(body, args, rewrite=True)
        unknown = [x for x in args if not x.is_known]
        carry = args[len(consts) : len(consts) + len(init)]
        rows = [x for x in args[len(consts) + len(init) :] if not x.is_known]
        early = _made_early(inner, carry, rows, results)
        had_scatters = avoid_scatters(inner, results)
        first, before = _remainder(inner, [x for x in unknown if x not in carry], early)
        second, after = _remainder(inner, [*unknown, *early], results)
        done = (step for step in inner.steps if step.results and step.results[0].is_known)
        is_cheaper = early or _is_expensive(done) or inner.has_merged or had_scatters
        if is_cheaper or length > _LONGEST_SCAN:
            halves.extend([first, second])
        arrays = [[x.known for x in before], [x.known for x in after]]
        return (
            [[None if compat.is_batched(x) else x for x in some] for some in arrays],
            [[x if compat.is_batched(x) else None for x in some] for some in arrays],
        )

    for_all = jax.vmap(split, out_axes=(None, 0), axis_size=length)
    fixed, varying = for_all([x.known for x in xs if x.is_known])
    if not halves:
        return None
    before_loop, in_loop = halves
    later = [[x for x in consts if not x.is_known], init, [x for x in xs if not x.is_known]]
    flat, tree = jax.tree.flatten(later)

    def stored(part: int, row: list) -> list:
        return [b if a is None else a for a, b in zip(fixed[part], row)]

    def scan(*arrays: jax.Array) -> tuple[list, list]:
        shared, start, inputs = jax.tree.unflatten(tree, arrays)

        def early(data: list, row: list) -> list:
            return before_loop(stored(0, data), [*shared, *row])

        def step(carry: list, row: tuple) -> tuple[list, list]:
            outs = in_loop(stored(1, row[0]), [*shared, *carry, *row[1], *row[2]])
            return outs[: len(init)], outs[len(init) :]

        made = jax.vmap(early, axis_size=length)(varying[0], inputs)
        rows = (varying[1], inputs, made)
        return scan_in_stretches(step, start, rows, length, _LONGEST_SCAN, **options)

    return into.call(scan, *flat)


def _made_early(
    body: Expressions, carry: list[Value], rows: list[Value], results: list[Value]
) -> list[Value]:
    """Returns the values in a scan's body that read `xs` but not the carry, if they are expensive.

    Such values can be computed for all steps at once, before the loop.
    """
    if any(step.eqn.effects for step in body.steps):
        return []
    late, free = set(carry), set(rows)
    for step in body.steps:
        if all(x.is_known for x in step.operands):
            continue
        if not (late.isdisjoint(step.operands) and _is_light(step.eqn)):
            late.update(step.results)
        elif any(x in free or compat.is_batched(x.known) for x in step.operands):
            free.update(step.results)
    _, needed = upstream(results, lambda x: is_stored(x) or x in free)
    early = [x for x in needed if x in free and x.step]
    return early if _is_expensive(upstream(early, lambda x: x not in free)[0]) else []


def _is_light(eqn: Equation) -> bool:
    is_plain = eqn.primitive.name in _LIGHT or compat.is_elementwise(eqn)
    return is_plain and all(x.aval.size <= _MOST_ELEMENTS for x in eqn.outvars)


def _is_expensive(steps: Iterable[Step]) -> bool:
    return any(step.eqn.primitive.name in _EXPENSIVE for step in steps)
