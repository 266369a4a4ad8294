"""Runs stacked chains as one vectorised loop, for accelerators, ensembles and several devices.

`vmap` of one chain's loop would copy all its draws at each step, and make every chain wait for
the deepest tree. Here a pass of the loop takes a few gradients for each chain of a `Stepwise`
kernel, wherever that chain is in its own transition, or one whole transition of any other kernel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from probprim import Target

from ..adaptation.ensemble import CHAINS
from ..adaptation.metric import Fused, Metric, Unbranched
from ..adaptation.tuning import GAVE_UP
from ..adaptation.windows import Adaptation, Warmup
from ..kernels.kernel import Stepwise
from ..runtime import machine
from ..runtime.arrays import select
from .chain import AXES, AdaptiveKernel, Chain, RawDraws, store

# Chains that each store this many numbers of draws are fitted in turn, and not all at once. It is a
# round choice: a lower one gives up speed, and a higher one risks running out of memory.
_LARGE_RING = 2**19


class _Pending(NamedTuple):
    """The transition of a `Stepwise` kernel, between two passes."""

    is_running: jax.Array
    trajectory: Any


_Carry = tuple[Chain, _Pending | None, RawDraws]


def advance(
    adaptive: AdaptiveKernel,
    capacity: int,
    thin: int,
    mesh: Mesh | None,
    target: Target,
    chains: Chain,
    first_kept: jax.Array,
    stop: jax.Array,
) -> tuple[Chain, RawDraws]:
    """Runs all chains until iteration `stop`, divided between the devices of `mesh`.

    Their draws from iteration `first_kept` on fill `capacity` rows, and one more is spare.
    """
    # Only an ensemble's chains all take the same branch of the metric's product.
    on_a_cpu = Metric if adaptive.adaptation.is_ensemble else Unbranched
    form = on_a_cpu if machine.is_cpu() else Fused
    each_pass = functools.partial(_one_pass, adaptive, form, target)
    # The inner jit lets the shapes and the loop share one trace.
    one_pass = jax.jit(jax.vmap(each_pass, (AXES, 0, 0), (AXES, 0, 0, 0), CHAINS), inline=True)
    is_large = mesh is None and chains.warmup.draws[0].size >= _LARGE_RING
    is_alone = is_large and not adaptive.adaptation.is_ensemble
    refit = functools.partial(_refit_in_turn if is_alone else _refit_all, adaptive.adaptation)

    def is_live(chains: Chain) -> jax.Array:
        return chains.is_started & (chains.iteration < jnp.minimum(stop, chains.warmup.next_fit))

    def is_running(carry: _Carry) -> jax.Array:
        return is_live(carry[0]).any()

    def step(carry: _Carry) -> _Carry:
        chains, pending, rows = carry
        moved, pending, row, has_ended = one_pass(chains, pending, is_live(chains))
        # A chain with nothing to store writes to a spare row.
        numbers = jnp.where(has_ended, chains.iteration - first_kept, capacity * thin)
        return moved, pending, jax.vmap(functools.partial(store, thin))(rows, row, numbers)

    def to_next_fit(carry: _Carry) -> _Carry:
        chains, pending, rows = lax.while_loop(is_running, step, carry)
        is_due = chains.is_started & (chains.iteration == chains.warmup.next_fit)
        return lax.cond(is_due.any(), lambda: refit(chains, is_due), lambda: chains), pending, rows

    pending = jax.vmap(functools.partial(_none_pending, adaptive, form), (AXES,), 0, CHAINS)(chains)
    types = one_pass.eval_shape(chains, pending, is_live(chains))[2]
    rows = jax.tree.map(lambda x: jnp.zeros((len(x), capacity + 1, *x.shape[1:]), x.dtype), types)
    own, pending, rows = machine.divide(mesh, (chains.sharing(None), pending, rows))
    start = (own.sharing(chains.warmup.shared), pending, rows)
    chains, _, rows = lax.while_loop(is_running, to_next_fit, start)
    chains = jax.vmap(functools.partial(adaptive.with_log_density, target), (AXES,), AXES)(chains)
    return chains, rows


def _none_pending(adaptive: AdaptiveKernel, form: type[Metric], chain: Chain) -> _Pending | None:
    """Returns a blank `_Pending` for one chain, or None if the kernel is not `Stepwise`."""
    if not isinstance(step := adaptive.kernel.step, Stepwise):
        return None
    trajectory = step.init_trajectory(chain.key, chain.state, adaptive.tuning(chain, form))
    return _Pending(jnp.array(False), jax.tree.map(jnp.zeros_like, trajectory))


def _one_pass(
    adaptive: AdaptiveKernel,
    form: type[Metric],
    target: Target,
    chain: Chain,
    pending: _Pending | None,
    is_live: jax.Array,
) -> tuple[Chain, _Pending | None, RawDraws, jax.Array]:
    """Advances one chain by a few gradients, or by a whole transition if it is not `Stepwise`.

    Returns the chain, its pending transition, a draw, and whether the transition has ended. The
    chain moves and the draw counts only if it has.
    """
    step, tuning, has_ended = adaptive.kernel.step, adaptive.tuning(chain, form), is_live
    if isinstance(step, Stepwise) and pending is not None:
        fresh = step.init_trajectory(chain.key, chain.state, tuning, pending.trajectory)
        trajectory = select(pending.is_running, pending.trajectory, fresh)
        trajectory = step.extend(target, trajectory, tuning)
        pending = _Pending(is_live & step.is_running(trajectory, tuning), trajectory)
        state, info = step.finalize(trajectory)
        has_ended = is_live & ~pending.is_running
    else:
        state, info = step(chain.key, target, chain.state, tuning)
    moved, row = adaptive.after_step(target, chain, tuning, state, info)
    # The rings were written only where nothing reads them, so they need not be copied back.
    new = moved.warmup
    unmoved = chain.warmup._replace(draws=new.draws, gradients=new.gradients, shared=new.shared)
    return select(has_ended, moved, chain._replace(warmup=unmoved)), pending, row, has_ended


def _refit_all(adaptation: Adaptation, chains: Chain, is_due: jax.Array) -> Chain:
    """Fits all the chains side by side, and keeps the results of those whose fit `is_due`."""

    def refit(chain: Chain, is_due: jax.Array) -> Chain:
        warmup = adaptation.refit(chain.warmup)
        iteration = adaptation.resumes_at(warmup, chain.iteration)
        is_started = chain.is_started & (iteration != GAVE_UP)
        fitted = chain._replace(warmup=warmup, iteration=iteration, is_started=is_started)
        return select(is_due, fitted, chain.sharing(fitted.warmup.shared))

    return jax.vmap(refit, (AXES, 0), AXES, CHAINS)(chains, is_due)


def _refit_in_turn(adaptation: Adaptation, chains: Chain, is_due: jax.Array) -> Chain:
    """Fits the chains one at a time, since a fit takes several times the memory of its chain."""

    def changes(row: tuple[Warmup, jax.Array]) -> list:
        """Returns the leaves of a warm-up after its fit, with None for any left untouched."""
        old, is_due = row
        new = select(is_due, adaptation.refit(old), old)
        return [None if a is b else a for a, b in zip(*map(jax.tree.leaves, (new, old)))]

    leaves, tree = jax.tree.flatten(chains.warmup)
    changed = lax.map(changes, (chains.warmup, is_due))
    return chains._replace(
        warmup=jax.tree.unflatten(tree, [b if a is None else a for a, b in zip(changed, leaves)])
    )
