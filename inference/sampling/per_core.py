"""Runs each chain as a loop of its own, which on a CPU has a core to itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target

from ..adaptation.metric import OnOneCore
from ..runtime.bundle import Bundle, bundle
from ..runtime.executors import Executor
from ..runtime.programs import CompiledProgram
from .chain import AdaptiveKernel, Chain, RawDraws, store

# The fields of a `Warmup` that are too large to copy into a bundle.
_LARGE_FIELDS = ("metric", "draws", "gradients")


def advance(
    adaptive: AdaptiveKernel,
    capacity: int,
    thin: int,
    target: Target,
    chain: Chain,
    first_kept: jax.Array,
    stop: jax.Array,
) -> tuple[Bundle, dict[str, Any], RawDraws]:
    """Runs one chain until iteration `stop`. Its draws from `first_kept` on fill `capacity` rows.

    The inner loop holds no linear algebra, so on a CPU it can compile to a single kernel.

    Returns:
        The chain's small arrays as a bundle, its warm-up's large ones by name, and the draws.
    """
    stop = jnp.where(chain.is_started, stop, 0)

    # The inner jit lets the shapes and the loop share one trace.
    @functools.partial(jax.jit, inline=True)
    def transition(chain: Chain) -> tuple[Chain, RawDraws]:
        chain = adaptive.exchanged(target, chain)
        tuning = adaptive.tuning(chain, OnOneCore)
        state, info = adaptive.kernel.step(chain.key, target, chain.state, tuning)
        return adaptive.after_step(target, chain, tuning, state, info)

    def step(carry: tuple[Chain, RawDraws]) -> tuple[Chain, RawDraws]:
        before, rows = carry
        chain, row = transition(before)
        return chain, store(thin, rows, row, before.iteration - first_kept)

    def to_next_fit(carry: tuple[Chain, RawDraws]) -> tuple[Chain, RawDraws]:
        end = jnp.minimum(stop, carry[0].warmup.next_fit)
        chain, rows = lax.while_loop(lambda carry: carry[0].iteration < end, step, carry)
        is_due = chain.iteration == chain.warmup.next_fit
        warmup = lax.cond(
            is_due, lambda: adaptive.adaptation.refit(chain.warmup), lambda: chain.warmup
        )
        return chain._replace(warmup=warmup), rows

    row_types = transition.eval_shape(chain)[1]
    empty = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row_types)
    chain, rows = lax.while_loop(lambda c: c[0].iteration < stop, to_next_fit, (chain, empty))
    left_out: dict[str, Any] = dict.fromkeys(_LARGE_FIELDS)
    small = chain._replace(warmup=chain.warmup._replace(**left_out))
    return bundle(adaptive.with_log_density(target, small)), _large(chain), rows


def _large(chain: Chain) -> dict[str, Any]:
    return {name: getattr(chain.warmup, name) for name in _LARGE_FIELDS}


def advance_all(
    executor: Executor,
    program: CompiledProgram,
    target: Target,
    chains: Chain,
    first_kept: Any,
    stop: Any,
) -> tuple[Chain, RawDraws]:
    """Calls the compiled `advance` for each chain, and stacks only the results that are new."""
    is_tuned = executor.is_host and np.all(chains.iteration >= chains.warmup.length)
    has_no_draws = executor.is_host and stop <= first_kept

    def advance_one(chain: Chain) -> tuple[Bundle, Any, RawDraws]:
        small, large, rows = program(target, chain, first_kept, stop)
        if has_no_draws:
            rows = jax.tree.map(lambda x: np.empty((0, *x.shape[1:]), x.dtype), rows)
        return small, None if is_tuned else large, rows

    small, large, rows = executor.map(advance_one, chains)
    moved = small.open()
    return moved._replace(warmup=moved.warmup._replace(**(large or _large(chains)))), rows
