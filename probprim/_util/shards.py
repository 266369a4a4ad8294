"""Lets a call of the library run inside `jax.shard_map`, on values that differ between devices.

There JAX gives each array a type that says along which axes of the mesh it varies, and a loop must
keep the type of its carry. An algorithm's zeros and keys do not vary, while its data do. So the
call is traced without those types, and then run again with every array cast to vary.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from . import compat
from .compat import Equation, Jaxpr

_CALLS = {primitives.jit_p, primitives.closed_call_p, primitives.remat_p}
_CALLS |= {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}


def on_each_shard(fun: Callable) -> Callable:
    """Returns `fun`, made to work inside `jax.shard_map` too."""

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (jax.sharding.get_abstract_mesh().manual_axes and compat.checks_varying_axes()):
            return fun(*args, **kwargs)
        with compat.without_varying_axes():
            closed, types = jax.make_jaxpr(lambda: fun(*args, **kwargs), return_shape=True)()
        jaxpr, arrays = compat.detach_constants(closed)
        axes = frozenset().union(*map(compat.varying_axes, arrays))
        outs = _differentiable(axes, jaxpr)(*_varying(axes, arrays))
        return jax.tree.unflatten(jax.tree.structure(types), outs)

    return call


def _differentiable(axes: frozenset, jaxpr: Jaxpr) -> Callable:
    """Returns a function of the jaxpr's constants that evaluates it with all arrays varying.

    Its derivative is traced without the types too, since `_run` drops custom derivatives.
    """

    def plain(*arrays: Any) -> list:
        return jax.core.eval_jaxpr(jaxpr, arrays)

    def retyped(fun: Callable, *args: Any) -> Any:
        with compat.without_varying_axes():
            closed, types = jax.make_jaxpr(fun, return_shape=True)(*args)
        outs = _run(axes, closed, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(types), outs)

    def rule(arrays: tuple, tangents: tuple) -> tuple:
        changes = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def jvp(arrays: tuple, changes: dict) -> tuple:
            def of(moving: dict) -> list:
                return plain(*(moving.get(i, x) for i, x in enumerate(arrays)))

            return jax.jvp(of, ({i: arrays[i] for i in changes},), (changes,))

        return retyped(jvp, arrays, changes)

    whole = jax.custom_jvp(functools.partial(retyped, plain))
    whole.defjvp(rule, symbolic_zeros=True)
    return whole


def _varying(axes: frozenset, arrays: Sequence[Any]) -> list:
    """Casts each array so that it varies along all of these axes of the mesh."""
    lacking = (tuple(axes - compat.varying_axes(x)) for x in arrays)
    return [lax.pcast(x, some, to="varying") if some else x for x, some in zip(arrays, lacking)]


def _run(axes: frozenset, closed: Jaxpr, *args: Any) -> list:
    """Evaluates a jaxpr with each operand and output cast to vary along `axes`."""
    jaxpr, consts = compat.open_jaxpr(closed)
    arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

    def read(atoms: Sequence[Any]) -> list:
        return _varying(axes, [x.val if hasattr(x, "val") else arrays[x] for x in atoms])

    for eqn in jaxpr.eqns:
        arrays.update(zip(eqn.outvars, _apply(axes, eqn, read(eqn.invars))))
    return read(jaxpr.outvars)


def _apply(axes: frozenset, eqn: Equation, operands: list) -> list:
    """Applies an equation, and builds any jaxprs inside it again so that they get the new types."""
    run, params = functools.partial(_run, axes), eqn.params
    if eqn.primitive is primitives.scan_p:
        consts, init, xs = compat.split_scan_operands(eqn, operands)

        def step(carry: list, row: list) -> tuple[list, list]:
            outs = run(params["jaxpr"], *consts, *carry, *row)
            return outs[: len(init)], outs[len(init) :]

        carry, rows = lax.scan(step, init, xs, params["length"], params["reverse"])
        return [*carry, *rows]
    if eqn.primitive is primitives.while_p:
        start = params["cond_nconsts"]
        end = start + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], *operands[:start], *carry)[0],
            lambda carry: run(params["body_jaxpr"], *operands[start:end], *carry),
            operands[end:],
        )
    if eqn.primitive is primitives.cond_p:
        return lax.switch(
            operands[0], [functools.partial(run, x) for x in params["branches"]], *operands[1:]
        )
    if eqn.primitive in _CALLS:
        return run(compat.inner_jaxprs(eqn)[0], *operands)
    # The equation may have been traced outside the mesh.
    if eqn.primitive.name == "reshard" and params["dst_sharding"].mesh.empty:
        return operands
    return compat.rebind(eqn, operands, in_context=False)
