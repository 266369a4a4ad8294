"""Makes a distribution from a function that draws a value, and one that scores it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints

from .errors import usage_error
from .fingerprint import Closure, closure


def packaged(draw: Callable, score: Callable, supports: Any, has_rsample: bool) -> Any:
    """Returns the distribution of `draw(key)`, whose log density is `score(value)`.

    The result is a pytree, whose leaves are the data.

    `supports` has a constraint for each array of a value. NumPyro's class allows only one array,
    so for any other pytree the result has the same methods, and another class.
    """
    key = jax.random.key(0)
    sampler = closure(draw, key)
    like = jax.eval_shape(sampler, key)
    tree = OfTree(sampler, closure(score, like), supports, has_rsample)
    return OfArray(tree, like.shape) if isinstance(like, jax.ShapeDtypeStruct) else tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OfTree:
    """A distribution of pytrees. The arrays of several values have the same leading axes."""

    _draw: Closure
    _score: Closure
    support: Any
    has_rsample: bool = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Distribution({jax.tree.map(jnp.shape, self._like)})"

    @property
    def _like(self) -> Any:
        """The shapes and types of one value."""
        return jax.eval_shape(self._draw, jax.random.key(0))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Any:
        keys = jax.random.split(key, math.prod(sample_shape)).reshape(sample_shape)
        return _for_each(len(sample_shape), self._draw, keys)

    def log_prob(self, value: Any) -> jax.Array:
        types = jax.tree.leaves(self._like)
        tree: Any = jax.tree.structure(self._like)
        try:
            leaves = [jnp.asarray(x) for x in tree.flatten_up_to(value)]
        except ValueError:
            leaves = []
        rank = leaves[0].ndim - types[0].ndim if leaves else -1
        if rank < 0 or any(
            x.shape != leaves[0].shape[:rank] + y.shape for x, y in zip(leaves, types)
        ):
            shapes = jax.tree.map(jnp.shape, self._like)
            raise usage_error(
                f"log_prob was given {value!r:.80}.", f"A value has the shapes {shapes}."
            )
        arrays = [x.astype(like.dtype) for x, like in zip(leaves, types)]
        log_prob = _for_each(rank, self._score, tree.unflatten(arrays))
        for x, array in zip(leaves, arrays):
            if array.dtype.kind != "f":  # A count that is no whole number is impossible.
                log_prob = jnp.where((x == array).all(range(rank, x.ndim)), log_prob, -jnp.inf)
        return log_prob


@jax.jit(static_argnums=0)
def _for_each(num_axes: int, fun: Callable, arguments: Any) -> Any:
    """Maps `fun` over the first `num_axes` axes of its arguments."""
    for _ in range(num_axes):
        fun = jax.vmap(fun)
    return fun(arguments)


class OfArray(dist.Distribution):
    """A distribution of one array, which is one event."""

    pytree_data_fields = ("_whole",)

    def __init__(self, whole: OfTree, shape: tuple[int, ...]):
        self._whole = whole
        super().__init__(event_shape=shape)

    @property
    def support(self) -> constraints.Constraint:
        own = self._whole.support
        count = self.event_dim - own.event_dim
        return constraints.independent(own, count) if count else own

    @property
    def has_rsample(self) -> bool:
        return self._whole.has_rsample

    @property
    def mean(self) -> jax.Array:
        raise NotImplementedError("A program's mean has no formula. Use pp.expectation, or draws.")

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self._whole.sample(key, sample_shape)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return self._whole.log_prob(value)
