"""Non-reversible parallel tempering, as a kernel whose state is a whole ladder of chains.

Each rung samples the prior times a power of the likelihood, from 0 to 1. An iteration draws the
lowest rung afresh from the prior, moves the others by a kernel, and proposes swaps between
neighbours. Each swap is a Metropolis move on the product of the rungs' densities, so the top rung
samples the posterior. Even and odd pairs take turns, which carries states along the ladder far
faster than a random walk would. Warm-up spaces the powers so that all swaps are rejected as often
(Syed, Bouchard-Côté, Deligiannidis and Doucet 2022).
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from numpyro import distributions as dist

import probprim as pp
from probprim import inference

# The most leapfrog steps in a rung's move, which is a NUTS tree of depth 4. It is a judgement. The
# rungs are vectorised, so all wait for the longest move, but shorter moves explore less.
_MOST_STEPS = 15


def parallel_tempering(
    model: Callable,
    kernel: "inference.Kernel | None" = None,
    *,
    num_temperatures: int = 24,
    num_warmup: int = 1024,
    **options: Any,
) -> "Callable[..., inference.Posterior]":
    """Returns a function of `(key, *args)` that samples the model by parallel tempering.

    The method is that of Syed, Bouchard-Côté, Deligiannidis and Doucet (2022).

    Each chain is a ladder, from the prior, which must be proper, to the posterior. Warm-up spaces
    its rungs so that all swaps are as likely. The `Posterior` has a `.log_evidence`, and warns if
    no state makes a round trip.

    Args:
        kernel: What moves the continuous latents on each rung. By default, it is
            `nuts(target_acceptance=0.9)`.
        options: Those of `mcmc`. To resume a saved run that had a `kernel`, give `resume` the
            `ladder` of that kernel and these two numbers.

    >>> model = lambda: pp.sample("y", dist.Normal(pp.sample("x", dist.Normal())), obs=2.0)
    >>> run = inference.parallel_tempering(model, inference.mala(), num_temperatures=6)
    >>> bool(abs(run(jax.random.key(0)).log_evidence + 2.27) < 0.1)
    True
    """
    swaps = inference.ladder(kernel, num_temperatures=num_temperatures, num_warmup=num_warmup)
    sample = inference.mcmc(model, swaps, **options)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> inference.Posterior:
        jax.eval_shape(lambda: pp.interpret(model, _draw_if_proper)(key, {}, *args, **kwargs)[1])
        return sample(key, *args, **kwargs)

    return run


def ladder(
    kernel: "inference.Kernel | None" = None, *, num_temperatures: int = 24, num_warmup: int = 1024
) -> "inference.Kernel":
    """Returns the kernel of `parallel_tempering`, which tunes itself for `num_warmup` steps.

    >>> inference.ladder(num_temperatures=8).discrete
    'keep'
    """
    # A rung has one step size for all its modes. At the usual 0.8, it diverges in the narrow ones.
    kernel = inference.nuts(target_acceptance=0.9) if kernel is None else kernel
    if not (isinstance(kernel, inference.Kernel) and kernel.exact) or kernel.refresh:
        raise pp.ModelError(
            f"parallel tempering was given the kernel {kernel!r:.80}.",
            remedy="Give an exact Kernel whose state is fixed by its position, such as nuts().",
        )
    are_whole = all(isinstance(x, numbers.Integral) for x in (num_temperatures, num_warmup))
    if not are_whole or num_temperatures < 2 or num_warmup < 0:
        raise pp.ModelError(
            f"parallel tempering was given {num_temperatures=} and {num_warmup=}.",
            remedy="Give whole numbers, and at least 2 temperatures.",
        )
    scan = _Scan(kernel, int(num_temperatures), int(num_warmup))
    # This adaptation runs no pilot chains, which would take the cold rung's modes for the chain's.
    plain = inference.sgld({}).adaptation
    return inference.Kernel(
        scan.init,
        scan,
        num_warmup=num_warmup,
        discrete="keep",
        adaptation=plain,
        diagnose=_diagnose,
    )


def _diagnose(stats: dict[str, Any]) -> Iterator[str]:
    if not stats["round_trips"].any(-1).all():
        yield (
            "In some chain no state made a round trip from the prior to the posterior, so the "
            "modes' weights and the evidence may be wrong. Raise num_temperatures, or num_samples."
        )


def _draw_if_proper(site: pp.Site, key: Any, _: None) -> tuple[Any, None]:
    """Draws a site as a handler does, and raises an error if its prior cannot be drawn exactly."""
    if site.obs is not None:
        return site.obs, None
    if isinstance(site.dist, dist.MaskedDistribution) or site.scale is not None:
        problem = f"the prior of site {site.name!r} is masked or scaled, so the ladder has no foot."
        raise pp.ModelError(problem, site.source, "Give it a proper prior.")
    return site.sample(key), None


class _Ladder(NamedTuple):
    """The state of one chain, whose `position` is that of the top rung.

    Each array but the first two has a row for each rung, from the prior up. `rejections` has one
    for each pair of neighbours.
    """

    position: jax.Array
    iteration: jax.Array
    positions: jax.Array
    powers: jax.Array
    # Of the state on each rung: 1 once it has left the prior, and 2 once it then reached the top.
    legs: jax.Array
    log_steps: jax.Array
    scales: jax.Array
    # Sums over this round of tuning: of the rejection of each swap, and of the squared gradients.
    rejections: jax.Array
    squares: jax.Array


@dataclasses.dataclass(frozen=True)
class _Scan:
    """The step of a ladder of `count` rungs, which moves every rung and then proposes swaps."""

    kernel: Any
    count: int
    num_warmup: int

    def init(self, key: jax.Array, target: pp.Target, x: jax.Array) -> _Ladder:
        """Returns a ladder with all rungs at one start, and powers crowded towards the prior."""
        x = self._explorer(target).init(key, target, x).position
        count = self.count
        powers, zeros = jnp.linspace(0, 1, count) ** 3, jnp.zeros((count, target.size))
        tuned = (zeros[:, 0], zeros + 1, zeros[1:, 0], zeros)
        return _Ladder(x, jnp.int32(0), zeros + x, powers, jnp.zeros(count, jnp.int32), *tuned)

    def __call__(self, key: jax.Array, target: pp.Target, old: _Ladder, tuning: Any) -> tuple:
        prior_key, fill_key, swap_key, key = jax.random.split(key, 4)
        rungs = (
            jax.random.split(key, self.count),
            old.positions,
            old.powers,
            old.log_steps,
            old.scales,
        )
        moved, info = jax.vmap(functools.partial(self._explore, target))(*(x[1:] for x in rungs))
        fresh = target.sample_prior(prior_key, jax.random.normal(fill_key, (target.size,)))
        fresh = jnp.where(jnp.isfinite(fresh).all(), fresh, old.positions[0])
        positions = jnp.concatenate([fresh[None], moved])
        heights = jnp.nan_to_num(
            jax.vmap(target.log_likelihood)(positions), nan=-jnp.inf, neginf=-jnp.inf
        )

        # Even and odd pairs take turns, so a state travels the same way until it is refused.
        gaps, pairs = jnp.diff(old.powers), jnp.arange(self.count - 1)
        chances = jnp.nan_to_num(jnp.exp(jnp.minimum(gaps * (heights[:-1] - heights[1:]), 0)))
        swaps = (pairs % 2 == old.iteration % 2) & (
            jax.random.uniform(swap_key, pairs.shape) < chances
        )
        order = jnp.arange(self.count) + jnp.pad(swaps, (0, 1)) - jnp.pad(swaps, (1, 0))
        positions, legs = positions[order], old.legs[order]
        new = old._replace(
            position=positions[-1],
            iteration=old.iteration + 1,
            positions=positions,
            legs=legs.at[0].set(1).at[-1].set(jnp.where(legs[-1] == 1, 2, legs[-1])),
        )
        tune = functools.partial(self._tuned, target, new, chances, info)
        stats = {name: info[name][-1] for name in ("lp", "diverging") if name in info}
        is_warming = old.iteration < self.num_warmup
        if "n_steps" in info:
            stats["n_steps"] = info["n_steps"].sum() + self.count * is_warming
        return lax.cond(is_warming, tune, lambda: new), stats | {
            "round_trips": legs[0] == 2,
            "swap_rate": chances,
            "stepping_stones": gaps * heights[:-1],
        }

    def _explorer(self, target: pp.Target) -> Any:
        """Returns the kernel that moves a rung. Gibbs moves discrete latents if need be."""
        continuous = tuple(name for name in target.slices if name not in target.discrete)
        if self.kernel.discrete == "keep" or not continuous:
            return self.kernel if continuous else inference.gibbs()
        return inference.gibbs({continuous: self.kernel})

    def _explore(
        self,
        target: pp.Target,
        key: jax.Array,
        x: jax.Array,
        power: jax.Array,
        log_step: jax.Array,
        scales: jax.Array,
    ) -> tuple:
        """Moves one rung, and returns its new position and the kernel's report."""
        explorer = self._explorer(target)
        tuning = inference.Tuning(jnp.exp(log_step), inference.Metric(scales), _MOST_STEPS)
        init_key, step_key = jax.random.split(key)
        tempered = target.temper(power)
        state, info = explorer.step(
            step_key, tempered, explorer.init(init_key, tempered, x), tuning
        )
        return state.position, info

    def _tuned(self, target: pp.Target, ladder: _Ladder, chances: jax.Array, info: dict) -> _Ladder:
        """Returns the ladder after one iteration of tuning.

        The step sizes adapt at every iteration. The powers and the scales change at the end of each
        round, and rounds double in length. The last one ends within two thirds of warm-up, which
        leaves time for the step sizes to settle. `chances` has each swap's probability of
        acceptance.
        """
        n, powers = ladder.iteration, ladder.powers
        # A round begins at each power of 2, and this many of its iterations are done.
        done = n - (1 << (31 - lax.clz(n))) + 1
        if self.kernel.target_acceptance is not None and "acceptance_rate" in info:
            error = jnp.nan_to_num(info["acceptance_rate"]) - self.kernel.target_acceptance
            ladder = ladder._replace(log_steps=ladder.log_steps.at[1:].add(2 * error * done**-0.6))
        slopes = jax.vmap(lambda x, power: jax.grad(target.temper(power).log_density)(x))
        squares = ladder.squares + jnp.nan_to_num(slopes(ladder.positions, powers) ** 2, posinf=0)
        rejections = ladder.rejections + 1 - chances
        # The new powers divide the cumulative rate of rejection into equal parts.
        barrier = jnp.pad(jnp.cumsum(rejections / done + 1e-6), (1, 0))
        spaced = jnp.interp(jnp.linspace(0, barrier[-1], self.count), barrier, powers).at[-1].set(1)
        # The size of the gradient gives a mode's own width, however far apart the modes lie.
        scales = jnp.where(squares > 0, lax.rsqrt(squares / done), ladder.scales)
        scales = jnp.minimum(scales, 10 * ladder.scales)
        ended = ladder._replace(
            powers=spaced, scales=scales, rejections=0 * rejections, squares=0 * squares
        )
        going = ladder._replace(rejections=rejections, squares=squares)
        # `n & (n + 1)` is 0 just before a power of 2.
        has_ended = (n & (n + 1) == 0) & (n >= 3) & (3 * n < 2 * self.num_warmup)
        return jax.tree.map(functools.partial(jnp.where, has_ended), ended, going)
