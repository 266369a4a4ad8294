"""`Task`: a model with its arguments, parameters and minibatches, as `vi` sees it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp

from ..runtime import minibatches
from ..runtime.minibatches import Batches


class _Same:
    """Anything, as static data that is equal only to itself."""

    def __init__(self, value: Any):
        self.value = value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrays:
    """Any pytree, with only some of its arrays as leaves. An Equinox module has functions too."""

    leaves: list[Any]
    rest: _Same = field(metadata={"static": True})

    def whole(self) -> Any:
        tree, others = self.rest.value
        return tree.unflatten([b if a is None else a for a, b in zip(self.leaves, others)])

    def visible(self) -> Any:
        """The user's own tree, with None in place of all that is not a leaf here."""
        return self.rest.value[0].unflatten(self.leaves)


def _split(tree: Any, is_leaf: Callable[[Any], bool]) -> Arrays:
    leaves, structure = jax.tree.flatten(tree)
    others = [None if is_leaf(x) else x for x in leaves]
    return Arrays([x if is_leaf(x) else None for x in leaves], _Same((structure, others)))


def learnable(params: Any) -> Arrays:
    """Its floats and arrays of floats."""

    def is_real(x: Any) -> bool:
        is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
        return isinstance(x, float) or (is_array and jnp.issubdtype(x.dtype, jnp.floating))

    return jax.tree.map(jnp.asarray, _split(params, is_real))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    given: Arrays
    model: Callable = field(metadata={"static": True})
    has_params: bool = field(metadata={"static": True})
    batches: Batches = field(metadata={"static": True})

    def model_with(self, params: Arrays) -> Callable:
        return functools.partial(self.model, params.whole()) if self.has_params else self.model

    def frozen(self, fun: Callable) -> Callable:
        """`fun` with the arguments, and with any globals as they are now."""
        args, kwargs = self.given.whole()
        return pp.freeze(fun)(*args, **kwargs)

    def rows(self, seed: jax.Array) -> dict[str, jax.Array]:
        return minibatches.rows(self.batches, seed)


def make(model: Callable, params: Any, batch_size: Any, args: tuple, kwargs: dict) -> Task:
    given = _split((args, kwargs), lambda x: isinstance(x, jax.Array))
    task = Task(given, model, params is not None, ())
    if batch_size is None:
        return task
    plates = pp.graph(task.model_with(learnable(params)))(*args, **kwargs).plates
    return Task(
        given, model, task.has_params, minibatches.of_plates(minibatches.sizes(batch_size), plates)
    )
