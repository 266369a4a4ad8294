"""Plans a transport: which latents of a model it moves, by which rows, and in which order.

Sites that are Gaussian in the variables give exact rows, and a stand-in gives rows for the rest. In
the form "full" the stand-in has a row for each entry of a predictor. In "diagonal" it has one for
each variable and covers the whole likelihood, and "tied" corrects that diagonal in a few
directions. A plan is first made to suit any data, so that new data need no compiling.
"""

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
from ..flat.expressions import Value
from . import choice, families, stand_in, ties
from .blocks import SparseRows
from .centring import Carries
from .dependence import NONLINEAR, OTHER
from .elimination import Factor
from .ordering import IMPOSSIBLE, Ordering, order
from .sites import SiteGraph, classes_of, site_graph
from .stand_in import StandIn
from .system import LinearResidual, System, system_of

# The distributions whose residuals give their exact density, in a target's coordinates.
_EXACT = {*families.GAUSSIAN, dist.LogNormal}
# The most numbers in the terms of one value, and the most terms that a running sum may write out in
# one entry. Both are round choices. Higher limits cost memory and time in each factorisation, and
# lower ones leave more latents untransported.
_MOST_NUMBERS, _MOST_SERIAL = 2**24, 64
# An order of elimination that holds for any data spares compiling for new ones. Only an order that
# takes more operations than this is weighed against one for the data at hand. The value is a
# judgement: a lower one compiles more often, and a higher one keeps dearer orders.
_CHEAP = 200_000


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A system's rows, and their order of elimination.

    The rows are those of the `equations`, and of a stand-in for the log densities `totals`.

    Attributes:
        is_diagonal: Whether the stand-in's rows tie no two variables together.
        gaussian_priors: The equations of the latents whose squares are the very exponents of their
            densities.
        directions: The directions along which a diagonal stand-in is corrected. See `ties.py`.
    """

    system: System
    equations: list[LinearResidual]
    predictors: list[Value]
    totals: list[Value]
    is_diagonal: bool
    gaussian_priors: list[LinearResidual]
    ordering: Ordering = dataclasses.field(default=Ordering((), 0))
    directions: np.ndarray | None = None

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.system, self.is_diagonal, self.directions is None, self.ordering.fingerprint()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    @property
    def values(self) -> list[Value]:
        """The affine value that each set of rows is read from."""
        others = self.system.variables if self.is_diagonal else self.predictors
        return [*(one.difference for one in self.equations), *others]

    @property
    def cost(self) -> int:
        """The operations that the transport adds to the density."""
        return self.ordering.cost + (0 if self.directions is None else ties.cost(self.directions))

    def text(self) -> str:
        if self.directions is None:
            return self.ordering.text()
        return f"{self.ordering.text()}, tied in {len(self.directions)} directions"

    def rows(self, given: dict[Value, Any], fitted: StandIn, power: Any) -> list[SparseRows]:
        """Returns the rows of the equations, and then those of the stand-in.

        `power`, unless it is None, weighs all the rows but those of the latents' own priors.
        """
        system = self.system
        rows = system.rows(given, self.equations)
        rows += stand_in.rows(system, given, self.predictors, fitted, self.is_diagonal)
        if power is None:
            return rows
        own = {
            i for i, x in enumerate(self.equations) if x in [*system.priors, *system.constraints]
        }
        scales = (power**0.5 * (1 if one.scale is None else one.scale) for one in rows)
        return [
            x if i in own else x._replace(scale=s) for i, (x, s) in enumerate(zip(rows, scales))
        ]

    def ties(
        self, given: dict[Value, Any], fitted: StandIn, power: Any, triangle: Factor
    ) -> ties.Ties | None:
        """Returns the correction of the factor of `rows`, if this plan has one."""
        if self.directions is None:
            return None
        whole = stand_in.Quadratic.of(self.system, given, self.predictors, fitted)
        parts = whole.curvature, whole.diagonal()[1:], fitted.centre
        return ties.ties_of(self.directions, *parts, triangle, power)

    def ordered(self, data: list | None) -> "Plan | None":
        """Returns the plan with an order of elimination for `data`, or for any if that is None.

        The result is None if no order can be carried out.
        """
        if (patterns := self.system.patterns(self.values, data)) is None:
            return None
        first = len(self.equations)
        patterns[first:] = [one._replace(is_fixed=True) for one in patterns[first:]]
        ordering = order([x.shape for x in self.system.variables], patterns, data is not None)
        return dataclasses.replace(self, ordering=ordering) if ordering.cost < IMPOSSIBLE else None


def plan_for(
    program: Program, shapes: tuple, names: tuple[str, ...], form: str, is_format_2: bool
) -> Plan | None:
    """Returns the plan of the form "full", "tied" or "diagonal", for some of these latents.

    The result is None if the model has no such form. `shapes` are those of each latent's
    coordinates. With `is_format_2`, the analysis finds only the structures that it found when files
    were saved in format 2, so that the coordinates in such a file keep their meaning.
    """
    key = (program.code, program.data_types, shapes, is_format_2)
    plan = _for_any_data(key, names, form != "full")
    if plan is None or (form != "diagonal" and _is_bilinear(plan)):
        return None
    if form == "tied" and (plan := _tied(plan)) is None:
        return None
    if plan.ordering.cost > _CHEAP and (digest := _digest(program.data)):
        known = lookup((plan, digest), functools.partial(plan.ordered, program.data))
        plan = known if known and 2 * known.ordering.cost < plan.ordering.cost else plan
    return plan


@cached
def _is_bilinear(plan: Plan) -> bool:
    return choice.is_bilinear(plan.system, plan.predictors, plan.totals)


@cached
def _tied(plan: Plan) -> Plan | None:
    """Returns a diagonal plan with the directions of its ties, or None if it can have none."""
    flags = None if plan.system.constraints else ties.directions(plan.system, plan.predictors)
    return None if flags is None else dataclasses.replace(plan, directions=flags)


def _digest(data: list) -> bytes | None:
    """Returns a hash of the integer data, which may be indices, or None if any are unreadable.

    Data are unreadable if they are traced or remote.
    """
    if not all(map(compat.is_readable, data)):
        return None
    whole = (np.asarray(x).tobytes() for x in data if getattr(x.dtype, "kind", "") in ("i", "u"))
    return hashlib.blake2b(b"".join(whole)).digest()


@cached
def _site_graph(code: Code, data_types: tuple, shapes: tuple, is_format_2: bool) -> SiteGraph:
    dtype = jax.dtypes.canonicalize_dtype(float)
    types = {name: [jax.ShapeDtypeStruct(x, dtype) for x in some] for name, some in shapes}
    return site_graph(code, data_types, types, True, is_scored=True, scales_tables=not is_format_2)


@cached
def _system(key: tuple, names: tuple[str, ...], carries: Carries) -> System:
    return system_of(_site_graph(*key), names, centres=True, carries=carries)


@cached
def _for_any_data(key: tuple, names: tuple[str, ...], is_diagonal: bool) -> Plan | None:
    """Returns a plan for as many of the named latents as possible, which suits any data.

    Each way of writing a scan's carry is tried. If none gives a plan, a latent is left out and the
    rest are tried again. `key` has the arguments of `_site_graph`.
    """
    sites = _site_graph(*key)
    code, *_, is_format_2 = key
    while chosen := tuple(choice.jointly_gaussian(sites, list(names))):
        for carries in (Carries.WINDOWS, Carries.SUMS) if is_format_2 else Carries:
            system = _system(key, chosen, carries)
            plan = _unordered(code, system, is_diagonal)
            read = [*(one.difference for one in plan.equations), *plan.predictors]
            nonlinear = [x for x in read if NONLINEAR in system.marks[x]]
            unfit = system.too_wide(read, _MOST_NUMBERS, _MOST_SERIAL) + nonlinear
            if unfit or carries is Carries.WINDOWS:
                names = choice.without(system, unfit)
            if not unfit and (wanted := tuple(choice.worth_it(system, read))) != chosen:
                names = wanted
                break
            if not unfit and (ordered := plan.ordered(None)):
                return ordered
            if nonlinear or not system.has_carries:
                break
    return None


def _unordered(code: Code, system: System, is_diagonal: bool) -> Plan:
    """Returns the plan for a system, as yet without an order of elimination."""
    marks, sites = system.marks, code.sites

    def is_exact(name: str) -> bool:
        """Returns whether a site gets exact rows, and so needs no stand-in.

        Rows that the other latents change are factored for each gradient, so they must be few.
        """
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
    return Plan(system, equations + system.constraints, predictors, totals, is_diagonal, priors)
