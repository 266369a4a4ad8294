"""Flattens any pytree, NumPyro distributions included, into arrays and a hashable `Layout`.

NumPyro's own flattening drops fields of some classes, keeps arrays of others as static data, and
orders leaves by string hashes. So a distribution is taken apart here by its attributes instead.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

PyTree = Any
TreeDef = Any  # JAX gives `PyTreeDef` no usable annotations.
ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


@dataclass(frozen=True)
class _Static:
    """A leaf that is no array. It compares by value if it can be hashed, else by identity."""

    key: tuple
    value: object = field(compare=False)


@dataclass(frozen=True)
class _Fields:
    """A distribution without its arrays: its class, and the layouts of its attributes.

    `parameters` are the attributes that NumPyro declares as data, and `settings` are the rest.
    """

    cls: type
    parameters: "Layout"
    settings: "Layout"


@dataclass(frozen=True)
class Layout:
    """All of a pytree but its arrays, in a form that can be hashed and compared."""

    tree: TreeDef
    leaves: tuple[_Static | _Fields | None, ...]  # None stands for an array.

    def build(self, arrays: Iterable[Any]) -> PyTree:
        """Returns the pytree, with the next items of `arrays` in the places of its arrays."""
        remaining = iter(arrays)
        return self.tree.unflatten([_build_leaf(leaf, remaining) for leaf in self.leaves])

    def spread(self, operands: Sequence[Any]) -> list[Any]:
        """Returns a fact for each array of the tree, given one for each operand of a site."""
        return list(operands)

    def classes(self) -> Iterator[type]:
        """Yields the classes of all the nodes, distributions and static values in the tree."""
        nodes = [self.tree]
        while nodes:
            node = nodes.pop()
            nodes.extend(node.children())
            if node.node_data() is not None:
                yield node.node_data()[0]
                yield from map(type, jax.tree.leaves(node.node_data()[1]))
        for leaf in self.leaves:
            if isinstance(leaf, _Fields):
                yield leaf.cls
                yield from leaf.parameters.classes()
                yield from leaf.settings.classes()
            elif leaf is not None:
                yield type(leaf.value)


def flatten(
    tree: PyTree, *, numbers: tuple[type, ...] = (int, float, complex)
) -> tuple[list[Any], Layout]:
    """Returns the arrays of a pytree, and the `Layout` that builds the tree from them.

    Python numbers of the types in `numbers` count as arrays. A `bool` never does.
    """
    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Distribution))
    arrays: list[Any] = []
    kinds: list[_Static | _Fields | None] = []
    for leaf in leaves:
        is_number = isinstance(leaf, numbers) and not isinstance(leaf, bool)
        if isinstance(leaf, Distribution):
            kinds.append(_flatten_distribution(leaf, arrays))
        elif isinstance(leaf, ARRAY_TYPES) or is_number:
            arrays.append(leaf)
            kinds.append(None)
        else:
            key = leaf if isinstance(leaf, Hashable) else id(leaf)
            kinds.append(_Static((type(leaf), key), leaf))
    return arrays, Layout(treedef, tuple(kinds))


def _flatten_distribution(distribution: Distribution, arrays: list[Any]) -> _Fields:
    """Appends a distribution's arrays to `arrays`, and returns the rest of it."""
    # Sites apply supports themselves, and the same way on every NumPyro.
    settings = {**vars(distribution), "_validate_args": False}
    names = distribution.gather_pytree_data_fields()
    parameters = {name: settings.pop(name) for name in names if name in settings}
    parameter_arrays, parameter_layout = flatten(parameters)
    setting_arrays, setting_layout = flatten(_sizes(settings), numbers=())
    arrays += parameter_arrays + setting_arrays
    return _Fields(type(distribution), parameter_layout, setting_layout)


def _sizes(setting: Any) -> Any:
    """Returns a setting with its NumPy integers as Python's, since they are sizes, not arrays."""
    if type(setting) is tuple:
        return tuple(map(_sizes, setting))
    if type(setting) in (dict, OrderedDict):
        return type(setting)((name, _sizes(x)) for name, x in setting.items())
    return int(setting) if isinstance(setting, np.integer) else setting


def _build_leaf(leaf: _Static | _Fields | None, arrays: Iterator[Any]) -> Any:
    if leaf is None:
        return next(arrays)
    if isinstance(leaf, _Static):
        return leaf.value
    distribution: Any = object.__new__(leaf.cls)
    vars(distribution).update(leaf.parameters.build(arrays), **leaf.settings.build(arrays))
    return distribution


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Any pytree in a form that can cross `jit`, whatever its leaves are."""

    arrays: list[Any]
    layout: Layout = field(metadata={"static": True})

    def unpack(self) -> PyTree:
        return self.layout.build(self.arrays)


def pack(tree: PyTree) -> Packed:
    return Packed(*flatten(tree))
