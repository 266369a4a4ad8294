"""`learn_centring`: variationally inferred parameterisation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import probprim as pp

from ..initialization.gaussians import MeanField
from ..runtime import arguments, machine
from ..runtime.derivatives import refuse_derivative
from ..runtime.runner import Runner
from . import descent, flat
from .automatic import antithetic_elbo
from .descent import DescentLoop, Schedule

_LEARNING_RATE, _NUM_DRAWS, _BLOCK, _FIRST_SCALE = 0.1, 8, 500, 0.1


def learn_centring(
    model: Callable, names: str | Sequence[str] | None = None, *, num_steps: int = 3000
) -> Callable[..., dict[str, Any]]:
    """Degrees of centring for `pp.noncenter`, as a function `(key, *args)` that returns a dict.

    They are fitted together with a mean-field guide (VIP; Gorinova, Moore and Hoffman 2020), so
    they make the posterior as near to independent normals as they can. Any degrees leave the model
    exact. Strong data give degrees near 1, and weak data near 0.

    >>> def model():
    ...     x = pp.sample("x", dist.Normal(pp.sample("m", dist.Normal()), 1), sample_shape=2)
    ...     pp.sample("y", dist.Normal(x, jnp.array([0.1, 10.0])), obs=[0.0, 0.0])
    >>> inference.learn_centring(model, "x")(jax.random.key(0))["x"].round().tolist()
    [1.0, 0.0]
    """
    standard, num_steps = pp.noncenter(model, names), arguments.count("num_steps", num_steps)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        def target_of(logits: dict) -> pp.Target:
            partly = pp.noncenter(
                model, list(logits), centring=jax.tree.map(jax.nn.sigmoid, logits)
            )
            return pp.unconstrain(partly, discrete="sum", angles=())(*args, **kwargs)

        def loss(params: tuple, seed: jax.Array) -> jax.Array:
            logits, loc, log_scale = params
            guide = MeanField(loc, _FIRST_SCALE * jnp.exp(log_scale))
            return -antithetic_elbo(target_of(logits).log_density, guide, seed, _NUM_DRAWS)

        seed = flat.seed_of(key)
        pp.check(model)(*args, **kwargs)
        before, after = (pp.graph(one)(*args, **kwargs).sites for one in (model, standard))
        chosen = {x: before[x].shape for x in before if before[x].kind != after[x].kind}
        if not chosen:
            return {}
        logits = jax.tree.map(jnp.zeros, chosen, is_leaf=arguments.is_shape)
        target = target_of(logits)
        refuse_derivative(target, "learn_centring")
        origin = jnp.zeros(target.size)
        schedule = Schedule(None, _LEARNING_RATE, 10 * target.size**0.5, num_steps, _BLOCK)
        with machine.settings():
            start = descent.begin(schedule, (logits, origin, origin))
            run_block = functools.partial(descent.run_block, schedule, loss)
            runner = Runner(progress=False)
            one_block = runner.executor.compile_closure(run_block, seed, start, has_state=True)
            loop = DescentLoop(schedule, functools.partial(one_block, seed), _degrees)
            outcome = runner.run([loop], start, (0, num_steps))
        if runner.was_interrupted:  # A dict of degrees could not say that it is unfinished.
            raise KeyboardInterrupt
        return outcome.approximation

    return run


def _degrees(params: tuple) -> dict[str, Any]:
    return jax.tree.map(jax.nn.sigmoid, params[0])
