"""The views of a density: tempered, conditional and warped.

A view has the members of a `ModelDensity`, and each is true of the view or refuses.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._util.errors import ModelError, listed, usage_error
from .._util.fingerprint import Closure, closure
from ..core.site import Named
from ..core.staging import restage
from ..core.trace import Trace, sum_tallies, tally
from ..core.walker import Frozen, remake, thawed
from ..data.arrays import as_array
from ..jaxpr.layout import PyTree
from .model import ModelDensity, Part, consecutive, vector_type
from .redraw import Power, weighted


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class View:
    """The base of the views, whose members pass each call on to the `inner` density.

    Each view adds `score`, `unconstrain`, `sample_prior` and `redraw`.
    """

    inner: "Density"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"

    @property
    def root(self) -> ModelDensity:
        """The density under all the views."""
        return self.inner.root

    @property
    def model(self) -> Frozen:
        raise usage_error(
            f"{self!r} is a view, so no model has its density.",
            "Take .model, or run sgld or sghmc, on the target that pp.unconstrain returned.",
        )

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def slices(self) -> dict[str, slice]:
        return self.inner.slices

    @property
    def discrete(self) -> list[str]:
        return self.inner.discrete

    def inner_point(self, x: jax.Array) -> jax.Array:
        """Returns the point of the inner density that `x` stands for."""
        return x

    def constrain(self, x: jax.Array) -> Named:
        return self.inner.constrain(self.inner_point(x))

    def trace(self, x: jax.Array) -> Trace:
        return self.inner.trace(self.inner_point(x))

    def precompute(self, sufficient: bool) -> Self:
        return dataclasses.replace(self, inner=self.inner.precompute(sufficient))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tempered(View):
    """A density with its likelihood raised to `power`, or the geometric path from `reference`."""

    power: jax.Array
    reference: Closure | None

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        inner, power, reference = self.inner, self.power, self.reference
        if part is Part.PRIOR:
            return inner.score(x, part) if reference is None else reference(x)
        point = _held_if(power == 0, x)
        if reference is None:
            likelihood = weighted(power, inner.score(point, Part.LIKELIHOOD))
            return likelihood + inner.score(x, Part.PRIOR) if part is Part.DENSITY else likelihood
        end = inner.score(point, Part.DENSITY)
        if part is Part.LIKELIHOOD:
            return weighted(power, jnp.where(end == -jnp.inf, end, end - reference(point)))
        # In this form the reference leaves no rounding error, and no NaN, at a power of 1.
        return weighted(1 - power, reference(_held_if(power == 1, x))) + weighted(power, end)

    def trace(self, x: jax.Array) -> Trace:
        self._require_no_reference("trace")
        run = self.inner.trace(x)
        log_probs = {
            name: term if name in run.values else weighted(self.power, term)
            for name, term in run.log_probs.items()
        }
        log_density = sum_tallies(map(tally, log_probs.values()))
        return dataclasses.replace(run, log_probs=log_probs, _log_density=log_density)

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        return self.inner.unconstrain(values, fill)

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        self._require_no_reference("sample_prior")
        return self.inner.sample_prior(key, fill)

    def redraw(
        self, key: jax.Array, x: jax.Array, names: Sequence[str], step: ArrayLike, power: Power
    ) -> jax.Array:
        self._require_no_reference("redraw")
        power = self.power if power is None else power * self.power
        return self.inner.redraw(key, x, names, step, power)

    def _require_no_reference(self, member: str) -> None:
        if self.reference is not None:
            raise usage_error(
                f"a target tempered from a reference has no {member}: the reference has no sites.",
                "Use log_density or constrain, or temper without a reference.",
            )


def _held_if(flag: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`, with no gradient where `flag` is true.

    A weight of 0 alone would not remove a gradient that is NaN.
    """
    return jnp.where(flag, jax.lax.stop_gradient(x), x)


def temper(inner: "Density", power: ArrayLike, reference: Callable | None) -> Tempered:
    """Checks the arguments of `Target.temper`, and returns its view."""
    array = as_array(power, "power")
    is_known = not isinstance(array, jax.core.Tracer)
    if array.shape or (is_known and not 0 <= np.asarray(array) < np.inf):
        raise usage_error(
            f"power is {power!r:.80}.", "Give one number, 0 or more. For several, use jax.vmap."
        )

    def log_reference(x: jax.Array) -> jax.Array:
        value: Any = reference(x) if callable(reference) else None
        is_numeric = isinstance(value, jax.Array | np.ndarray | np.number | float | int)
        if not is_numeric or np.ndim(value):
            raise usage_error(
                f"the reference {reference!r:.80} does not return one number.",
                "Give a function from x to its log density, summed over the coordinates.",
            )
        return jnp.asarray(value, x.dtype)

    traced = None if reference is None else closure(log_reference, vector_type(inner.size))
    return Tempered(inner, jnp.asarray(array, jnp.result_type(float)), traced)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conditional(View):
    """A density over some free latents, with the other coordinates held as in `_x`."""

    _x: jax.Array
    # In program order: each free latent, and its start and stop in the inner density's coordinates.
    _free: tuple[tuple[str, int, int], ...] = dataclasses.field(metadata={"static": True})
    # The density of the free latents' Markov blanket, and the prior and likelihood of the rest.
    _blanket: ModelDensity | None = None
    _rest: tuple[ArrayLike, ArrayLike] = (0.0, 0.0)

    def __repr__(self) -> str:
        return f"Conditional(size={self.size}, latents={list(self.slices)})"

    @property
    def size(self) -> int:
        return sum(stop - start for _, start, stop in self._free)

    @property
    def slices(self) -> dict[str, slice]:
        return consecutive((name, stop - start) for name, start, stop in self._free if name)

    @property
    def discrete(self) -> list[str]:
        free = self.slices
        return [name for name in self.inner.discrete if name in free]

    @property
    def model(self) -> Frozen:
        """The inner density's model, with the held latents observed."""
        whole, values = thawed(self.inner.model), self.inner.constrain(self._x)
        held = {name: values[name] for name in self.inner.slices if name not in self.slices}
        program = restage(lambda: remake(whole, held, lambda site, value: site.emit(obs=value)))
        return Frozen(program, program.facts)

    @property
    def _places(self) -> np.ndarray:
        """The indices of the free coordinates in the inner density's vector."""
        return np.concatenate([np.arange(start, stop) for _, start, stop in self._free])

    def inner_point(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(self._x).at[self._places].set(x, unique_indices=True)

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        near = (self._blanket or self.inner).score(self.inner_point(x), part)
        return near + sum(self._rest[i] for i in part.value) if self._blanket else near

    def precompute(self, sufficient: bool) -> Self:
        if self._blanket is None:
            return dataclasses.replace(self, inner=self.inner.precompute(sufficient))
        return dataclasses.replace(self, _blanket=self._blanket.precompute(sufficient))

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        if not isinstance(values, Mapping) or (fill is None and self.slices.keys() - values.keys()):
            raise usage_error(
                f"unconstrain was given {values!r:.80}.",
                f"Give a dict with a value for each of {listed(self.slices)}, or pass fill=.",
            )
        held = self.inner.slices.keys() - self.slices.keys()
        free = {name: value for name, value in values.items() if name not in held}
        point = self.inner_point(jnp.zeros(self.size) if fill is None else fill)
        return self.inner.unconstrain(free, point)[self._places]

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        raise usage_error(
            f"{self!r} has no sample_prior: the held latents may depend on the free ones.",
            "Draw from the prior of the whole target.",
        )

    def redraw(
        self, key: jax.Array, x: jax.Array, names: Sequence[str], step: ArrayLike, power: Power
    ) -> jax.Array:
        steps = jnp.ones(self.inner.size).at[self._places].set(step)
        return self.inner.redraw(key, self.inner_point(x), names, steps, power)[self._places]


def given(
    inner: "Density", x: jax.Array, names: Sequence[str], up_to_constant: bool
) -> Conditional:
    """Checks the arguments of `Target.given`, and returns its view."""
    latents = inner.slices
    parts = latents | {"": slice(max((at.stop for at in latents.values()), default=0), inner.size)}
    chosen = set(names) if isinstance(names, Collection) and not isinstance(names, str) else set()
    if not chosen or not chosen <= parts.keys():
        raise usage_error(
            f"names is {names!r:.80}.", f"Give a list of some of the latents: {listed(latents)}."
        )
    free = tuple((name, at.start, at.stop) for name, at in parts.items() if name in chosen)
    pair = inner.around(chosen - {""}) if isinstance(inner, ModelDensity) else None
    if pair is None:
        return Conditional(inner, x, free)
    blanket, others = pair
    if up_to_constant:
        return Conditional(inner, x, free, blanket)
    rest = others.score(x, Part.PRIOR), others.score(x, Part.LIKELIHOOD)
    return Conditional(inner, x, free, blanket, rest)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Warped(View):
    """A density over `z`, where `_bijection(z)` gives the inner point and the log determinant."""

    _bijection: Closure

    @property
    def slices(self) -> dict[str, slice]:
        self._refuse()

    def inner_point(self, x: jax.Array) -> jax.Array:
        return self._bijection(x)[0]

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        point, log_det = self._bijection(x)
        score = self.inner.score(point, part)
        return score if part is Part.LIKELIHOOD else score + log_det

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise usage_error(
            f"{self!r} can only map its coordinates to the latents: it has no inverse, and no part "
            "of them belongs to one latent.",
            "Use slices, unconstrain, sample_prior and given on the target before it is warped.",
        )

    unconstrain = sample_prior = redraw = _refuse


def warp(inner: "Density", fun: Callable) -> Warped:
    """Checks the argument of `Target.warp`, and returns its view."""
    if inner.discrete:
        raise ModelError(
            f"site {inner.discrete[0]!r} is discrete, so the target cannot be warped.",
            inner.root.program.sites[inner.discrete[0]].spec.source,
            'Sum it out with discrete="sum", or hold it with Target.given.',
        )

    def bijection(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        pair = fun(z) if callable(fun) else None
        if not isinstance(pair, tuple | list) or list(map(np.shape, pair)) != [z.shape, ()]:
            shapes = jax.tree.map(np.shape, pair)
            raise usage_error(
                f"warp was given {fun!r:.80}, whose results have shapes {shapes}.",
                f"Give a function that returns (x, log_det), with shapes {z.shape} and ().",
            )
        return jnp.asarray(pair[0], z.dtype), jnp.asarray(pair[1], z.dtype)

    return Warped(inner, closure(bijection, vector_type(inner.size)))


Density = ModelDensity | Tempered | Conditional | Warped
