"""`interpret`: the walker, as a transformation."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from .._util.errors import ModelError, usage_error
from ..analysis.missing import stage_whole
from ..data.boundary import as_arguments, as_key
from ..data.masked import is_masked
from ..jaxpr.layout import PyTree
from .control_flow import Key, Named
from .inventory import ROLES, Entry
from .staging import Model, Program, require_model
from .walker import Handler, Walker


def interpret(
    model: Model | Program,
    handler: Handler,
    *,
    summed: bool = False,
    rules: Mapping[Any, Callable] | None = None,
) -> Callable[..., tuple[PyTree, Named]]:
    """Runs a model, asking `handler` what happens at each site.

    Returns a function `(key, values, *args) -> (output, results)`.

    `handler(site, key, value)` sees one unbatched `Site`, that site's own key (None if the
    caller gave none), and this lane's and step's part of `values[site.name]` (None if absent).
    It returns the site's value and any pytree. Those pytrees come back in `results`, by name,
    with an axis for each enclosing `vmap` and `scan`, and zeros where a branch was not taken.

    Args:
        summed: Add the results up over those axes, which is faster than stacking them.
        rules: For functions made by `primitive`, a function to call instead, with the same
            unbatched pytrees.

    >>> def model():
    ...     return jax.vmap(lambda m: pp.sample("x", dist.Normal(m)))(jnp.arange(3.0))
    >>> def means(site, key, value):
    ...     return site.dist.mean, 2 * site.dist.mean
    >>> pp.interpret(model, means)(None, {})[1]["x"].tolist()
    [0.0, 2.0, 4.0]
    """
    require_model(model)
    for primitive in rules or ():
        if not hasattr(primitive, "defvjp") or isinstance(primitive, jax.custom_vjp):
            raise usage_error(
                f"`rules` has the key {primitive!r:.80}.",
                "Its keys must be functions made by pp.primitive.",
            )

    def interpreted(key: Key, values: Mapping | None, /, *args: Any, **kwargs: Any) -> Any:
        key = None if key is None else as_key(key)
        program = model if isinstance(model, Program) else stage_whole(model, args, kwargs)
        sites, values = program.sites, {} if values is None else values
        sites.check_names(values, "interpret", ROLES)
        given = {name: _sliceable(sites[name], value) for name, value in values.items()}
        outs, results = Walker(program, handler, summed, rules).walk(
            program.code.jaxpr, [], key, given
        )
        in_order = {name: results.get(name) for name in sites}
        return program.code.output.build(outs), in_order

    return interpreted


def _sliceable(entry: Entry, value: PyTree) -> PyTree:
    name = entry.spec.name
    if jax.tree_util.treedef_is_leaf(entry.spec.tree):
        value = as_arguments(value, f"the value of site {name!r}")
    for leaf in jax.tree.leaves(value, is_leaf=is_masked):
        if np.shape(leaf)[: len(entry.axes)] != entry.axes:
            raise ModelError(
                f"the value given for site {name!r} has shape {np.shape(leaf)}, but must start "
                f"with {entry.axes}.",
                entry.spec.source,
                "Give it one leading axis for each enclosing vmap or scan, outermost first.",
            )
    return value
