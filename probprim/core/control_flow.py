"""The walker's rules for `vmap`, `scan`, `cond` and the other equations that hold jaxprs.

Each rule builds its construct again through JAX's public functions, around a walk of its body. It
takes the walker, the equation, its operands, a key, and the values given for the sites inside. It
returns the equation's outputs, and the handler's results for those sites. Each lane or step gets
its own key and its own row of the values. The results are stacked along that axis, or added up if
the walker is `summed`.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives as jax_primitives

from .._util import compat, stack
from .._util.compat import Equation, Jaxpr
from .._util.errors import ModelError
from ..jaxpr import calls, layout
from ..jaxpr.evaluation import Atom
from ..jaxpr.layout import PyTree
from .inventory import Inventory
from .plates import bind_plate, plate_name
from .primitives import recording_sites, site_effect, sites_in, vmapped_p
from .site import Key, Named

# The outputs of an equation or a jaxpr, and the handler's results for the sites inside it.
Walked = tuple[list, Named]


class Walker(Protocol):
    """What the rules need from `walker.Walker`, which calls them."""

    sites: Inventory
    rules: Mapping[Callable, Callable]
    summed: bool
    has_own_results: bool

    def walk(self, closed: Jaxpr, args: Sequence, key: Key, values: Named) -> Walked: ...

    def require_own_size(self, atoms: Sequence[Atom]) -> None: ...


def _call(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    """Walks a call of a `pp.primitive`, or applies the walker's rule for it if there is one."""
    call, body = eqn.params["call"], eqn.params["jaxpr"]
    if call.origin in walker.rules:
        return _overridden(walker.rules[call.origin], eqn, operands), {}
    if site_effect in eqn.effects:
        return walker.walk(body, operands, key, values)
    if walker.has_own_results:
        return walker.walk(body, operands, None, {})
    # The call stays one equation, so that an enclosing transformation's rules can still find it.
    return calls.trace_call(call, lambda *xs: walker.walk(body, xs, None, {})[0], operands), {}


def _overridden(rule: Callable, eqn: Equation, operands: list) -> list:
    """Returns the outputs of the user's `rule` for a primitive, in place of the call's own.

    The rule runs under each `vmap` that was applied to the call. It must hold no site, and return
    the structure and shapes that the primitive does.
    """
    call = eqn.params["call"]

    def flat(*arrays: jax.Array) -> list:
        args, kwargs = call.arguments.build(arrays)
        with recording_sites() as made:
            outs, result = layout.flatten(rule(*args, **kwargs))
        if spec := next(itertools.chain(sites_in(eqn.params), made.values()), None):
            raise spec.error(
                f"is inside primitive {call.name!r}, or the rule for it.",
                "Move the site out, or leave the primitive out of `rules`.",
            )
        if result.tree != call.result.tree:
            raise mismatch(result.tree, call.result.tree)
        return outs

    def mismatch(given: object, expected: object) -> ModelError:
        return ModelError(
            f"the rule for primitive {call.name!r} returned {given}, not {expected}.",
            stack.equation_source(eqn),
            "Return the structure and shapes that the primitive itself does.",
        )

    for vmap in call.vmaps:
        flat = vmap.apply(flat)
    outs, avals = flat(*call.own(operands)), [var.aval for var in eqn.outvars]
    if (shapes := list(map(jnp.shape, outs))) != [aval.shape for aval in avals]:
        raise mismatch(f"shapes {shapes}", [aval.shape for aval in avals])
    return [
        x if jax.typeof(x) == a else jnp.asarray(x).astype(a.dtype) for x, a in zip(outs, avals)
    ]


def _jit(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    return walker.walk(eqn.params["jaxpr"], operands, key, values)


def _checkpoint(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    def body(*args: PyTree) -> Walked:
        return walker.walk(eqn.params["jaxpr"], *args)

    options = {"policy": eqn.params["policy"], "prevent_cse": bool(eqn.params["prevent_cse"])}
    return jax.checkpoint(body, **options)(operands, key, values)


def _vmap(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    params = eqn.params
    if plate_name(eqn):
        outs, results = walk_plate(walker, eqn, operands, key, values, params["size"])
    else:
        outs, results = jax.vmap(
            lambda *args: walker.walk(params["body"], *args),
            in_axes=(list(params["in_axes"]), 0, 0),
            out_axes=(list(params["out_axes"]), 0),
            axis_size=params["size"],
            axis_name=params["axis_name"],
        )(operands, _split(key, params["size"]), values)
    return outs, jax.tree.map(lambda x: x.sum(0), results) if walker.summed else results


def walk_plate(
    walker: Walker, eqn: Equation, operands: list, key: Key, values: Named, size: int
) -> Walked:
    """Walks a plate of `size` rows. Any sites that the handler makes are in a plate again."""
    own = [None if axis is None else x for x, axis in zip(operands, eqn.params["in_axes"])]

    def row(own: list, key: Key, values: Named) -> Walked:
        args = [shared if x is None else x for shared, x in zip(operands, own)]
        return walker.walk(eqn.params["body"], args, key, values)

    return bind_plate(str(plate_name(eqn)), row, (own, _split(key, size), values), size)


def _scan(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    """Walks a scan. A summed walk carries its totals, so that no step's results are stored."""
    body = eqn.params["jaxpr"]
    consts, init, xs = compat.split_scan_operands(eqn, operands)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    inputs = (xs, _split(key, options["length"]), values)

    def step(carry: list, step_inputs: tuple) -> tuple[list, PyTree]:
        x, step_key, step_values = step_inputs
        outs, results = walker.walk(body, [*consts, *carry, *x], step_key, step_values)
        walker.require_own_size(compat.open_jaxpr(body)[0].outvars[: len(init)])
        return outs[: len(init)], (outs[len(init) :], results)

    if not walker.summed:
        carry, (ys, results) = lax.scan(step, init, inputs, **options)
        return [*carry, *ys], results

    one_input = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    traced_step, (_, (_, result_types)) = _trace_once(step, init, one_input)

    def summing_step(state: Walked, step_inputs: tuple) -> tuple[Walked, list]:
        carry, (ys, results) = traced_step(state[0], step_inputs)
        return (carry, jax.tree.map(jnp.add, state[1], results)), ys

    (carry, totals), ys = lax.scan(summing_step, (init, _zeros(result_types)), inputs, **options)
    return [*carry, *ys], totals


def _cond(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    """Walks each branch of a `cond`. A site whose branch is not taken has zeros as its result."""
    index, *args = operands
    branches = []
    result_types: Named = {}
    for jaxpr in eqn.params["branches"]:
        branch, (_, types) = _trace_once(lambda *a, j=jaxpr: walker.walk(j, *a), args, key, values)
        walker.require_own_size(compat.open_jaxpr(jaxpr)[0].outvars)
        branches.append(branch)
        for name, one in types.items():
            if _outline(result_types.setdefault(name, one)) != _outline(one):
                raise ModelError(
                    f"branches share the name {name!r}, but give results of different shapes: "
                    f"{_outline(result_types[name])[1]} and {_outline(one)[1]}.",
                    walker.sites[name].spec.source,
                    "Give the sites the same batch and event shapes, or each its own name.",
                )

    def padded(branch: Callable, *args: PyTree) -> Walked:
        outs, results = branch(*args)
        inactive = {name: one for name, one in result_types.items() if name not in results}
        return outs, _zeros(inactive) | results

    return lax.switch(index, [functools.partial(padded, x) for x in branches], args, key, values)


def _while(walker: Walker, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
    """Walks a `while_loop`, with each step's key folded from its number.

    The number of steps is not fixed, so results can be summed but not stacked.
    """
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    test_consts, body_consts, init = calls.split_while_operands(eqn, operands)
    if spec := next(sites_in({"jaxpr": test}), None):
        raise spec.error(
            "is inside the condition of a while_loop.",
            "Make it in the body, and carry its value to the condition.",
        )

    def step(count: jax.Array, carry: list) -> Walked:
        step_key = None if key is None else jax.random.fold_in(key, count)
        return walker.walk(body, [*body_consts, *carry], step_key, {})

    start = jnp.zeros((), jnp.uint32)
    traced_step, (_, result_types) = _trace_once(step, start, init)
    for name, one in result_types.items():
        if jax.tree.leaves(one) and not walker.summed:
            walker.sites[name].refuse_in_while()

    def goes_on(state: tuple) -> jax.Array:
        return walker.walk(test, [*test_consts, *state[1]], None, {})[0][0]

    def summing_step(state: tuple) -> tuple:
        carry, results = traced_step(state[0], state[1])
        return state[0] + 1, carry, jax.tree.map(jnp.add, state[2], results)

    return lax.while_loop(goes_on, summing_step, (start, init, _zeros(result_types)))[1:]


_RULES = {
    jax_primitives.jit_p: _jit,
    jax_primitives.remat_p: _checkpoint,
    jax_primitives.scan_p: _scan,
    jax_primitives.cond_p: _cond,
    jax_primitives.while_p: _while,
    vmapped_p: _vmap,
}


def find_rule(primitive: core.Primitive) -> Callable[..., Walked] | None:
    """Returns the rule that walks an equation of this primitive, or None if there is none."""
    return _call if isinstance(primitive, calls.CallPrimitive) else _RULES.get(primitive)


def _split(key: Key, count: int) -> Key:
    return None if key is None else jax.random.split(key, count)


def _zeros(types: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)


def _outline(types: PyTree) -> tuple:
    """Returns a pytree's structure and the type of each leaf as text, to compare and to show."""
    leaves, tree = jax.tree.flatten(types)
    return tree, [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]


def _trace_once(fun: Callable, *examples: PyTree) -> tuple[Callable, PyTree]:
    """Traces `fun`, and returns a function that replays the trace, with the types of its results.

    Tracing a body twice, for its types and then to run it, would be exponential in the nesting.
    """
    jaxpr, types = jax.make_jaxpr(fun, return_shape=True)(*examples)
    evaluate, tree = core.jaxpr_as_fun(jaxpr), jax.tree.structure(types)
    return lambda *args: jax.tree.unflatten(tree, evaluate(*jax.tree.leaves(args))), types
