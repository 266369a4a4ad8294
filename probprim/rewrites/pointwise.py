"""Scores each observation given the others, after taking out the latents that few of them share.

Leave-one-out estimates reweight the posterior's draws, and a draw of such a latent has seen the
observation. If the observation rules out some of the latent's values, as a detection rules out an
empty site, then no weighting can bring those values back. So the latent is summed or integrated
out, by the steps in `points/`.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.errors import ModelError, warn
from .._util.points import Points
from ..core.inventory import SCORED
from ..core.site import Key, Named, Site
from ..core.staging import Program, compiled
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from .points import groups, siblings
from .points.groups import Integral
from .points.reads import made_in_every_run
from .points.schedule import MOST_JOINT_VALUES, SlotPlan, SlotSchedule, plan_sums
from .protocol import dependents
from .ranges import discrete_names, finite_ranges


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Grouped:
    """The plan for a site that gets one term for each group of its points.

    The group's own latents are taken out by `integrals`, or by sums in `rounds`. With neither, the
    points' terms are only added up.

    Attributes:
        groups: The group of each point, or -1 for a point whose term the sums include.
    """

    num_groups: int = field(metadata={"static": True})
    groups: np.ndarray
    rounds: siblings.Rounds | None = None
    integrals: list[Integral] = field(default_factory=list)


def pointwise(program: Program, latents: Named, asked: Points | bool = True) -> Named:
    """Returns, by site, the log density of each point or of each group.

    A latent is scored at the given `latents`. So is an observation, except that the finite latents
    that `plan_sums` chooses, and the latents that are a group's own, are taken out. `asked` may
    give the groups of some sites, and the points that are held out.
    """
    sites = program.sites
    asked = asked if isinstance(asked, Points) else Points()
    certain = made_in_every_run(program.code.jaxpr)
    finite = {
        name: ranges
        for name, ranges in finite_ranges(program).items()
        if name in certain and not sites[name].spec.is_partial
    }
    plan = plan_sums(program, finite)
    _require_known_indices(program, finite, plan)
    grouped = {name: _grouped(program, plan, name, x) for name, x in asked.groups.items()}
    if asked.is_for_loo:
        _warn_of_kept_draws(program, finite, plan)
    return _pointwise(program, latents, plan.schedule, grouped, dict(asked.held_out))


def _summed_names(plan: SlotPlan) -> tuple[str, ...]:
    return plan.schedule.latents if plan.schedule else ()


def _require_known_indices(program: Program, finite: dict, plan: SlotPlan) -> None:
    """Raises if a latent cannot be summed out only because the data that index it are traced.

    It finds that out by planning again, with distinct made-up indices in place of the traced ones.
    """
    traced = [
        i for i, x in enumerate(program.data) if not compat.is_readable(x) and x.dtype.kind in "iu"
    ]
    if not traced or len(_summed_names(plan)) == len(finite):
        return
    data = list(program.data)
    for i in traced:
        data[i] = np.arange(data[i].size).astype(data[i].dtype).reshape(data[i].shape)
    for name in _summed_names(plan_sums(Program(data, program.code), finite)):
        if name not in _summed_names(plan):
            raise ModelError(
                f"traced data decide which observations share each entry of {name!r}, so it cannot "
                "be summed out of their pointwise terms.",
                program.sites[name].spec.source,
                "Let the function that you give to jit or vmap close over those data.",
            )


def _warn_of_kept_draws(program: Program, finite: dict, plan: SlotPlan) -> None:
    """Warns of each discrete latent that is not summed out and has a discrete observed child."""
    sites = program.sites
    unbounded = [
        name
        for name in discrete_names(program)
        if name not in finite and any(sites[name].shapes) and not sites[name].may_be_inactive
    ]
    for name in (*unbounded, *plan.entangled):
        children = (sites[x] for x in dependents(program, [name]) if sites[x].role == "observed")
        for child in (x.spec for x in children if x.spec.leaves[0].dtype.kind in "biu"):
            why = "has no upper bound" if name in unbounded else "ties too many values together"
            warn(
                f"The log likelihood of {child.name!r} is given the draws of {name!r}, which {why} "
                "to be summed out. If an observation rules out some of its values, LOO is too "
                f"high. {'Bound it, or use' if name in unbounded else 'Use'} "
                "inference.cross_validate."
            )


def _grouped(program: Program, plan: SlotPlan, site: str, codes: np.ndarray) -> _Grouped:
    """Plans the terms of a site, given in `codes` the number of each point's group."""
    own, tied = groups.own_latents(program, site, codes)
    mixed = None if own else groups.mixed_effect(program, site, codes)
    if mixed and mixed not in _summed_names(plan):
        raise groups.refusal(program, site, mixed, "the model mixes those of several groups.")
    count = int(codes.max()) + 1
    codes = codes.ravel().astype(np.int32)
    schedule = plan.schedule
    discrete = [name for name in discrete_names(program) if name in own]
    continuous = [name for name in own if name not in discrete]
    for name in discrete:
        if name not in _summed_names(plan):
            reason = (
                f"it is unbounded, decides a branch, or ties over {MOST_JOINT_VALUES:,} values."
            )
            raise groups.refusal(program, site, name, reason)
        if continuous:
            reason = f"they have their own entries of the discrete {name!r} too."
            raise groups.refusal(program, site, continuous[0], reason)
    if continuous and tied:
        raise groups.refusal(program, site, tied, "some density ties those of two groups together.")
    if continuous:
        return _Grouped(count, codes, integrals=groups.integrals_over(program, site, own, count))
    if schedule is None or site not in schedule.sites:
        return _Grouped(count, codes)
    is_own = np.repeat(np.equal(schedule.sites, site), schedule.sizes)
    of_terms = np.full(len(is_own), -1)
    of_terms[is_own] = codes
    is_summed = schedule.steps[is_own] < schedule.new_slots.size
    return _Grouped(count, np.where(is_summed, -1, codes), siblings.rounds_for(schedule, of_terms))


@compiled
def _pointwise(
    program: Program,
    latents: Named,
    schedule: SlotSchedule | None,
    grouped: dict[str, _Grouped],
    held_out: Named,
) -> Named:
    """Computes the terms that `pointwise` has planned."""

    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, jax.Array]:
        value = site.obs if value is None else value
        return value, site.log_prob(value)

    sites = program.sites
    as_drawn = run_program(program, score, None, latents)[1]
    terms = {name: as_drawn[name] for name in sites.names(*SCORED)}
    if schedule is not None:
        table = siblings.tabulated(program, latents, schedule)
        for name, ratios in siblings.given_siblings(table, schedule, held_out).items():
            if sites[name].role != "latent":
                terms[name] = ratios.reshape(terms[name].shape)
    for name, one in grouped.items():
        points, extra = as_drawn[name].ravel(), jnp.zeros(())
        if one.integrals:
            points, extra = groups.integrated(program, latents, name, one.integrals)
        elif schedule is not None and one.rounds is not None:
            extra = siblings.of_groups(table, schedule, one.rounds, one.num_groups)
        terms[name] = jax.ops.segment_sum(points, one.groups, one.num_groups) + extra
    return terms
