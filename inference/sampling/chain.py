"""One chain, as pure functions: `begin` makes it, and `advance` runs it on."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import Target

from ..adaptation import windows
from ..adaptation.metric import Metric, OnOneCore
from ..adaptation.windows import Warmup
from ..kernels.gibbs import GibbsState
from ..kernels.kernel import (
    Info,
    Kernel,
    Point,
    Tuning,
    get_row,
    put_row,
    require_position,
    shortfall,
)
from ..kernels.langevin import LangevinState
from ..runtime import noise
from ..runtime.bundle import Bundle, bundle


class Chain(NamedTuple):
    seed: jax.Array
    iteration: jax.Array
    state: Any
    warmup: Warmup
    log_density: jax.Array  # At the state's position.
    is_started: jax.Array
    num_gradients: jax.Array
    pool: Any = None  # What the stacked chains of a crowd share. It alone has no chain axis.


class Rows(NamedTuple):
    """The iterations after warm-up that one call of `advance` made, from the first row on."""

    positions: jax.Array
    stats: Any  # By name, or a `Bundle` of that.


def begin(
    kernel: Kernel,
    target: Target,
    seed: jax.Array,
    x: jax.Array,
    num_warmup: Any,
    in_crowd: bool,
    state: Any = None,
) -> Chain:
    """`state` is the kernel's first, if that has been made already."""
    if state is None:
        state = kernel.init(noise.key_of(noise.derive(seed, 0)), target, x)
    require_position(state)
    # A minibatch kernel starts at its anchor, whose density has been found on all the rows.
    known = (state.anchor or state) if isinstance(state, LangevinState) else state
    log_density, gradient = log_density_at(target, known), gradient_at(target, state)
    is_started = jnp.isfinite(log_density) & jnp.isfinite(x).all()
    if isinstance(state, Point):
        is_started &= jnp.isfinite(gradient).all()
    adapts_step = kernel.target_acceptance is not None
    tuner = windows.begin(jnp.asarray(num_warmup, jnp.int32), x, gradient, adapts_step, in_crowd)
    if target.discrete or isinstance(state, LangevinState):  # There is no gradient to go by.
        tuner = tuner._replace(metric=Metric(tuner.metric.scales, tuner.metric.rank))
    return Chain(
        noise.derive(seed, 1),
        jnp.int32(0),
        state,
        tuner,
        log_density,
        is_started,
        jnp.ones((), int),
    )


def advance(
    capacity: int, thin: int, kernel: Kernel, target: Target, chain: Chain, stop: Any
) -> tuple[Chain, Rows]:
    """Runs until iteration `stop`. The draws must fit in `capacity` rows. Stats come bundled.

    An iteration's key depends on its number alone, so stopping and going on changes no draw. The
    inner loop holds no linear algebra, so on a CPU it can compile to a single kernel.
    """
    first_kept = jnp.maximum(chain.iteration, chain.warmup.length)
    stop = jnp.where(chain.is_started, stop, 0)

    # The inner jit lets the shapes and the loop share one trace.
    @functools.partial(jax.jit, inline=True)
    def transition(chain: Chain) -> tuple[Chain, Rows]:
        tuning = chain.warmup.tuning(chain.iteration)
        tuning = tuning._replace(metric=OnOneCore(*tuning.metric))
        state, info = kernel.step(key_of(chain), target, chain.state, tuning)
        chain, row = record(target, chain, tuning, state, info, shortfall(kernel, info))
        return chain, row._replace(stats=bundle(row.stats))

    def step(carry: tuple[Chain, Rows]) -> tuple[Chain, Rows]:
        chain, row = transition(carry[0])
        return chain, store(thin, carry[1], row, carry[0].iteration - first_kept)

    def to_next_fit(carry: tuple[Chain, Rows]) -> tuple[Chain, Rows]:
        end = jnp.minimum(stop, carry[0].warmup.next_fit)
        chain, rows = lax.while_loop(lambda carry: carry[0].iteration < end, step, carry)
        is_due = chain.iteration == chain.warmup.next_fit
        return chain._replace(
            warmup=lax.cond(is_due, windows.refit, lambda x: x, chain.warmup)
        ), rows

    row_types = transition.eval_shape(chain)[1]
    empty = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row_types)
    chain, rows = lax.while_loop(
        lambda carry: carry[0].iteration < stop, to_next_fit, (chain, empty)
    )
    return with_log_density(target, chain), rows


def store(thin: int, rows: Rows, row: Rows, num_made: jax.Array) -> Rows:
    num_made = jnp.maximum(num_made, 0)  # Warm-up reuses the first row.
    place = num_made if thin == 1 else num_made // thin

    def put(rows: jax.Array, x: jax.Array) -> jax.Array:
        if thin > 1 and x.dtype == bool:  # A divergence between kept draws is still reported.
            x |= get_row(rows, place) & (num_made % thin > 0)
        return put_row(rows, place, x)

    return jax.tree.map(put, rows, row)


def constrain(
    keep: tuple[str, ...] | None, together: bool, target: Target, positions: jax.Array
) -> Bundle:
    """The latents and deterministic values at each position, and whether they are active."""

    def at(x: jax.Array) -> Bundle:
        # The barrier lets XLA see that the pieces of x, put end to end, are x.
        run = target.trace(lax.optimization_barrier(x))
        found = (run.values | run.deterministic).items()
        samples = {name: value for name, value in found if keep is None or name in keep}
        return bundle((samples, {name: run.active[name] for name in samples}))

    if together:
        return jax.tree.map(
            lambda x: x.swapaxes(0, 1), lax.map(jax.vmap(at), positions.swapaxes(0, 1))
        )
    flat = lax.map(at, positions.reshape(-1, target.size))
    return jax.tree.map(lambda x: x.reshape(positions.shape[:-1] + x.shape[1:]), flat)


def key_of(chain: Chain) -> jax.Array:
    return noise.key_of(noise.nth(chain.seed, chain.iteration))


def record(
    target: Target, chain: Chain, tuning: Tuning, state: Any, info: Info, missed: Any
) -> tuple[Chain, Rows]:
    """The chain after a transition, and the row that the transition makes."""
    num_gradients = chain.num_gradients + jnp.asarray(info.get("n_steps", 0), int)
    if isinstance(state, Point | LangevinState):
        gradient = gradient_at(target, state)
    else:
        is_warming = chain.iteration < chain.warmup.length
        gradient = lax.cond(
            is_warming, lambda: gradient_at(target, state), lambda: jnp.zeros_like(state.position)
        )
        num_gradients += is_warming
    if isinstance(state, GibbsState):
        state = state.adapt(chain.warmup, chain.iteration)
    has_moved = (state.position != chain.state.position).any()
    chain = chain._replace(
        iteration=chain.iteration + 1,
        state=state,
        warmup=windows.observe(
            chain.warmup, chain.iteration, state.position, gradient, missed, has_moved
        ),
        num_gradients=num_gradients,
    )
    stats = jax.tree.map(jnp.asarray, {"step_size": tuning.step_size} | info)
    return chain, Rows(state.position, stats)


def with_log_density(target: Target, chain: Chain) -> Chain:
    return chain._replace(log_density=log_density_at(target, chain.state))


def log_density_at(target: Target, state: Any) -> jax.Array:
    return state.log_density if isinstance(state, Point) else target.log_density(state.position)


def gradient_at(target: Target, state: Any) -> jax.Array:
    """For the metric. It is zero if the model has none, and the fit then uses the draws alone."""
    if isinstance(state, Point):
        return state.gradient
    if isinstance(state, LangevinState):  # It would cost a pass over all the rows.
        return jnp.zeros_like(state.position)
    try:
        return jnp.nan_to_num(jax.grad(target.log_density)(state.position), posinf=0, neginf=0)
    except (ValueError, NotImplementedError):
        return jnp.zeros_like(state.position)
