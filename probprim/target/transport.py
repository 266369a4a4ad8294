"""The view of a density in which its conditionally Gaussian latents are standard normal.

Given the other latents, those have about a Gaussian conditional with mean m and precision R'R. The
view's coordinates are z = R(u - m), in the places of the latents u. That is non-centred where the
data are weak and centred where they are strong, and it is a bijection whatever R and m are
(Osmundsen, Kleppe and Liesenfeld 2021).
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp

from .._util.errors import usage_error
from ..core.staging import compiled
from ..core.trace import Trace
from ..gaussian import refinement, stand_in
from ..gaussian.elimination import factor
from ..gaussian.plan import Plan, plan_for
from ..gaussian.stand_in import StandIn
from ..jaxpr.layout import PyTree
from ..optimize.hoisting import hoist
from .model import ModelDensity, Part, log_terms, score_despite_nan, vector_type
from .redraw import Power, weighted
from .views import Tempered, View

# The places of the inner point and of the log determinant, after the log prior and likelihood.
_POINT, _LOG_DET = 2, 3


class Reparameterization(NamedTuple):
    """What a target has transported.

    Attributes:
        latents: Their names.
        structure: How they are tied, in words.
        needs_anchors: Whether some terms of their density are not Gaussian.
        is_doubtful: Whether it makes a gradient much slower, and pays only if there is a funnel.
        is_refined: Whether it factors twice, to keep the digits of latents that are far from zero.
    """

    latents: tuple[str, ...]
    structure: str
    needs_anchors: bool
    is_doubtful: bool
    is_refined: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transported(View):
    inner: ModelDensity
    _plan: Plan = dataclasses.field(metadata={"static": True})
    _stand_in: StandIn
    _power: Power  # Of the likelihood, in the density and in the transport alike.
    _is_refined: bool = dataclasses.field(metadata={"static": True})
    _precomputed: jax.tree_util.Partial | None = None

    @property
    def reparameterization(self) -> Reparameterization:
        plan = self._plan
        facts = (bool(plan.predictors), plan.is_doubtful, self._is_refined)
        return Reparameterization(plan.system.names, plan.ordering.text(), *facts)

    def anchored(self, anchors: jax.Array) -> "Transported":
        fitted = _fit(self, anchors) if self._plan.predictors else self._stand_in
        return Transported(self.inner, self._plan, fitted, self._power, self._is_refined)

    def transport(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self._precomputed is None:
            return _transport(self, z)
        return tuple(self._precomputed(z, (_POINT, _LOG_DET)))

    def inner_point(self, x: jax.Array) -> jax.Array:
        return self.transport(x)[0]

    def trace(self, x: jax.Array) -> Trace:
        inner = self.inner if self._power is None else Tempered(self.inner, self._power, None)
        return inner.trace(self.inner_point(x))

    def locate(self, x: jax.Array) -> jax.Array:
        return _locate(self, x)

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        if self.inner.may_mask_nan:
            inner = dataclasses.replace(self.inner, may_mask_nan=False)
            plain = dataclasses.replace(self, inner=inner)
            return score_despite_nan(plain, x, part)
        if self._precomputed is not None:
            return functools.reduce(operator.add, self._precomputed(x, part.value))
        terms = _everything(self, x)
        return functools.reduce(operator.add, (terms[i] for i in part.value))

    def precompute(self, sufficient: bool) -> Self:
        sufficient &= not self.inner.may_mask_nan
        everything = functools.partial(_everything, self)
        hoisted = hoist(everything, vector_type(self.size), sufficient=sufficient)
        return dataclasses.replace(self, _precomputed=hoisted)

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        point = None if fill is None else self.inner_point(fill)
        return self.locate(self.inner.unconstrain(values, point))

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        return self.locate(self.inner.sample_prior(key, self.inner_point(fill)))

    def redraw(self, *_: object) -> NoReturn:
        raise usage_error(f"{self!r} has no discrete latents.", "Redraw on the model's own target.")

    def _given(self, coordinates: dict[str, list]) -> dict[Any, jax.Array]:
        return self._plan.system.given(self.inner.program.data, coordinates)

    def _whole(self, coordinates: dict[str, list], v: jax.Array, x: jax.Array) -> jax.Array:
        """The vector that has `v` in the places of the transported latents."""
        own = [x for name in self._plan.system.names for x in coordinates[name]]
        pieces = iter(jax.lax.split(v, [x.size for x in own]))
        moved = {x: [next(pieces) for _ in coordinates[x]] for x in self._plan.system.names}
        return self.inner.join(coordinates | moved, x)


def transported(density: ModelDensity | Tempered, refine: bool | None = None) -> Transported | None:
    power = None
    if isinstance(density, Tempered):
        if density.reference is not None or not isinstance(density.inner, ModelDensity):
            return None
        power, density = density.power, density.inner
    if density.discrete or density.needs_forward_mode:
        return None
    if (plan := plan_for(density.program, density.shapes)) is None:
        return None
    if refine is None:
        refine = refinement.is_far_from_zero(plan.system, density.program.data)
    blank = stand_in.empty(plan.system, plan.predictors)
    return Transported(density, plan, blank, power, bool(refine))


@compiled
def _transport(view: Transported, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    plan, system, coordinates = view._plan, view._plan.system, view.inner.split(z)
    given = view._given(coordinates)
    rows, stages = plan.rows(given, view._stand_in, view._power), plan.ordering.stages
    white = jnp.concatenate([x.ravel() for name in system.names for x in coordinates[name]])
    if view._is_refined:
        centre, triangle = refinement.refined(stages, rows, white)
    else:
        triangle = factor(stages, rows)
    v = triangle.solve(white)
    # Without the terms that rounding loses, the depths of a funnel would be a false peak.
    lost = triangle.rounded_away(white, v)
    if view._is_refined:
        priors = [pair for pair in zip(plan.equations, rows) if pair[0] in plan.gaussian_priors]
        lost += refinement.lost_in_rounding(system, given, priors, centre, v)
        v += centre
    latents, log_det, _ = system.to_latents(given, v)
    return view.inner.join(coordinates | latents, z), log_det + lost - triangle.log_det()


def _everything(view: Transported, z: jax.Array) -> tuple[jax.Array, ...]:
    x, log_det = _transport(view, z)
    prior, likelihood = log_terms(view.inner, x)
    likelihood = likelihood if view._power is None else weighted(view._power, likelihood)
    return prior + log_det, likelihood, x, log_det


@compiled
def _locate(view: Transported, x: jax.Array) -> jax.Array:
    coordinates = view.inner.split(x)
    v = view._plan.system.to_variables(view.inner.program.data, coordinates)
    rows = view._plan.rows(view._given(coordinates), view._stand_in, view._power)
    white = factor(view._plan.ordering.stages, rows).whiten(v)
    return view._whole(coordinates, white, x)


@compiled
def _fit(view: Transported, anchors: jax.Array) -> StandIn:
    plan = view._plan

    def locate(x: jax.Array) -> tuple[dict, jax.Array]:
        coordinates = view.inner.split(x)
        v = plan.system.to_variables(view.inner.program.data, coordinates)
        return view._given(coordinates), v

    return stand_in.fit(plan.system, plan.predictors, plan.totals, locate, anchors)
