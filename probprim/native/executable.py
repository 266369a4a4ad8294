"""Compiles a jaxpr, and calls the machine code on NumPy's arrays."""

import ctypes
from typing import Any

import jax
import numpy as np

from .._util.compat import Jaxpr
from .errors import Unsupported
from .graph.nodes import Argument, NodeGraph
from .graph.stacks import full, settled
from .graph.views import whole
from .llvm import machine
from .llvm.program import Assembly, write_program
from .llvm.storage import ALIGNMENT
from .rules.translation import KEY, as_numpy, element_type, is_key, is_void, translate

# The most bytes of working memory for one call, which is a round choice. XLA stores fewer of a
# program's arrays, and from about here that matters more than its slower compiler.
_LARGEST_ARENA = 2**28
# A call through this type releases the GIL.
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def assemble(closed: Jaxpr, processor: machine.Machine, most_elements: int) -> Assembly:
    """Writes a jaxpr as LLVM's assembly, or raises `Unsupported` if the jaxpr is for XLA."""
    if closed.effects:
        raise Unsupported("it has side effects")
    if any(map(is_void, [*closed.in_avals, *closed.out_avals])):
        raise Unsupported("it takes or returns a derivative by an integer")
    avals, graph = closed.in_avals, NodeGraph(most_elements)
    with graph.building():
        arguments = [Argument(element_type(aval), aval.size) for aval in avals]
        views = [
            whole(node, aval.shape) if node.size else full(aval.shape, 0, node.dtype)
            for node, aval in zip(arguments, avals)
        ]
        outputs = [settled(view) if view.size else view for view in translate(closed, views)]
        assembly = write_program(graph.root, arguments, outputs, processor)
    if assembly.arena_size > _LARGEST_ARENA:
        raise Unsupported(f"it needs {assembly.arena_size:,} bytes of working memory")
    return assembly


class Executable:
    """A jaxpr as machine code. Any number of threads may call it at once.

    Making one raises `Unsupported` if the jaxpr is for XLA. LLVM runs later, in `compile`.
    """

    def __init__(self, closed: Jaxpr, output_tree: Any, most_elements: int):
        self._assembly = assemble(closed, machine.host(), most_elements)
        self._inputs, self._outputs = closed.in_avals, closed.out_avals
        self._shapes = [aval.shape for aval in self._inputs]
        self._results = [(x.shape, KEY if is_key(x.dtype) else x.dtype) for x in self._outputs]
        self._output_tree = output_tree
        self._table = ctypes.c_void_p * (1 + len(self._inputs) + len(self._outputs))

    def compile(self, is_hot: bool = True) -> "Executable":
        """Has LLVM make the machine code, and returns `self`.

        Code that is not hot compiles sooner, and runs more slowly.
        """
        self._engine, address = machine.load(self._assembly.text, is_hot)
        self._assembly, self._run = self._assembly._replace(text=""), _ENTRY(address)
        return self

    def __call__(self, *args: Any) -> Any:
        """Runs the program. Its results are NumPy's arrays, except for random keys."""
        leaves = jax.tree.leaves(args)
        inputs = [as_numpy(x, aval) for x, aval in zip(leaves, self._inputs, strict=True)]
        if [x.shape for x in inputs] != self._shapes:
            raise TypeError("A compiled program was given arrays of other shapes than its own.")
        outputs = [np.empty(shape, dtype) for shape, dtype in self._results]
        arena = np.empty(self._assembly.arena_size + ALIGNMENT, np.uint8)
        start, *pointers = [x.ctypes.data for x in (arena, *inputs, *outputs)]
        self._run(self._table(start + -start % ALIGNMENT, *pointers))
        return self._output_tree.unflatten(
            _as_keys(x, aval.dtype) if is_key(aval.dtype) else x
            for x, aval in zip(outputs, self._outputs)
        )


def _as_keys(pairs: np.ndarray, dtype: Any) -> jax.Array:
    """Returns JAX's keys from 64-bit integers, each of which holds the two words of one key."""
    return jax.random.wrap_key_data(jax.device_put(pairs[..., None].view(np.uint32)), dtype=dtype)
