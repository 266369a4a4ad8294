"""The shape rules of a site: how a distribution, a value and a mask must fit together."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.errors import ModelError
from ..data.arrays import as_array, as_table, is_table, require_finite
from ..data.masked import Masked, hide_where_false, is_masked
from ..jaxpr.layout import ARRAY_TYPES, PyTree, TreeDef
from . import parts
from .parts import Shape


def set_constants_aside(distribution: PyTree, name: str, source: str) -> tuple[PyTree, Callable]:
    """Replaces constant leaves, such as a network's activation function, by None.

    Also returns the function that puts them back into a value of the same structure.
    """
    require_finite(distribution, f"the distribution of site {name!r}", source)
    leaves, tree = parts.split(distribution)

    def is_constant(leaf: object) -> bool:
        is_plain = callable(leaf) or isinstance(leaf, str | int | float)
        return is_plain and not (parts.is_part(leaf) or isinstance(leaf, type))

    constant = list(map(is_constant, leaves))
    if not any(constant) or all(constant):
        return distribution, lambda value: value

    def restore(value: PyTree) -> PyTree:
        drawn = tree.flatten_up_to(value)
        return tree.unflatten([a if c else b for a, b, c in zip(leaves, drawn, constant)])

    return tree.unflatten([None if c else leaf for leaf, c in zip(leaves, constant)]), restore


def check_distribution(distribution: PyTree, name: str, source: str) -> None:
    """Raises a `ModelError` unless every leaf of `distribution` is a usable distribution."""
    with_paths = jax.tree.leaves_with_path(distribution, is_leaf=parts.is_part)
    for path, part in with_paths or [((), distribution)]:
        label = f"site {name!r}" + (f" at {jax.tree_util.keystr(path)}" if path else "")
        if not parts.is_part(part):
            raise ModelError(
                f"{label} was given {part!r:.80}, which is not a distribution.",
                source,
                "Pass a NumPyro distribution such as dist.Normal(0, 1), a pytree of them, or a "
                "pytree of your own with sample, log_prob and support.",
            )
        if isinstance(part, dist.Distribution):
            if parts.has_stale_shape(part):
                raise stale_shape_error(part, label, source)
        elif jax.tree_util.all_leaves([part]) or not hasattr(part, "support"):
            raise ModelError(
                f"the distribution of {label}, a {type(part).__name__}, must be a pytree and have "
                "a support.",
                source,
                "Register it, as with jax.tree_util.register_dataclass, and give it `support`: a "
                "NumPyro constraint, or a pytree of them.",
            )


def stale_shape_error(part: parts.Part, label: str, source: str) -> ModelError:
    return ModelError(
        f"the distribution of {label} has batch_shape {parts.batch_shape(part)}, which does not "
        "match its parameters. That happens when it passes in or out of vmap or scan.",
        source,
        "Pass the parameters instead, and build the distribution beside pp.sample.",
    )


def as_value(value: PyTree, tree: TreeDef, name: str, source: str) -> list[Any]:
    """Returns one array for each leaf of `tree`. A list in a leaf's place becomes an array."""
    what = f"the value of site {name!r}"
    if is_table(value) and not jax.tree_util.treedef_is_leaf(tree):
        table = as_table(value, what, source)
        value = {name: table[name] for name in table}
    require_finite(value, what, source)
    try:
        leaves = _flatten_up_to(tree, value)
    except (ValueError, TypeError):
        given = jax.tree.structure(value)
        raise ModelError(
            f"{what} has the structure {given!s:.300}, but the site has {tree!s:.300}.",
            source,
            "Give a value with the same containers and keys as the site.",
        ) from None
    return [as_array(leaf, what, source) for leaf in leaves]


def _flatten_up_to(tree: TreeDef, value: PyTree) -> list[Any]:
    """Returns the subtrees of `value` at the leaves of `tree`, skipping constants set aside."""
    try:
        return tree.flatten_up_to(value)
    except ValueError:  # The value may hold constants where the site has None.
        template = tree.unflatten([True] * tree.num_leaves)
        is_random, wider = jax.tree.flatten(template, is_leaf=lambda node: node is None)
        leaves = wider.flatten_up_to(value)  # type: ignore[attr-defined]
        if any(isinstance(x, ARRAY_TYPES) for x, kept in zip(leaves, is_random) if not kept):
            raise
        return [x for x, kept in zip(leaves, is_random) if kept]


def shape_error(name: str, source: str, given: Shape, wanted: Shape, path: str = "") -> ModelError:
    """Returns the error for a value of the shape `given`, at a site of the shape `wanted`."""
    problem = (
        f"the value given for site {name!r}{path} has shape {given}, "
        f"but the site has shape {wanted}."
    )
    remedy = "Give them the same shape. Each enclosing vmap or scan adds a leading axis to a site."
    if [n for n in given if n != 1] == [n for n in wanted if n != 1]:
        remedy = f"Reshape the value to {wanted}, or give the distribution the value's shape."
    with contextlib.suppress(ValueError):  # The shapes may not broadcast at all.
        scored, size = math.prod(np.broadcast_shapes(given, wanted)), math.prod(given)
        if scored > size:
            problem += f"\nBroadcasting them would score {scored:,} points instead of {size:,}."
    return ModelError(problem, source, remedy)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1]))


def fit_to_observation(part: parts.Part, obs: PyTree, name: str, source: str) -> parts.Part:
    """Returns `part` enlarged to the shape of `obs`, or raises if it cannot be."""
    wanted = [leaf.shape for leaf in jax.tree.leaves(parts.value_type(part))]
    given = [leaf.shape for leaf in jax.tree.leaves(obs, is_leaf=is_masked)]
    if given == wanted:
        return part
    if isinstance(part, dist.Distribution):
        cut = max(len(given[0]) - part.event_dim, 0)
        batch, event = given[0][:cut], given[0][cut:]
        if event != part.event_shape or not broadcasts_to(part.batch_shape, batch):
            raise shape_error(name, source, given[0], wanted[0])
        return part.expand(batch)
    leading = given[0][: max(len(given[0]) - len(wanted[0]), 0)]
    for one_given, one_wanted in zip(given, wanted):
        if one_given != leading + one_wanted:
            raise shape_error(name, source, one_given, leading + one_wanted)
    return parts.repeat(part, leading)


def apply_mask(part: parts.Part, obs: PyTree, mask: Any, name: str, source: str) -> PyTree:
    """Returns `obs` with whole events marked as missing where `mask` is false."""
    mask = as_array(mask, f"the mask of site {name!r}", source)
    batch = parts.batch_shape(part)
    if is_masked(mask) or jnp.issubdtype(mask.dtype, jnp.inexact):
        raise ModelError(
            f"the mask of site {name!r} must be a plain array of booleans.",
            source,
            "Make it true where there is an observation. To weight observations, use pp.factor.",
        )
    if not broadcasts_to(mask.shape, batch):
        raise ModelError(
            f"the mask of site {name!r} has shape {mask.shape}, but the site's independent draws "
            f"have shape {batch}.",
            source,
            "Give one flag for each draw. One coordinate of a multivariate draw cannot be masked.",
        )

    def hide(leaf: Any) -> Masked:
        xp = np if isinstance(mask, np.ndarray) else jnp
        flags = mask.astype(bool).reshape(mask.shape + (1,) * (len(leaf.shape) - len(batch)))
        return hide_where_false(leaf, xp.broadcast_to(flags, leaf.shape))

    return jax.tree.map(hide, obs, is_leaf=is_masked)
