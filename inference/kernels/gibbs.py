"""Gibbs sampling: each block of latents moves in turn, with the others held still.

A move that leaves a block's conditional distribution invariant leaves the posterior invariant, and
so does a sequence of such moves. A block is either drawn again by the target, or moved by a kernel
of its own. Its conditional changes whenever another block moves, so that kernel's state is renewed
before each step.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import ModelError, Target
from probprim._util.errors import usage_error

from ..adaptation.step_size import DualAveraging, acceptance_error, first_step_size
from ..adaptation.tuning import FOR_ADAPTATION, Info, Transition, Tuning
from ..adaptation.windows import Adaptation, Warmup
from ..runtime import arguments, noise
from ..runtime.arrays import select
from ..runtime.point import Point
from .kernel import Kernel, built_in, diagnosed, init_state, refreshed
from .nuts import nuts

Blocks = tuple[tuple[tuple[str, ...], Kernel | None], ...]
# How the blocks' statistics of each name become one for the whole sweep.
_HOW_TO_JOIN: dict[str, Callable] = {
    "acceptance_rate": jnp.mean,
    "diverging": jnp.any,
    "irreversible": jnp.any,
    "update_rate": jnp.mean,
    "reached_max_treedepth": jnp.any,
}
# The search for a start tries counts below 2 to this power. Above that, float32 skips integers.
_LARGEST_START = 24


@built_in
def gibbs(blocks: Mapping[str | tuple[str, ...], Kernel | None] | None = None) -> Kernel:
    """Returns Metropolis within Gibbs (Geman and Geman 1984), which moves discrete latents too.

    Finite discrete latents are drawn from their exact conditional, and others, such as a Poisson
    one, take a Metropolis step. Each block has its own step size.

    Args:
        blocks: In order, a kernel for each name or tuple of names. With None, a discrete latent
            moves as above, and a continuous one is drawn from its `complete_conditional`. The
            discrete latents that are left form one more block, and the continuous ones one of NUTS.
            A kernel with `discrete="keep"` may have any latents, also those of another block.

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
    given = tuple((arguments.names(names), x) for names, x in blocks.items()) if is_sound else ()
    # A kernel that moves discrete latents, as a reversible jump does, may share its latents.
    names = [name for some, x in given if not (x and x.discrete == "keep") for name in some]
    if not is_sound or len(set(names)) < len(names) or not all(some for some, _ in given):
        raise usage_error(
            f"blocks is {blocks!r:.200}.",
            'Give a dict such as {("a", "b"): inference.nuts(), "z": None}, with each name once.',
        )
    kernels = [kernel for _, kernel in given if kernel]
    if not all(kernel.exact for kernel in kernels):
        raise usage_error(
            "a block's kernel must be exact, so sgld and sghmc cannot move a block.",
            "Use nuts(), say.",
        )
    longest = max([400, *(x.num_warmup for x in kernels)])
    by_block = _StepSizeOfEachBlock(given)
    step = _Step(given)
    kernel = Kernel(_init, step, num_warmup=longest, discrete="keep", adaptation=by_block)
    if any(one.diagnose for one in kernels):
        kernel = dataclasses.replace(kernel, diagnose=_Diagnosis(tuple(kernels)))
    if not any(one.refresh for one in kernels):
        return kernel
    memory = _Memory(given)
    return dataclasses.replace(kernel, init=memory.init, refresh=memory.refresh)


@dataclass(frozen=True)
class _Diagnosis:
    """The `diagnose` of the blocks' kernels, on the statistics that a Gibbs kernel joins."""

    kernels: tuple[Kernel, ...]

    def __call__(self, stats: dict[str, Any]) -> list[str]:
        return list(dict.fromkeys(text for one in self.kernels for text in diagnosed(one, stats)))


def acceptance_of_blocks(kernel: Kernel) -> float | None:
    """Returns the lowest `target_acceptance` of a `gibbs`'s blocks, or None for another kernel."""
    if not isinstance(kernel.step, _Step):
        return None
    rates = [one.target_acceptance for _, one in kernel.step.blocks if one]
    return min(filter(None, rates), default=nuts().target_acceptance)


def _places(target: Target, names: Sequence[str]) -> np.ndarray:
    """Returns the sorted coordinates in `x` of the latents with these `names`.

    The empty name stands for the coordinates that belong to no latent.
    """
    end = max([0, *(part.stop for part in target.slices.values())])
    slices = target.slices | {"": slice(end, target.size)}
    return np.sort(np.concatenate([np.arange(target.size)[slices[name]] for name in names]))


def _complete(blocks: Blocks, target: Target) -> Blocks:
    """Returns the user's blocks, then one each for the discrete and continuous latents left."""
    for names, kernel in blocks:
        for name in names:
            arguments.require_among("blocks", name, target.slices, "latent")
            if kernel is not None and kernel.discrete != "keep" and name in target.discrete:
                raise ModelError(
                    f"site {name!r} is discrete.",
                    target.sources[name],
                    "Give None for discrete latents, and a kernel for continuous ones.",
                )
    left = [x for x in (*target.slices, "") if all(x not in names for names, _ in blocks)]
    discrete = tuple(name for name in left if name in target.discrete)
    rest = tuple(x for x in left if x not in discrete and len(_places(target, [x])))
    if discrete:
        blocks = (*blocks, (discrete, None))
    if rest:
        blocks = (*blocks, (rest, nuts()))
    return blocks


class _State(NamedTuple):
    position: jax.Array


def _init(key: jax.Array, target: Target, x: jax.Array) -> _State:
    """Returns the first state, with the discrete latents rounded.

    If that point has no density, they are drawn again from ever larger counts.
    """
    if not target.discrete:
        return _State(x)
    places = _places(target, target.discrete)

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, x = state
        x = x.at[places].set(jnp.where(count > 0, 2.0 ** (count - 1) // 1, jnp.abs(x[places])))
        return count + 1, target.redraw(jax.random.fold_in(key, count), x, target.discrete)

    def is_running(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (state[0] <= _LARGEST_START) & ~jnp.isfinite(target.log_density(state[1]))

    x = x.at[places].set(jnp.round(x[places]))
    count, possible = lax.while_loop(is_running, attempt, (jnp.int32(0), x))
    return _State(jnp.where(count > _LARGEST_START, x, possible))


class _StateWithBlocks(NamedTuple):
    position: jax.Array
    blocks: list[Any]  # The state of each of the user's blocks that has a `refresh`, or else None.


@dataclass(frozen=True)
class _Memory:
    """The `init` and `refresh` of a Gibbs kernel, some of whose blocks keep their states."""

    blocks: Blocks

    def init(self, key: jax.Array, target: Target, x: jax.Array) -> _StateWithBlocks:
        def begin(i: int, kernel: Kernel, block: Target, part: jax.Array) -> Any:
            return init_state(kernel, jax.random.fold_in(key, ~np.uint32(i)), block, part)

        return self._each(begin, target, _init(key, target, x).position)

    def refresh(self, key: jax.Array, target: Target, state: _StateWithBlocks) -> _StateWithBlocks:
        def renew(i: int, kernel: Kernel, block: Target, part: jax.Array) -> Any:
            return refreshed(kernel, jax.random.fold_in(key, i), block, part, state.blocks[i])

        return self._each(renew, target, state.position)

    def _each(self, make: Callable, target: Target, x: jax.Array) -> _StateWithBlocks:
        """Returns the state at `x`, with `make(i, kernel, block, part)` for each kept block."""
        states: list[Any] = [None] * len(self.blocks)
        for i, (names, kernel) in enumerate(_complete(self.blocks, target)):
            if kernel and kernel.refresh:
                states[i] = make(
                    i,
                    kernel,
                    target.given(x, names, up_to_constant=True),
                    x[_places(target, names)],
                )
        return _StateWithBlocks(x, states)


def _first_step_sizes(blocks: Blocks, target: Target) -> jax.Array:
    sizes = [
        first_step_size(kernel.target_acceptance if kernel else None, len(_places(target, names)))
        for names, kernel in _complete(blocks, target)
    ]
    return jnp.array(sizes, float)


@dataclass(frozen=True)
class _Step:
    """One sweep over the blocks. `tuning.own` has a factor on the step size for each block."""

    blocks: Blocks

    def __call__(
        self, key: jax.Array, target: Target, state: Any, tuning: Tuning
    ) -> tuple[Any, Info]:
        factors = _first_step_sizes(self.blocks, target) if tuning.own is None else tuning.own
        x = state.position
        kept = list(getattr(state, "blocks", ()))
        reports, errors = [], []
        blocks = _complete(self.blocks, target)
        for i, (names, kernel) in enumerate(blocks):
            seed = noise.derive(noise.seed_of(key), i)
            error = None
            first_key, second_key = (noise.key_of(noise.derive(seed, j)) for j in (0, 1))
            if kernel is None:
                x = target.redraw(
                    first_key, x, names, step=jnp.maximum(2 * tuning.metric.scales, 1)
                )
            else:
                block, places = target.given(x, names, up_to_constant=True), _places(target, names)
                step_size, metric = tuning.step_size * factors[i], tuning.metric.among(places)
                start = refreshed(kernel, first_key, block, x[places], kernel.refresh and kept[i])
                tuned = Tuning(step_size, metric, tuning.max_steps)
                end, info = kernel.step(second_key, block, start, tuned)
                x = x.at[places].set(end.position, unique_indices=True)
                error = acceptance_error(kernel.target_acceptance, info)
                if kernel.refresh:
                    kept[i] = end
                if "n_steps" in info:  # Renewing a state that holds a gradient took one more.
                    info = info | {"n_steps": info["n_steps"] + (kernel.cached(end) is not None)}
                reports.append(info)
            errors.append(0.0 if error is None else error)
        info = {
            name: join(jnp.array(values))
            for name, join in _HOW_TO_JOIN.items()
            if (values := [report[name] for report in reports if name in report])
        }
        # A statistic with no rule for joining is kept if just one block reports it, and that
        # block's kernel has a `diagnose` to read it.
        unjoined = [
            x for report in reports for x in report if x not in (*info, "n_steps", FOR_ADAPTATION)
        ]
        kernels = [kernel for _, kernel in blocks if kernel]
        for report, kernel in zip(reports, kernels):
            info |= {x: report[x] for x in report if unjoined.count(x) == 1 and kernel.diagnose}
        if all("n_steps" in report for report in reports):
            info["n_steps"] = sum(report["n_steps"] for report in reports)
        info |= {"lp": target.log_density(x), FOR_ADAPTATION: jnp.array(errors, x.dtype)}
        return _StateWithBlocks(x, kept) if kept else _State(x), info


@dataclass(frozen=True)
class _StepSizeOfEachBlock(Adaptation):
    """The default adaptation, with a step size for each block.

    `warmup.own` is the dual averaging of all the blocks, as one array in each field.
    """

    blocks: Blocks

    def init(
        self, target: Target, start: Point, length: jax.Array, target_acceptance: float | None
    ) -> Warmup:
        steps = jax.vmap(DualAveraging.around)(jnp.log(_first_step_sizes(self.blocks, target)))
        return super().init(target, start, length, target_acceptance)._replace(own=steps)

    def update(self, warmup: Warmup, transition: Transition) -> Warmup:
        is_warming = transition.iteration < warmup.length
        steps = select(is_warming, warmup.own.update(transition.report), warmup.own)
        return super().update(warmup, transition)._replace(own=steps)

    def refit(self, warmup: Warmup) -> Warmup:
        return super().refit(warmup)._replace(own=warmup.own.after_fit(warmup.is_fit_early))

    def tuning(self, warmup: Warmup, iteration: jax.Array) -> Tuning:
        factors = warmup.own.step_size(iteration < warmup.length)
        return super().tuning(warmup, iteration)._replace(own=factors)
