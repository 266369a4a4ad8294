"""Variational inference with an automatic guide, over a `Target`'s flat vector.

A fit first finds a mode, and the curvature there. The guide's parameters are measured from that
first guess and in its units, so one learning rate suits every model. Stochastic gradients then
maximise the ELBO (Kucukelbir et al. 2017), or the user's objective. A poor fit is tried again from
the origin, and a flow starts from a fitted Gaussian.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpyro import distributions as dist
from numpyro.distributions import constraints

import probprim as pp

from ..initialization import modes
from ..initialization.anchors import NUM_ANCHORS, transported
from ..initialization.approximations import FullRank, MeanField
from ..initialization.coordinates import Coordinates
from ..initialization.modes import Mode
from ..results.fit import Fit
from ..runtime import executors, minibatches, noise
from ..runtime.arrays import read
from ..runtime.derivatives import held, refuse_derivative
from ..runtime.point import first_order_density
from ..runtime.precompute import precomputed
from ..runtime.runner import Runner
from . import approximating, guides, implicit
from .descent import Schedule
from .driver import Driver
from .fitted import OnTarget
from .flow import FlowGuide
from .guides import AutomaticGuide
from .objectives import Elbo
from .task import Arrays, Task

# The rank of the default guide where a dense one is too large. It is a round choice: a higher one
# can follow more correlations, and has more parameters to learn. The docstring of `vi` states it.
_RANK_WHEN_LARGE = 8


class Recipe(NamedTuple):
    """The guide, objective and schedule of one descent. An objective of None is the ELBO."""

    guide: AutomaticGuide
    objective: Callable | None
    schedule: Schedule

    @property
    def num_draws(self) -> Any:
        """The draws in each step, or NaN if the objective does not say."""
        counted = self.guide if self.objective is None else self.objective
        return getattr(counted, "num_draws", np.nan)

    @property
    def has_elbo_optimum(self) -> bool:
        """Whether the fit is the one Gaussian of its family with the highest ELBO."""
        is_gaussian = self.guide in (guides.full_rank(), guides.mean_field())
        return is_gaussian and isinstance(self.objective, Elbo | None)

    def first_params(self, seed: jax.Array, size: int) -> Any:
        params = self.guide.init(seed, size)
        return params if self.schedule.optimizer is None else self.guide.named(params)

    def loss(self, log_density: Callable, start: Mode, params: Any, seed: jax.Array) -> jax.Array:
        """Returns an estimate of minus the objective, for a guide that is measured from `start`."""
        q, seed = self.guide.build(params, start), noise.derive(seed, 0)
        if isinstance(self.objective, Elbo | None):
            return -antithetic_elbo(log_density, q, seed, self.num_draws)
        return -self.objective(noise.key_of(seed), *_as_models(log_density, q, start))


def recipe(
    size: int, guide: Any, objective: Any = None, optimizer: Any = None, num_steps: Any = None
) -> Recipe:
    """Returns the recipe for a target of `size` coordinates, with the default guide for None."""
    if guide is None:
        guide = (
            guides.full_rank() if size <= modes.DENSE_LIMIT else guides.low_rank(_RANK_WHEN_LARGE)
        )
    steps = num_steps or guide.num_steps
    # A dense start makes the loss about round, so the search for Newton's step can stop sooner.
    patience = 1 if size <= modes.DENSE_LIMIT else 3
    return Recipe(
        guide,
        objective,
        Schedule(optimizer, guide.learning_rate, steps, guide.first_round, patience),
    )


def fit(
    task: Task,
    options: tuple,
    model_params: Arrays,
    seed: jax.Array,
    runner: Runner,
    check: bool,
    reparameterize: bool,
) -> Fit:
    """Fits an automatic guide, and the model's parameters if it has any.

    Args:
        options: The guide, the objective, the optimiser and the number of steps, as `recipe` takes
            them.
        check: Whether to run `pp.check` first, and refuse a density that may jump.
        reparameterize: Whether to fit in the coordinates of `Target.reparameterize`. It is ignored
            if the task has parameters or minibatches.
    """
    model = task.frozen(task.model_with(model_params))
    target = approximating.target_of(model)
    if check:
        args, kwargs = task.given.whole()
        pp.check(task.model_with(model_params), smooth_in=list(target.slices))(*args, **kwargs)
    chosen = recipe(target.size, *options)
    schedule = chosen.schedule
    if schedule.optimizer is not None:
        schedule = schedule._replace(tree=_shown(chosen, task, model_params, target))
    if task.has_params:  # Only the guide's parameters are whitened.
        schedule = Schedule(*schedule[:3], tree=schedule.tree)
    chosen = chosen._replace(schedule=schedule)
    is_dense = chosen.guide.needs_dense_start or target.size <= modes.DENSE_LIMIT
    is_plain = not (task.has_params or task.batches)
    if not (is_plain and chosen.has_elbo_optimum):
        refuse_derivative((model, model_params), "this fit")
    moved = target.reparameterize() if reparameterize and is_plain else target
    plain, fixed = held((target, moved))
    coordinates, num_gradients = _anchored(plain, fixed, seed, is_dense)
    ready = _ready_at(fixed, coordinates.anchors)
    mode = approximating.find_mode(ready, seed, is_dense, plain)
    mode = mode._replace(num_gradients=read(mode.num_gradients) + num_gradients)
    target = coordinates.anchored(moved)

    def run(recipe: Recipe, start: Mode) -> approximating.Outcome:
        return _descend(driver, recipe, task, ready, model_params, mode, start, seed)

    def as_fit(outcome: approximating.Outcome, if_unconverged: str) -> Fit:
        q, learnt = outcome.approximation if task.has_params else (outcome.approximation, None)
        if learnt is None:
            fit = approximating.as_fit(model, OnTarget(target, q), outcome, if_unconverged)
            return dataclasses.replace(fit, _coordinates=coordinates)
        trained = task.frozen(task.model_with(learnt))
        fitted = OnTarget(approximating.target_of(trained, target.angles), q, learnt.whole(), task)
        return approximating.as_fit(trained, fitted, outcome, if_unconverged, task.are_declared)

    def work() -> approximating.Outcome:
        if not task.has_params:
            return _best(chosen, run, ready, mode, seed)
        # With parameters the density moves, so neither start is a guide to how the fit will end.
        outcome = run(chosen, mode)
        q, learnt = outcome.approximation
        trained = approximating.target_of(task.frozen(task.model_with(learnt)), target.angles)
        final = _ready_at(trained, None)
        quality = approximating.assessed(final, outcome._replace(approximation=q), seed).quality
        return outcome._replace(quality=quality)

    driver = Driver(runner, seed, as_fit)
    made = driver.fit(work)
    if is_plain and chosen.has_elbo_optimum:
        drawn = list(plain.slices) if check else []
        return implicit.differentiable(made, model, target, implicit.follow_elbo, seed, drawn)
    return made


def _shown(recipe: Recipe, task: Task, model_params: Arrays, target: pp.Target) -> Any:
    """Returns the structure in which the user's optimiser sees the parameters."""
    own = jax.eval_shape(
        lambda seed: recipe.first_params(seed, target.size), np.zeros(2, np.uint32)
    )
    return jax.tree.structure((own, model_params.visible()) if task.has_params else own)


def _ready_at(target: pp.Target, anchors: Any) -> pp.Target:
    """Returns the precomputed target, with its transport at the `anchors` if there are any."""
    return precomputed(target, anchors=anchors)[1]()


def _anchored(
    plain: pp.Target, moved: pp.Target, seed: jax.Array, is_dense: bool
) -> tuple[Coordinates, Any]:
    """Returns coordinates anchored at draws around a first mode, and the gradients that took."""
    executor = executors.current()
    first, spent = Coordinates.of(moved).at_mode(executor, moved, _ready_at, {})
    if first.anchors is None:
        return first, spent
    ready = _ready_at(moved, first.anchors)
    mode = approximating.find_mode(ready, seed, is_dense, plain)
    spent += read(mode.num_gradients) + first.gradients_of_a_fit
    return first.at_draws(executor.call(_around, (), ready, mode.diagonal, seed)), spent


def _around(target: pp.Target, q: MeanField, seed: jax.Array) -> jax.Array:
    """Returns the points at which to anchor a transport, from opposite pairs of draws of `q`."""
    half = noise.normal_rows(noise.derive(seed, 3), NUM_ANCHORS // 2, q.noise_size)
    return transported(target, q.draw(jnp.concatenate([half, -half]))[0])


def _best(
    chosen: Recipe, run: Callable, target: pp.Target, mode: Mode, seed: jax.Array
) -> approximating.Outcome:
    """Returns the assessed fit of the `chosen` recipe, where `run(recipe, start)` is one descent.

    A flow starts from a Gaussian that is fitted first.
    """
    if not isinstance(chosen.guide, FlowGuide):
        return approximating.from_either_start(functools.partial(run, chosen), target, mode, seed)
    gaussian = recipe(target.size, guides.mean_field() if mode.dense is None else None)
    first = approximating.from_either_start(functools.partial(run, gaussian), target, mode, seed)
    q = first.approximation
    start = (
        mode._replace(dense=q) if isinstance(q, FullRank) else mode._replace(diagonal=MeanField(*q))
    )
    outcome = approximating.assessed(target, run(chosen, start), seed)
    outcome = outcome._replace(num_gradients=outcome.num_gradients + first.num_gradients)
    return approximating.with_other_mode(target, outcome, mode, seed)


def _descend(
    driver: Driver,
    recipe: Recipe,
    task: Task,
    target: pp.Target,
    model_params: Arrays,
    mode: Mode,
    start: Mode,
    seed: jax.Array,
) -> approximating.Outcome:
    """Makes one descent. `mode` anchors minibatches, and `start` scales the guide."""
    executor = executors.current()
    leaves = model_params.leaves
    first = executor.call(_first_params, (recipe, target.size), seed), leaves

    def approximation(params: tuple[Any, list]) -> Any:
        q = executor.call(_finish, (recipe.guide,), params[0], start)
        return (q, dataclasses.replace(model_params, leaves=params[1])) if task.has_params else q

    def loss(params: tuple[Any, list], seed: jax.Array) -> jax.Array:
        learnt = dataclasses.replace(model_params, leaves=params[1])
        return recipe.loss(_density(task, target, learnt, mode, seed), start, params[0], seed)

    means = recipe.guide.means(first[0]), jax.tree.map(lambda x: np.ones(x.shape, bool), leaves)
    rest = (first, approximation, recipe.num_draws)
    is_ours = recipe.schedule.optimizer is None and isinstance(recipe.objective, Elbo | None)
    if is_ours and not (task.has_params or task.batches):
        return driver.descend(recipe.schedule, _OnTarget(recipe), *rest, (target, start), means)
    return driver.descend(recipe.schedule, loss, *rest, None, means)


@dataclasses.dataclass(frozen=True)
class _OnTarget:
    """The loss on a fixed target. It holds none of the user's code, so its program can be kept."""

    recipe: Recipe

    def __call__(self, target: pp.Target, start: Mode, params: tuple, seed: jax.Array) -> jax.Array:
        density = functools.partial(first_order_density, target)
        return self.recipe.loss(density, start, params[0], seed)


def _first_params(recipe: Recipe, size: int, seed: jax.Array) -> Any:
    return recipe.first_params(noise.derive(seed, 2), size)


def _finish(guide: AutomaticGuide, params: Any, start: Mode) -> Any:
    return guide.finish(params, start)


def antithetic_elbo(log_density: Callable, q: Any, seed: jax.Array, count: int) -> jax.Array:
    """Returns an estimate of the ELBO, from `count` draws in opposite pairs.

    Its gradient passes only through the draws, which is "sticking the landing" (Roeder et al.
    2017).
    """
    half = noise.normal_rows(seed, count - count // 2, q.noise_size)
    x, _ = q.draw(jnp.concatenate([half, -half[: count // 2]]))
    return (jax.vmap(log_density)(x) - stop_gradient(q).log_prob(x)).mean()


def _density(task: Task, whole: pp.Target, params: Arrays, mode: Mode, seed: jax.Array) -> Callable:
    """Returns the log density for one step, with these model parameters and this seed's rows."""
    if not (task.has_params or task.batches):
        return whole.log_density
    args, kwargs = task.given.whole()
    model = functools.partial(task.on_batch(task.model_with(params), seed), *args, **kwargs)
    return minibatches.density(model, whole, None if task.has_params else mode.point)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _AsDistribution:
    """An approximation with the methods that a site needs of its distribution."""

    q: Any

    support = constraints.real_vector
    has_rsample = True

    def sample(self, key: jax.Array) -> jax.Array:
        return self.q.draw(jax.random.normal(key, (1, self.q.noise_size)))[0][0]

    def log_prob(self, x: jax.Array) -> jax.Array:
        return self.q.log_prob(x[None])[0]


def _as_models(log_density: Callable, q: Any, start: Mode) -> tuple[Callable, Callable]:
    """Returns a model and a guide with the one latent `x`, which any objective can take."""

    def model() -> None:
        everywhere = dist.ImproperUniform(constraints.real_vector, (), start.diagonal.loc.shape)
        pp.factor("log_density", log_density(pp.sample("x", everywhere)))

    return model, lambda: pp.sample("x", _AsDistribution(q))
