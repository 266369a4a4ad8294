"""`update`: change some latents of a trace, and weigh the change.

The log weight is the change in the log density, less the terms of the latents that the move draws
from their priors, forwards or in reverse. Each of those terms cancels against the chance of
proposing that latent, which leaves the ratio of Metropolis and Hastings.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import usage_error
from .._util.keys import as_key
from .._util.labels import Labels, keyed, labels_of
from ..analysis.by_label import in_order, paths_of
from ..core.site import Key, Named, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.trace import Trace, record
from ..jaxpr.layout import PyTree
from .given import stage_given
from .trace import with_labelled_values


def update(
    model: Model, *, redraw: str | Sequence[str] = ()
) -> Callable[..., tuple[Trace, jax.Array, Named]]:
    """Returns a proposal over the model's own sites, as a function `(key, trace, values, *args)`.

    The latents in `values` take those values. Those in `redraw`, and those whose branch becomes
    active, are drawn from their priors. The others stay as they are in `trace`.

    It returns `(trace, log_weight, discarded)`. If `values` were proposed symmetrically,
    `log_weight` is the log ratio of Metropolis and Hastings. `discarded` has the old values of the
    latents in `values` and in `redraw`.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> old = pp.trace(pp.substitute(model, {"x": 2.0}))(jax.random.key(0))
    >>> new, log_weight, discarded = pp.update(model)(jax.random.key(1), old, {"x": 0.0})
    >>> float(new.values["x"]), round(float(log_weight), 3), float(discarded["x"])
    (0.0, 2.0, 2.0)
    """
    require_model(model)
    redrawn = dict.fromkeys([redraw] if isinstance(redraw, str) else redraw)

    def updated(
        key: jax.Array, trace: Trace, values: Mapping[str, PyTree], /, *args: Any, **kwargs: Any
    ) -> tuple[Trace, jax.Array, Named]:
        key = as_key(key)
        if not isinstance(trace, Trace):
            raise usage_error(
                f"update was given {trace!r:.80} in place of a trace.",
                "Pass the key, then a result of pp.trace or pp.update, then the new values.",
            )
        record = labels_of(values) | labels_of(trace.values)
        program = stage_given(model, args, kwargs, keyed(trace.values, record))
        sites, labels = program.sites, program.facts.labels
        sites.require_fixed_size()
        sites.check_names(redrawn, "redraw", ["latent"])
        given = sites.latent_values(in_order(sites, labels, values), "update", complete=False)
        if both := [name for name in given if name in redrawn]:
            raise sites[both[0]].spec.error("has a value and is in redraw.", "Give only one.")
        old = sites.latent_values(in_order(sites, labels, trace.values), "update's trace")
        active = _activity(program, trace)
        new, log_weight = _update(key, program, old, trace.log_probs, active, given, redrawn)
        discarded = keyed({name: old[name] for name in (*given, *redrawn)}, Labels(labels.axes))
        return with_labelled_values(new, program, bool(record.statistics)), log_weight, discarded

    return updated


def _activity(program: Program, trace: Trace) -> Named:
    """Returns `trace.active`, for the sites of a program whose labels may not be the trace's."""
    old, new, active = labels_of(trace.values), program.facts.labels, dict(trace.active)
    for name in program.sites.names("latent") if old.axes else ():
        entry = program.sites[name]
        if any(path in old and path in new and old[path] != new[path] for path in paths_of(entry)):
            if entry.in_branch:
                raise entry.spec.error(
                    "is in a branch, and has other labels in the trace than in these data.",
                    "Make the trace with data that have the same labels.",
                )
            active[name] = np.ones(entry.axes, bool)
    return active


@compiled
def _update(
    key: jax.Array,
    program: Program,
    old: Named,
    old_log_probs: Named,
    was_active: Named,
    given: Named,
    redrawn: dict[str, None],
) -> tuple[Trace, jax.Array]:
    """Runs the model with the given, redrawn and old latents. Returns the trace and log weight."""
    # The latents that a change of branch can bring in or take out.
    movable = [name for name in old if program.sites[name].in_branch and name not in given]

    def choose(site: Site, key: Key, kept: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        value, stays = kept
        if site.name in redrawn or site.name in movable:
            drawn = dataclasses.replace(site, substitute=None).sample(key)
            stays &= site.name not in redrawn
            value = jax.tree.map(lambda a, b: jnp.where(stays, a, b), value, drawn)
        return value, site.log_prob(value)

    def by_instance(name: str, active: Named) -> jax.Array:
        """Returns whether a site is active, for each index of the loops and maps around it."""
        return active[name].reshape(*program.sites[name].axes, -1).any(-1)

    kept = {name: (x, by_instance(name, was_active)) for name, x in (old | given).items()}
    new = record(program, choose, key, kept)

    def weighed(log_probs: Named, other_activity: Named) -> list[jax.Array]:
        """Returns each site's term in the log weight, from the log densities of one trace.

        A latent that the move draws, either way, cancels against the chance of drawing it.
        `other_activity` has the flags of the other trace.
        """
        terms = {name: x for name, x in log_probs.items() if name not in redrawn}
        for name in terms.keys() & movable:
            stays = by_instance(name, other_activity)
            terms[name] = jnp.where(stays, terms[name].reshape(*stays.shape, -1).sum(-1), 0)
        return [terms[name].sum() for name in sorted(terms)]

    changes = map(
        jnp.subtract, weighed(new.log_probs, was_active), weighed(old_log_probs, new.active)
    )
    return new, jnp.where(new.log_density == -jnp.inf, -jnp.inf, sum(changes, jnp.zeros(())))
