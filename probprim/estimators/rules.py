"""Draws one site for each kind of estimator, and chooses each site's default estimator.

A pathwise draw is a smooth function of its parameters, so its derivative is right if the program is
smooth in the draw. The other built-in estimators stop that derivative, and carry the derivative of
the draw's probability instead. `estimate.py` applies that to the terms.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from numpyro import distributions as dist

from .._util import stack
from .._util.compat import Atom, Equation
from .._util.errors import ModelError, listed
from .._util.gradients import finite_or_zero, has_pathwise_gradient
from .._util.refusals import Refusal, refuse_derivative_by
from ..analysis.influence import StepTest, jumps_in, steps_on_draws
from ..analysis.smoothness import KINKED_DENSITIES, is_kink
from ..core.site import Site
from ..core.staging import Program
from ..data import notes
from ..distributions import parts, scoring
from ..jaxpr.layout import PyTree

NAMES = ("pathwise", "score", "enumerate", "measure_valued")
# The distributions of `jax.scipy.stats` whose density jumps at the edge of their support.
_CUT_OFF = {"uniform", "expon", "pareto", "truncnorm"}
# One of the `NAMES`, or the user's function of a site and a key.
Estimator = str | Callable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draw:
    """A site's value, with what its estimator needs in order to correct the terms that read it.

    Attributes:
        log_weight: The log of the weight by which those terms are multiplied.
        alternatives: Other values for each entry, along a last axis.
        changes: For each alternative, a zero with the derivative of the mass that moves to it.
        is_score: Whether the log weight is 0, and only has derivatives.
    """

    value: PyTree
    log_weight: Any = None
    alternatives: jax.Array | None = None
    changes: jax.Array | None = None
    is_score: bool = dataclasses.field(default=False, metadata={"static": True})


def log_chance(site: Site, value: PyTree) -> jax.Array:
    """Returns the log density with which `value` is drawn, which no mask or minibatch affects."""
    if isinstance(site.dist, dist.Distribution):
        return scoring.score(parts.unwrapped(site.dist), value, trusted=True)
    return dataclasses.replace(site, scale=None).log_prob(value)


def draw(estimator: Estimator, site: Site, key: jax.Array) -> Draw:
    """Draws the site's value, with the weight or the alternatives that its estimator needs."""
    if callable(estimator):
        return _by_user(estimator, site, key)
    value = site.sample(key)
    if estimator == "pathwise" or site.substitute is not None:
        return Draw(value)
    value = stop_gradient(value)
    if estimator == "enumerate":
        return Draw(value)
    if estimator == "score":
        return Draw(value, _likelihood_ratio(site, value), is_score=True)
    each = _alternatives(site, jax.random.fold_in(key, 1), value)
    values, masses = (jnp.stack(jnp.broadcast_arrays(value, *x)[1:], -1) for x in zip(*each))
    return Draw(value, None, stop_gradient(values).astype(value.dtype), masses)


def _change(x: Any) -> jax.Array:
    """Returns zero, with the derivatives of `x`."""
    return finite_or_zero(x - stop_gradient(x))


def _likelihood_ratio(site: Site, value: PyTree) -> jax.Array:
    """Returns the log weight of DiCE (Foerster et al. 2018), which is right at every order."""
    refuse_derivative_by(
        [one for one in parts.all_supports(site.dist) if not one.is_discrete],
        f"site {site.name!r} has the score-function estimator, which is biased for a parameter "
        "of its support.",
        site.source,
        "Draw from a distribution of fixed support, and transform the draw.",
    )
    log_prob = log_chance(site, value)
    if any(isinstance(parts.unwrapped(x), KINKED_DENSITIES) for x in parts.split(site.dist)[0]):
        problem = f"the density of site {site.name!r} has a kink, so its score has no derivative."
        log_prob = Refusal(problem, site.source, "Use SoftLaplace.", order=2).guard(log_prob)
    return _change(log_prob)


def _alternatives(site: Site, key: jax.Array, x: jax.Array) -> list[tuple[Any, Any]]:
    """Returns the parts of the measure-valued derivative (Mohamed et al. 2020, section 6).

    Each part is another value for the draw `x`, and a zero that has the derivative of the mass
    which moves to that value.
    """
    d = parts.unwrapped(site.dist)
    if isinstance(d, dist.BernoulliLogits | dist.BernoulliProbs):
        return [(1 - x, (1 - 2 * x) * _change(d.probs))]
    if isinstance(d, dist.CategoricalLogits | dist.CategoricalProbs):
        changes = jnp.moveaxis(_change(d.probs / d.probs.sum(-1, keepdims=True)), -1, 0)
        return list(enumerate(changes))
    if type(d) is dist.Poisson:
        return [(x + 1, _change(jnp.asarray(d.rate, float)))]
    if type(d) is dist.Normal:
        normals = jax.random.normal(key, (3, *x.shape))
        rayleigh = jnp.linalg.norm(normals[:2], axis=0)
        maxwell = jnp.sign(normals[2]) * jnp.linalg.norm(normals, axis=0)
        loc, scale = jnp.asarray(d.loc, float), jnp.asarray(d.scale, float)
        shift = _change(loc) / (scale * math.sqrt(2 * math.pi))
        pairs = ((rayleigh, shift), (-rayleigh, -shift), (maxwell, _change(scale) / scale))
        return [(loc + scale * z, change) for z, change in pairs]
    raise ModelError(
        f"site {site.name!r} has no measure-valued derivative: it is not Bernoulli, Categorical, "
        "Poisson or Normal.",
        site.source,
        'Give it the estimator "score", or leave it out of `estimators`.',
    )


def _by_user(estimator: Callable, site: Site, key: jax.Array) -> Draw:
    """Draws by the user's estimator, which returns a value, or a value and a log weight."""
    wanted = parts.value_types(site.dist)
    made = estimator(site, key)
    is_pair = isinstance(made, tuple) and len(made) == 2
    tree: Any = jax.tree.structure(wanted)
    has_weight = is_pair and tree != jax.tree.structure(made)
    value, log_weight = made if has_weight else (made, None)
    shapes = jax.tree.map(jnp.shape, value)
    own = jax.tree.map(jnp.shape, wanted)
    rows = () if log_weight is None else jnp.shape(log_weight)
    if shapes != own or any(x.shape[: len(rows)] != rows for x in jax.tree.leaves(wanted)):
        raise ModelError(
            f"the estimator of site {site.name!r} returned the shapes "
            f"{jax.tree.map(jnp.shape, made)}, but a draw has {own}.",
            site.source,
            "Return a value, or a value and a log weight that is shaped like `site.log_prob`.",
        )
    return Draw(value, jnp.asarray(log_weight, float) if has_weight else None)


def choose(
    program: Program, asked: Mapping[str, Estimator], check: bool
) -> tuple[dict[str, Estimator], dict[int, Refusal]]:
    """Returns each latent's estimator, and the derivatives that must be refused.

    `asked` holds the user's choices. By default, a draw that the program compares or rounds gets
    the score function, since a pathwise gradient would miss the jump. The refusals are keyed by the
    `id` of the equation that would bias the derivative. Without `check`, no jump or kink is looked
    for.
    """
    sites, jaxpr = program.sites, program.code.jaxpr
    refusals, jumping = {}, set()
    parts_of = {
        x: [y for spec in sites.specs[x] for y in parts.split(spec.outline)[0]]
        for x in sites.names("latent")
    }
    is_real = {x: any(y.dtype.kind == "f" for y in sites[x].spec.leaves) for x in parts_of}
    if check:
        # Jumps come second, so that an equation which is both refuses even a first derivative.
        for order, test in ((2, is_kink), (1, functools.partial(_may_jump, jumps_in(jaxpr)))):
            for eqn, names in steps_on_draws(jaxpr, test):
                if names := {name for name in names if is_real[name]}:
                    refusals[id(eqn)] = _refusal(sorted(names), stack.equation_source(eqn), order)
                    if order == 1:
                        jumping |= names
    # An estimator gives real values to these discrete sites, so they cannot serve as flags.
    relaxed = notes.current().relaxed
    if check and relaxed:
        for eqn, names in steps_on_draws(jaxpr, _is_test):
            if names := names & relaxed:
                refusals[id(eqn)] = _refusal(sorted(names), stack.equation_source(eqn), 1)
    chosen: dict[str, Estimator] = {}
    for name, each in parts_of.items():
        has_path = all(map(has_pathwise_gradient, each))
        is_fixed = any(map(parts.has_point_mass, each))
        is_smooth = has_path and (is_fixed or name not in jumping)
        chosen[name] = asked.get(name, "pathwise" if is_smooth else "score")
        if chosen[name] == "pathwise" and not has_path:
            raise sites[name].spec.error(
                "has no pathwise gradient, since its draws are no smooth function of its "
                "parameters.",
                'Give it "score" or "enumerate", or a relaxation of your own.',
            )
    return chosen, refusals


def _may_jump(is_step: StepTest, eqn: Equation, result: Atom) -> bool:
    """Returns whether the equation's result may jump as its operands change.

    The score function is always safe, so this also counts functions that jump only in some places.
    """
    if eqn.primitive.name == "atan2":
        return stack.is_users_own_operation(eqn)
    is_comparison = eqn.primitive.name in ("lt", "le", "gt", "ge")
    return is_step(eqn, result) or (is_comparison and stack.is_in_scipy_stats(eqn, _CUT_OFF))


def _is_test(eqn: Equation, result: Atom) -> bool:
    """Returns whether the user's code takes a real number for a flag, which has no derivative."""
    is_test = eqn.primitive.name in ("eq", "ne") or eqn.params.get("name") == "_where"
    return is_test and eqn.invars[0].aval.dtype.kind == "f" and stack.is_users_own_operation(eqn)


def _refusal(names: list[str], source: str | None, order: int) -> Refusal:
    """Returns the refusal of a first derivative at a jump, or of a second derivative at a kink."""
    if order == 1:
        return Refusal(
            f"the program compares or rounds a value that depends both on {listed(names)} and on "
            "what it is differentiated by. The derivative would miss that jump.",
            source,
            'Move the parameter into the distribution, and give the site the estimator "score". '
            "Or use smooth functions. If the result is continuous as it stands, pass check=False.",
        )
    return Refusal(
        f"the program's slope may jump as {listed(names)} changes, so a second derivative would be "
        "biased.",
        source,
        'Use a smooth function, such as jax.nn.softplus, or give the site the estimator "score". '
        "If no draw comes near the kink, pass check=False.",
        order,
    )
