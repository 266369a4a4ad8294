"""Keeps track of where each node is: in a register, or at an address in one call's arena."""

import collections
from typing import NamedTuple

from ..graph.nodes import Constant, Node
from ..graph.views import StridedView
from .assembly import Function, Register

# Each block begins on a multiple of this many bytes: a usual line of the cache, and the widest
# vector.
ALIGNMENT = 64


class Address(NamedTuple):
    base: str  # This names a pointer.
    offset: int = 0  # This counts bytes.


class Storage:
    """The places of the nodes. It gives out blocks of the arena, and reuses those that are free.

    All of this happens while the code is written, so nothing is allocated as the program runs.
    """

    def __init__(self, function: Function, arena: str):
        self.function, self._arena = function, arena
        self.registers: dict[Node, Register] = {}
        self.addresses: dict[Node, Address] = {}
        self.constants: list[Constant] = []
        self.arena_size = 0
        self._owned: dict[Node, Address] = {}
        self._free: dict[int, list[Address]] = collections.defaultdict(list)

    def allocate(self, node: Node) -> Address:
        size = _block_size(node)
        if self._free[size]:
            address = self._free[size].pop()
        else:
            address = Address(self._arena, self.arena_size)
            self.arena_size += size
        self.addresses[node] = self._owned[node] = address
        return address

    def hand_over(self, node: Node, heir: Node) -> None:
        """Gives the memory of `node` to `heir`, which will change it in place."""
        self.addresses[heir] = self.addresses[node]
        if node in self._owned:
            self._owned[heir] = self._owned.pop(node)

    def release(self, node: Node) -> None:
        """Frees the node's block, if it owns one, for a later node that needs the same size."""
        if node in self._owned:
            self._free[_block_size(node)].append(self._owned.pop(node))

    def address(self, view: StridedView) -> Address:
        """Returns the address of the view's first element."""
        node = view.node
        if type(node) is Constant and node not in self.addresses:
            self.constants.append(node)
            self.addresses[node] = Address(f"inttoptr (i64 {node.values.ctypes.data} to ptr)")
        base, offset = self.addresses[node]
        return Address(base, offset + view.offset * node.dtype.itemsize)

    def pointer(self, address: Address) -> str:
        """Returns LLVM's name for an address, and writes the instruction that adds any offset."""
        if not address.offset:
            return address.base
        return self.function.assign(f"getelementptr i8, ptr {address.base}, i64 {address.offset}")

    def scalar(self, view: StridedView) -> Register:
        """Returns the one element of a uniform view."""
        node = view.node
        if node in self.registers:
            return self.registers[node]
        if type(node) is Constant:
            return self.function.constant(node.values[view.offset], node.dtype)
        return self.function.load(self.pointer(self.address(view)), node.dtype)

    def write(self, view: StridedView, address: Address) -> None:
        """Writes an array, which is contiguous or uniform, from this address on."""
        function, size = self.function, view.size * view.dtype.itemsize
        if not view.is_uniform:
            self.copy(self.address(view), address, size)
        elif view.size > 1 and type(view.node) is Constant and not any(_bytes_of(view)):
            arguments = f"ptr {self.pointer(address)}, i8 0, i64 {size}, i1 false"
            function.lines.append(f"call void @llvm.memset.p0.i64({arguments})")
        elif view.size:
            value, start = self.scalar(view), self.pointer(address)
            with function.counting(size, view.dtype.itemsize) as (place,):
                function.store(value, function.assign(f"getelementptr i8, ptr {start}, {place}"))

    def copy(self, source: Address, destination: Address, size: int) -> None:
        pointers = f"ptr {self.pointer(destination)}, ptr {self.pointer(source)}"
        call = f"call void @llvm.memcpy.p0.p0.i64({pointers}, i64 {size}, i1 false)"
        self.function.lines.append(call)


def _block_size(node: Node) -> int:
    """Returns the node's size in bytes, rounded up to a multiple of `ALIGNMENT`."""
    return -(-node.size * node.dtype.itemsize // ALIGNMENT) * ALIGNMENT


def _bytes_of(uniform: StridedView) -> bytes:
    return uniform.node.values[uniform.offset].tobytes()
