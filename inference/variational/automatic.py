"""Variational inference with an automatic guide, over a `Target`'s flat vector."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from numpyro import distributions as dist
from numpyro.distributions import constraints

import probprim as pp

from ..initialization import modes
from ..initialization.gaussians import FullRank, MeanField
from ..initialization.modes import Mode
from ..results.fit import Fit
from ..runtime import driver, minibatches, noise
from . import descent, flat, guides
from .descent import Descent, Schedule
from .flow import FlowGuide
from .guides import AutomaticGuide
from .objectives import Elbo
from .task import Arrays, Task

_RANK_WHEN_LARGE = 8
_BLOCK = 100


class Recipe(NamedTuple):
    guide: AutomaticGuide
    objective: Callable | None
    schedule: Schedule

    @property
    def num_draws(self) -> int:
        return (
            self.guide.num_draws
            if self.objective is None
            else getattr(self.objective, "num_draws", 1)
        )


def recipe(
    size: int, guide: Any, objective: Any = None, optimizer: Any = None, num_steps: Any = None
) -> Recipe:
    if guide is None:
        guide = (
            guides.full_rank() if size <= modes.DENSE_LIMIT else guides.low_rank(_RANK_WHEN_LARGE)
        )
    largest_norm = 10.0 if isinstance(guide, FlowGuide) else 10 * size**0.5
    steps = num_steps or guide.num_steps
    return Recipe(
        guide, objective, Schedule(optimizer, guide.learning_rate, largest_norm, steps, _BLOCK)
    )


def fit(
    task: Task, options: tuple, model_params: Arrays, seed: Any, shown: Any, check: bool
) -> Fit:
    """`options` are the guide, the objective, the optimiser and the number of steps."""
    model = task.frozen(task.model_with(model_params))
    target, ready = flat.prepare(model, False)
    if check:
        args, kwargs = task.given.whole()
        pp.check(task.model_with(model_params), smooth_in=list(target.slices))(*args, **kwargs)
    chosen = recipe(target.size, *options)
    is_dense = chosen.guide.needs_dense_start or target.size <= modes.DENSE_LIMIT
    mode = flat.find_mode(ready, seed, is_dense)
    made: list[flat.Outcome] = []

    def run(recipe: Recipe, start: Mode) -> flat.Outcome:
        outcome, was_interrupted = _descend(
            recipe, task, ready, model_params, mode, start, seed, shown
        )
        made.append(outcome)
        if was_interrupted:
            raise KeyboardInterrupt
        return outcome

    def with_its_model(outcome: flat.Outcome) -> tuple[Callable, flat.OnTarget]:
        if not task.has_params:
            return model, flat.OnTarget(target, outcome.approximation)
        q, learnt = outcome.approximation
        moved = task.frozen(task.model_with(learnt))
        return moved, flat.OnTarget(
            pp.unconstrain(moved, discrete="sum")(), q, learnt.whole(), task
        )

    try:
        # With parameters the density moves, so neither start is a guide to how the fit will end.
        outcome = run(chosen, mode) if task.has_params else _best(chosen, run, ready, mode, seed)
        final, fitted = with_its_model(outcome)
        if task.has_params:
            outcome = outcome._replace(approximation=fitted.params)
            outcome = flat.assessed(flat.prepare(final, False)[1], outcome, seed)
    except KeyboardInterrupt:
        if not (made and driver.on_host()):
            raise
        outcome = flat.cut_short(made)
        return flat.finish(*with_its_model(outcome), outcome, flat.INTERRUPTED)
    return flat.finish(final, fitted, outcome, descent.REMEDY)


def _best(chosen: Recipe, run: Callable, target: pp.Target, mode: Mode, seed: Any) -> flat.Outcome:
    if not isinstance(chosen.guide, FlowGuide):
        return flat.from_either_start(functools.partial(run, chosen), target, mode, seed)
    gaussian = recipe(target.size, guides.mean_field() if mode.dense is None else None)
    first = flat.from_either_start(functools.partial(run, gaussian), target, mode, seed)
    q = first.approximation
    start = (
        mode._replace(dense=q) if isinstance(q, FullRank) else mode._replace(diagonal=MeanField(*q))
    )
    outcome = flat.assessed(target, run(chosen, start), seed)
    return outcome._replace(num_gradients=outcome.num_gradients + first.num_gradients)


def _descend(
    recipe: Recipe,
    task: Task,
    target: pp.Target,
    model_params: Arrays,
    mode: Mode,
    start: Mode,
    seed: Any,
    shown: bool | None,
) -> tuple[flat.Outcome, bool]:
    """Also says whether it was interrupted."""
    leaves = model_params.leaves
    first = driver.Prepared(_begin, (recipe, target.size), (seed, leaves))(seed, leaves)
    if task.has_params or task.batches or not isinstance(recipe.objective, Elbo | None):
        # The user's code runs in the loop, so it must be traced again to see today's data.
        def density(leaves: list, seed: jax.Array) -> Callable:
            return _density(
                task, target, dataclasses.replace(model_params, leaves=leaves), mode, seed
            )

        def block(*args: Any) -> Descent:
            return _block(recipe, density, *args)

        one_block = driver.by_structure(block, start, seed, first)
    else:
        examples = (target, start, seed, first)
        program = driver.Prepared(_block_on_target, (recipe,), examples, hot=True)
        one_block = functools.partial(program, target)
    (params, leaves), losses, converged, num_steps, was_interrupted = descent.descend(
        recipe.schedule, functools.partial(one_block, start, seed), first, shown
    )
    q = driver.Prepared(_finish, (recipe.guide,), (params, start))(params, start)
    found = (q, dataclasses.replace(model_params, leaves=leaves)) if task.has_params else q
    return flat.Outcome(found, losses, converged, num_steps * recipe.num_draws), was_interrupted


def _begin(recipe: Recipe, size: int, seed: jax.Array, model_params: list) -> Descent:
    return descent.begin(
        recipe.schedule, (recipe.guide.init(noise.derive(seed, 2), size), model_params)
    )


def _finish(guide: AutomaticGuide, params: Any, start: Mode) -> Any:
    return guide.finish(params, start)


def _block_on_target(recipe: Recipe, target: pp.Target, *args: Any) -> Descent:
    return _block(recipe, lambda *_: target.log_density, *args)


def _block(
    recipe: Recipe, density: Callable, start: Mode, seed: jax.Array, state: Descent
) -> Descent:
    def loss(params: tuple[Any, list], seed: jax.Array) -> jax.Array:
        q, log_density = recipe.guide.build(params[0], start), density(params[1], seed)
        if isinstance(recipe.objective, Elbo | None):
            return -antithetic_elbo(log_density, q, noise.derive(seed, 0), recipe.num_draws)
        return -recipe.objective(
            noise.key_of(noise.derive(seed, 0)), *_as_models(log_density, q, start)
        )

    return descent.run_block(recipe.schedule, loss, seed, state)


def antithetic_elbo(log_density: Callable, q: Any, seed: jax.Array, count: int) -> jax.Array:
    """Sticking the landing, with draws in opposite pairs."""
    half = noise.normal_rows(seed, count - count // 2, q.noise_size)
    x, _ = q.draw(jnp.concatenate([half, -half[: count // 2]]))
    return (jax.vmap(log_density)(x) - stop_gradient(q).log_prob(x)).mean()


def _density(task: Task, whole: pp.Target, params: Arrays, mode: Mode, seed: jax.Array) -> Callable:
    if not (task.has_params or task.batches):
        return whole.log_density
    args, kwargs = task.given.whole()
    model = functools.partial(
        pp.minibatch(task.model_with(params), task.rows(seed)), *args, **kwargs
    )
    return minibatches.density(model, whole, None if task.has_params else mode.point)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _AsDistribution:
    q: Any

    support = constraints.real_vector
    has_rsample = True

    def sample(self, key: jax.Array) -> jax.Array:
        return self.q.draw(jax.random.normal(key, (1, self.q.noise_size)))[0][0]

    def log_prob(self, x: jax.Array) -> jax.Array:
        return self.q.log_prob(x[None])[0]


def _as_models(log_density: Callable, q: Any, start: Mode) -> tuple[Callable, Callable]:
    """A model and a guide with the one latent `x`, for any objective."""

    def model() -> None:
        everywhere = dist.ImproperUniform(constraints.real_vector, (), start.diagonal.loc.shape)
        pp.factor("log_density", log_density(pp.sample("x", everywhere)))

    return model, lambda: pp.sample("x", _AsDistribution(q))
