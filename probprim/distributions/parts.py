"""A site's distribution as a tree of parts, each a NumPyro distribution or a user's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ..jaxpr.layout import PyTree, TreeDef
from .supports import Constraint, support_of

Shape = tuple[int, ...]
Part = Any
# These only reshape or mask the distribution inside them.
WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def unwrapped(part: Part) -> Part:
    """Returns the distribution inside any `WRAPPERS`, or `part` itself if it is not wrapped."""
    return unwrapped(part.base_dist) if isinstance(part, WRAPPERS) else part


def replacement(table: dict[type, Any], d: dist.Distribution, method: str) -> Any:
    """Returns the entry of `table` for the class of `d` or its nearest base class, or None.

    A subclass that defines its own `method` does not inherit an entry.
    """
    for cls in type(d).__mro__:
        if cls in table or method in vars(cls):
            return table.get(cls)
    return None


def is_part(node: object) -> bool:
    """Returns whether `node` is a NumPyro distribution, or an object that can sample and score."""
    return isinstance(node, dist.Distribution) or (
        hasattr(node, "log_prob") and hasattr(node, "sample") and not isinstance(node, type)
    )


def split(distribution: PyTree) -> tuple[list[Part], TreeDef]:
    """Returns the parts of a tree of distributions, and the tree's structure."""
    return jax.tree.flatten(distribution, is_leaf=is_part)


def paired(distribution: PyTree, value: PyTree) -> list[tuple[Part, PyTree]]:
    """Returns each part together with its own subtree of the value."""
    parts, tree = split(distribution)
    return list(zip(parts, tree.flatten_up_to(value)))


def map_parts(fun: Callable[..., PyTree], distribution: PyTree, *trees: PyTree) -> PyTree:
    """Returns `fun(part, *subtrees)` for each part, in the distribution's own structure."""
    return jax.tree.map(fun, distribution, *trees, is_leaf=is_part)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Repeated:
    """Independent draws from a user's distribution, along new leading axes."""

    base: Part
    batch_shape: Shape = field(metadata={"static": True})

    @property
    def support(self) -> PyTree:
        return self.base.support

    def vectorize(self, fun: Callable) -> Callable:
        """Returns `fun` mapped over every axis of `batch_shape`."""
        for size in reversed(self.batch_shape):
            fun = jax.vmap(fun, axis_size=size)
        return fun

    def sample(self, key: jax.Array) -> PyTree:
        keys = jax.random.split(key, math.prod(self.batch_shape)).reshape(self.batch_shape)
        return self.vectorize(self.base.sample)(keys)

    def log_prob(self, value: PyTree) -> jax.Array:
        return self.vectorize(lambda one: jnp.sum(self.base.log_prob(one)))(value)


def batch_shape(part: Part) -> Shape:
    """Returns the shape of the part's log density. A user's distribution is one event."""
    return tuple(part.batch_shape) if isinstance(part, dist.Distribution | Repeated) else ()


def repeat(part: Part, leading: Shape) -> Part:
    """Returns the distribution of independent draws of `part` along new axes of shape `leading`."""
    if not leading:
        return part
    if isinstance(part, dist.Distribution):
        return part.expand_by(leading)
    base = part.base if isinstance(part, Repeated) else part
    return Repeated(base, leading + batch_shape(part))


def value_type(part: Part) -> PyTree:
    """Returns the shapes and types of one draw, as a tree of `ShapeDtypeStruct`s."""
    if isinstance(part, dist.Distribution):
        dtype = jnp.result_type(int if support_of(part).is_discrete else float)
        return jax.ShapeDtypeStruct(tuple(part.shape()), dtype)
    draw = jax.eval_shape(lambda: part.sample(jax.random.key(0)))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), draw)


def value_types(distribution: PyTree) -> PyTree:
    return map_parts(value_type, distribution)


def leaf_supports(part: Part, value: PyTree) -> list[Constraint]:
    """Returns one constraint for each leaf of `value`.

    In a user's distribution, one constraint may stand for a whole subtree.
    """
    if isinstance(part, dist.Distribution):
        return [support_of(part)]
    supports, tree = jax.tree.flatten(
        part.support, is_leaf=lambda node: isinstance(node, constraints.Constraint)
    )
    subtrees = tree.flatten_up_to(value)  # type: ignore[attr-defined]
    return [one for one, subtree in zip(supports, subtrees) for _ in jax.tree.leaves(subtree)]


def value_leaves(
    distribution: PyTree,
) -> tuple[list[tuple[jax.ShapeDtypeStruct, Constraint]], TreeDef]:
    """Returns the type and the support of each leaf of a draw, and the draw's structure."""
    types = value_types(distribution)
    supports = [x for pair in paired(distribution, types) for x in leaf_supports(*pair)]
    leaves, tree = jax.tree.flatten(types)
    return list(zip(leaves, supports)), tree


def all_supports(distribution: PyTree) -> list[Constraint]:
    return [support for _, support in value_leaves(distribution)[0]]


def parameters(distribution: dist.Distribution) -> dict[str, tuple[ArrayLike, Constraint]]:
    """Returns, by name, each array that a distribution was built from, with its constraint."""
    stored = vars(distribution)
    return {
        name: (stored[name], constraint)
        for name, constraint in distribution.arg_constraints.items()
        if isinstance(stored.get(name), int | float) or hasattr(stored.get(name), "dtype")
    }


def has_stale_shape(distribution: dist.Distribution) -> bool:
    """Returns whether `vmap` or `scan` changed the parameters' shapes but not `batch_shape`."""
    inner = [x for x in vars(distribution).values() if isinstance(x, dist.Distribution)]
    if any(map(has_stale_shape, inner)):
        return True
    if inner or not type(distribution).__module__.startswith("numpyro."):
        return False
    try:
        arrays = parameters(distribution).values()
        shapes = [jnp.shape(x)[: jnp.ndim(x) - constraint.event_dim] for x, constraint in arrays]
    except NotImplementedError:
        return False
    rank = len(distribution.batch_shape)
    has_lost_axes = bool(shapes) and max(map(len, shapes)) < rank
    has_new_axes = any(math.prod(shape[: max(len(shape) - rank, 0)]) > 1 for shape in shapes)
    # MatrixNormal declares its mean as a vector. Its new axes show later, in a draw or a density.
    return has_lost_axes or (has_new_axes and not isinstance(distribution, dist.MatrixNormal))


def has_point_mass(part: Part) -> bool:
    """Returns whether `part` holds a Delta or a hurdle, whose mass at a point no density shows."""
    if not isinstance(part, dist.Distribution):
        return False
    if isinstance(part, dist.Delta) or type(part).__name__.startswith("Hurdle"):
        return True
    return any(map(has_point_mass, jax.tree.leaves(vars(part), is_leaf=is_part)))
