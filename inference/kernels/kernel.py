"""The protocol between a Markov kernel and the rest of MCMC."""

import functools
import inspect
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation.metric import Metric
from ..runtime import arguments, noise

Info = dict[str, Any]
_Options = ParamSpec("_Options")


class Tuning(NamedTuple):
    """What warm-up has chosen so far.

    Attributes:
        step_size: In whitened coordinates, where the posterior is about standard normal.
        metric: `metric.scale(z)` takes a whitened displacement to one of `x`, and
            `metric.scale_gradient(g)` takes a gradient the other way.
        max_steps: A kernel that chooses its own number of steps should take no more. It is low
            only early in warm-up, when long trajectories are wasted on a poor metric.
    """

    step_size: jax.Array
    metric: Metric
    max_steps: jax.Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernel:
    """A Markov kernel on a `Target`.

    Attributes:
        init: `init(key, target, x) -> state`, any pytree with a `.position`.
        step: `step(key, target, state, tuning) -> (state, info)`. The dict `info` becomes
            `Posterior.stats`, and its "n_steps", if any, counts the gradients used.
        target_acceptance: If given, warm-up moves `tuning.step_size` until
            `info["acceptance_rate"]` averages this. Otherwise the step size is 1.
        num_warmup: The length of warm-up that the kernel needs on a small model.

    >>> mala = inference.mala()
    >>> def twice(key, target, state, tuning):
    ...     for one in jax.random.split(key):
    ...         state, info = mala.step(one, target, state, tuning)
    ...     return state, info
    >>> kernel = inference.Kernel(mala.init, twice, target_acceptance=0.6)
    >>> run = inference.mcmc(lambda: pp.sample("x", dist.Normal()), kernel)
    >>> round(float(run(jax.random.key(0)).samples["x"].std()), 1)
    1.0
    """

    init: Callable[[jax.Array, Target, jax.Array], Any]
    step: Callable[[jax.Array, Target, Any, Tuning], tuple[Any, Info]]
    target_acceptance: float | None = None
    _: KW_ONLY
    num_warmup: int = 1000

    def __post_init__(self) -> None:
        if self.target_acceptance is not None:
            arguments.probability("target_acceptance", self.target_acceptance)


# The only functions that a saved run can ask for.
BUILT_IN: dict[str, Callable[..., Kernel]] = {}


def built_in(make: Callable[_Options, Kernel]) -> Callable[_Options, Kernel]:
    """Lets a saved run make its kernel again, by this function's name, if its options are numbers.

    The names of the function and of its keywords are then part of the file format.
    """
    signature = inspect.signature(make)

    @functools.wraps(make)
    def made(*args: _Options.args, **kwargs: _Options.kwargs) -> Kernel:
        kernel, options = make(*args, **kwargs), signature.bind(*args, **kwargs)
        options.apply_defaults()
        if all(x is None or isinstance(x, numbers.Real) for x in options.arguments.values()):
            vars(kernel)["_recipe"] = {"name": make.__name__, "options": dict(options.arguments)}
        return kernel

    BUILT_IN[make.__name__] = made
    return made


def recipe_of(kernel: Kernel) -> dict[str, Any] | None:
    return vars(kernel).get("_recipe")


def require_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise usage_error(
            f"the kernel is {kernel!r:.80}.",
            "Pass a Kernel, such as inference.nuts(). The key and data go in the second call.",
        )
    return kernel


def require_position(state: Any) -> None:
    if not hasattr(state, "position"):
        raise usage_error(
            f"the kernel's state, a {type(state).__name__}, has no .position.",
            "Return a NamedTuple or another pytree whose `position` is the vector x.",
        )


def shortfall(kernel: Kernel, info: Info) -> jax.Array | None:
    """The wanted acceptance rate less the one seen."""
    if kernel.target_acceptance is None:
        return None
    if "acceptance_rate" not in info:
        raise usage_error(
            'the kernel has a target_acceptance, but its info has no "acceptance_rate".',
            "Report one from `step`, or leave target_acceptance as None.",
        )
    return kernel.target_acceptance - jnp.nan_to_num(info["acceptance_rate"] * 1.0)


class Point(NamedTuple):
    """The state of the gradient-based kernels."""

    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array


def evaluate(target: Target, x: jax.Array) -> Point:
    if not isinstance(target, Target):  # It may be no pytree.
        return _evaluate(target, x)
    return _traced_once(jax.tree.structure(target))(target, x)


def _evaluate(target: Target, x: jax.Array) -> Point:
    return Point(x, *jax.value_and_grad(target.log_density)(x))


@functools.lru_cache(maxsize=4)
def _traced_once(structure: Any) -> Callable[[Target, jax.Array], Point]:
    """A chain's start and its steps share a trace, which JAX forgets when this cache does."""
    return jax.jit(functools.partial(_evaluate), inline=True)


def init_point(key: jax.Array, target: Target, x: jax.Array) -> Point:
    return evaluate(target, x)


def select(flag: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), if_true, if_false)


def get_row(rows: jax.Array, place: Any) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(rows, place, keepdims=False, allow_negative_indices=False)


def put_row(rows: jax.Array, place: Any, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(rows, row, place, 0, allow_negative_indices=False)


def metropolis(
    seed: jax.Array, log_ratio: jax.Array, proposed: Any, current: Any
) -> tuple[Any, Any]:
    """The next state, and the probability with which the proposal was accepted."""
    probability = jnp.exp(jnp.minimum(finite_or_impossible(log_ratio), 0.0))
    return select(noise.once(noise.uniform(seed, 0) < probability), proposed, current), probability


def finite_or_impossible(log_ratio: jax.Array) -> jax.Array:
    """A point whose density is NaN or infinite is never moved to."""
    return jnp.where(jnp.isfinite(log_ratio), log_ratio, -jnp.inf)
