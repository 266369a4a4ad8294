"""Defines the tests that `check` makes at one site, or at one other equation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import dynamic_slice_p, gather_p, select_n_p
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .._util import compat, stack
from .._util.compat import Equation
from ..core.site import Site, activity
from ..core.stacking import in_groups
from ..data.masked import is_masked
from ..data.precision import TURN_ON_X64
from ..distributions import parts, scoring, shapes, supports
from ..jaxpr.layout import PyTree

_HOW_TO_MASK = (
    "If it is missing, pass np.ma.masked_invalid(data), or mask=~np.isnan(data) beside obs=."
)
_DROP_CODES = (
    "pandas uses -1 for a missing category: drop those rows. If the last entry is meant, index by "
    "i % length."
)
# The distributions whose `scale` is compared with float32's rounding of the observation.
_HAVE_A_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
# These have parameters of their own, and an inner distribution with more.
_HAVE_A_BASE = (
    dist.TransformedDistribution,
    dist.TwoSidedTruncatedDistribution,
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Finding:
    """The outcome of one test, in which `is_bad` flags the `values` that fail.

    The {} in `problem` is for the first bad value and the count of them.
    """

    is_bad: jax.Array
    values: jax.Array
    problem: str = field(metadata={"static": True})
    remedy: str = field(metadata={"static": True})
    kind: Literal["site", "index", "wraparound", "overflow"] = field(
        default="site", metadata={"static": True}
    )


def at_site(site: Site) -> Iterator[Finding]:
    """Yields the tests of a sample site's parameters and of its observation."""
    if site.kind != "sample":
        return
    leaves = parts.split(site.dist)[0]
    pairs = [(x, None) for x in leaves] if site.obs is None else parts.paired(site.dist, site.obs)
    label = f"site {site.name!r}".replace("{", "{{").replace("}", "}}")

    def of_part(part: parts.Part, obs: PyTree) -> Iterator[Finding]:
        if isinstance(part, dist.Distribution):
            yield from _of_distribution(label, part, obs, activity(site))
        elif obs is not None:
            leaves = jax.tree.leaves(obs, is_leaf=is_masked)
            for leaf, support in zip(leaves, parts.leaf_supports(part, parts.value_type(part))):
                yield from _of_observation(label, leaf, support)

    for places, group in in_groups(lambda *x: list(of_part(*x)), pairs):
        note = f" The first index counts its {len(places):,} like leaves." * (len(places) > 1)
        yield from (replace(finding, problem=finding.problem + note) for finding in group)


def _of_distribution(
    label: str, d: parts.Part, obs: PyTree, active: jax.Array
) -> Iterator[Finding]:
    """Yields the tests of one of NumPyro's distributions, and of `obs` unless that is None.

    `label` names the site in messages, and `active` flags the entries that are scored.
    """
    base, value = scoring.without_masks(d, jnp.zeros(d.shape()) if obs is None else obs)
    if is_masked(value):
        active = value.present.all(supports.event_axes(base))
        problem = f"{label} {scoring.PARTLY_MISSING}: {{}}."
        if base.event_dim:
            is_bad = scoring.partly_missing(base, value.present)
            yield Finding(is_bad, value.present, problem, scoring.MASK_WHOLE)
    yield from _of_parameters(label, base, active)
    if obs is None or isinstance(base, dist.IntervalCensoredDistribution):
        return
    yield from _of_observation(label, value, supports.support_of(base))
    x = value.data if is_masked(value) else value
    if isinstance(base, _HAVE_A_SCALE) and jnp.result_type(float) == jnp.float32:
        # 2**-23 is the relative spacing of float32's numbers.
        is_blurred = active & (jnp.abs(x) * 2.0**-23 > base.scale)
        problem = f"{label} has {{}}, which float32 rounds by more than the distribution's scale."
        yield Finding(is_blurred, x, problem, TURN_ON_X64)


def _of_observation(label: str, obs: PyTree, support: supports.Constraint) -> Iterator[Finding]:
    """Yields the tests that the entries present in `obs` are finite and within the support."""
    x, present = (obs.data, obs.present) if is_masked(obs) else (obs, jnp.ones(obs.shape, bool))
    if jnp.issubdtype(x.dtype, jnp.inexact):
        yield Finding(present & ~jnp.isfinite(x), x, f"{label} is observed at {{}}.", _HOW_TO_MASK)
    if not supports.is_whole_line(support):
        support = supports.elementwise(support)
        inside = supports.contains(support, x.astype(jnp.result_type(x, int)))
        problem = f"{label} is observed at {{}}, outside its support, {supports.name_of(support)}."
        remedy = "Correct the data, or choose a distribution that allows them."
        if isinstance(support, constraints.integer_interval) or support is constraints.boolean:
            remedy += " Classes are whole numbers from 0, not from 1."
        yield Finding(present.all(supports.event_axes(support)) & ~inside, x, problem, remedy)


def _of_parameters(label: str, d: dist.Distribution, active: jax.Array) -> Iterator[Finding]:
    """Yields a test of each parameter of a distribution, and of those inside it."""
    valid = scoring.valid_parameters(d)
    parameters = parts.parameters(d)
    for name, (value, constraint) in parameters.items():
        value = jnp.asarray(value)
        is_bad = ~valid[name] if name in valid else jnp.isnan(value)
        if constraint is constraints.positive:
            is_bad |= value == 0
        if name == "high" and "low" in parameters:
            is_bad |= value < parameters["low"][0]
        event = value.shape[is_bad.ndim :]
        if not shapes.broadcasts_to(is_bad.shape, d.batch_shape):
            is_bad &= jnp.any(active)
        elif is_bad.size == 1:
            is_bad, value = is_bad.reshape(()) & jnp.any(active), value.reshape(event)
        else:
            is_bad &= active
            value = jnp.broadcast_to(value, is_bad.shape + event)
        need = supports.name_of(constraint) if name in valid else "a number"
        problem = f"{label} has an invalid {name} for its {type(d).__name__}: {{}}."
        remedy = f"It must be valid ({need}): correct the data that it comes from."
        yield Finding(is_bad, value, problem, remedy)
    if not parameters or isinstance(d, _HAVE_A_BASE):
        for inner in jax.tree.leaves(vars(d), is_leaf=parts.is_part):
            if isinstance(inner, dist.Distribution):
                yield from _of_parameters(label, inner, jnp.all(active))


def at_equation(eqn: Equation, operands: list) -> Iterator[Finding]:
    """Yields the tests of an equation's indices, and of overflow in the user's int32 arithmetic."""
    yield from _at_indexing(eqn, operands)
    can_overflow = eqn.primitive.name in ("mul", "integer_pow", "square", "reduce_sum", "cumsum")
    if (
        can_overflow
        and eqn.outvars[0].aval.dtype == jnp.int32
        and stack.is_users_own_operation(eqn)
    ):
        (exact,) = compat.rebind(eqn, [jnp.asarray(x, jnp.float32) for x in operands])
        problem = "whole numbers inside JAX grow to {}, which int32 cannot hold."
        remedy = "Make them floats first, or compute this from the model's arguments, with NumPy."
        yield Finding(jnp.abs(exact) > 2.0**31, exact, problem, remedy, "overflow")


def _at_indexing(eqn: Equation, operands: list) -> Iterator[Finding]:
    """Yields the tests that an index is in range, and is not -1.

    Only plain `x[i]` counts: `.at[i].get(mode=...)` and `lax.dynamic_slice` are deliberate.
    """
    if eqn.primitive is select_n_p:  # This is how `x[i]` adds the length to a negative index.
        is_index = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.signedinteger)
        is_literal = isinstance(eqn.invars[1], core.Literal)
        if is_index and not is_literal and stack.is_part_of_indexing(eqn):
            problem = "an array is indexed by {}, which reads its last entry."
            yield Finding(operands[1] == -1, operands[1], problem, _DROP_CODES, "wraparound")
    if eqn.primitive not in (dynamic_slice_p, gather_p) or not stack.is_part_of_indexing(eqn):
        return
    if eqn.primitive is gather_p:
        indexed = eqn.params["dimension_numbers"].start_index_map
        indices = {axis: operands[1][..., i] for i, axis in enumerate(indexed)}
    else:
        indices = dict(enumerate(map(jnp.asarray, operands[1:])))
    for axis, index in indices.items():
        if eqn.params["slice_sizes"][axis] == 1:
            length = jnp.shape(operands[0])[axis]
            yield Finding(
                (index < 0) | (index >= length),
                jnp.where(index < 0, index - length, index),
                f"an axis of length {length} is indexed by {{}}. JAX would clamp that silently.",
                f"Indices run from 0 to {length - 1}. If your codes start at 1, subtract 1.",
                "index",
            )


def spoil(eqn: Equation, out: jax.Array, is_bad: jax.Array) -> jax.Array:
    """Returns the result of an equation, changed wherever a finding is bad."""
    if eqn.primitive is select_n_p:
        # The result is an index, which must stay in range to read another entry.
        return jnp.where(is_bad, 0, out)
    if eqn.primitive is gather_p:
        is_bad = jnp.expand_dims(is_bad, eqn.params["dimension_numbers"].offset_dims)
    other = out * jnp.nan if jnp.issubdtype(out.dtype, jnp.inexact) else ~out
    return jnp.where(is_bad, other, out)
