"""`trace`: simulate a model once, and record all that happened."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._util.keys import as_key
from .._util.labels import Labels, keyed
from .._util.shards import on_each_shard
from ..analysis.missing import stage_whole
from ..core.site import Key, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.trace import Trace, record
from ..jaxpr.layout import PyTree


def trace(model: Model) -> Callable[..., Trace]:
    """Simulates the model, as a function `(key, *args)` that returns a `Trace`.

    Of the sites in a `while_loop`, only the effect on the rest of the model is seen.

    >>> def model():
    ...     return jax.vmap(lambda m: pp.sample("x", dist.Normal(m)))(jnp.zeros(3))
    >>> pp.trace(model)(jax.random.key(0)).log_probs["x"].shape
    (3,)
    """
    require_model(model)

    @on_each_shard
    def traced(key: jax.Array, /, *args: Any, **kwargs: Any) -> Trace:
        key, program = as_key(key), stage_whole(model, args, kwargs)
        run = _simulate(key, program)
        program.sites.require_numbers(run.values)
        return with_labelled_values(run, program, "replayed" in program.facts.tags)

    return traced


def with_labelled_values(run: Trace, program: Program, is_replayed: bool) -> Trace:
    """Returns the trace with the program's labels on the keys of its latents.

    With `is_replayed`, the run used the statistics of some fit, and the keys carry those too.
    """
    labels = program.facts.labels
    record = Labels(
        labels.axes, labels.columns, statistics=labels.statistics if is_replayed else ()
    )
    return dataclasses.replace(run, values=keyed(run.values, record))


@compiled
def _simulate(key: jax.Array, program: Program) -> Trace:
    def draw(site: Site, key: Key, _: PyTree) -> tuple[PyTree, jax.Array]:
        value = site.sample(key)
        return value, site.log_prob(value)

    return record(program, draw, key, {})
