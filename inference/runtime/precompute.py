"""Runs `Target.precompute` as a program of its own, before the loops that use its result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from probprim import Target

from . import executors
from .arrays import types_of


def precomputed(
    target: Target,
    sufficient_statistics: bool = True,
    *,
    vectorised: bool = False,
    anchors: Any = None,
) -> tuple[Target, Callable[[], Target]]:
    """Returns an example of the precomputed target, and a function that waits for the real one.

    The example serves to trace the next programs while this one compiles. A reparameterized target
    is first given the `anchors`, if any.
    """
    executor = executors.current(vectorised=vectorised)
    program = executor.compile(_precompute, (sufficient_statistics,), (target, anchors))
    leaves = executor.publish(jax.tree.leaves(target))
    ready = functools.cache(lambda: _filled(program(target, anchors), leaves))
    return _filled(program.types, types_of(leaves)) if program.executable else ready(), ready


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """A marker for a leaf of the program's argument, which the program would copy to return."""

    place: int


def _precompute(sufficient_statistics: bool, target: Target, anchors: Any) -> Target:
    unchanged = {id(x): _Unchanged(place) for place, x in enumerate(jax.tree.leaves(target))}
    target = target if anchors is None else target.reparameterize(anchors)
    ready = target.precompute(sufficient_statistics=sufficient_statistics)
    return jax.tree.map(lambda x: unchanged.get(id(x), x), ready)


def _filled(target: Target, leaves: list) -> Target:
    """Returns the target with each `_Unchanged` marker replaced by its leaf among `leaves`."""

    def is_marker(x: Any) -> bool:
        return isinstance(x, _Unchanged)

    return jax.tree.map(lambda x: leaves[x.place] if is_marker(x) else x, target, is_leaf=is_marker)
