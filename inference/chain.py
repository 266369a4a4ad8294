"""One chain, as pure functions: `begin` makes it, and `advance` runs it on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from probprim import ModelError, Target

from . import noise, warmup
from .bundle import Bundle, bundle
from .kernel import Kernel, Point, get_row, put_row
from .warmup import Warmup


class Chain(NamedTuple):
    seed: jax.Array
    iteration: jax.Array
    state: Any
    warmup: Warmup
    log_density: jax.Array  # At the state's position.
    is_started: jax.Array
    num_gradients: jax.Array


class Rows(NamedTuple):
    """The iterations after warm-up that one call of `advance` made, from the first row on."""

    positions: jax.Array
    stats: dict[str, Any]


def begin(kernel: Kernel, target: Target, seed: jax.Array, x: jax.Array, num_warmup: Any) -> Chain:
    state = kernel.init(noise.key_of(noise.derive(seed, 0)), target, x)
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
    """Runs until iteration `stop`, a due metric fit, or `capacity` rows, whichever comes first.

    An iteration's key depends on its number alone, so stopping and going on changes no draw. The
    loop holds no linear algebra, so on a CPU it can compile to a single kernel.
    """
    target = target.precompute()
    first_kept = jnp.maximum(chain.iteration, chain.warmup.length)
    stop = jnp.minimum(jnp.minimum(stop, chain.warmup.next_fit), first_kept + capacity * thin)
    # The inner jit lets the shapes and the loop share one trace.
    transition = jax.jit(lambda chain: _transition(kernel, target, chain), inline=True)

    def step(carry: tuple[Chain, Rows]) -> tuple[Chain, Rows]:
        made = jnp.maximum(carry[0].iteration - first_kept, 0)  # Warm-up reuses the first row.
        place = made if thin == 1 else made // thin
        chain, row = transition(carry[0])

        def put(rows: jax.Array, x: jax.Array) -> jax.Array:
            if thin > 1 and x.dtype == bool:  # A divergence between kept draws is still reported.
                x |= get_row(rows, place) & (made % thin > 0)
            return put_row(rows, place, x)

        return chain, jax.tree.map(put, carry[1], row)

    row_types = transition.eval_shape(chain)[1]
    empty = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), row_types)
    chain, rows = lax.while_loop(lambda carry: carry[0].iteration < stop, step, (chain, empty))
    return chain._replace(log_density=_log_density(target, chain.state)), rows


def constrain(keep: tuple[str, ...] | None, target: Target, positions: jax.Array) -> Bundle:
    """The latents and deterministic values at each position, and whether they are active."""

    def at(x: jax.Array) -> Bundle:
        run = target.trace(x)
        found = (run.values | run.deterministic).items()
        samples = {name: value for name, value in found if keep is None or name in keep}
        return bundle((samples, {name: run.active[name] for name in samples}))

    flat = lax.map(at, positions.reshape(-1, target.size))
    return jax.tree.map(lambda x: x.reshape(positions.shape[:-1] + x.shape[1:]), flat)


def _transition(kernel: Kernel, target: Target, chain: Chain) -> tuple[Chain, Rows]:
    tuning = chain.warmup.tuning(chain.iteration)
    key = noise.key_of(noise.nth(chain.seed, chain.iteration))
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
    stats = jax.tree.map(jnp.asarray, {"step_size": tuning.step_size} | info)
    return chain, Rows(state.position, stats)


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
