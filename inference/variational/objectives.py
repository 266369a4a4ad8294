"""Bounds on the log evidence, each the `expectation` of a program that runs the guide.

Each program also adds control variates. Those are zeros whose derivatives have a mean of zero, and
cancel much of the gradient's noise.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.gradients import differential, finite_or_zero
from probprim._util.refusals import Refusal
from probprim._util.shards import on_each_shard

from ..runtime import arguments
from . import guide_runs
from .guide_runs import Named, total
from .pairing import Pair, paired, row_axes


def elbo(
    num_draws: int = 1,
    *,
    enumerate: Sequence[str] = (),
    score: Sequence[str] = (),
    check: bool = True,
) -> Callable[..., jax.Array]:
    """Returns the evidence lower bound, as a function `(key, model, guide, *args)`.

    The estimate is unbiased, and so are its derivatives by whatever the two functions close over.
    Gradients flow through continuous draws, "sticking the landing" (Roeder et al. 2017). Other
    sites get the score-function estimator, row by row, with a leave-one-out baseline (Kool et al.
    2019), and then at least two draws are made.

    Args:
        enumerate: Finite sites of the guide to sum over exactly instead.
        score: Continuous sites that are to get the score-function estimator too.
        check: Whether to refuse a model whose density may jump as a continuous draw moves, and a
            second derivative if the density's slope may.

    >>> model = lambda: pp.sample("x", dist.Normal(3.0))
    >>> def bound(loc):
    ...     guide = lambda: pp.sample("x", dist.Normal(loc))
    ...     return inference.elbo()(jax.random.key(0), model, guide)
    >>> round(float(jax.grad(bound)(1.0)), 3)
    2.0
    """
    asked = dict.fromkeys(arguments.names(score), "score")
    asked |= dict.fromkeys(arguments.names(enumerate), "enumerate")
    return Elbo(arguments.count("num_draws", num_draws), tuple(asked.items()), check)


def iw_elbo(
    num_draws: int, *, check: bool = True, per: str | None = None
) -> Callable[..., jax.Array]:
    """Returns the importance-weighted bound (Burda et al. 2016), as a function like `elbo`'s.

    Its gradient is the doubly reparameterised one (Tucker et al. 2019), or VIMCO (Mnih and Rezende
    2016) if the guide has discrete sites. A guide fitted to it is meant for `Fit.resample`.

    Args:
        per: The name of a plate, for a bound on each of its rows, which is far tighter than one on
            them all. The latents outside it are drawn once. The plate may be a minibatch.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> float(inference.iw_elbo(5)(jax.random.key(0), model, model))
    0.0
    """
    if not isinstance(per, str | None):
        raise usage_error(f"per is {per!r:.80}.", "Give the name of a plate.")
    return _ImportanceWeighted(arguments.count("num_draws", num_draws), per, check)


@dataclass(frozen=True)
class Elbo:
    """The function that `elbo` returns. `asked` pairs sites with the user's estimators."""

    num_draws: int
    asked: tuple[tuple[str, str], ...]
    check: bool

    def num_gradients(self, model: Callable, guide: Callable, given: tuple) -> int:
        """Returns at how many points one estimate scores each row of the model."""
        pair = paired(model, guide, given, dict(self.asked), False)
        return self._num_samples(pair) * pair.num_enumerated

    def _num_samples(self, pair: Pair) -> int:
        """Returns the draws of one estimate. A leave-one-out baseline needs at least two."""
        return max(self.num_draws, 2 * bool(pair.scored))

    @on_each_shard
    def __call__(
        self, key: jax.Array, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any
    ) -> jax.Array:
        pair = paired(model, guide, (args, kwargs), dict(self.asked), self.check)

        def log_weight() -> jax.Array:
            made = guide_runs.run(pair.guide)
            score = guide_runs.score(pair.guide, made, pair.with_score)
            return pp.log_density(pair.model)(made.latents) - total(made.log_q) + score

        return _mean_of(log_weight, key, pair, self._num_samples(pair))


def _mean_of(program: Callable, key: jax.Array, pair: Pair, num_samples: int) -> jax.Array:
    """Returns the program's expectation, which has no gradient if it is not finite."""
    options: dict[str, Any] = {"estimators": pair.estimators, "num_samples": num_samples}
    mean = pp.expectation(program, check=False, **options)(key)
    mean = jnp.where(jnp.isfinite(mean), mean, stop_gradient(mean))
    if pair.kink is None:
        return mean
    return Refusal("the objective has no second derivative.", None, pair.kink, order=2).guard(mean)


@dataclass(frozen=True)
class _ImportanceWeighted:
    """The function that `iw_elbo` returns."""

    num_draws: int
    per: str | None
    check: bool

    @on_each_shard
    def __call__(
        self, key: jax.Array, model: Callable, guide: Callable, /, *args: Any, **kwargs: Any
    ) -> jax.Array:
        pair = paired(model, guide, (args, kwargs), {}, self.check)
        rows = _Rows(pair, *(row_axes(fun, self.per) for fun in (pair.model, pair.guide)))
        return _mean_of(functools.partial(self._bound, rows), key, pair, 1)

    def _bound(self, rows: "_Rows") -> jax.Array:
        """Returns one draw of the bound with its control variates, as a program of sites."""
        pair, count = rows.pair, self.num_draws
        shared = guide_runs.run(pair.guide, skipped=rows.of_guide)

        def draw() -> Named:
            draws = guide_runs.run(pair.guide, shared.draws).draws
            return {name: x for name, x in draws.items() if name in rows.of_guide}

        arrays, replaced = guide_runs.real_draws(jax.vmap(draw, axis_size=count)())

        def weigh(arrays: list) -> Any:
            each = jax.vmap(lambda own: rows.weights(shared.draws | own), axis_size=count)
            return each(replaced(arrays))

        (log_weights, log_q), pull_back, (outside, scale) = jax.vjp(weigh, arrays, has_aux=True)
        bounds, scale = jax.nn.logsumexp(log_weights, 0) - jnp.log(count), scale[0]
        shares = finite_or_zero(jax.nn.softmax(log_weights, 0))
        if pair.scored:
            controls = [differential(-finite_or_zero(_without_each(log_weights)), log_q)]
        elif pair.with_score.issuperset(pair.estimators):
            # The score, weighed by its shares, has the mean of this term through the draws.
            (slopes,) = pull_back((shares**2 - shares, -shares))
            controls = [differential(shares, log_q), *map(differential, slopes, arrays)]
        else:
            controls = []
        score = guide_runs.score(pair.guide, shared, pair.with_score, rows.of_guide)
        return scale * (bounds.sum() + total(controls)) + outside[0] - total(shared.log_q) + score


@dataclass(frozen=True)
class _Rows:
    """The sites of a model and a guide that have a bound for each row, with the rows' axis in each.

    If there is no plate, every axis is None, and all the sites make one row.
    """

    pair: Pair
    of_model: dict[str, int | None]
    of_guide: dict[str, int | None]

    def weights(self, draws: Named) -> tuple[tuple, tuple]:
        """Returns each row's log weight, and the log density of the draws that have a control.

        The second pair is the log density of the model's other sites, and the rows' scale.
        """

        def score(site: pp.Site, key: Any, value: Any) -> tuple[Any, Any]:
            value = site.obs if value is None else value
            if site.kind == "deterministic":
                return value, None
            return value, (site.log_prob(value), site.scale)

        made = guide_runs.run(self.pair.guide, draws)
        scored = pp.interpret(self.pair.model, score)(None, made.latents)[1]
        log_p = {name: x[0] for name, x in scored.items() if x is not None}
        scale = self._scale(
            made.scales, {x: scored[x][1] for x in log_p if scored[x][1] is not None}
        )
        controlled = {x: made.of_draws[x] for x in self.pair.scored or self.pair.with_score}
        log_weights = _by_row(log_p, self.of_model) - _by_row(made.log_q, self.of_guide)
        log_q = _by_row(controlled, self.of_guide) + jnp.zeros_like(log_weights)
        outside = total([x for name, x in log_p.items() if name not in self.of_model])
        return (log_weights / scale, log_q / scale), (outside, scale)

    def _scale(self, of_guide: Named, of_model: Named) -> jax.Array:
        """Returns the weight of a minibatch of the plate. Any other weight would bias a bound."""
        sides = (
            (self.pair.model, self.of_model, of_model),
            (self.pair.guide, self.of_guide, of_guide),
        )
        scaled = [(fun, x, scales[x]) for fun, axes, scales in sides for x in axes if x in scales]
        if not scaled:
            return jnp.ones(())
        has_plate = None not in self.of_model.values()
        fun, name, scale = scaled[0]
        is_whole = len(scaled) == len(self.of_model) + len(self.of_guide)
        if not (has_plate and is_whole and all(x.ndim == 1 for *_, x in scaled)):
            raise pp.ModelError(
                f"site {name!r} is scaled, as in a minibatch, so iw_elbo would be biased.",
                pp.graph(fun)().sites[name].source,
                "Use elbo(), or all the rows, or name the minibatch's plate in per=.",
            )
        return scale[0]


def _by_row(terms: Named, axes: dict[str, int | None]) -> jax.Array:
    """Returns, for each row, the sum of the terms of the sites in `axes`."""
    sums = (
        x.sum([i for i in range(x.ndim) if i != axis])
        for name, axis in axes.items()
        for x in jax.tree.leaves(terms.get(name))
    )
    return sum(sums, jnp.zeros(1))


def _without_each(log_weights: jax.Array) -> jax.Array:
    """Returns, for each draw along the first axis, the bounds from the others."""
    count = len(log_weights)
    others = jnp.where(jnp.eye(count, dtype=bool)[..., None], -jnp.inf, stop_gradient(log_weights))
    return jax.nn.logsumexp(others, 1) - jnp.log(max(count - 1, 1))
