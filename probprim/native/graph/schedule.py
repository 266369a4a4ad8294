"""Puts the steps of each region in order, and fuses those that can share their loops.

Each step gets a stage. The steps of one stage that have one domain form a `Nest` of loops, inside
which a value passes from one to the next in a register. A step that reads an array in any other
way than element for element must wait for a later stage, and that array must be stored.
"""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .nodes import (
    Branch,
    Buffer,
    LibraryNode,
    LoopNode,
    Map,
    Node,
    Parameter,
    Region,
    Result,
    Store,
)
from .views import Shape, StridedView, row_major


@dataclass(eq=False)
class Nest:
    """Maps and stores that share their loops. A serial nest takes scalars, and not vectors."""

    domain: Shape
    is_serial: bool
    members: list[Map | Store] = field(default_factory=list)


Task = Nest | LoopNode | Branch | LibraryNode


class FusedSteps:
    """The order of a whole program's work. Whatever its outputs do not need is left out.

    Attributes:
        tasks: For each region, its tasks in order, each with the nodes that it is the last to read.
        stored: The nodes that are read outside their own task. A map among them goes to memory.
        in_place: The buffers that take over the memory of their base.
    """

    def __init__(self, root: Region, outputs: list[StridedView], is_serial: Callable[[str], bool]):
        self.tasks: dict[Region, list[tuple[Task, list[Node]]]] = {}
        self.stored: set[Node] = set()
        self.in_place: set[Buffer] = set()
        self.live = _needed_by(outputs)
        self._is_serial = is_serial
        self._plan(root, outputs)

    def _plan(self, region: Region, outputs: list[StridedView]) -> set[Node]:
        """Schedules a region, and returns the nodes that it reads from the regions around it.

        This fills in the region's entry of `tasks`, and adds to `stored` and `in_place`. The
        `outputs` count as read at the region's end, so no task frees them.
        """
        steps = {step: None for node in region.nodes if node in self.live for step in node.writers}
        uses = _Uses()
        for step in steps:
            uses.record(step, self._reads(step), self._targets(step), self._kind(step))
        uses.record(None, [(view.node, None) for view in outputs], [], None)
        self.in_place.update(uses.heirs(region))
        stages = uses.stages(self.in_place)

        tasks: dict[Any, Any] = {}
        task_of: dict[Any, Task] = {}
        for step in sorted(steps, key=lambda step: (stages[step], uses.kinds[step] is not None)):
            kind = uses.kinds[step]
            if isinstance(step, Map | Store):
                key = step if kind is None else (stages[step], kind)
                if key not in tasks:
                    tasks[key] = Nest(*(kind or ((), True)))
                tasks[key].members.append(step)
            else:
                key = step
                tasks[key] = step
            task_of[step] = tasks[key]

        # A node is stored if it is read outside its own task, and freed after its last reader.
        places = {task: place for place, task in enumerate(tasks.values())}
        planned: list[tuple[Task, list[Node]]] = [(task, []) for task in places]
        for node, readers in uses.readers.items():
            reading = [task_of.get(reader) for reader, _ in readers]
            if any(task is None or task is not task_of.get(node) for task in reading):
                self.stored.add(node)
            if node.region is region and None not in reading:
                planned[max(places[task] for task in reading)][1].append(node)
        self.tasks[region] = planned
        return {node for node in uses.readers if node.region is not region}

    def _reads(self, step: Any) -> list[tuple[Node, StridedView | None]]:
        """Returns each node that a step reads, with the view if it reads element by element.

        For a loop or a branch, this also schedules the regions inside it.
        """
        reads: list = [(view.node, view) for view in step.operands]
        if type(step) is Map and step.operation == "gather":
            reads[0] = (reads[0][0], None)
        for place, region in enumerate(getattr(step, "regions", ())):
            outputs = [result.sources[place] for result in step.results if result in self.live]
            reads += [(node, None) for node in self._plan(region, outputs)]
        return reads

    def _targets(self, step: Any) -> list[Buffer]:
        """Returns the buffers that a step writes, without the results that nothing needs."""
        if isinstance(step, Map | Store):
            return [step.place.node] if type(step) is Store else []
        return [result for result in step.results if result in self.live]

    def _kind(self, step: Any) -> tuple[Shape, bool] | None:
        """Returns the `(domain, is_serial)` of a step's nest, or None if it has no domain.

        Only steps of one kind can be fused. A scalar step, a loop, a branch and a call have no
        kind.
        """
        if not getattr(step, "domain", None):
            return None
        if type(step) is Map:
            return step.domain, self._is_serial(step.operation)
        # Two lanes of one vector must not write to the same place, unless they are first combined.
        is_scattered = any(view and view.strides[-1] for view in (step.offsets, step.mask))
        return step.domain, is_scattered or not (step.place.strides[-1] or step.combine)


def _needed_by(outputs: Iterable[StridedView]) -> set[Node]:
    """Returns every node on which `outputs` depend."""
    live: set[Node] = set()
    waiting = [view.node for view in outputs]
    while waiting:
        node = waiting.pop()
        if node in live:
            continue
        live.add(node)
        if isinstance(node, Parameter):
            waiting.append(node.result)
        if isinstance(node, Buffer) and node.base:
            waiting.append(node.base.node)
        if isinstance(node, Result):
            waiting += [view.node for view in node.sources]
        for step in node.writers:
            waiting += [view.node for view in step.operands]
            if isinstance(step, LoopNode | LibraryNode):
                waiting += step.results if type(step) is LibraryNode else step.results[:1]
    return live


class _Uses:
    """A record of which steps read which nodes in one region. The step None is the region's end."""

    def __init__(self) -> None:
        self.kinds: dict[Any, Any] = {}
        # Each node that a step reads comes with whether the two can be fused.
        self._reads: dict[Any, list[tuple[Node, bool]]] = {}
        self._targets: dict[Any, list[Buffer]] = {}
        # A reader comes with the buffer that begins as a copy of the node, if that is its use.
        self.readers: dict[Node, list[tuple[Any, Buffer | None]]] = collections.defaultdict(list)

    def record(
        self,
        step: Any,
        reads: list[tuple[Node, StridedView | None]],
        targets: list[Buffer],
        kind: Any,
    ) -> None:
        """Notes what a step reads and writes. Steps must be recorded in the program's order."""
        self.kinds[step], self._targets[step] = kind, targets
        self._reads[step] = [(node, self._can_fuse(view, kind)) for node, view in reads]
        for node, _ in reads:
            self.readers[node].append((step, None))
        for target in targets:
            if target.base:
                self._reads[step].append((target.base.node, False))
                self.readers[target.base.node].append((step, target))

    def _can_fuse(self, view: StridedView | None, kind: Any) -> bool:
        """Returns whether a step of this kind can take `view` from a register of the same nest."""
        if kind is None or view is None or self.kinds.get(view.node) != kind:
            return False
        return view.offset == 0 and view.strides == row_major(view.shape)

    def heirs(self, region: Region) -> Iterable[Buffer]:
        """Yields each buffer that can take over the memory of its base.

        Such a buffer is the last to use the base, and its writers do not also read the base.
        """
        for node, readers in self.readers.items():
            heir = readers[-1][1]
            if heir is None or node.region is not region or not 1 < node.size == heir.size:
                continue
            is_read_too = any(use is None and step in heir.writers for step, use in readers)
            if heir.base and heir.base.is_contiguous and not is_read_too:
                yield heir

    def stages(self, in_place: set[Buffer]) -> dict[Any, int]:
        """Returns each step's stage.

        Within a stage, the steps that have no kind run first, so any step of that stage can read
        their results.
        """
        stages: dict[Any, int] = {}
        after: dict[Any, int] = {}  # The first stage in which a step or a buffer is complete.
        overwritten = set()
        # Each step goes as early as it can. A write in place waits for the old contents' readers.
        for step, reads in self._reads.items():
            waits = [stages[node] if fuses else after.get(node, 0) for node, fuses in reads]
            for target in self._targets[step]:
                if target.base and target in in_place:
                    overwritten.add(target.base.node)
                    readers = self.readers[target.base.node]
                    waits += [after.get(other, 0) for other, use in readers if use is not target]
            stages[step] = max(waits, default=0)
            after[step] = stages[step] + (self.kinds[step] is not None)
            for target in self._targets[step]:
                after[target] = max(after.get(target, 0), after[step])

        # A map waits for its first readers if it can join their nest, which may spare a store.
        latest: dict[Node, int] = {}
        for step, reads in reversed(self._reads.items()):
            is_free = self.kinds[step] and overwritten.isdisjoint(node for node, _ in reads)
            if step in latest and is_free and latest[step] in self._joinable(step, stages):
                stages[step] = latest[step]
            for node, fuses in reads:
                last = stages[step] - (not fuses)
                latest[node] = min(latest.get(node, last), last)
        return stages

    def _joinable(self, step: Map, stages: dict[Any, int]) -> set[int]:
        """Returns the stages in which a step of the same kind reads this map."""
        readers = (reader for reader, _ in self.readers[step])
        return {stages[reader] for reader in readers if self.kinds[reader] == self.kinds[step]}
