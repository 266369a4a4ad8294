"""`predict`: simulate the rest of a model, for each of many draws."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import usage_error
from .._util.keys import as_key
from ..analysis.missing import stage_whole
from ..core.inventory import Inventory
from ..core.site import Key, Named, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.walker import run_program
from ..jaxpr.layout import PyTree


@jax.tree_util.register_pytree_node_class
class Predictions(dict):
    """The predictions of a model with branches. `active[name]` says which draws were made."""

    def __init__(self, draws: Named, active: Named):
        super().__init__(draws)
        self.active = active

    def tree_flatten(self) -> tuple[tuple[Named, Named], None]:
        return (dict(self), self.active), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Named, Named]) -> "Predictions":
        return cls(*children)


def predict(model: Model, *, num_samples: int | None = None) -> Callable[..., Named]:
    """Predictive draws, as a function `(key, samples, *args)` that returns a dict by name.

    For each draw in `samples`, every site that is not there is drawn afresh, observed ones too,
    and deterministic values are computed anew. The leading axes of `samples` are kept, and
    `num_samples` adds one after them. With `{}` for `samples`, the draws are from the prior.
    If the model has branches, the dict's `.active` says which draws were made.

    >>> def model(x):
    ...     pp.deterministic("mean", pp.sample("b", dist.Normal()) * x)
    >>> pp.predict(model)(jax.random.key(0), {"b": [2.0, 3.0]}, [10.0, 20.0])["mean"].tolist()
    [[20.0, 40.0], [30.0, 60.0]]
    """
    require_model(model)
    if not (num_samples is None or (isinstance(num_samples, int | np.integer) and num_samples > 0)):
        raise usage_error(
            f"predict was given num_samples={num_samples!r}.",
            "Give a positive integer, or None for one draw for each of `samples`.",
        )

    def predicted(key: jax.Array, samples: Mapping, /, *args: Any, **kwargs: Any) -> Named:
        key, program = as_key(key), stage_whole(model, args, kwargs)
        given, leading = _given(program.sites, samples)
        repeats = () if num_samples is None else (int(num_samples),)
        return _predict(key, program, given, _Shapes((leading, repeats)))

    return predicted


@jax.tree_util.register_static
class _Shapes(tuple):
    """The leading axes of the samples, and the axes that `num_samples` adds."""


def _given(sites: Inventory, samples: Mapping) -> tuple[Named, tuple[int, ...]]:
    """Returns the values of random sites, and the leading axes that they all must share."""
    sites.check_names(samples, "predict", ("latent", "observed", "deterministic"))
    names = [name for name in sites.names("latent", "observed") if name in samples]
    if not samples:
        return {}, ()
    first = sites[names[0] if names else next(iter(samples))]
    shape = first.arrays(samples[first.spec.name])[0].shape
    leading = shape[: max(len(shape) - len(first.shapes[0]), 0)]
    return {name: sites[name].conform(samples[name], leading) for name in names}, leading


@compiled
def _predict(key: jax.Array, program: Program, given: Named, shapes: _Shapes) -> Named:
    sites, (leading, repeats) = program.sites, shapes

    def draw(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        entry = sites[site.name]
        if value is not None or site.kind == "factor":
            return value, None
        if entry.role == "hidden":
            return site.obs, None
        if entry.spec.is_partial:  # Its observed site is drawn whole.
            return jax.tree.map(jnp.zeros_like, entry.spec.leaves[0]), None
        value = site.sample(key)
        return value, None if entry.in_while else (entry.cast(value), jnp.array(True))

    def simulate(key: jax.Array, values: Named) -> Named:
        return run_program(program, draw, key, values)[1]

    for in_axes in [(0, None)] * len(repeats) + [(0, 0)] * len(leading):
        simulate = jax.vmap(simulate, in_axes)
    keys = jax.random.split(key, math.prod(leading + repeats)).reshape(leading + repeats)
    made = {name: pair for name, pair in simulate(keys, given).items() if pair is not None}
    draws = {name: value for name, (value, _) in made.items()}
    if any(sites[name].in_branch for name in made):
        return Predictions(draws, {name: active for name, (_, active) in made.items()})
    return draws
