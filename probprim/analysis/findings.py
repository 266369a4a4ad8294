"""The tests that `check` makes at one site, or at one indexing operation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives as jax_primitives
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .._util import compat
from .._util.compat import Equation
from ..core.alike import in_groups
from ..core.site import Site, activity
from ..data.masked import is_masked
from ..data.precision import TURN_ON_X64
from ..distributions import parts, scoring, supports

_HOW_TO_MASK = (
    "If it is missing, pass np.ma.masked_invalid(data), or mask=~np.isnan(data) beside obs=."
)
_HAVE_A_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Finding:
    """`problem` has a {} for the first bad value, its place and their count."""

    is_bad: jax.Array
    values: jax.Array
    problem: str = field(metadata={"static": True})
    remedy: str = field(metadata={"static": True})


def at_site(site: Site) -> Iterator[Finding]:
    if site.kind != "sample":
        return
    found, tree = parts.split(site.dist)
    observations = [None] * len(found) if site.obs is None else tree.flatten_up_to(site.obs)
    label = f"site {site.name!r}".replace("{", "{{").replace("}", "}}")

    def of_part(part: parts.Part, obs: Any) -> Iterator[Finding]:
        if isinstance(part, dist.Distribution):
            yield from _of_distribution(label, part, obs, activity(site))
        elif obs is not None:
            leaves = jax.tree.leaves(obs, is_leaf=is_masked)
            for leaf, support in zip(leaves, parts.leaf_supports(part, parts.value_type(part))):
                yield from _of_observation(label, leaf, support)

    for places, group in in_groups(lambda *x: list(of_part(*x)), list(zip(found, observations))):
        note = f" The first index counts its {len(places):,} like leaves." * (len(places) > 1)
        yield from (replace(finding, problem=finding.problem + note) for finding in group)


def _of_distribution(label: str, d: dist.Distribution, obs: Any, counts: Any) -> Iterator[Finding]:
    base, value = scoring.without_masks(d, jnp.zeros(d.shape()) if obs is None else obs)
    if is_masked(value):
        counts = value.present.all(tuple(range(-base.event_dim, 0)))
        problem = f"{label} has a multivariate draw that is only partly missing: {{}}."
        if base.event_dim:
            yield Finding(
                scoring.partly_missing(base, value.present),
                value.present,
                problem,
                scoring.PARTLY_MISSING,
            )
    yield from _of_parameters(label, base, counts)
    if obs is None or isinstance(base, dist.IntervalCensoredDistribution):
        return
    yield from _of_observation(label, value, parts.support(base))
    x = value.data if is_masked(value) else value
    if isinstance(base, _HAVE_A_SCALE) and jnp.result_type(float) == jnp.float32:
        is_blurred = counts & (jnp.abs(x) * 2.0**-23 > base.scale)
        problem = f"{label} has {{}}, which float32 rounds by more than the distribution's scale."
        yield Finding(is_blurred, x, problem, TURN_ON_X64)


def _of_observation(label: str, obs: Any, support: supports.Constraint) -> Iterator[Finding]:
    x, present = (obs.data, obs.present) if is_masked(obs) else (obs, jnp.ones(obs.shape, bool))
    if jnp.issubdtype(x.dtype, jnp.inexact):
        yield Finding(present & ~jnp.isfinite(x), x, f"{label} is observed at {{}}.", _HOW_TO_MASK)
    if not supports.is_whole_line(support):
        support = supports.elementwise(support)
        inside = supports.contains(support, x.astype(jnp.result_type(x, int)))
        kind = type(support).__name__.lstrip("_")
        remedy = "Correct the data, or choose a distribution that allows them."
        if isinstance(support, constraints.integer_interval) or support is constraints.boolean:
            remedy += " Classes are whole numbers from 0, not from 1."
        is_bad = present.all(tuple(range(-support.event_dim, 0))) & ~inside
        yield Finding(
            is_bad, x, f"{label} is observed at {{}}, outside its support, {kind}.", remedy
        )


def _of_parameters(label: str, d: dist.Distribution, counts: Any) -> Iterator[Finding]:
    valid = scoring.valid_parameters(d)
    parameters = parts.parameters(d)
    for name, (value, constraint) in parameters.items():
        value = jnp.asarray(value)
        is_bad = ~valid[name] if name in valid else jnp.isnan(value)
        if constraint is constraints.positive:
            is_bad |= value == 0
        if name == "high" and "low" in parameters:
            is_bad |= value < parameters["low"][0]
        if is_bad.ndim > len(d.batch_shape) or not scoring.fits(is_bad, jnp.zeros(d.batch_shape)):
            is_bad &= jnp.any(counts)
        elif is_bad.size == 1:
            is_bad, value = (
                is_bad.reshape(()) & jnp.any(counts),
                value.reshape(value.shape[is_bad.ndim :]),
            )
        else:
            event = value.shape[is_bad.ndim :]
            is_bad &= counts
            value = jnp.broadcast_to(value, is_bad.shape + event)
        need = "a number" if name not in valid else type(constraint).__name__.lstrip("_")
        problem = f"{label} has an invalid {name} for its {type(d).__name__}: {{}}."
        yield Finding(
            is_bad,
            value,
            problem,
            f"It must be valid ({need}): correct the data that it comes from.",
        )
    if not parameters or isinstance(
        d,
        dist.TransformedDistribution
        | dist.TwoSidedTruncatedDistribution
        | dist.LeftTruncatedDistribution
        | dist.RightTruncatedDistribution,
    ):
        for inner in jax.tree.leaves(vars(d), is_leaf=parts.is_part):
            if isinstance(inner, dist.Distribution):
                yield from _of_parameters(label, inner, jnp.all(counts))


class Lookup(NamedTuple):
    """An index that JAX would clamp, and a way to spoil what is read with it."""

    finding: Finding
    spoil: Callable[[jax.Array, jax.Array], jax.Array]


def at_lookup(eqn: Equation, operands: list) -> Iterator[Lookup]:
    """Only plain `x[i]` counts: `.at[i].get(mode=...)` and `lax.dynamic_slice` are deliberate."""
    if eqn.primitive not in (jax_primitives.dynamic_slice_p, jax_primitives.gather_p):
        return
    if not compat.is_part_of_indexing(eqn):
        return
    if eqn.primitive is jax_primitives.gather_p:
        numbers = eqn.params["dimension_numbers"]
        axes = {axis: operands[1][..., i] for i, axis in enumerate(numbers.start_index_map)}
        offset_axes = numbers.offset_dims
    else:
        axes = dict(enumerate(map(jnp.asarray, operands[1:])))
        offset_axes = tuple(axes)
    for axis, index in axes.items():
        length = jnp.shape(operands[0])[axis]
        if eqn.params["slice_sizes"][axis] != 1:
            continue
        is_bad = (index < 0) | (index >= length)

        def spoil(out: jax.Array, now: jax.Array, is_bad: jax.Array = is_bad) -> jax.Array:
            other = (
                out * jnp.nan
                if jnp.issubdtype(out.dtype, jnp.inexact)
                else out ^ jnp.ones_like(out)
            )
            return jnp.where(now & jnp.expand_dims(is_bad, offset_axes), other, out)

        problem = f"an axis of length {length} is indexed by {{}}. JAX would clamp that silently."
        remedy = f"Indices run from 0 to {length - 1}. If your codes start at 1, subtract 1."
        yield Lookup(
            Finding(is_bad, jnp.where(index < 0, index - length, index), problem, remedy), spoil
        )


def at_wraparound(eqn: Equation, operands: list) -> Iterator[Finding]:
    """Where `x[i]` adds the length to negative indices."""
    if eqn.primitive is not jax_primitives.select_n_p or isinstance(eqn.invars[1], core.Literal):
        return
    if jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.signedinteger) and compat.is_part_of_indexing(
        eqn
    ):
        problem = "an array is indexed by {}, which reads its last entry."
        remedy = "pandas uses -1 for a missing category. If that is what it is, drop those rows."
        yield Finding(operands[1] == -1, operands[1], problem, remedy)
