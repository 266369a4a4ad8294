"""The protocol between a Markov kernel and the rest of MCMC."""

import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, ParamSpec, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util import compat
from probprim._util.errors import usage_error
from probprim._util.fingerprint import fingerprint_of

from ..adaptation import metric
from ..adaptation.tuning import Info, Tuning
from ..adaptation.windows import Adaptation
from ..runtime import arguments, noise
from ..runtime.arrays import barrier, select
from ..runtime.point import Point, evaluate
from ..runtime.programs import is_library_code

_Options = ParamSpec("_Options")


def _cached_point(state: Any) -> Point | None:
    return state if isinstance(state, Point) else None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernel:
    """A Markov kernel on a `Target`.

    Its fields say all that the algorithms know about it, so `dataclasses.replace(kernel,
    step=wrapper)` is a kernel of the same nature.

    Attributes:
        init: `init(key, target, x) -> state`, any pytree with a `.position`.
        step: `step(key, target, state, tuning) -> (state, info)`. The dict `info` becomes
            `Posterior.stats`, and its "n_steps" counts the gradients used, which are otherwise
            unknown.
        target_acceptance: If given, warm-up moves `tuning.step_size` until
            `info["acceptance_rate"]` averages this. Otherwise the step size is 1.
        refresh: `refresh(key, target, state) -> state` renews a state for a changed target, as in a
            `gibbs` block. By default `init` does, which is right only if that draws nothing. A
            pseudo-marginal kernel must keep its noise, and make its estimate again from that.
        num_warmup: The length of warm-up that the kernel needs on a small model.
        exact: Whether it leaves its target invariant. `smc` and `gibbs` take only such kernels.
        discrete: "sum" to have finite discrete latents summed out, or "keep" to move them itself.
        adaptation: Its own warm-up, or None for the default.
        cached: From a state to the `(position, log_density, gradient)` that it holds, or to None.
            Warm-up and `smc` compute them if the kernel does not say.
        any_coordinates: Whether `mcmc` may give it a reparameterized target. Leave it False if
            the kernel writes a latent's value into its part of `x`.
        diagnose: `diagnose(stats)` returns the kernel's own warnings about a run, as strings.

    >>> import dataclasses
    >>> mala = inference.mala()
    >>> def twice(key, target, state, tuning):
    ...     for one in jax.random.split(key):
    ...         state, info = mala.step(one, target, state, tuning)
    ...     return state, info | {"n_steps": 2}
    >>> kernel = dataclasses.replace(mala, step=twice)
    >>> run = inference.mcmc(lambda: pp.sample("x", dist.Normal()), kernel)
    >>> round(float(run(jax.random.key(0)).samples["x"].std()), 1)
    1.0
    """

    init: Callable[[jax.Array, Target, jax.Array], Any]
    step: Callable[[jax.Array, Target, Any, Tuning], tuple[Any, Info]]
    target_acceptance: float | None = None
    _: KW_ONLY
    num_warmup: int = 1000
    exact: bool = True
    discrete: Literal["sum", "keep"] = "sum"
    adaptation: Adaptation | None = None
    refresh: Callable[[jax.Array, Target, Any], Any] | None = None
    cached: Callable[[Any], tuple[jax.Array, jax.Array, jax.Array] | None] = _cached_point
    any_coordinates: bool = False
    diagnose: Callable[[dict[str, Any]], Iterable[str] | None] | None = None

    def __post_init__(self) -> None:
        if self.target_acceptance is not None:
            arguments.probability("target_acceptance", self.target_acceptance)
        if self.discrete not in ("sum", "keep"):
            raise usage_error(f"discrete is {self.discrete!r:.80}.", 'Give "sum" or "keep".')
        if not isinstance(self.adaptation, Adaptation | None):
            remedy = "Leave it out, or give that of a kernel such as inference.chees()."
            raise usage_error(f"adaptation is {self.adaptation!r:.80}.", remedy)
        try:
            hash(self.adaptation)
        except TypeError:
            remedy = "Make it a frozen dataclass, with no arrays or lists among its fields."
            raise usage_error("the kernel's adaptation cannot be hashed.", remedy) from None


@runtime_checkable
class Stepwise(Protocol):
    """A `step` that can also run a few gradients at a time, so that no vectorised chain waits.

    These are methods of the step itself. As fields of the kernel, they would bypass a wrapper.
    """

    def init_trajectory(self, key: jax.Array, state: Any, tuning: Tuning, spent: Any = None) -> Any:
        """Begins a transition. `spent` is an earlier trajectory, whose memory may be used again."""

    def extend(self, target: Target, trajectory: Any, tuning: Tuning) -> Any:
        """Returns the trajectory after a few more gradients."""

    def is_running(self, trajectory: Any, tuning: Tuning) -> jax.Array:
        """Returns whether the trajectory must be extended again."""

    def finalize(self, trajectory: Any) -> tuple[Any, Info]:
        """Returns the next state and its statistics, as the whole `step` would."""


@runtime_checkable
class SharedInit(Protocol):
    """An `init` so expensive that chains which run in turn should share its work."""

    def all_chains(self, seeds: jax.Array, target: Target, xs: jax.Array) -> Any:
        """Returns the stacked states for the rows of `xs`, or None if there is nothing to share."""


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
    """Returns the name and options from which `built_in` can make a kernel again, or None."""
    return vars(kernel).get("_recipe")


def diagnosed(kernel: Kernel, stats: dict[str, Any]) -> list[str]:
    """Returns the kernel's own warnings about the statistics of a run."""
    given = kernel.diagnose(jax.device_get(stats)) if kernel.diagnose else None
    texts = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(text, str) for text in texts):
        raise usage_error(f"the kernel's diagnose gave {texts!r:.80}.", "Return a list of strings.")
    return texts


def require_kernel(kernel: Any) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise usage_error(
            f"the kernel is {kernel!r:.80}.",
            "Pass a Kernel, such as inference.nuts(). The key and data go in the second call.",
        )
    return kernel


def init_point(key: jax.Array, target: Target, x: jax.Array) -> Point:
    return evaluate(target, x)


def metropolis(
    seed: jax.Array, log_ratio: jax.Array, proposed: Any, current: Any
) -> tuple[Any, Any]:
    """Returns `proposed` or `current` by Metropolis's rule, and the probability of accepting."""
    probability = jnp.exp(jnp.minimum(finite_or_impossible(log_ratio), 0.0))
    return select(barrier(noise.uniform(seed, 0) < probability), proposed, current), probability


def finite_or_impossible(log_ratio: jax.Array) -> jax.Array:
    """Replaces a log ratio that is NaN or infinite by -inf, so that the move is never made."""
    return jnp.where(jnp.isfinite(log_ratio), log_ratio, -jnp.inf)


def init_state(kernel: Kernel, key: jax.Array, target: Target, x: jax.Array) -> Any:
    """Calls the kernel's `init`, and checks that the state has a position."""
    state = kernel.init(key, target, x)
    if not hasattr(state, "position"):
        raise usage_error(
            f"the kernel's state, a {type(state).__name__}, has no .position.",
            "Return a NamedTuple or another pytree whose `position` is the vector x.",
        )
    return state


def has_random_state(kernel: Kernel, target: Target) -> bool:
    """Returns whether `init` draws something, which may be as much part of the chain as `x` is."""
    if is_library_code(kernel.init):
        return False
    key = jax.eval_shape(noise.key_of, np.zeros(2, np.uint32))
    return compat.reads_first_argument(kernel.init, key, target, np.zeros(target.size))


def refreshed(kernel: Kernel, key: jax.Array, target: Target, x: jax.Array, state: Any) -> Any:
    """Returns the state at `x` on a changed target. Only a kernel's `refresh` reads `state`."""
    if kernel.refresh is not None:
        renewed = kernel.refresh(key, target, state)
        if len({jax.tree.structure(x) for x in (renewed, state)}) > 1:
            raise usage_error(
                f"the kernel's refresh returned {jax.tree.map(np.shape, renewed)!r:.200}.",
                "Return a state with the structure of the one that it was given.",
            )
        return renewed
    if has_random_state(kernel, target):
        raise usage_error(
            "the kernel's init draws part of its state, and calling it again for each new target "
            "would bias a pseudo-marginal kernel.",
            "Give the Kernel a refresh(key, target, state) that keeps what was drawn. If that may "
            "be drawn anew, as a momentum may, return init(key, target, state.position).",
        )
    return init_state(kernel, key, target, x)


def log_density_at(kernel: Kernel, target: Target, state: Any) -> jax.Array:
    point = kernel.cached(state)
    return target.log_density(state.position) if point is None else point[1]


def gradient_at(kernel: Kernel, target: Target, state: Any) -> jax.Array:
    """Returns the gradient at a state's position, for fitting the metric.

    The gradient is zero if the model has none, and the fit then uses the draws alone.
    """
    if (point := kernel.cached(state)) is not None:
        return point[2]
    try:
        return jnp.nan_to_num(jax.grad(target.log_density)(state.position), posinf=0, neginf=0)
    except (ValueError, NotImplementedError):
        return jnp.zeros_like(state.position)


def fingerprint(kernel: Kernel, target: Target) -> Hashable:
    """Returns a fingerprint of what the kernel computes now, so that a rebound global is seen.

    The adaptation is not covered. The library's own kernels need no fingerprint, and get None.
    """
    if is_library_code(kernel):
        return None

    def transition(target: Target, seed: jax.Array, x: jax.Array) -> Any:
        key, tuning = noise.key_of(seed), Tuning(x[0], metric.diagonal(x), seed[0].astype("int32"))
        state = refreshed(kernel, key, target, x, init_state(kernel, key, target, x))
        return kernel.step(key, target, state, tuning), kernel.cached(state)

    return fingerprint_of(transition, target, np.zeros(2, np.uint32), np.zeros(target.size))
