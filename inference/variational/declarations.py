"""Finds the parameters and minibatches that a NumPyro model and its guide declare as they run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import probprim as pp
from probprim._util.declared import FIRST_VALUE, Declarations, supplied

from ..runtime import executors


class Declared(NamedTuple):
    """What a model and its guide declare. The dicts are by the name of a parameter."""

    params: dict[str, Any]  # Their first values.
    constraints: dict[str, Any]
    noted: Declarations
    to_sum: list[str]  # The model's latents that are marked to enumerate, and are not the guide's.


def declared_by(model: Callable, guide: Callable | None, given: tuple, key: jax.Array) -> Declared:
    """Returns what the model and the guide declare, when `given` their arguments and keywords.

    The guide runs first, as in NumPyro, so its first values and batch sizes prevail.
    """
    params: dict[str, Any] = {}
    constraints, sites = {}, []
    noted = Declarations()
    for fun in filter(None, (guide, model)):
        noted.ranks.clear()
        asked = supplied(fun, params=dict(params), noted=noted, is_guide=fun is guide)
        sites.append(pp.graph(asked)(*given[0], **given[1]).sites)
        if noted.ranks:
            for name, pair in _first_values(asked, given, key, noted).items():
                params[name], constraints[name] = pair
    lacking = set() if guide is None else noted.enumerated & sites[-1].keys() - sites[0].keys()
    return Declared(params, constraints, noted, sorted(lacking))


def _first_values(model: Callable, given: tuple, key: jax.Array, noted: Declarations) -> dict:
    """Returns the first value and the constraint of each declared parameter, by name."""

    def visit(site: pp.Site, key: Any, _: Any) -> tuple[Any, Any]:
        if site.kind != "sample" or site.obs is not None:
            return site.obs, site.obs if FIRST_VALUE in site.name else None
        try:
            return site.sample(key), None
        except pp.ModelError:  # It is improper.
            return site.dist.support.feasible_like(jnp.zeros(site.dist.shape())), None

    def run(key: jax.Array) -> dict[str, Any]:
        results = pp.interpret(supplied(model, key=key), visit)(key, {}, *given[0], **given[1])[1]
        records = {name.partition(FIRST_VALUE)[2]: x for name, x in results.items()}
        return {name: _of_one_step(records[name], ranks) for name, ranks in noted.ranks.items()}

    return executors.current().compile_closure(run, key)(key)


def _of_one_step(record: Any, ranks: list[int]) -> Any:
    """Returns a parameter's record without the leading axes that any scans have added.

    A parameter that is declared in a scan is recorded at every step. `ranks` has each leaf's own
    number of axes.
    """
    leaves, tree = jax.tree.flatten(record)
    return jax.tree.unflatten(tree, [x[(0,) * (x.ndim - n)] for x, n in zip(leaves, ranks)])
