"""`interpret`: the walker, as a transformation."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from .._util.errors import usage_error
from .._util.keys import as_key
from ..core.inventory import ROLES
from ..core.site import Handler, Key, Named
from ..core.staging import Model, require_model
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from .given_values import stage_matched


def interpret(
    model: Model,
    handler: Handler,
    *,
    summed: bool = False,
    rules: Mapping[Callable, Callable] | None = None,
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

    def interpreted(key: Key, values: Mapping | None, /, *args: Any, **kwargs: Any) -> tuple:
        key = None if key is None else as_key(key)
        program, values = stage_matched(model, args, kwargs, {} if values is None else values)
        program.sites.check_names(values, "interpret", ROLES)
        return run_program(program, handler, key, values, summed=summed, rules=rules)

    return interpreted
