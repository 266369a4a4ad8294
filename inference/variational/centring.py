"""`learn_centring`: variationally inferred parameterisation (Gorinova, Moore and Hoffman 2020).

Every degree of centring gives the same model, and so the same evidence. The ELBO of a mean-field
guide is therefore highest at the degrees that bring the posterior nearest to independent normals.
The degrees are learnt as logits, together with that guide.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import probprim as pp

from ..initialization.approximations import MeanField
from ..runtime import arguments, machine
from ..runtime.derivatives import refuse_derivative
from ..runtime.runner import Runner
from . import approximating
from .automatic import antithetic_elbo
from .descent import Schedule
from .driver import Driver

# Adam's rate, the draws in a step, and the guide's first standard deviation. They are round
# choices. Any degrees leave the model exact, so a poor choice costs only speed.
_LEARNING_RATE, _NUM_DRAWS, _FIRST_SCALE = 0.1, 8, 0.1


def learn_centring(
    model: Callable, names: str | Sequence[str] | None = None, *, num_steps: int = 3000
) -> Callable[..., dict[str, Any]]:
    """Returns a function `(key, *args)` that learns a dict of degrees for `pp.noncenter`.

    The degrees of centring are fitted together with a mean-field guide (VIP; Gorinova, Moore and
    Hoffman 2020), so they make the posterior as near to independent normals as they can. Any
    degrees leave the model exact. Strong data give degrees near 1, and weak data near 0.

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

        seed = approximating.seed_of(key)
        pp.check(model)(*args, **kwargs)
        before, after = (pp.graph(one)(*args, **kwargs).sites for one in (model, standard))
        chosen = {x: before[x].shape for x in before if before[x].kind != after[x].kind}
        if not chosen:
            return {}
        logits = jax.tree.map(jnp.zeros, chosen, is_leaf=arguments.is_shape)
        target = target_of(logits)
        refuse_derivative(target, "learn_centring")
        origin = jnp.zeros(target.size)
        schedule = Schedule(None, _LEARNING_RATE, num_steps)
        first = (logits, origin, origin)
        with machine.settings():
            driver = Driver(Runner(progress=False), seed)
            return driver.descend(schedule, loss, first, _degrees, _NUM_DRAWS).approximation

    return run


def _degrees(params: tuple) -> dict[str, Any]:
    return jax.tree.map(jax.nn.sigmoid, params[0])
