"""`vi`: from a model to a `Fit`."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

import probprim as pp
from probprim._util.errors import usage_error
from probprim._util.keys import as_key
from probprim._util.shards import on_each_shard

from ..results.fit import Fit
from ..runtime import arguments, machine
from ..runtime.runner import Runner
from . import approximating, automatic, custom, task, weighted
from .custom import CustomGuide
from .descent import Schedule
from .guides import AutomaticGuide
from .objectives import elbo
from .weighted import WeightedGuide

# Adam's rate and the draws in a step, for a guide of the user's. Nothing is known of the units of
# its parameters, so it goes slowly. They are round choices: a higher rate can overshoot, and fewer
# draws give noisier gradients.
_CUSTOM_RATE, _CUSTOM_DRAWS = 0.01, 4


def vi(
    model: Callable,
    guide: AutomaticGuide | CustomGuide | WeightedGuide | Callable | None = None,
    *,
    objective: Callable | None = None,
    optimizer: Any = None,
    num_steps: int | None = None,
    progress: bool | None = None,
    batch_size: Mapping[str, int] | None = None,
    model_params: Any = None,
    check: bool = True,
    checkpoint: str | os.PathLike | None = None,
    reparameterize: bool = True,
) -> Callable[..., Fit]:
    """Returns a pure function `(key, *args)` that makes a `Fit` by variational inference.

    It raises an `InferenceWarning` if the fit has not converged, or if its importance weights are
    too uneven, by their Pareto k-hat and their effective number. Under `jit` or `vmap` that waits
    for `Fit.summary()`. An interrupt returns the fit so far.

    Args:
        guide: By default `full_rank()` up to 300 coordinates, and `low_rank(8)` above. It may
            be one of NumPyro's, through `pp.from_numpyro`. Each `param` of a NumPyro model and
            guide is learnt, and their plates are subsampled.
        objective: A function `(key, model, guide, *args)` to maximise. By default, the ELBO.
        optimizer: Any of Optax's. By default, Adam. It sees a custom guide's own parameters, or
            with `model_params` the pair of the guide's and the model's.
        num_steps: Take exactly this many. By default it stops when it has converged.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        batch_size: For each named `plate`, the number of rows that a step draws.
        model_params: Parameters to learn, for which the model is `model(params, *args)`.
        check: Whether to run `pp.check` first, and refuse a density that may jump.
        checkpoint: A file to which the fit so far is saved every 30 seconds, and at the end.
        reparameterize: Whether to fit an automatic guide in the coordinates of
            `Target.reparameterize`. With `batch_size` or `model_params`, it never is.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, 10)), 1), obs=y)
    >>> round(inference.vi(model)(jax.random.key(0), [2.5, 3.0, 3.5]).summary()["m"]["mean"], 1)
    3.0
    """
    pp.unconstrain(model)  # This refuses at once what is not a model.
    if _is_transformed_model(guide):
        guide = custom.as_custom(guide)  # type: ignore[arg-type]
    _require(
        guide,
        isinstance(guide, AutomaticGuide | CustomGuide | WeightedGuide),
        "guide",
        "inference.mean_field(), inference.custom_guide(fun, params) or pp.from_numpyro(guide)",
    )
    _require(
        objective, callable(objective) and objective is not elbo, "objective", "inference.elbo()"
    )
    is_optax = hasattr(optimizer, "update") and not hasattr(optimizer, "get_params")  # NumPyro's.
    _require(optimizer, is_optax, "optimizer", "optax.adam(0.01)")
    if isinstance(guide, WeightedGuide) and (objective or batch_size or model_params is not None):
        raise usage_error(
            "a weighted guide has its own objective, on one fixed target.",
            "Leave out objective, batch_size and model_params.",
        )
    steps = None if num_steps is None else arguments.count("num_steps", num_steps)

    @on_each_shard
    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Fit:
        seed, learnt = approximating.seed_of(key), task.learnable(model_params)
        runner = Runner(progress, checkpoint)
        if isinstance(guide, CustomGuide):
            guide.require_signature(args, kwargs)
        with machine.settings():
            whole = task.make(model, model_params is not None, args, kwargs)
            whole = task.with_batches(whole, learnt, batch_size)
            if not isinstance(guide, WeightedGuide):
                own = guide.at_start if isinstance(guide, CustomGuide) else None
                whole, learnt = task.with_declarations(whole, learnt, own, as_key(key))
            if not isinstance(guide, CustomGuide | WeightedGuide):
                options = (guide, objective, optimizer, steps)
                return automatic.fit(whole, options, learnt, seed, runner, check, reparameterize)
            schedule = Schedule(optimizer, _CUSTOM_RATE, steps)
            if isinstance(guide, WeightedGuide):
                frozen = whole.frozen(model)
                if check:
                    pp.check(frozen, smooth_in=list(approximating.target_of(frozen).slices))()
                return weighted.fit(frozen, guide, schedule, seed, runner)
            if check:
                pp.check(whole.model_with(learnt))(*args, **kwargs)
            bound = objective or elbo(_CUSTOM_DRAWS, check=check)
            return custom.fit(whole, guide, learnt, bound, schedule, seed, runner)

    return run


def _is_transformed_model(guide: Any) -> bool:
    """Returns whether the guide came from one of our transformations, such as `from_numpyro`.

    Any other plain function has been passed as a guide by mistake.
    """
    if isinstance(guide, functools.partial):
        return _is_transformed_model(guide.func)
    module = getattr(guide, "__module__", "") if callable(guide) else ""
    return module.startswith(("probprim.interop", "probprim.transformations"))


def _require(value: Any, is_sound: bool, name: str, example: str) -> None:
    """Raises unless the option called `name` is None or sound."""
    if value is not None and not is_sound:
        raise usage_error(
            f"the {name} is {value!r:.80}.",
            f"Pass one such as {example}. The key and data go in the second call.",
        )
