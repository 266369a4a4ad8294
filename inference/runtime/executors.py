"""Runs an algorithm's pure functions: from the host if it can, else inside the caller's trace.

An algorithm is written once, against an `Executor`. `current` is the one place that asks whether
the code is being traced, by `jit`, `vmap` or anything else.
"""

import operator
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from probprim._util import compat
from probprim._util.errors import usage_error, warn
from probprim._util.fingerprint import closure
from probprim.native import dispatch

from . import interrupts, machine
from .arrays import namespace, read, types_of
from .programs import CompiledProgram, compile_ahead, jit_sharded

# The most rows of results that one call has room for. It is a round choice, and the default length
# of a chain. More would need larger buffers, and fewer more calls from the host.
_MOST_ROWS = 1000


class Executor:
    """Calls programs from the host. Between calls their state stays on the devices of `mesh`."""

    is_host = True
    # The most numbers that a call should return: a round choice, between memory and calls.
    _most_elements = 2**24
    # An interrupt can wait for a call as quick as this, which then needs no spare state. It is a
    # judgement of a user's patience.
    _quick_seconds = 2.0

    def __init__(self, mesh: Mesh | None = None):
        self._mesh, self._was_quick = mesh, False

    def compile(
        self,
        fun: Callable,
        static: tuple,
        examples: tuple,
        hot: bool = False,
        state: int | None = None,
    ) -> CompiledProgram:
        """Returns the program `fun(*static, *args)`, for `args` like the examples.

        A `hot` program is worth optimising. The argument at the place `state` may be donated, so
        call such a program `interruptibly`.
        """
        if self._mesh is not None:
            dispatch.leave_to_xla(fun.__name__, "it runs on several devices")
        return CompiledProgram(jit_sharded(fun, static, self._mesh, self.is_host, state), examples)

    def compile_closure(self, fun: Callable, *examples: Any, has_state: bool = False) -> Callable:
        """Compiles a `fun` that closes over the user's code and data, and so is traced every time.

        The arrays that it closes over become operands, so new data of the same shapes compile
        nothing. With `has_state`, its last argument is a state that may be donated.
        """
        tree, out_trees = jax.tree.structure(examples), []

        # Only leaves cross, since the structure of a user's tree may be equal to no other.
        def flat(*groups: list) -> list:
            results, out_tree = jax.tree.flatten(
                fun(*jax.tree.unflatten(tree, jax.tree.leaves(groups)))
            )
            out_trees.append(out_tree)
            return results

        groups = list(map(jax.tree.leaves, types_of(examples)))
        closed = closure(flat, *groups)
        state = len(groups) if has_state else None
        program = self.compile(operator.call, (), (closed, *groups), True, state)
        return lambda *xs: jax.tree.unflatten(
            out_trees[0], program(closed, *map(jax.tree.leaves, xs))
        )

    def call(self, fun: Callable, static: tuple, *args: Any, hot: bool = False) -> Any:
        """Returns `fun(*static, *args)`, from a compiled program."""
        return self.compile(fun, static, args, hot)(*args)

    def apply(self, fun: Callable, static: tuple, *args: Any) -> Any:
        """Returns `fun(*static, *args)`, for a few operations that are made where the state lies.

        `fun` must take NumPy's arrays too.
        """
        return self.call(fun, static, *args)

    def place(self, state: Any) -> Any:
        """Puts state that was made elsewhere, as in a file, where this executor keeps it."""
        return jax.device_put(state, self._mesh and NamedSharding(self._mesh, PartitionSpec()))

    def publish(self, result: Any) -> Any:
        """Returns the result with JAX's arrays in place of NumPy's."""
        leaves, tree = jax.tree.flatten(result)
        # One call is far quicker than one for each. An array that spans processes may not be put.
        moved = iter(jax.device_put([x for x in leaves if not isinstance(x, jax.Array)]))
        return jax.tree.unflatten(
            tree, [x if isinstance(x, jax.Array) else next(moved) for x in leaves]
        )

    def interruptibly(self, program: Callable, state: Any) -> Any:
        """Returns `program(state)`, as a step of a `Loop` that an interrupt can end.

        An interrupt waits for a quick call, but not for a slow one. So a call that may be slow,
        such as the first, is given a spare state to use up.
        """

        def call(state: Any) -> Any:
            return jax.block_until_ready(program(state))

        began = time.perf_counter()
        if self._was_quick:
            interrupts.hold()
            state = call(state)
        else:
            (state,) = machine.in_threads(call, [self._spare(state)])
        self._was_quick = time.perf_counter() - began < self._quick_seconds
        return state

    def _spare(self, state: Any) -> Any:
        """Returns a copy of the state that a program may use up."""
        places = [
            x.sharding if getattr(x, "committed", 0) else None for x in jax.tree.leaves(state)
        ]
        copies = jax.device_put(jax.tree.leaves(state), places, may_alias=False)
        return jax.tree.unflatten(jax.tree.structure(state), copies)

    def rows_per_call(self, num_rows: int, row_size: int) -> int:
        """Returns how many rows of results, out of `num_rows`, one call should have room for."""
        return max(1, min(_MOST_ROWS, self._most_elements // row_size))

    def map(self, fun: Callable, rows: Any) -> Any:
        """Returns `fun(row)` for each row of the leading axis, stacked. Each core takes a row."""
        leaves, tree = jax.tree.flatten(read(rows))
        split = [jax.tree.unflatten(tree, [x[i] for x in leaves]) for i in range(len(leaves[0]))]
        results = machine.on_all_cores(lambda row: read(fun(row)), split)
        return jax.tree.map(lambda *rows: namespace(rows[0]).array(rows), *results)

    def while_loop(self, condition: Callable, body: Callable, state: Any) -> Any:
        while condition(state):
            state = body(state)
        return state

    def cond(self, flag: Any, if_true: Callable, if_false: Callable) -> Any:
        """Returns the result of one branch. On the host, the other is never compiled."""
        return if_true() if flag else if_false()

    def require(self, is_sound: Any, error: Callable[[], Exception]) -> None:
        """Raises unless all the flags are true. A trace cannot, so its result must show it."""
        if not np.all(read(is_sound)):
            raise error()

    def warn(self, messages: Callable[[], Iterable[str]]) -> None:
        """Raises warnings that depend on values. After a trace, they wait for a summary."""
        warn(*messages())


class PerCore(Executor):
    """Compiles ahead of time for one device, and keeps state in NumPy.

    On a CPU that costs no copy, each core can take a row of it, and `apply` compiles nothing.
    """

    # Both are lower than on a device, since a call moves no data and a spare state costs nothing.
    _most_elements, _quick_seconds = 2**20, 0.1

    def compile(
        self,
        fun: Callable,
        static: tuple,
        examples: tuple,
        hot: bool = False,
        state: int | None = None,
    ) -> CompiledProgram:
        return compile_ahead(fun, static, examples, hot, is_alone=state is not None)

    def apply(self, fun: Callable, static: tuple, *args: Any) -> Any:
        return fun(*static, *read(args))

    def place(self, state: Any) -> Any:
        return read(state)

    def _spare(self, state: Any) -> Any:
        return state


class Traced(Executor):
    """Adds the whole run to the caller's trace."""

    is_host = False

    def compile_closure(self, fun: Callable, *examples: Any, has_state: bool = False) -> Callable:
        return fun

    def place(self, state: Any) -> Any:
        return state

    def publish(self, result: Any) -> Any:
        return jax.tree.map(jnp.asarray, result)

    def interruptibly(self, program: Callable, state: Any) -> Any:
        return program(state)

    def rows_per_call(self, num_rows: int, row_size: int) -> int:
        return num_rows

    def map(self, fun: Callable, rows: Any) -> Any:
        return lax.map(fun, rows)

    def while_loop(self, condition: Callable, body: Callable, state: Any) -> Any:
        # While the condition is a Python flag, the state is free to change its structure.
        while (flag := condition(state)) is True:
            state = body(state)
        return state if flag is False else lax.while_loop(condition, body, state)

    def cond(self, flag: Any, if_true: Callable, if_false: Callable) -> Any:
        return lax.cond(flag, if_true, if_false)

    def require(self, is_sound: Any, error: Callable[[], Exception]) -> None:
        return

    def warn(self, messages: Callable[[], Iterable[str]]) -> None:
        return


def current(*, vectorised: bool = False, mesh: Mesh | None = None) -> Executor:
    """Returns the executor that suits the caller's trace, if any, and the devices."""
    if not compat.is_eager():
        return Traced()
    return Executor(mesh) if vectorised or mesh or not machine.is_cpu() else PerCore()


def require_host(problem: str, remedy: str) -> None:
    """Raises a usage error if the caller is being traced."""
    if not current().is_host:
        raise usage_error(problem, remedy)
