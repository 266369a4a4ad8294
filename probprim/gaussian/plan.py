"""`Plan`: which latents of a model to transport, by which rows, and in which order."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from numpyro import distributions as dist

from .._util import compat
from .._util.cache import cached, lookup
from ..core.staging import Code, Program
from ..optimize.expressions import Step, Value, upstream
from . import choice, families, stand_in
from .dependence import NONLINEAR, OTHER
from .elimination import Rows
from .ordering import Ordering, order
from .sites import SiteGraph, classes_of, site_graph
from .stand_in import StandIn
from .system import Equation, System, system_of

_EXACT = {*families.GAUSSIAN, dist.LogNormal}
_MOST_NUMBERS, _MOST_SERIAL = 2**24, 64
# In arithmetic operations. A factorisation may cost a fixed amount, an amount for each variable, or
# so many times the density.
_CHEAP, _AFFORDABLE, _AFFORDABLE_EACH, _TIMES_THE_DENSITY = 200_000, 1_500_000, 4000, 50
_SLIGHT = 25_000
# What a sampler's step costs besides the density.
_PER_VARIABLE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The rows are those of the `equations`, and of a stand-in for the log densities `totals`.

    With `is_diagonal`, the stand-in ties no two variables together. The `gaussian_priors` are those
    equations of the latents whose squares are the very exponents of their densities.
    """

    system: System
    equations: list[Equation]
    predictors: list[Value]
    totals: list[Value]
    is_diagonal: bool
    gaussian_priors: list[Equation]
    ordering: Ordering = dataclasses.field(default=Ordering((), 0))

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.system, self.is_diagonal, self.ordering.fingerprint()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    @property
    def values(self) -> list[Value]:
        """What each set of rows is read from."""
        others = self.system.variables if self.is_diagonal else self.predictors
        return [*(one.difference for one in self.equations), *others]

    @functools.cached_property
    def is_doubtful(self) -> bool:
        """Whether it costs much more than the density, and is of use only if there is a funnel.

        Exact rows add nothing to the density's cost, since sufficient statistics replace them.
        """
        density = _PER_VARIABLE * self.system.size + _cost_of(self.totals)
        is_expensive = self.ordering.cost > max(_SLIGHT, 3 * density)
        return is_expensive and choice.without_fields(self.system) == self.system.names

    def rows(self, given: dict[Value, Any], fitted: StandIn, power: Any) -> list[Rows]:
        """Returns the rows of the equations, and then those of the stand-in.

        `power`, unless it is None, weighs all the rows but those of the latents' own priors.
        """
        rows = self.system.rows(given, self.equations)
        rows += stand_in.rows(self.system, given, self.predictors, fitted, self.is_diagonal)
        if power is not None:
            own = {i for i, one in enumerate(self.equations) if one in self.system.priors}
            weighed = [one._replace(scale=one.scale * power**0.5) for one in rows]
            rows = [rows[i] if i in own else one for i, one in enumerate(weighed)]
        return rows

    def ordered(self, data: list | None) -> "Plan | None":
        """For these data, or else for any."""
        if (patterns := self.system.patterns(self.values, data)) is None:
            return None
        first = len(self.equations)
        patterns[first:] = [one._replace(is_fixed=True) for one in patterns[first:]]
        shapes = [one.shape for one in self.system.variables]
        return dataclasses.replace(self, ordering=order(shapes, patterns, data is not None))


def plan_for(program: Program, shapes: tuple) -> Plan | None:
    """None if no transport is worth its cost. `shapes` are those of each latent's coordinates."""
    key = (program.code, program.data_types, shapes)
    if not (names := _candidates(program.code)):
        return None
    for is_diagonal in (False, True):
        if is_diagonal:  # A large array with a flat prior has its ties in a factor.
            names = choice.without_flat_fields(program.code, names)
        if (plan := _for_any_data(*key, names, is_diagonal)) is None:
            return None
        if not is_diagonal and choice.is_bilinear(plan.system, plan.predictors, plan.totals):
            continue
        if plan.ordering.cost > _CHEAP and (digest := _digest(program.data)):
            known = lookup((plan, digest), functools.partial(plan.ordered, program.data))
            plan = known if known and 2 * known.ordering.cost < plan.ordering.cost else plan
        linear = _AFFORDABLE_EACH * plan.system.size
        if plan.ordering.cost <= max(
            _AFFORDABLE, linear, _TIMES_THE_DENSITY * _site_graph(*key)[1]
        ):
            return plan
    # It is the priors that cost too much. Those of the other latents may not.
    assert plan is not None
    plain = choice.without_fields(plan.system)
    plan = _for_any_data(*key, plain, True) if plain != plan.system.names else None
    return (
        plan if plan and plan.ordering.cost <= _TIMES_THE_DENSITY * _site_graph(*key)[1] else None
    )


@cached
def _candidates(code: Code) -> tuple[str, ...]:
    return tuple(choice.candidates(code))


def _digest(data: list) -> bytes | None:
    """A hash of the integer data, which may be indices. None if any data are traced or remote."""
    if not all(map(compat.is_readable, data)):
        return None
    whole = (np.asarray(x).tobytes() for x in data if getattr(x.dtype, "kind", "") in ("i", "u"))
    return hashlib.blake2b(b"".join(whole)).digest()


@cached
def _site_graph(code: Code, data_types: tuple, shapes: tuple) -> tuple[SiteGraph, int]:
    """Returns the graph of the sites, and a rough count of the operations in their density."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    types = {name: [jax.ShapeDtypeStruct(x, dtype) for x in some] for name, some in shapes}
    sites = site_graph(code, data_types, types, in_coordinates=True)
    return sites, _cost_of(list(sites.log_probs.values()))


def _cost_of(results: list[Value]) -> int:
    return sum(map(_cost, upstream(results, lambda _: False)[0]))


def _cost(step: Step) -> int:
    size = max((x.size for x in (*step.operands, *step.results)), default=0)
    is_cubic = step.eqn.primitive.name in ("cholesky", "lu")
    return size * step.operands[0].shape[-1] // 3 if is_cubic else size


@cached
def _for_any_data(
    code: Code, data_types: tuple, shapes: tuple, names: tuple[str, ...], is_diagonal: bool
) -> Plan | None:
    sites, has_windows = _site_graph(code, data_types, shapes)[0], True
    while chosen := choice.jointly_gaussian(sites, list(names)):
        system = system_of(sites, chosen, centres=True, has_windows=has_windows)
        plan = _unordered(code, system, is_diagonal)
        read = [*(one.difference for one in plan.equations), *plan.predictors]
        unfit = system.too_wide(read, _MOST_NUMBERS, _MOST_SERIAL)
        unfit += [x for x in read if NONLINEAR in system.marks[x]]
        names = choice.without(system, unfit) if unfit else tuple(choice.worth_it(system, read))
        if names == system.names:
            if ordered := plan.ordered(None):
                return ordered
            if not has_windows:
                break
            has_windows = False
    return None


def _unordered(code: Code, system: System, is_diagonal: bool) -> Plan:
    marks, sites = system.marks, code.sites

    def is_exact(name: str) -> bool:
        """Rows that the other latents change are factored for each gradient, so must be few."""
        differences = [one.difference for one in system.equations.get(name, ())]
        is_gaussian = bool(differences) and classes_of(sites[name]) <= _EXACT
        is_cheap = all(OTHER not in marks[x] or x.size <= 4 * system.size for x in differences)
        is_affine = all(NONLINEAR not in marks[x] for x in differences)
        return is_gaussian and is_cheap and is_affine and not is_diagonal

    exact = [name for name in system.log_probs if name in system.names or is_exact(name)]
    equations = [x for name in exact for x in system.equations[name] if marks.variables(x[0])]
    totals = [x for name, x in system.log_probs.items() if name not in exact and marks.variables(x)]
    gaussian = [name for name in system.names if classes_of(sites[name]) <= _EXACT]
    priors = [x for name in gaussian for x in system.equations[name]]
    predictors = stand_in.find_predictors(system, totals)
    return Plan(system, equations, predictors, totals, is_diagonal, priors)
