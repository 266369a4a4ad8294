"""Records which sites a model observes, and which of those are predictors rather than outcomes."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.cache import cached
from .._util.compat import Atom, Equation, Jaxpr
from .._util.digests import UNKNOWN, digest
from .._util.labels import Labels
from ..core.inventory import Entry, Inventory
from ..core.staging import Code, Program
from ..data import notes
from ..data.masked import Masked
from ..jaxpr.dataflow import NO_MARKS, Marks
from ..jaxpr.evaluation import evaluate_jaxpr
from .dependence import SiteFlow
from .influence import Parent, influences


def with_roles(program: Program, complete: Collection[str]) -> Program:
    """Returns the program with the record of its observed sites, which its draws will carry.

    A masked array counts as a mask even if it hides nothing. `complete` has the digests of those.
    """
    sites = program.sites
    observed = dict.fromkeys(sites.names("observed"), UNKNOWN)
    masked = [name for name in observed if _has_any_mask(sites[name])]
    gaps = {}
    for name in masked:
        if latent_of_gaps(sites, name) in sites:
            arrays = _data_of(program, name)
            observed[name] = digest(arrays)
            gaps[name] = observed[name] and _digest_of_gaps(arrays)
    if complete:
        masked += [
            name
            for name in observed
            if name not in masked
            and any(digest([array]) in complete for array in _data_of(program, name))
        ]
    record = Labels(
        interventions=(),
        predictors=predictors_among(program.code, masked, observed),
        observed=tuple(observed.items()),
        gaps=tuple(gaps.items()),
    )
    return dataclasses.replace(program, facts=program.facts | notes.Facts(record))


def _digest_of_gaps(arrays: Sequence) -> str:
    """Returns a digest of the masks among the arrays, and of where the others are NaN."""
    return digest([x if x.dtype == bool else np.isnan(x) for x in map(np.asarray, arrays)])


def _has_any_mask(entry: Entry) -> bool:
    masks = (Masked, dist.MaskedDistribution)
    return any(issubclass(cls, masks) for cls in entry.spec.fields.classes())


def missing_name(name: str) -> str:
    return f"{name}/missing"


def latent_of_gaps(sites: Inventory, name: str) -> str:
    """Returns the name that the latent for an observed site's hidden entries has, if there is one.

    NumPyro's `obs_mask` makes the pair `x_observed` and `x_unobserved`.
    """
    twin = name.removesuffix("_observed") + "_unobserved"
    return twin if twin in sites and sites[twin].spec.is_partial else missing_name(name)


def predictors_among(
    code: Code, masked: Collection[str], outcomes: Collection[str]
) -> tuple[str, ...]:
    """Returns the masked sites on which an outcome depends, and which do not depend on themselves.

    A site such as the series of an autoregression depends on itself, and is an outcome.
    """
    below = {name: descendants(code, [name]) for name in masked}
    return tuple(name for name, x in below.items() if name not in x and not x.isdisjoint(outcomes))


def descendants(code: Code, names: Collection[str]) -> set[str]:
    """Returns the sites that the named sites' values reach, directly or through other sites."""
    found: set[str] = set()
    waiting, children = list(names), _children(code) if names else {}
    while waiting:
        new = children.get(waiting.pop(), frozenset()) - found
        found |= new
        waiting += new
    return found


@cached
def _children(code: Code) -> dict[str, frozenset[str]]:
    """Returns, for each site, the sites that its value reaches without passing through another."""
    children: dict[str, set[str]] = {}
    for name, marks in influences(code.jaxpr).items():
        for mark in marks:
            if isinstance(mark, Parent):
                children.setdefault(mark.name, set()).add(name)
    return {name: frozenset(some) for name, some in children.items()}


def _data_of(program: Program, name: str) -> list:
    """Returns the arrays of data from which a site's observations come."""
    arrays = (program.data[slot] for slot in sorted(_slots_by_site(program.code)[name]))
    return [x for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


@cached
def _slots_by_site(code: Code) -> dict[str, Marks]:
    """Returns, for each site, the places among the data of the arrays that it observes."""
    flow = _Observations(code.slots)
    flow.run(code.jaxpr, [])
    return flow.by_site


class DataFlow(SiteFlow):
    """A flow that marks each value with the places, among the data, of the arrays that reach it."""

    def __init__(self, slots: dict[int, int]):
        self._slots = slots
        self.by_site: dict[str, Marks] = {}

    def run(self, closed: Jaxpr, args: Sequence[Marks], control: Marks = NO_MARKS) -> list[Marks]:
        def constant(atom: Atom, _: object) -> Marks:
            return Marks({self._slots[id(atom)]}) if id(atom) in self._slots else NO_MARKS

        return evaluate_jaxpr(
            closed, args, lambda eqn, ins: self.through(control, eqn, ins), constant
        )


class _Observations(DataFlow):
    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        spec = eqn.params["site"]
        earlier = self.by_site.get(spec.name, NO_MARKS)
        self.by_site[spec.name] = earlier.union(*(ins[i] for i in spec.observation))
        return [NO_MARKS] * len(eqn.outvars)
