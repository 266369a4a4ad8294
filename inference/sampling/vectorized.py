"""Runs stacked chains as one vectorised loop, for accelerators, crowds and several devices.

`vmap` of one chain's loop would copy all its draws at each step, and make every chain wait for
the deepest tree. Here a pass of the loop takes one gradient for each chain of NUTS, wherever that
chain is in its own transition, or one whole transition of any other kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from probprim import Target

from ..adaptation import ensemble, windows
from ..adaptation.ensemble import CrowdStep, Pool
from ..kernels.kernel import Info, Kernel, Tuning, select, shortfall
from ..kernels.nuts import NutsStep
from . import chain
from .chain import Chain, Rows
from .plan import CHAINS, Plan


def run(plan: Plan, capacity: int, target: Target, chains: Chain, stop: Any) -> tuple[Chain, Rows]:
    """Up to iteration `stop`, with the fits that fall due. The draws must fit in `capacity`."""
    pool, chains = chains.pool, _divided(plan, chains._replace(pool=None))
    first_kept = jnp.maximum(chains.iteration, chains.warmup.length)
    # The inner jit lets the shapes and the loop share one trace.
    one_pass = jax.jit(functools.partial(_one_pass, plan.kernel, target), inline=True)

    def is_live(chains: Chain, end: Any = stop) -> jax.Array:
        return chains.is_started & (chains.iteration < jnp.minimum(end, chains.warmup.next_fit))

    def step(end: Any, carry: Any) -> Any:
        chains, pool, flights, rows = carry
        moved, pool, flights, row, has_ended = one_pass(chains, pool, flights, is_live(chains, end))
        # A chain with nothing to store writes to a spare row.
        made = jnp.where(has_ended, chains.iteration - first_kept, capacity * plan.thin)
        rows = jax.vmap(functools.partial(chain.store, plan.thin))(rows, row, made)
        return moved, pool, flights, rows

    def to_next_fit(carry: Any) -> Any:
        length = carry[0].warmup.length.max()
        end = jnp.where(carry[0].iteration.max() < length, jnp.minimum(stop, length), stop)
        chains, pool, flights, rows = lax.while_loop(
            lambda carry: is_live(carry[0], end).any(), functools.partial(step, end), carry
        )
        if pool is not None:
            chains = ensemble.agree_on_step_size(chains)
        is_due = chains.is_started & (chains.iteration == chains.warmup.next_fit)
        whole = chains._replace(pool=pool)
        whole = lax.cond(is_due.any(), lambda: _refit(whole, is_due), lambda: whole)
        return whole._replace(pool=None), whole.pool, flights, rows

    flights = _divided(plan, _no_flights(plan.kernel, chains, pool))
    types = one_pass.eval_shape(chains, pool, flights, is_live(chains))[3]
    rows = jax.tree.map(lambda x: jnp.zeros((len(x), capacity + 1, *x.shape[1:]), x.dtype), types)
    start = (chains, pool, flights, _divided(plan, rows))
    chains, pool, _, rows = lax.while_loop(lambda c: is_live(c[0]).any(), to_next_fit, start)
    chains = jax.vmap(functools.partial(chain.with_log_density, target))(chains)
    return chains._replace(pool=pool), jax.tree.map(lambda x: x[:, :capacity], rows)


def _divided(plan: Plan, tree: Any) -> Any:
    if plan.mesh is None or plan.has_sharded_data:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(plan.mesh, PartitionSpec(CHAINS)))


def _refit(chains: Chain, is_due: jax.Array) -> Chain:
    if chains.pool is not None:
        return ensemble.refit(chains)
    fit_one = jax.vmap(lambda due, one: select(due, windows.refit(one), one))
    return chains._replace(warmup=fit_one(is_due, chains.warmup))


def _no_flights(kernel: Kernel, chains: Chain, pool: Pool | None) -> Any:
    """For each chain of NUTS: whether a trajectory is under way, and that trajectory."""
    if not isinstance(step := kernel.step, NutsStep):
        return None

    def launch(one: Chain) -> Any:
        return jnp.array(False), step.launch(
            chain.key_of(one), one.state, ensemble.tuning(pool, one)
        )

    return jax.tree.map(jnp.zeros_like, jax.vmap(launch)(chains))


def _one_pass(
    kernel: Kernel, target: Target, chains: Chain, pool: Any, flights: Any, is_live: jax.Array
) -> tuple[Chain, Any, Any, Rows, jax.Array]:
    step, has_ended = kernel.step, is_live

    def for_each(fun: Any, *more: Any) -> Any:
        """`fun(chain, tuning, ...)`. The pool's metric is shared, so it is one matrix product."""
        return jax.vmap(lambda one, *rest: fun(one, ensemble.tuning(pool, one), *rest))(
            chains, *more
        )

    learnt = pool
    if isinstance(step, NutsStep):
        flights, (states, info) = for_each(functools.partial(_fly, step, target), flights, is_live)
        has_ended &= ~flights[0]
        missed = shortfall(kernel, info)
    elif isinstance(step, CrowdStep):
        step_sizes = for_each(lambda one, tuning: tuning.step_size)
        length = ensemble.choose_length(pool, chains, step_sizes)

        def by(move: Any) -> Any:
            return for_each(
                lambda c, tuning: move(chain.key_of(c), target, c.state, tuning, length)
            )

        states, info, proposal = (
            lax.cond(pool.is_fitted, lambda: by(step.propose), lambda: by(step.scout))
            if step.scout
            else by(step.propose)
        )
        shared = {"acceptance_rate": step.pooled_acceptance(info)}
        missed = select(pool.is_fitted, *(shortfall(kernel, x) for x in (shared, info)))
        seen = (chains.state.position, proposal, info["acceptance_rate"], length * step_sizes.max())
        is_learning = pool.is_fitted & (chains.iteration < chains.warmup.length).all()
        learnt = lax.cond(is_learning, lambda: ensemble.learn_duration(pool, *seen), lambda: pool)
    else:
        states, info = for_each(
            lambda one, tuning: step(chain.key_of(one), target, one.state, tuning)
        )
        missed = shortfall(kernel, info)
    chains, row = for_each(functools.partial(_record, target), states, info, missed, has_ended)
    return chains, learnt, flights, row, has_ended


def _fly(
    step: NutsStep, target: Target, one: Chain, tuning: Tuning, flight: Any, is_live: jax.Array
) -> Any:
    is_under_way, path = flight
    # What a trajectory reads of its stack is its own or never changes, so the old one serves.
    fresh = step.launch(chain.key_of(one), one.state, tuning)._replace(stack=path.stack)
    path = select(is_under_way, path, fresh)
    path = step.fly(target, path, tuning)
    return (is_live & step.goes_on(path, tuning), path), step.land(path)


def _record(
    target: Target,
    old: Chain,
    tuning: Tuning,
    state: Any,
    info: Info,
    missed: Any,
    has_ended: jax.Array,
) -> tuple[Chain, Rows]:
    new, row = chain.record(target, old, tuning, state, info, missed)
    # The rings were written only where nothing reads them, so they need not be copied back.
    rings = old.warmup._replace(draws=new.warmup.draws, gradients=new.warmup.gradients)
    return select(has_ended, new, old._replace(warmup=rings)), row
