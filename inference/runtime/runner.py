"""The one host loop, which gives every algorithm its bar, interrupts and checkpoints."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from . import executors, interrupts
from .checkpoints import Checkpoints
from .programs import CompiledProgram
from .progress import Progress

# How often the bar is redrawn while a program compiles. It is a round choice, and delays nothing.
_SECONDS_BETWEEN_LOOKS = 0.25
# The most strides of the bar that one call may take, for a program that wastes time in short calls.
# It is a round choice, which leaves about five seconds between reports.
_MOST_STRIDES = 10


class Loop(Protocol):
    """An algorithm, or one phase of it. Its state is a pytree, which `advance` may use up."""

    def init(self, start: Any) -> Any:
        """Returns the first state, from the caller's `start` or the previous phase's last state."""

    def advance(self, state: Any, num_steps: int | None) -> Any:
        """Returns the state about `num_steps` later. With None, the loop chooses how many."""

    def is_done(self, state: Any) -> Any: ...

    def result(self, state: Any) -> Any:
        """Returns what the user gets if the run ends here, whether or not it is done."""

    def status(self, state: Any) -> tuple[int, str]:
        """Returns the steps made so far, and a few words for the bar. Only the host asks."""


class Runner:
    """The driver of an algorithm's loops.

    It takes the options that `mcmc`, `vi` and `smc` share, and refuses bad ones at once.
    """

    def __init__(self, progress: bool | None, checkpoint: Any = None, every: int | None = None):
        self.progress, self.executor = progress, executors.current()
        self.checkpoints = Checkpoints(checkpoint, every)
        self.was_interrupted = False

    def run(
        self,
        loops: Sequence[Loop],
        start: Any,
        span: tuple[Any, Any],
        *,
        program: CompiledProgram | None = None,
        as_saved: Callable[[Any], Any] = lambda result: result,
    ) -> Any:
        """Runs the loops in turn. Returns the result of the last, or that so far if interrupted.

        Args:
            span: The number of steps made before this call, and the number at the end of the run.
            program: The compiled program of the steps. The bar shows the wait for its compilation,
                and its measured rate is kept on it for the next run.
            as_saved: Turns a result into the object whose `save` writes a checkpoint.
        """
        state = start
        if not self.executor.is_host:
            for loop in loops:
                state = self._run_traced(loop, loop.init(state))
            return loop.result(state)
        # This function is replaced whole after each stretch, so no interrupt leaves it half true.
        result_so_far: Callable[[], Any] | None = None
        try:
            rate = program.rate if program else None
            with Progress(int(span[0]), int(span[1]), self.progress, rate) as bar:
                for loop in loops:
                    state = loop.init(state)
                    while program and not program.is_compiled_within(_SECONDS_BETWEEN_LOOKS):
                        bar.report(bar.done, "compiling")
                    while not loop.is_done(state):
                        done, began = loop.status(state)[0], time.perf_counter()
                        num_steps = min(
                            _stride(bar, program), self.checkpoints.next_stop(done) - done
                        )
                        with interrupts.stretch():
                            state = loop.advance(state, num_steps)
                            result_so_far = functools.partial(loop.result, state)
                        reached, text = loop.status(state)
                        bar.report(reached, text)
                        if program and reached > done:
                            program.rate = (reached - done) / (time.perf_counter() - began)
                        if self.checkpoints.is_due(done, reached):
                            self.checkpoints.write(as_saved(result_so_far()))
            return loop.result(state)
        except KeyboardInterrupt:
            if result_so_far is None:
                raise
            self.was_interrupted = True
            return result_so_far()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Guards work after the loops: an interrupt skips it, and the loops' result is kept."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.executor.is_host:
                raise
            self.was_interrupted = True

    def _run_traced(self, loop: Loop, state: Any) -> Any:
        def is_running(state: Any) -> Any:
            return loop.is_done(state) ^ True  # `not` fails on a tracer, and `~` on a Python flag.

        return self.executor.while_loop(is_running, lambda x: loop.advance(x, None), state)


def _stride(bar: Progress, program: CompiledProgram | None) -> int:
    """Returns the steps of the next call: the bar's stride, or more if short calls waste time."""
    return max(bar.stride, min(program.fewest_steps if program else 1, _MOST_STRIDES * bar.stride))
