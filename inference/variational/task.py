"""`Task`: a model with its arguments, parameters and minibatches, as `vi` sees it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

import probprim as pp
from probprim._util.declared import supplied
from probprim._util.errors import listed, usage_error

from ..runtime import minibatches
from ..runtime.minibatches import Batches
from .declarations import Declared, declared_by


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
    # If the leaves are unconstrained, the bijection for each entry of the tree, which is a dict.
    bijections: _Same | None = field(default=None, metadata={"static": True})

    def whole(self) -> Any:
        """Returns the user's own tree, with all its parts, and constrained if it has bijections."""
        tree, others = self.rest.value
        whole = tree.unflatten([b if a is None else a for a, b in zip(self.leaves, others)])
        if self.bijections is None:
            return whole
        return {name: jax.tree.map(f, whole[name]) for name, f in self.bijections.value.items()}

    def visible(self) -> Any:
        """Returns the user's own tree, with None in place of all that is not a leaf here."""
        return self.rest.value[0].unflatten(self.leaves)


def _split(tree: Any, is_leaf: Callable[[Any], bool]) -> Arrays:
    leaves, structure = jax.tree.flatten(tree)
    others = [None if is_leaf(x) else x for x in leaves]
    return Arrays([x if is_leaf(x) else None for x in leaves], _Same((structure, others)))


def learnable(params: Any) -> Arrays:
    """Returns the parameters with only their floats and arrays of floats as leaves."""

    def is_real(x: Any) -> bool:
        is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
        return isinstance(x, float) or (is_array and jnp.issubdtype(x.dtype, jnp.floating))

    return jax.tree.map(jnp.asarray, _split(params, is_real))


def _unconstrained(declared: Declared) -> Arrays:
    """Returns the declared parameters' first values, on the unconstrained scale."""
    bijections = {name: biject_to(x) for name, x in declared.constraints.items()}

    def inverse(name: str, x: jax.Array) -> jax.Array:
        free = bijections[name].inv(jnp.asarray(x, float))
        if not isinstance(free, jax.core.Tracer) and not np.isfinite(free).all():
            raise usage_error(
                f"the first value of parameter {name!r} is not inside its constraint.",
                "Start it strictly inside, as at 1.0 for a scale.",
            )
        return free

    free = {x: jax.tree.map(functools.partial(inverse, x), y) for x, y in declared.params.items()}
    return replace(learnable(free), bijections=_Same(bijections))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """A model with the arguments and keywords that it is `given`, and the plates to subsample.

    Parameters that `are_declared`, by NumPyro's `param`, serve the model and the guide.
    """

    given: Arrays
    model: Callable = field(metadata={"static": True})
    has_params: bool = field(metadata={"static": True})
    batches: Batches = field(metadata={"static": True})
    are_declared: bool = field(default=False, metadata={"static": True})

    def model_with(self, params: Arrays) -> Callable:
        """Returns the model with these parameters, as a function of its arguments alone."""
        if self.are_declared:
            return supplied(self.model, params=params.whole())
        return functools.partial(self.model, params.whole()) if self.has_params else self.model

    def guide_with(self, guide: Callable, model_params: Arrays) -> Callable:
        """Returns the guide with any declared parameters supplied."""
        return supplied(
            guide, is_guide=True, params=model_params.whole() if self.are_declared else {}
        )

    def frozen(self, fun: Callable) -> Callable:
        """Returns `fun` frozen with the arguments, and with any globals as they are now."""
        args, kwargs = self.given.whole()
        return pp.freeze(fun)(*args, **kwargs)

    def on_batch(self, fun: Callable, seed: jax.Array) -> Callable:
        """Returns the model or the guide on this step's rows, of its own plates and NumPyro's."""
        if not (rows := minibatches.rows(self.batches, seed)):
            return fun
        fun = supplied(fun, rows=rows)
        args, kwargs = self.given.whole()
        plates = pp.graph(fun)(*args, **kwargs).plates
        return pp.minibatch(fun, {name: x for name, x in rows.items() if name in plates})


def make(model: Callable, has_params: bool, args: tuple = (), kwargs: dict | None = None) -> Task:
    given = _split((args, kwargs or {}), lambda x: isinstance(x, jax.Array))
    return Task(given, model, has_params, ())


def with_batches(task: Task, params: Arrays, batch_size: Any) -> Task:
    """Returns the task with the minibatches that the user's `batch_size` asks for."""
    if batch_size is None:
        return task
    args, kwargs = task.given.whole()
    plates = pp.graph(task.model_with(params))(*args, **kwargs).plates
    return replace(task, batches=minibatches.of_plates(minibatches.sizes(batch_size), plates))


def with_declarations(
    task: Task, params: Arrays, guide: Callable | None, key: jax.Array
) -> tuple[Task, Arrays]:
    """Returns the task and the model's parameters, with what NumPyro's statements ask for.

    A `guide` of None stands for an automatic one.
    """
    found = declared_by(task.model_with(params), guide, task.given.whole(), key)
    if found.params and task.has_params:
        raise usage_error(
            f"model_params is given, and numpyro.param declares {listed(found.params)} too.",
            "Declare all the parameters with numpyro.param, and leave model_params out.",
        )
    # An automatic guide has parameters for every row of a latent, so it takes all those rows.
    whole = found.noted.with_latents if guide is None else ()
    plates = found.noted.plates.items()
    batches = [
        (name, *sizes) for name, sizes in plates if sizes[1] < sizes[0] and name not in whole
    ]
    model = pp.marginalize(task.model, found.to_sum) if found.to_sum else task.model
    task = replace(task, model=model, batches=(*task.batches, *batches))
    if not found.params:
        return task, params
    return replace(task, has_params=True, are_declared=True), _unconstrained(found)
