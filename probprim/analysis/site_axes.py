"""Finds which axes of a site's parameters and observation are axes of its value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from numpyro import distributions as dist

from ..core.primitives import SiteSpec
from ..distributions import parts

_WRAPPERS = (
    dist.Independent,
    dist.ExpandedDistribution,
    dist.MaskedDistribution,
    dist.TransformedDistribution,
)
_CHAINS = (dist.GaussianRandomWalk, dist.GaussianStateSpace)
_KNOWN_PACKAGES = ("builtins", "collections", "jax", "numpy", "numpyro", "probprim")


@dataclass(frozen=True)
class _Operand:
    """A stand-in for one of a site's arrays, around which its distribution is rebuilt."""

    number: int
    shape: tuple[int, ...]


class Shared(NamedTuple):
    """An operand's axis that runs along an axis of the value. Both count from the end."""

    operand: int
    own_axis: int
    axis: int
    is_of_matrix: bool = False  # Whether it is one of the two axes of a covariance or its factor.


class Outline(NamedTuple):
    """What the labels need to know of one array of a site's value.

    Attributes:
        shared: The axes of the site's operands that run along its own.
        chain_axis: The axis along which its distribution is a chain in time, if it is one.
        observation: The operands that hold its observation.
        num_outcomes: The number of categories of its distribution, if it has categories.
    """

    shared: list[Shared]
    chain_axis: int | None = None
    observation: tuple[int, ...] = ()
    num_outcomes: int | None = None


def outlines(spec: SiteSpec, shapes: Sequence[tuple[int, ...]]) -> list[Outline]:
    """Returns the outline of each array of a site's value, given the shapes of its operands."""
    operands = [_Operand(*pair) for pair in enumerate(shapes)]
    if spec.kind == "sample" and operands and all(map(_takes_any_leaves, spec.fields.classes())):
        distribution, observation, *_ = spec.fields.build(operands)
        own = parts.split(distribution)[0]
        if len(own) == len(spec.leaves) and all(isinstance(x, dist.Distribution) for x in own):
            observed = spec.tree.flatten_up_to(observation) if spec.observed else [None] * len(own)
            return [_outline(*one) for one in zip(own, observed, spec.leaves)]
    if len(spec.leaves) == 1:
        return [Outline(list(_of_same_shape(operands, spec.leaves[0].shape)))]
    return [Outline([]) for _ in spec.leaves]


def _takes_any_leaves(cls: type) -> bool:
    """Returns whether a class can be rebuilt around stand-ins for its arrays."""
    return issubclass(cls, dist.Distribution) or cls.__module__.split(".")[0] in _KNOWN_PACKAGES


def _outline(d: Any, observation: Any, leaf: jax.ShapeDtypeStruct) -> Outline:
    """Returns the outline of one array, from its distribution and observation over `_Operand`s."""
    observed = _operands_in(observation)
    shared = list(_of_same_shape(observed, leaf.shape))
    while isinstance(d, _WRAPPERS):
        for name, x in vars(d).items():
            if name == "transforms":  # NumPyro's own have only parameters that broadcast.
                affine = [one for one in x if isinstance(one, dist.transforms.AffineTransform)]
                shared += (y for x in _operands_in(affine) for y in _broadcast(x, 0, 0, leaf.shape))
            if name != "base_dist":
                shared += _of_same_shape(_operands_in(x), leaf.shape)
        d = d.base_dist
    for name, x in vars(d).items():
        rank = _event_rank(d, name) if isinstance(x, _Operand) else None
        if rank is None:
            shared += _of_same_shape(_operands_in(x), leaf.shape)
        else:
            shared += _broadcast(x, rank, len(d.event_shape), leaf.shape)
    chain_axis = -len(d.event_shape) if isinstance(d, _CHAINS) else None
    return Outline(shared, chain_axis, tuple(x.number for x in observed), _num_outcomes(d))


def _operands_in(tree: Any) -> list[_Operand]:
    operands = []
    for x in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dist.Distribution)):
        if isinstance(x, dist.Distribution):
            operands += _operands_in(list(vars(x).values()))
        elif isinstance(x, _Operand):
            operands.append(x)
    return operands


def _event_rank(d: dist.Distribution, name: str) -> int | None:
    """Returns the number of axes that a parameter has for a single draw, if the class says so."""
    declared = getattr(type(d), "arg_constraints", None)
    constraint = declared.get(name) if isinstance(declared, dict) else None
    if constraint is None or dist.constraints.is_dependent(constraint):
        return None
    return constraint.event_dim


def _of_same_shape(operands: Sequence[_Operand], shape: tuple[int, ...]) -> Iterator[Shared]:
    """Yields every axis of each operand that has exactly the value's shape."""
    for x in operands:
        if x.shape == shape:
            yield from (Shared(x.number, axis, axis) for axis in range(-len(shape), 0))


def _broadcast(x: _Operand, rank: int, event_rank: int, shape: tuple[int, ...]) -> Iterator[Shared]:
    """Yields the axes that a parameter shares with a value of this `shape`.

    `rank` and `event_rank` are the numbers of axes that the parameter and the value have for a
    single draw.
    """
    for own_axis in range(-len(x.shape), 0):
        if own_axis < -rank:
            axis = own_axis + rank - event_rank
        elif event_rank == 1:
            axis = -1
        else:
            continue
        if axis >= -len(shape) and x.shape[own_axis] == shape[axis]:
            yield Shared(x.number, own_axis, axis, rank > 1 and own_axis >= -rank)


def _num_outcomes(d: dist.Distribution) -> int | None:
    if isinstance(d, dist.BernoulliProbs | dist.BernoulliLogits):
        return 2
    if isinstance(d, dist.CategoricalProbs | dist.CategoricalLogits):
        weights = vars(d).get("probs", vars(d).get("logits"))
        return weights.shape[-1] if isinstance(weights, _Operand) else None
    return None
