"""`Sampler`: the compiled programs of one run, which move its chains and constrain its draws."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from probprim import Target
from probprim._util import memory

from ..adaptation.tuning import GAVE_UP
from ..runtime import machine
from ..runtime.arrays import barrier, namespace, read
from ..runtime.bundle import Bundle, bundle
from . import per_core, vectorised
from .chain import AdaptiveKernel, Chain, RawDraws
from .options import RunOptions

# Above about this many numbers in a block, optimising the program that constrains them saves more
# time than it takes.
_HOT_BLOCK = 2**17
# A run must have room for this many copies of its chains. It is a judgement: a lower one lets a run
# fail for memory part of the way through, and a higher one refuses runs that would fit.
_COPIES_OF_THE_STATE = 3
# The fewest iterations that a call of vectorised chains should make, a round choice. A call ends
# when its slowest chain does, so a shorter one mostly waits. A longer one delays the bar and
# interrupts.
_FEWEST_VECTORISED = 40

# The samples, whether they are active, and the kernel's statistics, each shaped (chain, draw, ...).
Draws = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]


class GaveUp(Exception):
    """A quick warm-up has failed its tests. The argument counts the gradients that it took."""


class Sampler:
    """Runs stacked chains that look like `example`, but for their number.

    `like` is an example of the precomputed target. Draws are made in blocks of `block_size`.
    """

    def __init__(
        self,
        options: RunOptions,
        adaptive: AdaptiveKernel,
        like: Target,
        example: Chain,
    ):
        self._options, self.adaptive, self.executor = options, adaptive, options.executor()
        capacity = self.executor.rows_per_call(options.num_samples, options.num_chains * like.size)
        self.block_size = min(capacity, options.num_samples)
        remedy = "Run fewer chains, or a model with fewer latents."
        memory.require(_COPIES_OF_THE_STATE * memory.size_of(example), "the chains", remedy)
        static, zero = (adaptive, capacity, options.thin), np.int32(0)
        # The slowest to compile comes first.
        if options.vectorised:
            mesh = None if options.has_sharded_data else options.mesh
            examples = (like, example, zero, zero)
            self.program = self.executor.compile(
                vectorised.advance, (*static, mesh), examples, state=1
            )
            self.program.fewest_steps = _FEWEST_VECTORISED
            if options.mesh is None and self.executor.is_host:
                remedy = "Run fewer chains, divide them between devices=, or shard the data."
                self.program.require_memory("a step of all the chains", remedy)
        else:
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), example)
            self.program = self.executor.compile(
                per_core.advance, static, (like, one, zero, zero), hot=True
            )
        shape = (options.num_chains, self.block_size, like.size)
        each = shape if options.vectorised else shape[1:]
        positions = jax.ShapeDtypeStruct(each, example.state.position.dtype)
        self._constrain = self.executor.compile(
            _constrain,
            (options.keep, options.vectorised),
            (like, positions),
            hot=math.prod(shape[:2]) * _work_of_a_draw(like) > _HOT_BLOCK,
        )
        size_of_a_draw = memory.size_of(self._constrain.types) / math.prod(each[:-1])
        memory.require(
            size_of_a_draw * options.num_chains * options.num_samples,
            "the draws",
            "Ask for fewer draws with a larger thin=, or name the sites you need in keep=.",
        )

    def advance(
        self, target: Target, chains: Chain, first_kept: Any, stop: Any
    ) -> tuple[Chain, RawDraws]:
        """Runs the chains up to iteration `stop`, and returns them with a block of raw draws.

        The draws from iteration `first_kept` on must fit in that block.
        """
        span: Any = [namespace(x).int32(x) for x in (first_kept, stop)]
        if self._options.vectorised:
            chains, rows = self.executor.interruptibly(
                lambda x: self.program(target, x, *span), chains
            )
            if (
                self._options.is_quick
                and self.executor.is_host
                and (read(chains.iteration) == GAVE_UP).any()
            ):
                raise GaveUp(read(chains.num_gradients).sum())
            return chains, rows
        return per_core.advance_all(self.executor, self.program, target, chains, *span)

    def draws(self, target: Target, rows: RawDraws, is_started: Any) -> Draws:
        """Returns the named values and statistics of a block, which cross to the host here."""
        rows = self.executor.apply(_cropped, (self.block_size,), rows, is_started)
        values, stats = read((self._constrained(target, rows.positions), rows.stats))
        samples, active, log_det = values.open()
        stats = stats.open()
        if log_det is not None and "lp" in stats:  # The kernel saw the transported density.
            stats["lp"] = stats["lp"] - log_det
        return samples, active, stats

    def _constrained(self, target: Target, positions: Any) -> Bundle:
        if self._options.vectorised:
            return self._constrain(target, positions)
        return self.executor.map(functools.partial(self._constrain, target), positions)

    def room_for(self, num_draws: int) -> Draws:
        """Returns arrays of zeros on the host, with room for `num_draws` draws of each chain."""
        num_chains = self._options.num_chains
        types = (self._constrain.types, self.program.types[-1].stats)
        values, stats = jax.tree.map(lambda x: np.zeros((0, x.shape[-1]), x.dtype), types)
        return jax.tree.map(
            lambda x: machine.zeros((num_chains, num_draws, *x.shape[1:]), x.dtype),
            (*values.open()[:2], stats.open()),
        )


def _work_of_a_draw(target: Target) -> float:
    """Returns the numbers in a draw, and so many more as would take as long as its transport."""
    done = target.reparameterization
    return target.untransported.size + ((done.cost - done.plain_cost) / 100 if done else 0)


def _cropped(size: int, rows: RawDraws, is_started: Any) -> RawDraws:
    """Returns the first `size` draws of each chain, with NaN positions if it never started."""
    positions, stats = jax.tree.map(lambda x: x[:, :size], rows)
    # No error can be raised from inside a trace, so a chain that never ran must look like one.
    return RawDraws(namespace(positions).where(is_started[:, None, None], positions, np.nan), stats)


def _constrain(
    keep: tuple[str, ...] | None, is_vectorised: bool, target: Target, positions: jax.Array
) -> Bundle:
    """Returns the latents and deterministic values at each position, and whether each is active.

    The third result is the log determinant of the target's transport, or None if it has none.
    """

    def at(x: jax.Array) -> Bundle:
        # The barrier lets XLA see that the pieces of x, put end to end, are x.
        x, log_det = target.transport(barrier(x))
        run = target.untransported.trace(x)
        values = (run.values | run.deterministic).items()
        samples = {name: value for name, value in values if keep is None or name in keep}
        active = {name: run.active[name] for name in samples}
        return bundle((samples, active, log_det if target.reparameterization else None))

    if is_vectorised:
        by_draw = memory.map_in_batches(jax.vmap(at), positions.swapaxes(0, 1))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), by_draw)
    return lax.map(at, positions)
