"""Writes a whole program as one function, which takes a table of pointers.

The table has the arena, then each argument, and then each output.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.nodes import (
    Argument,
    Branch,
    Buffer,
    Constant,
    LibraryNode,
    LoopNode,
    Region,
    Result,
    Store,
)
from ..graph.schedule import FusedSteps, Nest
from ..graph.views import StridedView, whole
from .assembly import Function
from .libraries import linear_algebra
from .machine import Machine
from .nests import write_nest
from .operations import SERIAL
from .storage import Address, Storage


class Assembly(NamedTuple):
    """A program's text, the bytes of working memory that it needs, and its constants.

    The text refers to the constants by their addresses, so they must outlive its code.
    """

    text: str
    arena_size: int
    constants: list[Constant]


def write_program(
    root: Region, arguments: Sequence[Argument], outputs: list[StridedView], machine: Machine
) -> Assembly:
    """Schedules the graph under `root`, and returns it as the function `run`."""
    function = Function({})
    table = Storage(function, "")
    arena, *pointers = (
        function.assign(f"load ptr, ptr {table.pointer(Address('%table', 8 * place))}")
        for place in range(1 + len(arguments) + len(outputs))
    )
    storage = Storage(function, arena)
    storage.addresses.update(zip(arguments, map(Address, pointers)))
    function.lines.append(machine.flush_denormals)
    _Writer(FusedSteps(root, outputs, SERIAL.__contains__), storage, machine).region(root)
    for output, pointer in zip(outputs, pointers[len(arguments) :]):
        storage.write(output, Address(pointer))
    function.lines += [machine.restore_denormals, "ret void"]
    text = "\n".join([function.text("void @run(ptr %table)"), *function.definitions.values()])
    return Assembly(text, storage.arena_size, storage.constants)


class _Writer:
    """The writer of a scheduled graph, which takes each region's tasks in order."""

    def __init__(self, schedule: FusedSteps, storage: Storage, machine: Machine):
        self.schedule, self.storage, self.machine = schedule, storage, machine
        self.function = storage.function

    def region(self, region: Region) -> None:
        """Writes the tasks of a region, and frees each node's memory after its last reader."""
        for task, last_reads in self.schedule.tasks[region]:
            match task:
                case Nest():
                    for step in task.members:
                        if isinstance(step, Store):
                            self._open(step.place.node)
                    write_nest(task, self.storage, self.schedule.stored, self.machine.vector_bytes)
                case LoopNode():
                    self._loop(task)
                case Branch():
                    self._branch(task)
                case LibraryNode():
                    self._call(task)
            for node in last_reads:
                self.storage.release(node)

    def _open(self, buffer: Buffer) -> None:
        """Gives a buffer its memory and its first contents, just before it is first written."""
        if buffer in self.storage.addresses:
            return
        if buffer.base and buffer in self.schedule.in_place:
            self.storage.hand_over(buffer.base.node, buffer)
            return
        address = self.storage.allocate(buffer)
        if buffer.base:
            self.storage.write(buffer.base, address)

    def _results(self, step: LoopNode | Branch) -> tuple[list[Result], list[Result]]:
        """Returns the live results that are scalars, and the live arrays, which it opens."""
        live = [result for result in step.results if result in self.schedule.live]
        arrays = [result for result in live if result.size > 1]
        for result in arrays:
            self._open(result)
        return [result for result in live if result.size == 1], arrays

    def _loop(self, loop: LoopNode) -> None:
        """Writes a loop that tests its first carry before each pass.

        Scalars are carried in registers, and arrays in the memory of their results.
        """
        function, storage = self.function, self.storage
        scalars, arrays = self._results(loop)
        start = [storage.scalar(result.base) for result in scalars if result.base]
        with function.loop(*start) as carries:
            head, body, after = function.block, function.new_label(), function.new_label()
            storage.registers.update(zip(scalars, carries))
            for parameter in loop.parameters:
                for places in (storage.registers, storage.addresses):
                    if parameter.result in places:
                        places[parameter] = places[parameter.result]  # type: ignore[assignment]
            function.branch(carries[0], body, after)
            function.begin(body)
            self.region(loop.regions[0])
            carries[:] = [storage.scalar(result.sources[0]) for result in scalars]
            self._carry_over(arrays)
            function.jump(head)
        function.begin(after)

    def _carry_over(self, arrays: list[Result]) -> None:
        """Writes each carry's next value into its place, unless it was changed there."""
        storage = self.storage
        moves: dict[Address, StridedView] = {}
        for result in arrays:
            place, source = storage.addresses[result], result.sources[0]
            if source.is_uniform or storage.address(source) != place:
                moves[place] = source
        # A value that lies in a place that is about to be overwritten is first set aside.
        for place, source in moves.items():
            if storage.addresses.get(source.node) in moves:
                spare = Buffer(source.dtype, source.size)
                storage.write(source, storage.allocate(spare))
                moves[place] = whole(spare, source.shape)
        for place, source in moves.items():
            storage.write(source, place)

    def _branch(self, branch: Branch) -> None:
        function, storage = self.function, self.storage
        scalars, arrays = self._results(branch)
        *labels, after = (function.new_label() for _ in range(len(branch.regions) + 1))
        cases = " ".join(
            f"i32 {number}, label %{label}" for number, label in enumerate(labels[:-1])
        )
        index = storage.scalar(branch.operands[0])
        function.lines.append(f"switch {index}, label %{labels[-1]} [{cases}]")
        ends = []
        for number, (label, region) in enumerate(zip(labels, branch.regions)):
            function.begin(label)
            self.region(region)
            for result in arrays:
                storage.write(result.sources[number], storage.addresses[result])
            ends.append([(storage.scalar(x.sources[number]), function.block) for x in scalars])
            function.jump(after)
        function.begin(after)
        storage.registers.update(zip(scalars, map(function.phi, zip(*ends))))

    def _call(self, call: LibraryNode) -> None:
        for buffer in call.results:
            self._open(buffer)
        views = (x if isinstance(x, StridedView) else whole(x, ()) for x in call.arguments)
        pointers = ", ".join(f"ptr {self.storage.pointer(self.storage.address(x))}" for x in views)
        self.function.lines.append(f"call void {linear_algebra(call.routine)}({pointers})")
