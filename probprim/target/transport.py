"""The views of a density in which its conditionally Gaussian latents are standard normal.

Given the other latents, those have about a Gaussian conditional with mean m and precision R'R. The
coordinates of `Transported` are z = R(u - m), in the places of the latents u. That is non-centred
where the data are weak and centred where they are strong, and it is a bijection whatever R and m
are (Osmundsen, Kleppe and Liesenfeld 2021). If the conditional is exactly that Gaussian, z is
independent of the rest, and `Collapsed` leaves it out.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._util import forms
from .._util.errors import usage_error
from ..core.site import Named
from ..core.staging import compiled
from ..core.trace import Trace
from ..gaussian import exchanges, refinement, sitewise, stand_in
from ..gaussian.blocks import take
from ..gaussian.elimination import factor, rounded_away
from ..gaussian.sitewise import Likelihood
from ..gaussian.stand_in import StandIn
from ..jaxpr.layout import PyTree
from ..optimize.hoisting import hoist
from .forms import Form, form_of
from .model import (
    ModelDensity,
    Part,
    consecutive,
    hashed,
    log_terms,
    score_despite_nan,
    vector_type,
)
from .redraw import Power, weighted
from .views import Tempered, View

# The places of the model's own point and of the log determinant in the result of `_everything`.
_POINT, _LOG_DET = 2, 3
# The power to which roughness is raised, against cost, when the caller names no form. Such a target
# may be for a Gaussian approximation, whose error grows with the roughness and cannot be made up
# for by more gradients. The value is a judgement: less favours cheap, rough forms, and more favours
# dear ones.
_EMPHASIS_ON_ROUNDNESS = 2


class Reparameterization(NamedTuple):
    """A record of what a target has transported.

    Attributes:
        latents: The names of the transported latents.
        structure: How those latents are tied, in words.
        needs_anchors: Whether some terms of their density are approximated.
        is_refined: Whether the transport factors twice, to keep the digits of latents far from 0.
        form: How much of the likelihood's curvature the transport keeps.
        cost: The arithmetic operations in the transported density, roughly.
        plain_cost: The operations in the model's own density.
        has_exchanges: Whether `Target.exchange` can move a point.
    """

    latents: tuple[str, ...]
    structure: str
    needs_anchors: bool
    is_refined: bool
    form: str
    cost: int
    plain_cost: int
    has_exchanges: bool


class _StandIns(NamedTuple):
    """The stand-ins of a form's plan and of its sitewise latents. Either may be None."""

    planned: StandIn | None
    sitewise: StandIn | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transported(View):
    """A density over the coordinates z that the module's docstring defines."""

    inner: ModelDensity
    _form: Form = dataclasses.field(metadata={"static": True})
    _stand_ins: _StandIns
    _power: Power  # The likelihood's power, in the density and in the transport alike.
    _is_refined: bool = dataclasses.field(metadata={"static": True})
    _precomputed: jax.tree_util.Partial | None = None
    _columns: jax.Array | None = None  # The design of the sparse coefficients, once precomputed.

    @property
    def reparameterization(self) -> Reparameterization:
        form = self._form
        latents = tuple(x for x in self.slices if x in (*form.planned, *form.sitewise))
        needs_anchors = form.has_sitewise_stand_in or bool(form.plan and form.plan.predictors)
        rest = form.cost, form.plain_cost, form.sparse is not None
        return Reparameterization(
            latents, form.text(), needs_anchors, self._is_refined, form.name, *rest
        )

    def anchored(self, anchors: jax.Array) -> "Transported":
        """Returns the view with its stand-ins fitted at `anchors`, rows of the model's own `x`."""
        fitted = _fit(self, anchors) if self.reparameterization.needs_anchors else self._stand_ins
        return dataclasses.replace(self, _stand_ins=fitted, _precomputed=None)

    def transport(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the model's own `x` for `z`, and the log determinant of that map."""
        if self._precomputed is None:
            return _transport(self, z)
        return tuple(self._precomputed(z, (_POINT, _LOG_DET)))

    def inner_point(self, x: jax.Array) -> jax.Array:
        return self.transport(x)[0]

    def trace(self, x: jax.Array) -> Trace:
        return self.untransported.trace(self.inner_point(x))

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
        everything = functools.partial(_everything, self)
        hoisted = hoist(everything, vector_type(self.size), self.inner.shortcuts(sufficient))
        return dataclasses.replace(self, _precomputed=hoisted, _columns=self._design())

    def exchange(self, key: jax.Array, z: jax.Array) -> jax.Array:
        """Takes a Metropolis-Hastings step that moves sparse coefficients between columns."""
        plan, sparse, density = self._form.plan, self._form.sparse, self.untransported
        if plan is None or sparse is None:
            return z
        columns = self._design() if self._columns is None else self._columns
        x, (key, last_key) = self.inner_point(z), jax.random.split(key)
        arguments = (plan, sparse, columns, self.inner.program.data, self.inner.split(x))
        coordinates, counted = exchanges.proposal(key, *arguments)
        new = self.inner.join(coordinates, x)
        log_ratio = density.score(new, Part.DENSITY) - density.score(x, Part.DENSITY) - counted
        return jnp.where(jnp.log(jax.random.uniform(last_key)) < log_ratio, self.locate(new), z)

    def _design(self) -> Any:
        """Returns the columns of the sparse coefficients' design, or None if there are none."""
        plan, sparse = self._form.plan, self._form.sparse
        if plan is None or sparse is None:
            return None
        given = plan.system.given(self.inner.program.data, self.inner.split(jnp.zeros(self.size)))
        return exchanges.columns_of(plan, sparse, given)

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        point = None if fill is None else self.inner_point(fill)
        return self.locate(self.inner.unconstrain(values, point))

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        return self.locate(self.inner.sample_prior(key, self.inner_point(fill)))

    def redraw(self, *_: object) -> NoReturn:
        raise usage_error(f"{self!r} cannot redraw a latent.", "Redraw on the model's own target.")

    @property
    def untransported(self) -> ModelDensity | Tempered:
        return self.inner if self._power is None else Tempered(self.inner, self._power, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Collapsed(View):
    """The marginal density of the latents that `inner` does not transport.

    The transported latents are drawn from their conditional, with noise hashed from the point.
    """

    inner: Transported  # type: ignore[assignment]

    @property
    def reparameterization(self) -> Reparameterization:
        return self.inner.reparameterization

    @property
    def untransported(self) -> ModelDensity:
        return self.root

    @property
    def slices(self) -> dict[str, slice]:
        slices, gone = self.inner.slices.items(), self.reparameterization.latents
        return consecutive((name, x.stop - x.start) for name, x in slices if name not in gone)

    @property
    def size(self) -> int:
        return int(self._is_kept.sum())

    @property
    def _is_kept(self) -> np.ndarray:
        """A flag for each of the inner coordinates, true unless it is integrated out."""
        flags, slices = np.ones(self.inner.size, bool), self.inner.slices
        for name in self.reparameterization.latents:
            flags[slices[name]] = False
        return flags

    def anchored(self, anchors: jax.Array) -> Self:
        return self

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        if part is not Part.DENSITY:
            raise usage_error(
                "a collapsed target has no prior or likelihood of its own.",
                "Use its log_density, or another form.",
            )
        noise = jnp.zeros(self.inner.size - self.size)
        return self.inner.score(self._with(x, noise), part) - _log_normal(noise)

    def inner_point(self, x: jax.Array) -> jax.Array:
        return self._with(x, self._noise(x))

    def transport(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the model's own `x` for `z`, and what this log density adds to the model's.

        The second result plays the part of a bijection's log determinant.
        """
        noise = self._noise(z)
        x, log_det = self.inner.transport(self._with(z, noise))
        return x, log_det - _log_normal(noise)

    def locate(self, x: jax.Array) -> jax.Array:
        return take(x, np.flatnonzero(self._is_kept))

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        point = None if fill is None else self._with(fill, jnp.zeros(self.inner.size - self.size))
        return self.locate(self.root.unconstrain(values, point))

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        point = self._with(fill, jnp.zeros(self.inner.size - self.size))
        return self.locate(self.root.sample_prior(key, point))

    def redraw(self, *args: object) -> NoReturn:
        self.inner.redraw(*args)

    def _noise(self, x: jax.Array) -> jax.Array:
        return jax.random.normal(hashed(x), (self.inner.size - self.size,))

    def _with(self, x: jax.Array, noise: jax.Array) -> jax.Array:
        """Returns the inner point that has `x` in the kept coordinates and `noise` in the rest."""
        order = np.argsort(np.argsort(~self._is_kept, stable=True))
        return take(jnp.concatenate([x, noise]), order)


def _log_normal(z: jax.Array) -> jax.Array:
    return -0.5 * ((z**2).sum() + len(z) * math.log(2 * math.pi))


def transported(
    density: ModelDensity | Tempered,
    form: str | None,
    refine: bool | None,
    among: tuple[str, ...] | None,
) -> Transported | Collapsed | None:
    """Returns the view of `density` in the named form, or None if the model lacks that form.

    If `form` is None, the form that suits a Gaussian approximation is chosen.
    """
    if form is None:
        make = functools.partial(transported, density, refine=refine, among=among)
        return forms.presumed(make, forms.BIJECTIVE, _EMPHASIS_ON_ROUNDNESS)
    power = None
    if isinstance(density, Tempered):
        if density.reference is not None or not isinstance(density.inner, ModelDensity):
            return None
        power, density = density.power, density.inner
    if (chosen := form_of(density, form, among)) is None:
        return None
    plan = chosen.plan
    if refine is None and plan:
        refine = refinement.is_far_from_zero(plan.system, density.program.data)
    blanks = _StandIns(
        stand_in.empty(plan.system.size, [x.size for x in plan.predictors]) if plan else None,
        stand_in.empty(density.size, [density.size]) if chosen.has_sitewise_stand_in else None,
    )
    view = Transported(density, chosen, blanks, power, bool(refine and plan))
    if form != "collapsed":
        return view
    return Collapsed(view) if power is None else None


@compiled
def _transport(view: Transported, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `(x, log_det)` for `z`. The sitewise latents move first, and then the plan's."""
    coordinates, log_det = view.inner.split(z), jnp.zeros(())
    if view._form.sitewise:
        moved, log_det = sitewise.moved(view.inner.program, coordinates, _likelihoods(view), False)
        coordinates |= moved
    if view._form.plan:
        moved, more = _by_plan(view, coordinates)
        coordinates, log_det = coordinates | moved, log_det + more
    return view.inner.join(coordinates, z), log_det


def _by_plan(view: Transported, coordinates: Named) -> tuple[Named, jax.Array]:
    """Returns the model's own coordinates of the plan's latents, and the log determinant.

    In `coordinates`, the plan's latents still hold z, and all others are already the model's own.
    The conditional precision is factored as R'R, and the variables are `v = m + R⁻¹z`. A tied form
    first corrects z along the directions that its diagonal stand-in misses. A refined view factors
    again around a first solution, and solves for the distance from that centre.
    """
    plan, fitted = view._form.plan, view._stand_ins.planned
    assert plan is not None and fitted is not None
    system, stages = plan.system, plan.ordering.stages
    given = system.given(view.inner.program.data, coordinates)
    rows, log_det = plan.rows(given, fitted, view._power), jnp.zeros(())
    z = system.with_states([x.ravel() for name in system.names for x in coordinates[name]])
    white, triangle = z, factor(stages, rows)
    if ties := plan.ties(given, fitted, view._power, triangle):
        white, log_det = ties.forwards(z), ties.log_det()
    if view._is_refined:
        centre = jax.lax.stop_gradient(triangle.solve(white))
        triangle = factor(stages, rows, centre)
    v = triangle.solve(white)
    # Without the terms that rounding loses, the depths of a funnel would be a false peak.
    log_det += rounded_away(z, v, triangle.diagonal(len(v))) - triangle.log_det()
    if view._is_refined:
        priors = [pair for pair in zip(plan.equations, rows) if pair[0] in plan.gaussian_priors]
        log_det += refinement.lost_in_rounding(system, given, priors, centre, v)
        v += centre
    latents, more, is_regular = system.to_latents(given, v)
    if view._form.name == "collapsed":  # An integral, unlike a bijection, needs the true factor.
        more = jnp.where(is_regular & triangle.fits, more, jnp.nan)
    return latents, log_det + more


def _likelihoods(view: Transported) -> dict[str, list]:
    """Returns the stand-in for each array of the latents that are moved site by site."""
    names, fitted = view._form.sitewise, view._stand_ins.sitewise
    if fitted is None:
        return {name: [None] * len(dict(view.inner.shapes)[name]) for name in names}
    (slope,), (curvature,), power = fitted.slopes, fitted.curvatures, view._power
    both = [slope + curvature * fitted.centre, curvature]
    slopes, curvatures = (view.inner.split(x if power is None else power * x) for x in both)
    return {name: list(map(Likelihood, slopes[name], curvatures[name])) for name in names}


def _everything(view: Transported, z: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the log prior, the log likelihood, `x` and the log determinant at `z`."""
    x, log_det = _transport(view, z)
    prior, likelihood = log_terms(view.inner, x)
    likelihood = likelihood if view._power is None else weighted(view._power, likelihood)
    return prior + log_det, likelihood, x, log_det


@compiled
def _locate(view: Transported, x: jax.Array) -> jax.Array:
    """Returns the `z` that `_transport` takes to `x`."""
    coordinates, program = view.inner.split(x), view.inner.program
    plan, fitted = view._form.plan, view._stand_ins.planned
    if plan and fitted:
        given = plan.system.given(program.data, coordinates)
        triangle = factor(plan.ordering.stages, plan.rows(given, fitted, view._power))
        z = triangle.whiten(plan.system.to_variables(program.data, coordinates))
        if ties := plan.ties(given, fitted, view._power, triangle):
            z = ties.backwards(z)
        pieces = iter(jax.lax.split(z, [x.size for x in plan.system.variables]))
        coordinates |= {
            name: [next(pieces).reshape(x.shape) for x in coordinates[name]]
            for name in plan.system.names
        }
    if view._form.sitewise:
        coordinates |= sitewise.moved(program, coordinates, _likelihoods(view), True)[0]
    return view.inner.join(coordinates, x)


@compiled
def _fit(view: Transported, anchors: jax.Array) -> _StandIns:
    """Fits the Gaussian stand-ins for the likelihood at the rows of `anchors`."""
    density, plan, (planned, by_site) = view.inner, view._form.plan, view._stand_ins

    def of_plan(x: jax.Array) -> stand_in.Probe:
        assert plan is not None
        coordinates, system = density.split(x), plan.system
        given = system.given(density.program.data, coordinates)
        v = system.to_variables(density.program.data, coordinates)
        return stand_in.probe(system, plan.predictors, plan.totals, given, v)

    def of_sites(x: jax.Array) -> stand_in.Probe:
        is_moved: Any = np.zeros(density.size, bool)
        for name in view._form.sitewise:
            is_moved[density.slices[name]] = True
        return stand_in.Probe(
            x, [x], lambda new: density.score(jnp.where(is_moved, new[0], x), Part.LIKELIHOOD)
        )

    return _StandIns(
        stand_in.fit(of_plan, anchors, planned) if planned and planned.slopes else planned,
        by_site and stand_in.fit(of_sites, anchors, by_site),
    )
