"""What a `Fit` holds: an approximation with its model, or, from a file, its parameters alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import jax

import probprim as pp
from probprim._util.errors import usage_error

from ..runtime import executors, machine
from ..runtime.arrays import read, take
from ..storage.identity import Digests, digests_of, terms_of


class Draws(NamedTuple):
    """The values of the latents and deterministic sites by name, and whether each is active."""

    samples: dict[str, Any]
    active: dict[str, jax.Array]

    @staticmethod
    def of(run: pp.Trace) -> "Draws":
        samples = run.values | run.deterministic
        return Draws(samples, {name: run.active[name] for name in samples})


class Fitted(Protocol):
    """An approximation together with its model: a pytree."""

    @property
    def params(self) -> Any: ...

    @property
    def model_params(self) -> Any: ...

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def is_custom(self) -> bool:
        """Whether the guide is the user's own, so that its parameters do not define it.

        It then has a `probe(values)`: a number by which a file tells that guide from others.
        """

    def sample(self, key: jax.Array, count: int) -> Draws: ...

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        """Returns log p - log q, for the draws that `sample` makes from the same key."""

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array: ...

    @property
    def transport(self) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Detached:
    """A fit's parameters without its model.

    `probe` has a draw and the densities there, and `digests` identify the data. Together they tell
    whether a model that is given later is the one that was fitted.
    """

    params: Any
    model_params: Any
    probe: dict[str, Any] | None
    names: tuple[str, ...] = field(metadata={"static": True})
    digests: Digests = field(metadata={"static": True})
    is_custom: bool = field(metadata={"static": True})

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise usage_error(
            "this fit was loaded without its model, so it has only parameters and diagnostics.",
            "Load it with like=functools.partial(model, *args), or with a Fit of the same model.",
        )

    sample = log_weights = log_prob = transport = _refuse


def detached(fitted: Fitted, model: Callable, is_one_fit: bool) -> Detached:
    """Returns what a file holds of a fit. Several fits that `vmap` made get no probe."""
    if isinstance(fitted, Detached):
        return fitted
    probe = None
    if is_one_fit:
        drawn = fitted.sample(jax.random.key(0), 1).samples
        values = take(read(latents_of(model, drawn)), 0)
        probe = {"values": values} | densities_at(fitted, model, values)
    identity = (probe, tuple(fitted.names), digests_of(model), fitted.is_custom)
    return Detached(fitted.params, fitted.model_params, *identity)


def latents_of(model: Callable, draws: dict[str, Any]) -> dict[str, Any]:
    """Returns the draws without the deterministic values."""
    sites = pp.graph(model)().sites
    return {name: x for name, x in draws.items() if sites[name].kind == "sample"}


def densities_at(fitted: Fitted, model: Callable, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's log density and terms at `values`, and a custom guide's `probe`."""
    with machine.settings():
        of_guide = {"log_prob": fitted.probe(values)} if fitted.is_custom else {}  # type: ignore[attr-defined]
    return read(of_model_at(model, values) | of_guide)


def of_model_at(model: Callable, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's log density at `values`, whole and in single terms."""
    with machine.settings():
        return executors.current(vectorised=True).call(_of_model, (), model, values)


def _of_model(model: Callable, values: dict[str, Any]) -> dict[str, Any]:
    run = pp.trace(pp.substitute(model, values))(jax.random.key(0))
    return {"log_density": run.log_density, "terms": terms_of(run)}
