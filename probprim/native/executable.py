"""Compiles a jaxpr, and calls the machine code on NumPy's arrays."""

import ctypes
from typing import Any

import jax
import numpy as np

from .._util.compat import Jaxpr
from .errors import Unsupported
from .graph.nodes import Argument, Graph
from .graph.stacks import full, settled
from .graph.views import whole
from .llvm import machine
from .llvm.program import Assembly, write_program
from .llvm.storage import ALIGNMENT
from .rules.translation import as_numpy, element_type, is_key, translate

# XLA stores fewer of a program's arrays, which matters once they take this many bytes.
_LARGEST_ARENA = 2**28
# A call through this type releases the GIL.
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def assemble(closed: Jaxpr, processor: machine.Machine) -> Assembly:
    """Writes a jaxpr as LLVM's assembly, or raises `Unsupported`."""
    if closed.effects:
        raise Unsupported("it has side effects")
    avals = closed.in_avals
    arguments = [Argument(element_type(aval), aval.size) for aval in avals]
    graph = Graph()
    with graph.building():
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

    def __init__(self, closed: Jaxpr, output_tree: Any):
        self._assembly, self._output_tree = assemble(closed, machine.host()), output_tree
        self._inputs = closed.in_avals
        self._outputs = [(aval.shape, element_type(aval), aval.dtype) for aval in closed.out_avals]
        self._table = ctypes.c_void_p * (1 + len(self._inputs) + len(self._outputs))

    def compile(self) -> "Executable":
        self._engine, address = machine.load(self._assembly.text)
        self._assembly, self._run = self._assembly._replace(text=""), _ENTRY(address)
        return self

    def __call__(self, *args: Any) -> Any:
        """Returns NumPy's arrays, except for random keys."""
        leaves = jax.tree.leaves(args)
        inputs = [as_numpy(x, aval) for x, aval in zip(leaves, self._inputs, strict=True)]
        if any(x.shape != aval.shape for x, aval in zip(inputs, self._inputs)):
            raise TypeError("A compiled program was given arrays of other shapes than its own.")
        outputs = [np.empty(shape, dtype) for shape, dtype, _ in self._outputs]
        arena = np.empty(self._assembly.arena_size + ALIGNMENT, np.uint8)
        start, *pointers = [x.ctypes.data for x in (arena, *inputs, *outputs)]
        self._run(self._table(start + -start % ALIGNMENT, *pointers))
        return self._output_tree.unflatten(
            _as_keys(x, dtype) if is_key(dtype) else x
            for x, (_, _, dtype) in zip(outputs, self._outputs)
        )


def _as_keys(pairs: np.ndarray, dtype: Any) -> jax.Array:
    return jax.random.wrap_key_data(jax.device_put(pairs[..., None].view(np.uint32)), dtype=dtype)
