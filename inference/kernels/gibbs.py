"""Gibbs sampling: each block of latents moves in turn, with the others held still."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import ModelError, Target, Trace, unconstrain
from probprim._util.errors import usage_error

from ..adaptation import windows
from ..adaptation.windows import DualAveraging, Warmup
from ..runtime import arguments, noise
from .kernel import Info, Kernel, Tuning, built_in, select, shortfall
from .langevin import LangevinStep
from .nuts import nuts

Blocks = tuple[tuple[tuple[str, ...], Kernel | None], ...]
_HOW_TO_JOIN: dict[str, Callable] = {
    "acceptance_rate": jnp.mean,
    "n_steps": jnp.sum,
    "diverging": jnp.any,
    "reached_max_treedepth": jnp.any,
}
_LARGEST_START = 24  # As a power of two.


@built_in
def gibbs(blocks: Mapping[str | tuple[str, ...], Kernel | None] | None = None) -> Kernel:
    """Metropolis within Gibbs (Geman and Geman 1984), which keeps discrete latents in the chain.

    Finite discrete latents are drawn from their exact conditional, and others, such as a Poisson
    one, take a Metropolis step. Each block has its own step size.

    Args:
        blocks: In order, a kernel for each name or tuple of names, or None for discrete ones. The
            discrete latents that are left form one more block, and the continuous ones one of NUTS.

    >>> def model():
    ...     n = pp.sample("n", dist.Poisson(20.0))
    ...     pp.sample("seen", dist.Binomial(n, 0.5), obs=15)
    >>> run = inference.mcmc(model, inference.gibbs(), thin=4)
    >>> round(run(jax.random.key(0)).summary()["n"]["mean"])
    25
    """
    blocks = {} if blocks is None else blocks
    is_sound = isinstance(blocks, Mapping) and all(
        isinstance(x, Kernel | None) for x in blocks.values()
    )
    found = tuple((arguments.names(names), x) for names, x in blocks.items()) if is_sound else ()
    names = [name for some, _ in found for name in some]
    if not is_sound or len(set(names)) < len(names) or not all(some for some, _ in found):
        raise usage_error(
            f"blocks is {blocks!r:.200}.",
            'Give a dict such as {("a", "b"): inference.nuts(), "z": None}, with each name once.',
        )
    for _, kernel in found:
        if kernel and isinstance(kernel.step, GibbsStep | LangevinStep):
            raise usage_error("gibbs, sgld and sghmc cannot move a block.", "Use nuts(), say.")
    longest = max([400, *(kernel.num_warmup for _, kernel in found if kernel)])
    return Kernel(_Init(found), GibbsStep(found), num_warmup=longest)


def target_for(kernel: Kernel, model: Callable) -> Callable[..., Target]:
    """Only `gibbs` can move discrete latents. For other kernels they are summed out."""
    return unconstrain(model, discrete="keep" if isinstance(kernel.step, GibbsStep) else "sum")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Conditional:
    """A `Target` over some latents, with the others as they are in `x`."""

    whole: Target
    x: jax.Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def places(self) -> np.ndarray:
        return _places(self.whole, self.names)

    @property
    def size(self) -> int:
        return len(self.places)

    @property
    def slices(self) -> dict[str, slice]:
        sizes = (len(_places(self.whole, [name])) for name in self.names)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return {name: slice(*ends) for name, ends in zip(self.names, bounds)}

    @property
    def sources(self) -> dict[str, str]:
        return self.whole.sources

    def completed(self, part: jax.Array) -> jax.Array:
        return self.x.at[self.places].set(part, unique_indices=True)

    def log_density(self, x: jax.Array) -> jax.Array:
        return self.whole.log_density(self.completed(x))

    def log_prior(self, x: jax.Array) -> jax.Array:
        return self.whole.log_prior(self.completed(x))

    def log_likelihood(self, x: jax.Array) -> jax.Array:
        return self.whole.log_likelihood(self.completed(x))

    def constrain(self, x: jax.Array) -> dict[str, Any]:
        return self.whole.constrain(self.completed(x))

    def trace(self, x: jax.Array) -> Trace:
        return self.whole.trace(self.completed(x))


def _places(target: Target, names: Sequence[str]) -> np.ndarray:
    """The empty name stands for coordinates that belong to no latent."""
    end = max([0, *(part.stop for part in target.slices.values())])
    slices = target.slices | {"": slice(end, target.size)}
    return np.concatenate([np.arange(target.size)[slices[name]] for name in names])


def _complete(blocks: Blocks, target: Target) -> Blocks:
    for names, kernel in blocks:
        for name in names:
            arguments.require_among("blocks", name, target.slices, "latent")
            if (kernel is None) != (name in target.discrete):
                raise ModelError(
                    f"site {name!r} is {'continuous' if kernel is None else 'discrete'}.",
                    target.sources[name],
                    "Give None for discrete latents, and a kernel for continuous ones.",
                )
    left = [x for x in (*target.slices, "") if all(x not in names for names, _ in blocks)]
    discrete = tuple(name for name in left if name in target.discrete)
    rest = tuple(x for x in left if x not in discrete and len(_places(target, [x])))
    return (*blocks, *((names, x) for names, x in ((discrete, None), (rest, nuts())) if names))


class GibbsState(NamedTuple):
    """`log_steps`, `averages` and `shortfalls` have an entry for each block."""

    position: jax.Array
    log_steps: jax.Array
    averages: DualAveraging
    shortfalls: jax.Array

    def adapt(self, tuner: Warmup, iteration: jax.Array) -> "GibbsState":
        averages = jax.vmap(DualAveraging.update)(self.averages, self.shortfalls)
        after_fit = jax.vmap(windows.after_fit, (None, 0))(tuner, averages)
        averages = select(iteration + 1 == tuner.next_fit, after_fit, averages)
        log_steps = jnp.where(iteration + 1 < tuner.length, averages.log_step, averages.log_average)
        return select(
            iteration < tuner.length, self._replace(log_steps=log_steps, averages=averages), self
        )


@dataclasses.dataclass(frozen=True)
class _Init:
    blocks: Blocks

    def __call__(self, key: jax.Array, target: Target, x: jax.Array) -> GibbsState:
        sizes = [
            0.5 * len(_places(target, names)) ** -0.25 if kernel and kernel.target_acceptance else 1
            for names, kernel in _complete(self.blocks, target)
        ]
        log_steps = jnp.log(jnp.array(sizes, float))
        x = _possible(key, target, x) if target.discrete else x
        return GibbsState(x, log_steps, jax.vmap(DualAveraging.around)(log_steps), 0 * log_steps)


def _possible(key: jax.Array, target: Target, x: jax.Array) -> jax.Array:
    """A point that has no density gets other discrete values, with ever larger counts."""
    places = _places(target, target.discrete)

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, x = state
        x = x.at[places].set(jnp.where(count > 0, 2.0 ** (count - 1) // 1, jnp.abs(x[places])))
        return count + 1, target.redraw(jax.random.fold_in(key, count), x, target.discrete)

    def goes_on(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (state[0] <= _LARGEST_START) & ~jnp.isfinite(target.log_density(state[1]))

    x = x.at[places].set(jnp.round(x[places]))
    count, found = lax.while_loop(goes_on, attempt, (jnp.int32(0), x))
    return jnp.where(count > _LARGEST_START, x, found)


@dataclasses.dataclass(frozen=True)
class GibbsStep:
    blocks: Blocks

    def __call__(
        self, key: jax.Array, target: Target, state: GibbsState, tuning: Tuning
    ) -> tuple[GibbsState, Info]:
        x, reports, shortfalls = state.position, [], []
        for i, (names, kernel) in enumerate(_complete(self.blocks, target)):
            own = functools.partial(noise.derive, noise.derive(noise.seed_of(key), i))
            places, missed = _places(target, names), None
            if kernel is None:
                step = jnp.maximum(2 * tuning.metric.scales, 1.0)
                x = target.redraw(noise.key_of(own(0)), x, names, step=step)
            else:
                block: Any = _Conditional(target, x, names)
                step_size = tuning.step_size * jnp.exp(state.log_steps[i])
                tuned = Tuning(step_size, tuning.metric.among(places), tuning.max_steps)
                start = kernel.init(noise.key_of(own(0)), block, x[places])
                end, info = kernel.step(noise.key_of(own(1)), block, start, tuned)
                x, missed = block.completed(end.position), shortfall(kernel, info)
                reports.append(
                    info | ({"n_steps": info["n_steps"] + 1} if "n_steps" in info else {})
                )
            shortfalls.append(0.0 if missed is None else missed)
        info = {
            name: join(jnp.array(found))
            for name, join in _HOW_TO_JOIN.items()
            if (found := [report[name] for report in reports if name in report])
        }
        state = state._replace(position=x, shortfalls=jnp.array(shortfalls, x.dtype))
        return state, info | {"lp": target.log_density(x)}
