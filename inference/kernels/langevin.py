"""Stochastic-gradient samplers, which follow Langevin dynamics on minibatches of the rows.

The dynamics leave the posterior invariant only as the step size goes to zero, and nothing is ever
rejected, so the draws are biased (Welling and Teh 2011; Chen, Fox and Guestrin 2014). The noise of
a batch's gradient adds to the noise that is injected, and so inflates the variances. By default a
chain therefore starts at a peak, subtracts each batch's error there, measures the noise that is
left, and chooses a step at which that noise does little harm.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import probprim as pp
from probprim._util.errors import usage_error

from ..adaptation.tuning import Info, Tuning
from ..adaptation.windows import Adaptation
from ..initialization import modes
from ..runtime import minibatches, noise
from ..runtime.arrays import barrier, select
from ..runtime.point import Point
from .kernel import Kernel

StepSize = float | Callable[[jax.Array], Any] | None
# A chosen step inflates the variances of a Gaussian posterior by at most about this share. It is a
# judgement. The step is in proportion to it, so a lower one mixes more slowly.
_BIAS = 0.05
# The longest step that is chosen, in whitened units, however little noise the batches have. It is a
# judgement. A longer one is biased or unstable away from a Gaussian, and a shorter mixes slowly.
_LONGEST_STEP = 0.25
# The pairs of batches from which the gradient's noise is measured. It is a round choice, which
# trades the cost of a start for noise in the step size.
_TRIAL_BATCHES = 16
# The rows on which chains first compare their peaks, if a plate has 20 times as many. It is a round
# choice. On fewer the peak is far from the true one, and more save less work.
_ROUGH_ROWS = 1000


def sgld(
    batch_size: Mapping[str, int], step_size: StepSize = None, *, control_variates: bool = True
) -> Kernel:
    """Returns stochastic-gradient Langevin dynamics (Welling and Teh 2011): x += εg + √(2ε) ξ.

    Unless it has a `step_size` and no control variates, each chain first finds a peak on all
    the rows, and starts there. Chains that are bound for the same peak share that work.

    Args:
        batch_size: For each named `plate`, the number of rows that a step draws.
        step_size: ε, or a schedule such as Optax's, from the number of steps made to ε. By
            default `x` is whitened by the curvature at the peak, ξ is the mean of this step's
            noise and the last one's, which allows longer steps (Leimkuhler and Matthews 2013),
            and ε is chosen to inflate variances by at most about 5%.
        control_variates: Whether to subtract the batch's error at the peak (Baker et al. 2019).

    >>> def model(y):
    ...     mean = pp.sample("mean", dist.Normal(0, 10))
    ...     pp.plate("rows", lambda one: pp.sample("y", dist.Normal(mean), obs=one))(y)
    >>> run = inference.mcmc(model, inference.sgld({"rows": 20}), thin=20)
    >>> round(run(jax.random.key(0), jnp.linspace(2, 4, 10_000)).summary()["mean"]["sd"], 3)
    0.01
    """
    return _kernel(batch_size, step_size, control_variates, None)


def sghmc(
    batch_size: Mapping[str, int],
    step_size: StepSize = None,
    *,
    friction: float = 1.0,
    control_variates: bool = True,
) -> Kernel:
    """Returns stochastic-gradient HMC (Chen, Fox and Guestrin 2014), with the options of `sgld`.

    With a the friction, a step is x += εp and then p += εg - aεp + √(2aε) ξ.

    >>> def model(y):
    ...     mean = pp.sample("mean", dist.Normal(0, 10))
    ...     pp.plate("rows", lambda one: pp.sample("y", dist.Normal(mean), obs=one))(y)
    >>> kernel = inference.sghmc({"rows": 20}, 0.01, control_variates=False, friction=20)
    >>> run = inference.mcmc(model, kernel, thin=20)
    >>> round(run(jax.random.key(0), jnp.linspace(2, 4, 100)).summary()["mean"]["mean"], 1)
    3.0
    """
    return _kernel(batch_size, step_size, control_variates, _positive("friction", friction))


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise usage_error(f"{name} is {value!r:.80}.", "Give a positive number.")
    return float(value)


def _kernel(
    batch_size: Mapping[str, int], step_size: StepSize, controlled: bool, friction: float | None
) -> Kernel:
    """Returns the kernel of `sghmc`, or of `sgld` if `friction` is None."""
    if step_size is not None and not callable(step_size):
        step_size = _positive("step_size", step_size)
    step = _Step(minibatches.sizes(batch_size), step_size, bool(controlled), friction)
    # A chain that starts at a peak, whitened, has only to spread out.
    num_warmup = 100 if step_size is None else 200 if controlled else 1000
    return Kernel(_Init(step), step, num_warmup=num_warmup, exact=False, adaptation=_FromDraws())


@dataclasses.dataclass(frozen=True)
class _FromDraws(Adaptation):
    """An adaptation without gradients, since each would cost a pass over all the rows."""

    uses_gradients = False


class _State(NamedTuple):
    position: jax.Array
    momentum: jax.Array  # Without friction, the last step's noise.
    num_steps: jax.Array
    step_size: jax.Array
    anchor: Point | None  # The peak at which control variates are taken, if they are used.
    # The square root of the covariance by which `x` is whitened, or a vector if that is diagonal.
    root: jax.Array
    num_spent: jax.Array  # The gradients that the start took, until a step has reported them.

    def scale(self, z: jax.Array) -> jax.Array:
        return self.root @ z if self.root.ndim == 2 else self.root * z


@dataclasses.dataclass(frozen=True)
class _Step:
    """One step of `sghmc`, or of `sgld` if `friction` is None."""

    batch_size: tuple[tuple[str, int], ...]
    step_size: StepSize
    is_controlled: bool
    friction: float | None

    @property
    def finds_peak(self) -> bool:
        return self.is_controlled or self.step_size is None

    def plates(self, target: pp.Target) -> minibatches.Batches:
        return minibatches.of_plates(self.batch_size, pp.graph(target.model)().plates)

    def force(self, seed: jax.Array, target: pp.Target, state: _State) -> jax.Array:
        """Returns a random batch's estimate of the gradient, whitened."""
        batch = pp.minibatch(target.model, minibatches.rows(self.plates(target), seed))
        density = minibatches.density(batch, target, state.anchor)
        gradient = jax.grad(density)(state.position)
        return state._replace(root=state.root.T).scale(gradient)

    def __call__(
        self, key: jax.Array, target: pp.Target, state: _State, tuning: Tuning
    ) -> tuple[_State, Info]:
        seed, step, friction = noise.seed_of(key), state.step_size, self.friction
        if callable(self.step_size):
            step = jnp.asarray(self.step_size(state.num_steps), step.dtype)
        fresh, spread = noise.normal(barrier(seed), target.size), jnp.sqrt(2 * step)
        if friction is None:
            kick = (fresh + state.momentum) / 2 if self.step_size is None else fresh
            move = step * self.force(seed, target, state) + spread * kick
            new = state._replace(position=state.position + state.scale(move), momentum=fresh)
        else:
            new = state._replace(position=state.position + step * state.scale(state.momentum))
            push = self.force(seed, target, new) - friction * state.momentum
            kick = friction**0.5 * spread * fresh
            new = new._replace(momentum=state.momentum + step * push + kick)
        is_sound = jnp.isfinite(new.position).all() & jnp.isfinite(new.momentum).all()
        new = select(is_sound, new, state._replace(momentum=-state.momentum))
        count = 1 + self.is_controlled + state.num_spent
        info = {"step_size": step, "diverging": ~is_sound, "n_steps": count}
        return new._replace(num_steps=state.num_steps + 1, num_spent=0 * count), info


@dataclasses.dataclass(frozen=True)
class _Init:
    """The `init` of both kernels, which finds a peak and a step size if `step` needs them."""

    step: _Step

    def __call__(self, key: jax.Array, target: pp.Target, x: jax.Array) -> _State:
        return self._begin(noise.seed_of(key), target, x)[0]

    def _begin(self, seed: jax.Array, target: pp.Target, x: jax.Array) -> tuple[_State, Any]:
        """Returns one chain's first state, and whether that state is at a peak."""
        step, zero = self.step, jnp.int32(0)
        size = jnp.asarray(step.step_size if isinstance(step.step_size, float) else 0, x.dtype)
        state = _State(x, noise.normal(seed, len(x)), zero, size, None, jnp.ones_like(x), zero)
        if not step.finds_peak:
            return state, False
        is_whitened = step.step_size is None
        mode = modes.approach(target, x, seed, is_whitened and len(x) <= modes.DENSE_LIMIT)
        peak = mode.point
        anchor = peak if step.is_controlled else None
        state = state._replace(position=peak.position, anchor=anchor, num_spent=mode.num_gradients)
        if not is_whitened:
            return state, mode.is_peak
        state = state._replace(
            root=mode.diagonal.scale if mode.dense is None else mode.dense.scale_tril,
            num_spent=state.num_spent + 2 * _TRIAL_BATCHES * (1 + step.is_controlled),
        )

        def squared_noise(number: jax.Array) -> jax.Array:
            own = noise.derive(seed, number)
            moved = state._replace(position=peak.position + state.scale(noise.normal(own, len(x))))
            forces = jax.vmap(lambda i: step.force(noise.derive(own, i), target, moved))(
                jnp.arange(2)
            )
            return (forces[0] - forces[1]) ** 2 / 2

        each = jnp.nanmean(jax.lax.map(squared_noise, jnp.arange(_TRIAL_BATCHES)), axis=0)
        variance = (each.mean() + each.max()) / 2
        if step.friction is None:
            size = jnp.minimum(_LONGEST_STEP, 2 * _BIAS / variance)
        else:
            longest = _LONGEST_STEP / max(1.0, step.friction)
            size = 1 / (1 / longest + variance / (2 * _BIAS * step.friction))
        return state._replace(step_size=size), mode.is_peak

    def all_chains(self, seeds: jax.Array, target: pp.Target, xs: jax.Array) -> _State | None:
        """Returns the first states of all the chains, or None if they have no long search to share.

        Each chain first maximises on a few rows. If it ends where the chain before it did, the two
        share one peak. A search that stalled is not shared, so that the chains' disagreement can
        show the stall.
        """
        plates = self.step.plates(target)
        if not (self.step.finds_peak and any(n >= 20 * _ROUGH_ROWS for _, n, _ in plates)):
            return None
        few = tuple((name, n, _ROUGH_ROWS) for name, n, _ in plates if n > _ROUGH_ROWS)
        rough = minibatches.density(
            pp.minibatch(target.model, minibatches.rows(few, seeds[0])), target, None
        )
        alone = jax.jit(lambda seed, x: self._begin(seed, target, x), inline=True)

        def refine(seed: jax.Array, x: jax.Array, end: jax.Array) -> tuple[_State, Any]:
            # The other rows may be impossible at the peak of a few.
            return alone(seed, jnp.where(jnp.isfinite(target.log_density(end)), end, x))

        def begin(last: tuple[Point, tuple], row: Any) -> Any:
            # `shared` is what `_begin` returned for the previous chain.
            before, shared = last
            seed, x = row
            search = modes.maximize(rough, x)
            end = search.point
            # A ridge fails the first test, and two narrow peaks the second.
            is_same = shared[1] & (jnp.abs(end.position - before.position) < 0.01).all()
            between = rough((end.position + before.position) / 2)
            is_same &= between > jnp.maximum(end.log_density, before.log_density) - 1
            begun = jax.lax.cond(is_same, lambda: shared, lambda: refine(seed, x, end.position))
            spent = search.num_gradients + jnp.where(is_same, 0, begun[0].num_spent)
            own = begun[0]._replace(momentum=noise.normal(seed, len(x)), num_spent=spent)
            return (end, begun), own

        nowhere = Point(xs[0] * jnp.nan, jnp.zeros(()), xs[0])
        blank = jax.tree.map(jnp.zeros_like, alone.eval_shape(seeds[0], xs[0]))
        return jax.lax.scan(begin, (nowhere, blank), (seeds, xs))[1]
