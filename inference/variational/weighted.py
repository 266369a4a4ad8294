"""Variational inference with a guide that gives each draw a weight, and has no density.

If the weights make the draws a sample of the target, their mean is the evidence. By Jensen's
inequality the mean log weight is then a lower bound on the log evidence, which the fit maximises.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.memory import map_in_batches

from ..results.fit import Fit
from ..results.fitted import Draws
from ..runtime import arguments, executors, machine, noise
from ..runtime.derivatives import refuse_derivative
from ..runtime.precompute import precomputed
from ..runtime.runner import Runner
from . import approximating
from .descent import Schedule
from .driver import Driver
from .fit_bijection import matched_gaussian
from .task import Arrays, learnable


@dataclass(frozen=True, eq=False)
class WeightedGuide:
    """The guide that `weighted_guide` returns."""

    fun: Callable
    params: Any
    num_draws: int

    @property
    def makes_params(self) -> bool:
        """Whether `params` is a function that makes the parameters, and not a callable pytree."""
        return callable(self.params) and jax.tree_util.all_leaves([self.params])

    def first_params(self, key: jax.Array, target: pp.Target) -> Any:
        return self.params(key, target) if self.makes_params else self.params


def weighted_guide(fun: Callable, params: Any, *, num_draws: int = 4) -> WeightedGuide:
    """Returns a guide with no density: `fun(params, key, target)` gives `(x, log_weight)`.

    The weights must make the draws a sample of `exp(target.log_density)`, as `log p - log q` does.
    `vi` maximises the mean log weight, by its gradient through `fun`.

    Args:
        params: Any pytree, whose floats are learnt; or a function `(key, target)` that makes one.
        num_draws: In each step.

    >>> def fun(loc, key, target):
    ...     z = jax.random.normal(key, (1,))
    ...     return loc + z, target.log_density(loc + z) - dist.Normal().log_prob(z).sum()
    >>> model = lambda: pp.sample("x", dist.Normal(3.0))
    >>> fit = inference.vi(model, inference.weighted_guide(fun, 0.0))(jax.random.key(0))
    >>> round(float(fit.params))
    3
    """
    if not callable(fun):
        remedy = "Pass the function, then its parameters."
        raise usage_error(f"weighted_guide was given {fun!r:.80}.", remedy)
    return WeightedGuide(fun, params, arguments.count("num_draws", num_draws))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weighted:
    """A weighted guide with its target, as a `Fit` holds it."""

    target: pp.Target
    learnt: Arrays
    fun: Callable = field(metadata={"static": True})

    is_custom = True
    model_params = None

    @property
    def params(self) -> Any:
        return self.learnt.whole()

    @property
    def names(self) -> list[str]:
        return list(self.target.sources)

    def draw(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns one `(x, log_weight)` from the user's function, after checking its shapes."""
        pair = self.fun(self.params, key, self.target)
        shapes = jax.tree.map(jnp.shape, pair)
        if not isinstance(pair, tuple) or shapes != ((self.target.size,), ()):
            raise usage_error(
                f"the weighted guide returned the shapes {shapes}.",
                f"Return (x, log_weight), with shapes ({self.target.size},) and ().",
            )
        return pair

    def _for_draws(self, use: Callable, key: jax.Array, count: int) -> Any:
        """Returns `use(x, log_weight)` for each of `count` draws."""

        def all_draws(key: jax.Array) -> Any:
            return map_in_batches(lambda key: use(*self.draw(key)), jax.random.split(key, count))

        with machine.settings():
            return executors.current().compile_closure(all_draws, key)(key)

    def sample(self, key: jax.Array, count: int) -> Draws:
        return self._for_draws(lambda x, _: Draws.of(self.target.trace(x)), key, count)

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return self._for_draws(lambda _, log_weight: log_weight, key, count)

    def log_prob(self, values: Mapping[str, Any]) -> NoReturn:
        raise usage_error("a weighted guide has no density.", "Use Fit.sample or Fit.resample.")

    def probe(self, values: Mapping[str, Any]) -> jax.Array:
        return self.log_weights(jax.random.key(0), 1)[0]

    @functools.cached_property
    def transport(self) -> Callable:
        return matched_gaussian(self, self.target)


def fit(
    model: Callable, guide: WeightedGuide, schedule: Schedule, seed: jax.Array, runner: Runner
) -> Fit:
    """Fits a weighted guide to a frozen model."""
    refuse_derivative((model, guide.params), "this fit")
    target, key = approximating.target_of(model), noise.key_of(jnp.asarray(seed))
    first = learnable(guide.first_params(key, target))
    if not jax.tree.leaves(first):
        raise usage_error(
            "there is nothing to learn.", "Give the guide parameters that are floats."
        )
    if schedule.optimizer is not None:
        schedule = schedule._replace(tree=jax.tree.structure(first.visible()))
    ready = precomputed(target)[1]()

    def loss(learnt: Arrays, seed: jax.Array) -> jax.Array:
        keys = jax.vmap(noise.key_of)(noise.derive_many(seed, guide.num_draws))
        return -jax.vmap(Weighted(ready, learnt, guide.fun).draw)(keys)[1].mean()

    def as_fit(outcome: approximating.Outcome, if_unconverged: str) -> Fit:
        return approximating.as_fit(model, outcome.approximation, outcome, if_unconverged)

    weighted = functools.partial(Weighted, target, fun=guide.fun)
    return Driver(runner, seed, as_fit).fit_once(schedule, loss, first, weighted, jnp.nan)
