"""Runs an algorithm's pure functions: from the host if it can, else inside the caller's trace.

On the host it adds what a trace forbids: threads, compiler options, and loops that compile
nothing. Values between calls are then NumPy arrays, since each eager JAX operation would compile.
"""

import collections
import contextlib
import functools
import gc
import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax.extend.backend import backends
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_CACHED_PROGRAMS = 64
_ALIGNMENT = 64


class _Settings(NamedTuple):
    has_x64: bool
    matmul_precision: str | None


def _settings() -> _Settings:
    config: Any = jax.config
    return _Settings(config.jax_enable_x64, config.jax_default_matmul_precision)


def _prefers_quick_compiles() -> bool:
    return jax.config.read("jax_disable_most_optimizations")


def on_host() -> bool:
    """Whether nothing is being traced, by `jit`, `vmap` or anything else."""
    with jax.core.eval_context():
        untraced = find_top_trace(())
    return find_top_trace(()) is untraced


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def num_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A NumPy array that is aligned so that JAX can take it over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def memory_size() -> float:
    """In bytes, of the device that holds results."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows does not say.
        return np.inf


def namespace(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """A GPU's default matrix products round so coarsely that they spoil an energy."""
    # A CPU has full precision anyway, and asking for it makes XLA emit a loop three times slower.
    wanted = None if is_cpu() and len(backends()) == 1 else "highest"
    with jax.default_matmul_precision(_settings().matmul_precision or wanted):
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


def read(array: Any) -> Any:
    """The array, in a form that can be computed with here without compiling."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def each(fun: Callable, rows: Any) -> Any:
    """`fun(row)` for each row along the leading axis of `rows`, stacked. Each core takes a row."""
    if not on_host():
        return jax.lax.map(fun, rows)
    leaves, tree = jax.tree.flatten(rows)
    split = [jax.tree.unflatten(tree, [leaf[i] for leaf in leaves]) for i in range(len(leaves[0]))]
    return jax.tree.map(_stacked, *_on_cores(lambda row: to_host(fun(row)), split))


def on_all_cores(fun: Callable, arguments: list) -> list:
    """`fun` of each argument, for work in NumPy."""
    return _on_cores(fun, arguments) if len(arguments) > 1 else list(map(fun, arguments))


def _on_cores(fun: Callable, arguments: list) -> list:
    # The cores are taken, and BLAS's own threads would spin on them after each call.
    with blas().limit(limits=1):
        return _in_threads(fun, arguments)


def _stacked(*rows: Any) -> Any:
    return namespace(rows[0]).array(rows)


def interruptibly(program: Callable, argument: Any) -> Any:
    """Calls a compiled program from the host. An interrupt does not wait for it to end."""
    return _in_threads(lambda x: jax.block_until_ready(program(x)), [argument])[0]


def _in_threads(fun: Callable, arguments: list) -> list:
    has_x64, precision = _settings()

    def run(argument: Any) -> Any:
        # Each thread has its own settings.
        with jax.enable_x64(has_x64), jax.default_matmul_precision(precision):
            return fun(argument)

    threads = _threads(os.getpid(), threading.get_ident(), num_cores())
    try:
        return list(threads.map(run, arguments))
    except BaseException:  # A program cannot be stopped, so after an interrupt it ends unheeded.
        _threads.cache_clear()
        raise


@functools.lru_cache(maxsize=8)
def _threads(process: int, caller: int, count: int) -> ThreadPoolExecutor:
    """Each caller keeps its own, since new threads cost a small fit a tenth of its time."""
    return ThreadPoolExecutor(count)


@functools.cache
def blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def to_host(tree: Any) -> Any:
    """All but random keys, which NumPy cannot hold."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [np.asarray(x) if _is_numeric(x) else x for x in leaves])


def _is_numeric(leaf: Any) -> bool:
    return not hasattr(leaf, "dtype") or isinstance(leaf.dtype, np.dtype)


class Prepared:
    """`fun(*static, *args)`, for arguments like the examples. `types` describes its results.

    On the host it is traced now and compiled in the background, so that the next function can be
    traced meanwhile. One that is not `hot` is compiled without optimisation, in half the time.
    """

    def __init__(self, fun: Callable, static: tuple, examples: tuple, *, hot: bool = False):
        leaves, tree = jax.tree.flatten(examples)
        types = tuple((x.shape, x.dtype) for x in map(_abstract, leaves))
        settings = _settings()
        self._program = _trace(fun, static, tree, types, hot, on_host(), settings)
        self.types, self.notes = self._program.types, self._program.notes

    def is_compiled_within(self, seconds: float) -> bool:
        executable = self._program.executable
        return executable is None or executable.done() or bool(wait([executable], seconds).done)

    def __call__(self, *args: Any) -> Any:
        jitted, _, executable, _ = self._program
        return jitted(*args) if executable is None else executable.result()(*args)


class _Program(NamedTuple):
    jitted: Callable
    types: Any
    executable: Future | None
    notes: dict[str, Any]  # What its callers remember about it, for as long as it is cached.


def _abstract(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """While a program is traced, Python's collector can take a tenth of a first fit, in vain."""
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
            gc.disable()
        yield


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
@_uncollected()
def _trace(
    fun: Callable,
    static: tuple,
    tree: Any,
    types: tuple,
    hot: bool,
    is_host: bool,
    settings: _Settings,
) -> _Program:
    options: dict[str, Any] = {}
    if is_host and is_cpu():
        # Higher levels take far longer to compile, and the result is no faster.
        options["xla_backend_optimization_level"] = int(hot and not _prefers_quick_compiles())
        if settings.has_x64:
            # Plain sums are much faster than sums by blocks or by XLA's library of kernels, but
            # too inexact for float32.
            options["xla_disable_hlo_passes"] = "tree_reduction_rewriter,dot-library-rewriter"
    jitted = jax.jit(functools.partial(fun, *static), compiler_options=options or None)
    traced = jitted.trace(*jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(*one) for one in types]))
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)
    if not is_host:
        return _Program(jitted, results, None, {})
    compiler = ThreadPoolExecutor(1)
    executable = compiler.submit(traced.lower().compile)
    compiler.shutdown(wait=False)
    return _Program(jitted, results, executable, {})


def spread(fun: Callable, static: tuple, mesh: Mesh | None, *, gather: bool = True) -> Callable:
    """`fun(*static, *args)` as one program, for arguments that may lie on several devices.

    If it is to `gather` its results, each device and process of the mesh gets them whole.
    """
    if not on_host():
        return functools.partial(fun, *static)
    return _spread(fun, static, mesh if gather else None)


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
def _spread(fun: Callable, static: tuple, mesh: Mesh | None) -> Callable:
    whole: dict = {} if mesh is None else {"out_shardings": NamedSharding(mesh, PartitionSpec())}
    return jax.jit(functools.partial(fun, *static), **whole)


_by_text: collections.OrderedDict[object, Callable] = collections.OrderedDict()


def by_structure(fun: Callable, *examples: Any) -> Callable:
    """`fun` as a program, for one that closes over the user's functions and data.

    It is traced now. Its arrays become operands, and the same program text is compiled only once.
    """
    if not on_host():
        return fun
    jaxpr, types = jax.make_jaxpr(fun, return_shape=True)(*examples)
    bare: Any = getattr(jaxpr, "jaxpr", jaxpr)
    data, tree = jax.device_put(list(jaxpr.consts)), jax.tree.structure(types)
    program = jax.jit(lambda data, xs: jax.core.eval_jaxpr(bare, data, *xs), keep_unused=True)
    lowered = program.lower(data, jax.tree.leaves(examples))
    text = f"{len(data)} {lowered.as_text()}"
    # The text does not say which Python function a callback calls.
    name = object() if "callback" in text else hashlib.blake2b(text.encode()).digest()
    executable = _by_text[name] = _by_text.pop(name) if name in _by_text else lowered.compile()
    if len(_by_text) > _CACHED_PROGRAMS:
        _by_text.popitem(last=False)
    return lambda *args: jax.tree.unflatten(tree, executable(data, jax.tree.leaves(args)))
