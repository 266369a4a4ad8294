"""Chooses how each latent is summed or integrated out, and which sites go with it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core.primitives import cond_p

from .._util import compat
from .._util.errors import ModelError, listed
from ..analysis.dependence import independent_of, tied_to
from ..analysis.influence import causes
from ..core.branches import EveryBranch
from ..core.control_flow import Key, Named
from ..core.site import Site
from ..core.staging import Program
from ..distributions import parts
from ..jaxpr.layout import PyTree
from . import counts, normal
from .conjugacy import innermost
from .discrete import Discrete
from .ranges import discrete_names, finite_ranges

_LEAVE_IT = "Leave it out of pp.marginalize."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """Sums and integrals that share no site. Around the `opened` latents, every branch runs."""

    groups: tuple[Any, ...]
    opened: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def absorbed(self) -> list[str]:
        return [name for group in self.groups for name in group.sites]


def make(program: Program, names: Sequence[str] | None) -> Plan:
    ranges = finite_ranges(program)
    chosen = [name for name in program.sites if name in (ranges if names is None else names)]
    return _cached(program.code, program.data_types, tuple((x, ranges.get(x)) for x in chosen))


@functools.lru_cache(maxsize=16)
def _cached(code: Any, data_types: tuple, chosen: tuple) -> Plan:
    program, sites, found = Program(list(data_types), code), code.sites, causes(code.jaxpr)

    def reached(names: Sequence[str]) -> tuple[str, ...]:
        scored = sites.names("latent", "observed", "factor")
        return tuple(x for x in scored if x in names or not found[x].isdisjoint(names))

    groups: list[Any] = []
    gaussian = []
    for name in (name for name, ranges in chosen if ranges is None):
        classes = [type(d) for d in innermost(sites[name].spec)]
        if all(cls in normal.PRIORS for cls in classes):
            gaussian.append(name)
        elif jax.tree_util.treedef_is_leaf(sites[name].spec.tree) and classes[0] in counts.PRIORS:
            groups.append(counts.Counts((name,), reached([name])))
        else:
            raise _unknown(program, name)
    groups += [normal.Gaussian(tuple(gaussian), reached(gaussian))] if gaussian else []
    for group in groups:
        group.require_exact(program)
    opened: tuple[str, ...] = ()
    if finite := {name: ranges for name, ranges in chosen if ranges is not None}:
        _require_whole_rows(program, finite, found)
        summed, opened = _with_their_branches(program, reached(list(finite)), finite)
        groups.append(Discrete(tuple(finite), summed, tuple(finite.values())))
    for first, second in itertools.combinations(groups, 2):
        for name in (name for name in first.sites if name in second.sites):
            raise ModelError(
                f"site {name!r} involves both {listed(first.names)} and {listed(second.names)}, "
                "which cannot be taken out together.",
                sites[name].spec.source,
                "Leave one of them out of pp.marginalize.",
            )
    plan = Plan(tuple(groups), opened)
    if kept := [x for x in plan.absorbed if sites[x].role == "latent" and x not in plan.names]:
        jax.eval_shape(functools.partial(_require_fixed_supports, plan, kept), program)
    return plan


def _unknown(program: Program, name: str) -> ModelError:
    if name in discrete_names(program):
        problem = "it has too many values, or no bound that is known before the model runs"
        remedy = "Bound it by a Python integer, or use inference.mcmc(model, inference.gibbs())."
    else:
        problem, remedy = "it is not finite, Normal, Beta or Gamma", _LEAVE_IT
    source = program.sites[name].spec.source
    return ModelError(f"site {name!r} cannot be marginalised: {problem}.", source, remedy)


def _require_whole_rows(program: Program, finite: dict, found: dict[str, set[str]]) -> None:
    """The log of a sum over a minibatch's estimate would be biased."""
    for name, entry in program.sites.items():
        for cause in (program.sites[x] for x in finite if x in found[name] and entry.in_minibatch):
            if not cause.in_minibatch or cause.plates != entry.plates:
                raise ModelError(
                    f"site {name!r} is in a minibatch that {cause.spec.name!r} is not in, so the "
                    "sum over that would be biased.",
                    entry.spec.source,
                    "Use all the rows.",
                )


def _with_their_branches(
    program: Program, names: Sequence[str], finite: dict
) -> tuple[tuple, tuple]:
    """These sites, with all in a `cond` that holds a latent of theirs which stays; and those."""
    sites, absorbed = program.sites, set(names)
    staying = set(sites.names("latent")) - set(finite)

    def search(jaxpr: Any) -> None:
        for eqn in (eqn for eqn in jaxpr.eqns if sites.inside(eqn)):
            if eqn.primitive is not cond_p:
                for inner in compat.inner_jaxprs(eqn):
                    search(inner)
            elif absorbed & staying & sites.inside(eqn).keys():
                absorbed.update(sites.inside(eqn))

    search(program.code.jaxpr)
    summed = tuple(x for x in sites.names("latent", "observed", "factor") if x in absorbed)
    return summed, tuple(x for x in summed if x in staying and sites[x].in_branch)


def _require_fixed_supports(plan: Plan, names: list[str], program: Program) -> None:
    seen: dict[str, list] = {}

    def run(probe: jax.Array) -> Named:
        def note(site: Site, key: Key, _: PyTree) -> tuple[PyTree, PyTree]:
            value, found = program.sites[site.name].zeros(), None
            if site.name in names:
                seen.setdefault(site.name, []).append(parts.all_supports(site.dist))
                found = [
                    x for x in jax.tree.leaves(seen[site.name][-1]) if isinstance(x, jax.Array)
                ]
            return tied_to(probe, value) if site.name in plan.names else value, found

        return EveryBranch(program, note, plan.opened).run()

    fixed = independent_of(run)
    for name in names:
        entry, (first, *others) = program.sites[name], seen[name]
        is_shared = name in plan.opened and any(one is not first for one in others)
        arrays = (isinstance(x, jax.Array) for x in jax.tree.leaves(seen[name]))
        differs = is_shared and (any(arrays) or any(one != first for one in others))
        if name not in fixed or differs or (name in plan.opened and entry.spec.is_partial):
            raise ModelError(
                f"the support of site {name!r} depends on {listed(plan.names)}, or on its branch.",
                entry.spec.source,
                "Draw a latent with a fixed support, and compute this value from it. Or use "
                "inference.mcmc(model, inference.gibbs()).",
            )
