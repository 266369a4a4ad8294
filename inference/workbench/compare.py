"""`compare`: the error and the cost of several algorithms, on the same models and seeds."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Graph, InferenceWarning, ModelError, graph
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key

from ..kernels.nuts import nuts
from ..results.weights import systematic
from ..runtime import arguments
from ..runtime.arrays import take
from ..runtime.progress import Progress
from ..sampling.mcmc import mcmc
from . import problems
from .algorithms import Algorithm, as_algorithm, draws_of, effective_size
from .comparison import Comparison, Trial
from .discrepancy import errors
from .joint import require_host
from .problems import Problem

# The draws that are taken from an approximation, and from each chain of the default reference. They
# are round choices. So many independent draws give a mean to 0.01 standard deviations: fewer would
# hide small errors, and more cost time.
_DRAWS_OF_A_FIT = 10_000
_REFERENCE_DRAWS = 10_000
# The most algorithms that take turns. It is a judgement: more could push each other's compiled
# programs out of the cache, and fewer would share less of a drift in the machine's speed.
_IN_TURN = 5


def compare(
    model: Callable | Problem | str | Sequence[Problem | str] | Mapping[str, Any],
    algorithms: Mapping[str, Algorithm | Sequence[Algorithm]],
    *,
    reference: Any = None,
    num_seeds: int = 5,
    measures: Mapping[str, Callable[[Any], Any]] | None = None,
    progress: bool | None = None,
) -> Callable[..., Comparison]:
    """Runs each algorithm with the same keys, as a function `(key, *args)` that returns a report.

    A run's errors are the worst over all scalars in the reference: of a mean, in reference
    standard deviations, and of a standard deviation, as a share of it. Its joint error is the
    maximum mean discrepancy over all of them at once, from 1,000 draws. Times leave out
    compilation, which an earlier run pays for. The report has `.runs` and `.plot()`.

    Args:
        model: A model, one of `problems` or its name; or a dict or list of those. Each gets the
            same arguments.
        algorithms: By name, a `Kernel` or a function such as `inference.vi`, which takes a model
            and returns a function `(key, *args)`. A list of them, say with growing budgets, is
            plotted as a curve.
        reference: Draws by site name, or a result, whose latents are used; for several models, a
            dict of those. By default a problem's own, or else 40,000 draws by NUTS.
        measures: More columns: by name, a function from an algorithm's result to a number.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> def scaled(by):
    ...     return lambda model: lambda key: {"x": by * jax.random.normal(key, (10_000,))}
    >>> exact = scaled(1.0)(model)(jax.random.key(1))
    >>> report = inference.compare(model, {"wide": scaled(1.5)}, reference=exact)(jax.random.key(0))
    >>> round(report.runs[0].sd_error, 1)
    0.5
    """
    models, references = _with_references(model, reference)
    if not (isinstance(algorithms, Mapping) and algorithms and models):
        raise usage_error(
            f"compare was given {len(models)} models, and the algorithms {algorithms!r:.80}.",
            'Pass a model and a dict by name, such as {"NUTS": inference.nuts()}.',
        )
    contenders = [
        (name, budget, as_algorithm(one))
        for name, some in algorithms.items()
        for budget, one in enumerate(some if isinstance(some, list | tuple) else [some])
    ]
    num_seeds = arguments.count("num_seeds", num_seeds)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Comparison:
        require_host("compare")
        key = as_key(key)
        reference_key, *others = jax.random.split(key, num_seeds)
        keys, done = [key, *others], 0
        rows: dict[tuple, list[tuple]] = {}
        refusals: list[str] = []

        def take_turns(going: dict[tuple, Iterator[tuple]]) -> None:
            """Runs the algorithms seed by seed, so that a drift in speed falls on all alike."""
            nonlocal done
            rows.update({label: [] for label in going})
            for _, (title, name, budget) in itertools.product(keys, going):
                label = (title, name, budget)
                try:
                    if label in rows:
                        rows[label].append(next(going[label]))
                except ModelError as error:  # The other runs are still worth having.
                    del rows[label]
                    refusals.append(f"{name} failed{title and ' on '}{title}: {error}")
                done += 1
                bar.report(done, f"{title} {name}".strip())

        with Progress(0, len(models) * len(contenders) * num_seeds, progress, None) as bar:
            for title, one in models.items():
                truth = references[title]
                if truth is None:
                    long_run = mcmc(one, nuts(target_acceptance=0.95), num_samples=_REFERENCE_DRAWS)
                    truth = long_run(reference_key, *args, **kwargs)
                if not isinstance(truth, Mapping):
                    truth = _latents(truth, graph(one)(*args, **kwargs), reference_key)
                task = (one, keys, args, kwargs, truth, measures or {})
                for first in range(0, len(contenders), _IN_TURN):
                    group = contenders[first : first + _IN_TURN]
                    take_turns({(title, *label): _measure(x, *task) for *label, x in group})
        runs = [Trial(*label, *row) for label, some in rows.items() for row in some]
        if not runs:
            raise ModelError(refusals[0])
        warn(*refusals)
        return Comparison(runs, refusals)

    return run


def _with_references(model: Any, reference: Any) -> tuple[dict[str, Callable], dict[str, Any]]:
    """Returns the models and their references by name. A problem brings its own reference."""
    if isinstance(model, list | tuple) and not isinstance(model, Problem):
        model = {one if isinstance(one, str) else str(i): one for i, one in enumerate(model)}
    models, given = (
        (model, reference) if isinstance(model, Mapping) else ({"": model}, {"": reference})
    )
    given = dict.fromkeys(models) if reference is None else given
    if not isinstance(given, Mapping) or not models.keys() <= given.keys():
        raise usage_error(
            "with several models, the reference must have an entry for each.",
            f"Give a dict with the keys {list(models)}. An entry may be None.",
        )
    models, references = dict(models), dict(given)
    for name, one in models.items():
        problem = problems.get(one) if isinstance(one, str) else one
        if isinstance(problem, Problem):
            models[name] = problem.model
            references[name] = problem.reference if given[name] is None else given[name]
    return models, references


def _latents(result: Any, model: Graph, key: jax.Array) -> dict[str, Any]:
    """Returns equally weighted draws of the model's random sites, from a reference result.

    Deterministic values are left out, since an algorithm need not return them.
    """
    draws, log_weights = draws_of(result, None, key, _DRAWS_OF_A_FIT)
    if log_weights is not None:
        draws = take(draws, systematic(0.5, jnp.asarray(log_weights), len(log_weights)))
    return {
        name: x
        for name, x in draws.items()
        if name in model.sites and model.sites[name].kind == "sample"
    }


def _measure(
    algorithm: Any,
    model: Callable,
    keys: list,
    args: tuple,
    kwargs: dict,
    reference: dict,
    measures: Mapping,
) -> Iterator[tuple]:
    """Runs an algorithm with each key, and yields the fields of a `Trial` from `seed` on.

    The first key is run twice. The first of those runs compiles, and gives only `first_seconds`.
    """
    fit, first_seconds = algorithm(model), None
    for seed, key in [(0, keys[0]), *enumerate(keys)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InferenceWarning)
            start = time.perf_counter()
            result = fit(key, *args, **kwargs)
            jax.block_until_ready((result, getattr(result, "__dict__", None)))
            seconds = time.perf_counter() - start
        if first_seconds is None:
            first_seconds = seconds
            continue
        messages = tuple(str(x.message) for x in caught if x.category is InferenceWarning)
        draws, log_weights = draws_of(result, reference, key, _DRAWS_OF_A_FIT)
        costs = float(getattr(result, "num_gradients", np.nan)), seconds, first_seconds
        extra = {name: float(measure(result)) for name, measure in measures.items()}
        size = effective_size(result, reference, log_weights)
        yield seed, *errors(draws, reference, log_weights), size, *costs, messages, extra
