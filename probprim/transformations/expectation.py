"""`expectation`: the mean of a program's output, as a function that can be differentiated."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._util.errors import listed, usage_error
from .._util.keys import as_key
from .._util.refusals import Refusal
from .._util.shards import on_each_shard
from ..analysis.missing import stage_whole
from ..core.site import Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.walker import run_program
from ..data import notes
from ..estimators import rules
from ..estimators.estimate import estimate
from ..estimators.rules import Estimator
from ..estimators.terms import guarded
from ..jaxpr.layout import PyTree
from ..rewrites.ranges import finite_ranges


def expectation(
    program: Model,
    *,
    estimators: Mapping[str, Estimator] | None = None,
    num_samples: int = 1,
    check: bool = True,
) -> Callable[..., PyTree]:
    """Returns a function `(key, *args)` that estimates the program's mean output without bias.

    Its derivatives are unbiased too, at every order that the estimators allow, and a higher one is
    an error. If the output is a sum, a draw is charged only with the terms that depend on it, row
    by row.

    Args:
        estimators: By site, "pathwise", "score", "enumerate", "measure_valued", or a function
            `(site, key)` that returns a value, or a value and a log weight. The default is
            "pathwise" where that is unbiased, and otherwise "score".
        num_samples: The number of runs to average. With several, each is a baseline for the others.
        check: Whether to look for jumps and kinks in the program, which bias derivatives.

    >>> def program(p):
    ...     return 3.0 * pp.sample("z", dist.Bernoulli(p), sample_shape=100).sum()
    >>> mean = pp.expectation(program, estimators={"z": "enumerate"})
    >>> round(float(jax.grad(mean, 1)(jax.random.key(0), 0.2)))
    300
    """
    require_model(program)
    if not (isinstance(num_samples, int | np.integer) and num_samples > 0):
        raise usage_error(f"num_samples is {num_samples!r:.80}.", "Give a positive integer.")
    asked = _require_estimators({} if estimators is None else estimators)

    @on_each_shard
    def estimated(key: jax.Array, /, *args: Any, **kwargs: Any) -> PyTree:
        key, staged = as_key(key), stage_whole(program, args, kwargs)
        _require_simulable(staged, asked)
        relaxed = _relaxed(staged, asked)
        with notes.taking(relaxed=relaxed):
            staged = stage_whole(program, args, kwargs) if relaxed else staged
            options = _Options(tuple(asked.items()), _ranges(staged, asked), num_samples, check)
            # A user's function may close over anything, so it is traced again in every call.
            run = _estimate if any(map(callable, asked.values())) else _compiled_estimate
            means = run(key, staged, options)
        for name, estimator in asked.items():
            if estimator != "measure_valued":
                continue
            problem = f"the measure-valued estimator of site {name!r} has no second derivative."
            remedy = 'Give it the estimator "score" or "enumerate".'
            refusal = Refusal(problem, staged.sites[name].spec.source, remedy, order=2)
            means = jax.tree.map(refusal.guard, means)
        return means

    return estimated


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Options:
    asked: tuple[tuple[str, Estimator], ...]
    ranges: tuple[tuple[str, tuple[range, ...]], ...]
    num_samples: int
    check: bool


def _estimate(key: jax.Array, program: Program, options: _Options) -> PyTree:
    chosen, refusals = rules.choose(program, dict(options.asked), options.check)
    plain, tree = guarded(program, refusals)
    return tree.unflatten(estimate(key, plain, chosen, dict(options.ranges), options.num_samples))


_compiled_estimate = compiled(_estimate)


def _require_estimators(estimators: Any) -> dict[str, Estimator]:
    is_sound = isinstance(estimators, Mapping) and all(
        callable(x) or (isinstance(x, str) and x in rules.NAMES) for x in estimators.values()
    )
    if not is_sound:
        raise usage_error(
            f"estimators is {estimators!r:.200}.",
            f"Give a dict from a site's name to one of {listed(rules.NAMES)}, or to a function.",
        )
    return dict(estimators)


def _require_simulable(program: Program, asked: Mapping[str, Estimator]) -> None:
    """Refuses observations, factors, a size that is not fixed, and unknown names in `asked`."""
    sites = program.sites
    sites.require_fixed_size()
    if weighing := sites.names("observed", "factor"):
        raise sites[weighing[0]].spec.error(
            "weighs the draws, but an expectation is over the program's own draws alone.",
            "For a posterior mean, use inference.mcmc. For a predictive one, leave out obs=.",
        )
    sites.check_names(asked, "estimators", ("latent",))


def _ranges(program: Program, asked: Mapping[str, Estimator]) -> tuple:
    """Returns the name and the ranges of each site that is to be enumerated."""
    names = [name for name in program.sites if asked.get(name) == "enumerate"]
    ranges = finite_ranges(program) if names else {}
    if unranged := [name for name in names if name not in ranges]:
        raise program.sites[unranged[0]].spec.error(
            "cannot be enumerated: it does not have a few values that are known beforehand.",
            'Give it the estimator "score", or leave it out of `estimators`.',
        )
    return tuple((name, ranges[name]) for name in names)


def _relaxed(program: Program, asked: Mapping[str, Estimator]) -> frozenset[str]:
    """Returns the discrete sites to which the user's estimators give real values."""
    names: set[str] = set()

    def note(site: Site, key: Any, _: PyTree) -> tuple[PyTree, None]:
        entry = program.sites[site.name]
        if callable(estimator := asked.get(site.name)):
            made = jax.tree.leaves(rules.draw(estimator, site, key).value)
            kinds = (
                (jax.typeof(x).dtype.kind, y.dtype.kind) for x, y in zip(made, entry.spec.leaves)
            )
            if any(new == "f" and old != "f" for new, old in kinds):
                names.add(site.name)
        return entry.zeros(), None

    if any(map(callable, asked.values())):
        jax.eval_shape(lambda: run_program(program, note, jax.random.key(0))[1])
    return frozenset(names)
