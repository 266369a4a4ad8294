"""Compiles an algorithm's pure functions, through the one cache.

A program is `fun(*static, *args)`. It is found again by `fun`, by `static`, and by the structure
and types of `args`, which for a `Target` include the fingerprint of its model.
"""

import dataclasses
import functools
import numbers
import threading
import types
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from probprim._util import compat, devices, memory
from probprim._util.cache import cached
from probprim._util.garbage import uncollected
from probprim.native import dispatch

from . import gpus, machine
from .arrays import shape_and_dtype, types_of

# The largest array, in numbers, for which a program that runs alone is compiled to native code.
# That code has one core, whereas XLA divides a larger array between the idle ones. It is a round
# choice: with a lower one, more programs would wait for XLA's slower compiler.
_MOST_FOR_ONE_CORE = 2**18


@dataclass(eq=False)
class CompiledProgram:
    """A jitted function, with its `executable` if that is being compiled ahead of time."""

    jitted: Callable
    examples: tuple
    executable: Future | None = None
    # Steps a second when a runner last ran it, so that a warm run need not measure that again.
    rate: float | None = None
    # A call ends when its slowest chain does, so one of fewer steps than this mostly waits.
    fewest_steps: int = 1
    # If the program may not run on every core at once, each call must first take this.
    turns: threading.Semaphore | None = None

    @functools.cached_property
    def types(self) -> Any:
        """The shapes and dtypes of the program's results."""
        return types_of(self._traced.out_info)

    def require_memory(self, what: str, remedy: str) -> None:
        """Raises if the program would not fit in memory.

        XLA never stores most of the arrays. So it is asked for the true figure, which takes a
        compilation, only if all of them together would be too many.
        """
        if memory.size_of(list(memory.arrays_of(self._traced.jaxpr))) > memory.capacity():
            used = self._traced.lower().compile().memory_analysis()
            new = used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes
            memory.require(used.argument_size_in_bytes + new, what, remedy)

    @functools.cached_property
    def _traced(self) -> Any:
        return self.jitted.trace(*self.examples)  # type: ignore[attr-defined]

    def is_compiled_within(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether no compilation is still under way."""
        executable = self.executable
        return executable is None or executable.done() or bool(wait([executable], seconds).done)

    def __call__(self, *args: Any) -> Any:
        if self.turns is None:
            return self._run(args)
        with self.turns:
            return jax.block_until_ready(self._run(args))

    def _run(self, args: tuple) -> Any:
        # What was compiled ahead is for the default device. `jit` follows data that lie elsewhere.
        if self.executable is None or devices.is_elsewhere(args):
            return self.jitted(*args)
        return self.executable.result()(*args)


def compile_ahead(
    fun: Callable, static: tuple, examples: tuple, hot: bool, is_alone: bool
) -> CompiledProgram:
    """Traces now and compiles in the background, so that the next program can be traced meanwhile.

    A program that is not `hot` is compiled without optimisation, in half the time. One that
    `is_alone` is a loop's step, beside which nothing runs on the other cores.
    """
    leaves, tree = jax.tree.flatten(examples)
    types = tuple(map(shape_and_dtype, leaves))
    return _compile_ahead(fun, static, tree, types, hot, is_alone, dispatch.chosen())


@cached
@uncollected()
def _compile_ahead(
    fun: Callable,
    static: tuple,
    tree: Any,
    leaves: tuple,
    hot: bool,
    is_alone: bool,
    _compiler: str,
) -> CompiledProgram:
    """Does the work of `compile_ahead`. `_compiler` serves only as part of the cache's key."""
    options = gpus.compiler_options()
    if machine.is_cpu():
        # Higher levels take far longer to compile, and the result is no faster.
        is_optimised = hot and not jax.config.read("jax_disable_most_optimizations")
        options["xla_backend_optimization_level"] = int(is_optimised)
        if jax.dtypes.canonicalize_dtype(float) == np.float64:
            # Plain sums are much faster than sums by blocks or by XLA's library of kernels, but
            # too inexact for float32.
            options["xla_disable_hlo_passes"] = "tree_reduction_rewriter,dot-library-rewriter"
    jitted = jax.jit(functools.partial(fun, *static), compiler_options=options or None)
    examples = tree.unflatten([jax.ShapeDtypeStruct(*one) for one in leaves])
    traced = jitted.trace(*examples)
    background = ThreadPoolExecutor(1)
    native = dispatch.lower(traced, _MOST_FOR_ONE_CORE if is_alone else dispatch.MOST_ELEMENTS)
    compile = functools.partial(native.compile, hot) if native else traced.lower().compile
    program = CompiledProgram(jitted, examples, background.submit(compile))
    background.shutdown(wait=False)
    program.types = types_of(traced.out_info)
    if not native and machine.is_cpu() and compat.waits_for_threads(traced.jaxpr):
        program.turns = threading.Semaphore(max(1, machine.num_cores() - 1))
    return program


@cached
def jit_sharded(
    fun: Callable, static: tuple, mesh: Mesh | None, is_whole: bool, donated: int | None
) -> Callable:
    """Returns `fun` jitted with its `static` arguments, for others that may lie on several devices.

    Each device and process of the mesh, if one is given, gets the whole of the results. Only a
    program that `is_whole`, and no part of another's trace, has options and a `donated` argument.
    """

    def run(*args: Any) -> Any:
        # A weakly typed result would make the program that it is passed to compile twice.
        return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), fun(*static, *args))

    run.__name__ = fun.__name__.lstrip("_")
    options: dict = {} if mesh is None else {"out_shardings": NamedSharding(mesh, PartitionSpec())}
    if is_whole:
        flags = gpus.compiler_options()
        if machine.is_cpu() and donated is not None:
            # XLA fuses nothing into its library's sums, which doubles the time of a small model.
            flags["xla_disable_hlo_passes"] = "dot-library-rewriter"
        options |= {"compiler_options": flags, "donate_argnums": donated}
    if mesh is None:
        return dispatch.Jitted(run, _MOST_FOR_ONE_CORE, **options)
    return jax.jit(run, **options)


def is_library_code(value: Any) -> bool:
    """Returns whether a value holds only numbers, text and probprim's own functions.

    Equality then proves that two such values compute the same. A user's function may read a
    global that has since been rebound, so it must enter a key by its fingerprint too.
    """
    if isinstance(value, tuple):
        return all(map(is_library_code, value))
    is_ours = str(getattr(value, "__module__", "")).startswith("probprim.")
    if dataclasses.is_dataclass(value):
        parts = (getattr(value, one.name) for one in dataclasses.fields(value))
        return is_ours and all(map(is_library_code, parts))
    if isinstance(value, types.FunctionType):
        return is_ours and not value.__closure__
    return isinstance(value, numbers.Number | str | None)
