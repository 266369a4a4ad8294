"""One chain, as pure functions: `begin` makes it, and `advance` runs it on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import ModelError, Target

from . import warmup
from .kernel import Kernel, Point
from .warmup import Warmup

# When the host collects the draws, it does so in blocks of at most this many, or this many numbers.
_BLOCK_DRAWS = 1000
_BLOCK_ELEMENTS = 2**20


class Chain(NamedTuple):
    key: jax.Array
    iteration: jax.Array
    state: Any
    warmup: Warmup
    log_density: jax.Array  # At the state's position.
    is_started: jax.Array
    num_gradients: jax.Array


class Draws(NamedTuple):
    samples: dict[str, Any]
    active: dict[str, Any]
    stats: dict[str, Any]


def begin(kernel: Kernel, target: Target, key: jax.Array, x: jax.Array, num_warmup: Any) -> Chain:
    init_key, key = jax.random.split(key)
    state = kernel.init(init_key, target, x)
    if not hasattr(state, "position"):
        raise ModelError(
            f"the kernel's state, a {type(state).__name__}, has no .position.",
            None,
            "Return a NamedTuple or another pytree whose `position` is the vector x.",
        )
    log_density, gradient = _log_density(target, state), _gradient(target, state)
    is_started = jnp.isfinite(log_density) & jnp.isfinite(x).all()
    if isinstance(state, Point):
        is_started &= jnp.isfinite(gradient).all()
    adapts_step = kernel.target_acceptance is not None
    tuner = warmup.begin(jnp.asarray(num_warmup, jnp.int32), x, gradient, adapts_step)
    return Chain(key, jnp.int32(0), state, tuner, log_density, is_started, jnp.ones((), int))


def advance(
    kernel: Kernel, target: Target, chain: Chain, stop: Any, capacity: int | None = None
) -> tuple[Chain, Draws]:
    """Runs until iteration `stop`, or until there are `capacity` draws from after warm-up.

    An iteration's key depends on its number alone, so stopping and going on changes no draw.
    """
    target = target.precompute()

    @jax.jit
    def transition(target: Target, chain: Chain) -> tuple[Chain, Draws]:
        return _transition(kernel, target, chain)

    one = jax.eval_shape(transition, target, chain)[1]
    if capacity is None:
        size = sum(leaf.size for leaf in jax.tree.leaves(one))
        capacity = max(1, min(_BLOCK_DRAWS, _BLOCK_ELEMENTS // size))
    first_kept = jnp.maximum(chain.iteration, chain.warmup.length)
    stop = jnp.where(chain.is_started, jnp.minimum(stop, first_kept + capacity), 0)

    def step(carry: tuple[Chain, Draws]) -> tuple[Chain, Draws]:
        row = jnp.maximum(carry[0].iteration - first_kept, 0)  # Warm-up overwrites the first row.
        chain, draw = transition(target, carry[0])
        write = lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, row, 0)  # noqa: E731
        return chain, jax.tree.map(write, carry[1], draw)

    def run_to_next_fit(carry: tuple[Chain, Draws]) -> tuple[Chain, Draws]:
        # The fit's linear algebra stays out of the inner loop, which can then be one CPU kernel.
        until = jnp.minimum(stop, carry[0].warmup.next_fit)
        chain, draws = lax.while_loop(lambda c: c[0].iteration < until, step, carry)
        is_due = chain.iteration == chain.warmup.next_fit
        return chain._replace(
            warmup=lax.cond(is_due, warmup.refit, lambda w: w, chain.warmup)
        ), draws

    empty = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), one)
    chain, draws = lax.while_loop(lambda c: c[0].iteration < stop, run_to_next_fit, (chain, empty))
    return chain._replace(log_density=_log_density(target, chain.state)), draws


def _transition(kernel: Kernel, target: Target, chain: Chain) -> tuple[Chain, Draws]:
    tuning = chain.warmup.tuning(chain.iteration)
    key = jax.random.fold_in(chain.key, chain.iteration)
    state, info = kernel.step(key, target, chain.state, tuning)
    shortfall = None
    if kernel.target_acceptance is not None:
        if "acceptance_rate" not in info:
            raise ModelError(
                'the kernel has a target_acceptance, but its info has no "acceptance_rate".',
                None,
                "Report one from `step`, or leave target_acceptance as None.",
            )
        shortfall = kernel.target_acceptance - jnp.nan_to_num(info["acceptance_rate"] * 1.0)
    num_gradients = chain.num_gradients + jnp.asarray(info.get("n_steps", 0), int)
    if isinstance(state, Point):
        gradient = state.gradient
    else:
        is_warming = chain.iteration < chain.warmup.length
        gradient = lax.cond(
            is_warming, lambda: _gradient(target, state), lambda: jnp.zeros_like(state.position)
        )
        num_gradients += is_warming
    chain = chain._replace(
        iteration=chain.iteration + 1,
        state=state,
        warmup=warmup.observe(chain.warmup, chain.iteration, state.position, gradient, shortfall),
        num_gradients=num_gradients,
    )
    run = target.trace(state.position)
    samples = run.values | run.deterministic
    stats = jax.tree.map(jnp.asarray, {"step_size": tuning.step_size} | info)
    return chain, Draws(samples, {name: run.active[name] for name in samples}, stats)


def _log_density(target: Target, state: Any) -> jax.Array:
    return state.log_density if isinstance(state, Point) else target.log_density(state.position)


def _gradient(target: Target, state: Any) -> jax.Array:
    """For the metric. It is zero if the model has none, and the fit then uses the draws alone."""
    if isinstance(state, Point):
        return state.gradient
    try:
        return jnp.nan_to_num(jax.grad(target.log_density)(state.position), posinf=0, neginf=0)
    except (ValueError, NotImplementedError):
        return jnp.zeros_like(state.position)
