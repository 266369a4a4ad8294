"""Variational inference with a guide that is itself a model."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn

from ..results.fit import Fit
from ..results.fitted import Draws
from ..runtime import executors, machine, noise
from ..runtime.derivatives import refuse_derivative
from ..runtime.runner import Runner
from . import approximating, fit_bijection, guide_runs
from .descent import Schedule
from .driver import Driver
from .objectives import Elbo
from .task import Arrays, Task, learnable

# The draws that assess a fit made with minibatches. They are few, since each weight takes a pass
# over all the rows. It is a round choice, which leaves k-hat rough.
_WEIGHTS_WITH_BATCHES = 200


@dataclass(frozen=True, eq=False)
class CustomGuide:
    """The user's guide, `fun(params, *args)`, with its first parameters."""

    fun: Callable
    params: Any

    @property
    def at_start(self) -> Callable:
        """The guide as a model, with its first parameters."""
        return functools.partial(self.fun, self.params)

    def require_signature(self, args: tuple, kwargs: dict) -> None:
        try:
            inspect.signature(self.fun).bind(self.params, *args, **kwargs)
        except TypeError as error:
            raise usage_error(
                f"the guide cannot take the model's arguments: {error}.",
                "A guide takes its parameters, and then every argument of the model.",
            ) from None


def as_custom(guide: Callable) -> CustomGuide:
    """Wraps a guide that takes no parameters as an argument, since it declares its own."""
    return CustomGuide(lambda _, *args, **kwargs: guide(*args, **kwargs), None)


def custom_guide(fun: Callable, params: Any) -> CustomGuide:
    """Returns a guide of your own: `fun(params, *args)` is a model over the same latents.

    `params` is any pytree, such as an Equinox module or Flax's parameters. Its floats are learnt.

    >>> model = lambda: pp.sample("x", dist.Normal(3.0))
    >>> guide = inference.custom_guide(lambda loc: pp.sample("x", dist.Normal(loc)), 0.0)
    >>> round(float(inference.vi(model, guide)(jax.random.key(0)).params), 1)
    3.0
    """
    if not callable(fun):
        raise usage_error(
            f"custom_guide was given {fun!r:.80}.", "Pass the function, then its parameters."
        )
    is_own_class = lambda node: not isinstance(node, dict | list | tuple)  # noqa: E731
    for path, x in jax.tree.leaves_with_path(params, is_own_class):
        if type(x) is int and x in (0, 1):  # A larger one is more likely to be a size.
            where = f"params{jax.tree_util.keystr(path)}"
            warn(f"The guide's {where} is the integer {x}, which is not learnt. Write {x}.0.")
    return CustomGuide(fun, params)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Guided:
    """A custom guide with its model, as a `Fit` holds it.

    `learnt` has the guide's parameters, and then the model's.
    """

    task: Task
    learnt: tuple[Arrays, Arrays]
    fun: Callable = field(metadata={"static": True})
    names: tuple[str, ...] = field(metadata={"static": True})
    frozen: Any = None  # The model and the guide, once the parameters are final.

    is_custom = True

    @property
    def params(self) -> Any:
        own = self.learnt[0].whole()
        return self.model_params if own is None and self.task.are_declared else own

    @property
    def model_params(self) -> Any:
        return self.learnt[1].whole()

    def pair(self) -> tuple[Callable, Callable]:
        """Returns the model and the guide with their parameters, as functions of the arguments."""
        own, shared = self.learnt
        guide = self.task.guide_with(functools.partial(self.fun, own.whole()), shared)
        return self.task.model_with(shared), guide

    def finished(self) -> "Guided":
        """Returns a copy in which the model and the guide are frozen, so that it can draw."""
        return replace(self, frozen=tuple(map(self.task.frozen, self.pair())))

    def _for_draws(self, use: Callable, key: jax.Array, count: int) -> Any:
        """Returns `use(trace of the model, log q)` for each of `count` draws of the guide."""
        model, guide = self.frozen

        def one(key: jax.Array) -> Any:
            run = guide_runs.run(guide, key=key)
            whole = pp.trace(pp.substitute(model, run.latents))(key)
            return use(whole, guide_runs.total(run.log_q))

        def all_draws(key: jax.Array) -> Any:
            return jax.lax.map(one, jax.random.split(key, count))

        with machine.settings():
            return executors.current().compile_closure(all_draws, key)(key)

    def sample(self, key: jax.Array, count: int) -> Draws:
        return self._for_draws(lambda run, log_q: Draws.of(run), key, count)

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return self._for_draws(lambda run, log_q: run.log_density - log_q, key, count)

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        model, guide = self.frozen
        if self._has_point_masses():
            raise usage_error(
                "the guide gives its latents by point masses, as most of NumPyro's automatic "
                "guides do, so it has no density for them.",
                "Use its draws, or one of probprim's automatic guides, such as full_rank().",
            )
        recorded = {
            name for name, x in pp.graph(model)().sites.items() if x.kind == "deterministic"
        }
        return pp.log_density(guide)({k: x for k, x in values.items() if k not in recorded})

    def probe(self, values: Mapping[str, Any]) -> jax.Array:
        """Returns a number by which a file tells this guide from others."""
        if not self._has_point_masses():
            return self.log_prob(values)
        return guide_runs.log_prob_at_a_fixed_point(self.frozen[1])

    def _has_point_masses(self) -> bool:
        return guide_runs.has_point_masses(self.frozen[1])

    @functools.cached_property
    def transport(self) -> Callable:
        with fit_bijection.at_once(self):
            return fit_bijection.matched_gaussian(self, approximating.target_of(self.frozen[0]))


def fit(
    task: Task,
    guide: CustomGuide,
    model_params: Arrays,
    objective: Callable,
    schedule: Schedule,
    seed: jax.Array,
    runner: Runner,
) -> Fit:
    """Fits a custom guide, and the model's parameters if it has any."""
    first = (learnable(guide.params), model_params)
    if not jax.tree.leaves(first):
        raise usage_error(
            "there is nothing to learn.",
            "Give the guide parameters that are floats, with inference.custom_guide(fun, params).",
        )
    args, kwargs = task.given.whole()
    if schedule.optimizer is not None:
        own, of_model = (one.visible() for one in first)
        shown = (own, of_model) if task.has_params else own
        shown = of_model if task.are_declared and guide.params is None else shown
        schedule = schedule._replace(tree=jax.tree.structure(shown))
    names = tuple(pp.graph(task.model_with(model_params))(*args, **kwargs).sites)
    guided = functools.partial(Guided, task, fun=guide.fun, names=names)

    if not runner.executor.is_host:
        refuse_derivative(guided(first).finished(), "this fit")

    def loss(learnt: tuple[Arrays, Arrays], seed: jax.Array) -> jax.Array:
        pair = (task.on_batch(fun, seed) for fun in guided(learnt).pair())
        return -objective(noise.key_of(noise.derive(seed, 0)), *pair, *args, **kwargs)

    num_draws = getattr(objective, "num_draws", np.nan)
    if isinstance(objective, Elbo):
        num_draws = objective.num_gradients(*guided(first).pair(), (args, kwargs))
    count = _WEIGHTS_WITH_BATCHES if task.batches else approximating.NUM_WEIGHTS
    return Driver(runner, seed, _as_fit).fit_once(
        schedule, loss, first, lambda x: guided(x).finished(), num_draws, num_weights=count
    )


def _as_fit(outcome: approximating.Outcome, if_unconverged: str) -> Fit:
    fitted = outcome.approximation
    return approximating.as_fit(
        fitted.frozen[0], fitted, outcome, if_unconverged, fitted.task.are_declared
    )
