"""What passes between a kernel and its adaptation."""

from typing import Any, NamedTuple

import jax

from probprim._util.errors import usage_error

from .metric import Metric

# The largest int32. It stands for an iteration that never comes, or for no limit on steps.
NEVER = 2**31 - 1
# The iteration to which an ensemble skips if it gives up its warm-up. That ends every loop.
GAVE_UP = NEVER - 1
# The key in a kernel's info for what only its own adaptation reads. It is not kept in the stats.
FOR_ADAPTATION = "for_adaptation"
Info = dict[str, Any]


class Tuning(NamedTuple):
    """The settings of one transition, which warm-up chooses.

    Attributes:
        step_size: In whitened coordinates, where the posterior is about standard normal.
        metric: `metric.scale(z)` takes a whitened displacement to one of `x`, and
            `metric.scale_gradient(g)` takes a gradient the other way.
        max_steps: A kernel that chooses its own number of steps should take no more. It is low
            only early in warm-up, when long trajectories are wasted on a poor metric.
        num_steps: A number of steps that all vectorised chains or particles may share, or None.
        own: What the kernel's own adaptation adds, or None.
        is_early: Whether it is so early in warm-up that the chain may be far from the posterior.

    >>> target = pp.unconstrain(lambda: pp.sample("x", dist.Normal(), sample_shape=2))()
    >>> kernel, key = inference.hmc(num_steps=1), jax.random.key(0)
    >>> tuning = inference.Tuning(0.01, inference.Metric(jnp.ones(2)))
    >>> state, info = kernel.step(key, target, kernel.init(key, target, jnp.zeros(2)), tuning)
    >>> round(float(info["acceptance_rate"]), 3)
    1.0
    """

    step_size: jax.Array
    metric: Metric
    max_steps: jax.Array | int = NEVER
    num_steps: jax.Array | None = None
    own: Any = None
    is_early: jax.Array | bool = False


class Transition(NamedTuple):
    """One step of one chain, from the position `before` to `after`, where it has `gradient`."""

    iteration: jax.Array
    before: jax.Array
    after: jax.Array
    gradient: jax.Array
    tuning: Tuning
    info: Info
    target_acceptance: float | None

    @property
    def report(self) -> Any:
        """Returns what the kernel put in its info for its own adaptation."""
        if FOR_ADAPTATION not in self.info:
            raise usage_error(
                f"the kernel's adaptation needs info[{FOR_ADAPTATION!r}], but `step` left it out.",
                "In a wrapper, return the info of the step that you wrap, with any keys added.",
            )
        return self.info[FOR_ADAPTATION]
