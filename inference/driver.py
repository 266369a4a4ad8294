"""Runs an algorithm's pure functions: from the host if it can, else inside the caller's trace.

On the host it adds what a trace forbids: threads, compiler options, and loops that compile
nothing. Values between calls are then NumPy arrays, since each eager JAX operation would compile.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

_CACHED_PROGRAMS = 48


def on_host() -> bool:
    """Whether nothing is being traced, by `jit`, `vmap` or anything else."""
    with jax.core.eval_context():
        untraced = find_top_trace(())
    return find_top_trace(()) is untraced


def namespace(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A GPU's default matrix products round so coarsely that they spoil an energy."""
    with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
        yield


def repeat_while(condition: Callable, body: Callable, state: Any) -> Any:
    if not on_host():
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def either(flag: Any, if_true: Callable, if_false: Callable) -> Any:
    """On the host, the function that is not needed is never compiled."""
    if not on_host():
        return jax.lax.cond(flag, if_true, if_false)
    return if_true() if flag else if_false()


def where_rows(flags: Any, if_true: Any, if_false: Any) -> Any:
    def choose(a: Any, b: Any) -> Any:
        return namespace(a).where(flags.reshape(flags.shape + (1,) * (a.ndim - 1)), a, b)

    return jax.tree.map(choose, if_true, if_false)


def each(fun: Callable, shared: Any, rows: Any) -> Any:
    """`fun(shared, row)` for each row along the leading axis of `rows`, stacked.

    A CPU is fastest with one row on each core, and an accelerator with all rows vectorised.
    """
    is_cpu = jax.default_backend() == "cpu"
    if not on_host():
        one = functools.partial(fun, shared)
        return jax.lax.map(one, rows) if is_cpu else jax.vmap(one)(rows)
    if not is_cpu:
        return to_host(_compile(fun, True, (shared, rows))(shared, rows))
    leaves, tree = jax.tree.flatten(rows)
    split = [tree.unflatten([leaf[i] for leaf in leaves]) for i in range(len(leaves[0]))]
    executable = _compile(fun, False, (shared, split[0]))
    has_x64 = jax.config.jax_enable_x64

    def run(row: Any) -> Any:
        with jax.enable_x64(has_x64):  # Each thread has its own setting.
            return to_host(executable(shared, row))

    # Two threads for each core keep the cores busy when some rows take longer than others.
    with ThreadPoolExecutor(min(len(split), 2 * (os.cpu_count() or 1))) as threads:
        results = list(threads.map(run, split))
    return jax.tree.map(lambda *xs: namespace(xs[0]).stack(xs), *results)


def to_host(tree: Any) -> Any:
    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), tree)


def _compile(fun: Callable, vectorized: bool, args: tuple) -> Callable:
    leaves, tree = jax.tree.flatten(args)
    types = tuple((aval.shape, aval.dtype) for aval in map(jax.typeof, leaves))
    settings = (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision)
    return _compile_for(fun, vectorized, tree, types, settings)


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
def _compile_for(fun: Callable, vectorized: bool, tree: Any, types: tuple, _: Hashable) -> Callable:
    def run(shared: Any, rows: Any) -> Any:
        one = functools.partial(fun, shared)
        return jax.vmap(one)(rows) if vectorized else one(rows)

    options = {}
    if jax.config.jax_enable_x64 and not vectorized:
        # Plain sums are much faster than sums by blocks, but too inexact for float32.
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    args = tree.unflatten([jax.ShapeDtypeStruct(*one) for one in types])
    return jax.jit(run, compiler_options=options).lower(*args).compile()
