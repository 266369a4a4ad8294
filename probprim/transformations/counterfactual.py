"""`counterfactual`: what a changed model would have made of the same noise.

Each random site is read as a function of its parameters and of independent noise. The three steps
are Pearl's abduction, action and prediction: one run of the actual model recovers the noise behind
each value, and one run of the changed model makes new values from that noise. Where a value does
not determine its noise, as for a discrete site, the noise is drawn given the value.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._util import memory
from .._util.errors import listed
from .._util.keys import as_key
from .._util.labels import Labels, unlabelled
from .._util.shards import on_each_shard
from .._util.surrogates import with_value
from ..analysis.audit import audit
from ..analysis.by_label import paths_of
from ..core.inventory import Entry
from ..core.site import Named, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.walker import run_program
from ..data import notes
from ..data.masked import is_masked, unmasked
from ..distributions import noise, parts, scoring
from ..jaxpr.layout import PyTree
from .given import stage_given
from .given_values import matched
from .predict.draws import Axes, is_missing_latent
from .predict.predict import with_record
from .predictions import Predictions


def counterfactual(model: Model, changed: Model) -> Callable[..., Predictions]:
    """Runs `changed` on the noise behind `model`'s draws, as a function `(key, samples, *args)`.

    The noise is that with which `model` makes each draw in `samples`, and its observations. The
    result has every site of `changed` by name, as that of `predict` does. A site whose distribution
    is as it was keeps its value. One that had no value, as in a branch not taken, is drawn afresh.

    A scalar's noise is its quantile, drawn within the step if the site is discrete. A Categorical
    has Gumbel noise. Of multivariate sites only Gaussian ones are taken.

    >>> def model(dose, y):
    ...     pp.sample("y", dist.Normal(pp.sample("effect", dist.Normal()) * dose), obs=y)
    >>> doubled = lambda dose, y: model(2 * dose, y)
    >>> would = pp.counterfactual(model, doubled)(jax.random.key(0), {"effect": 2.0}, 1.0, 2.5)
    >>> round(float(would["y"]), 3)
    4.5
    """
    require_model(model)
    require_model(changed)

    @on_each_shard
    def imagined(key: jax.Array, samples: Any, /, *args: Any, **kwargs: Any) -> Predictions:
        if hasattr(samples, "stats") and not hasattr(samples, "log_weights"):  # It is a Posterior.
            samples = samples.samples
        kept = frozenset(samples if isinstance(samples, Mapping) else ())
        actual = stage_given(model, args, kwargs, samples, kept=kept)
        own = actual.facts.labels
        with notes.taking(known=notes.current().known | Labels(own.axes, own.columns)):
            other = stage_given(changed, args, kwargs, samples, kept=kept)
        actual.sites.check_names(samples, "counterfactual", ("latent", "deterministic"))
        _require_same_sites(actual, other, samples)
        audit(actual)
        given, leading = matched(actual, samples, {}, ())
        values = {name: one.value for name, one in unlabelled(given).items()}
        sizes = (math.prod(x.axes) * memory.size_of(x.spec.leaves) for x in other.sites.values())
        remedy = "Use fewer draws, as with jax.tree.map(lambda x: x[:, ::10], posterior.samples)."
        memory.require(math.prod(leading) * sum(sizes), "the counterfactual draws", remedy)
        axes = Axes(leading, ())
        draws, flags = _imagined(as_key(key), actual, other, values, axes)
        return with_record(other, samples, draws, flags, axes)

    return imagined


def _require_same_sites(actual: Program, other: Program, samples: Mapping) -> None:
    """Refuses a pair of models, unless the draws give the noise of each site of the changed one."""
    for program in (actual, other):
        program.sites.require_fixed_size()
    if lacking := [name for name in actual.sites.names("latent") if name not in samples]:
        raise actual.sites[lacking[0]].spec.error(
            "has no draws in `samples`, so its noise is not known.",
            "Pass the draws of a fit of this model to these data.",
        )
    for name in other.sites.names("latent", "observed"):
        entry, before = other.sites[name], actual.sites.get(name)
        if is_missing_latent(entry):
            continue
        if before is None or before.spec.kind != "sample" or before.shapes != entry.shapes:
            raise entry.spec.error(
                "is in the changed model, but the model has no random site of that name and shape.",
                "Change only the distributions, or set a site with pp.intervene. If a size comes "
                "from the data, as with .nunique(), give the model the fit's as a number.",
            )
        _require_same_labels(entry, actual.facts.labels, other.facts.labels)
    if factors := other.sites.names("factor"):
        raise other.sites[factors[0]].spec.error(
            "is a factor, so the changed model is no function of its noise.",
            "Write it as an observed site, or leave it out of the changed model.",
        )


def _require_same_labels(entry: Entry, before: Labels, after: Labels) -> None:
    """Refuses a site whose entries have other labels in the changed model, and so other noise."""
    for path in paths_of(entry):
        for axis, row in after.get(path, {}).items():
            old = before.get(path, {}).get(axis, row)
            if moved := [new for new, was in zip(row, old) if new not in (None, was)]:
                unseen = [label for label in moved if label not in old]
                kind = "that the model lacks" if unseen else "in other places"
                raise entry.spec.error(
                    f"has labels {kind} in the changed model: {listed(unseen or moved)}.",
                    "Use the labels of the actual data, and keep the order of their rows.",
                )


class _Fact(NamedTuple):
    """One part of a site as it was, with flags for the entries whose value is known."""

    noise: Any
    value: jax.Array
    parameters: list[jax.Array]
    is_known: jax.Array


@compiled
def _imagined(
    key: jax.Array, actual: Program, other: Program, values: Named, axes: Axes
) -> tuple[Named, Named | None]:
    """Returns the changed model's values for each draw, and their flags if it has branches."""
    names = other.sites.names("latent", "observed", "deterministic")
    names = [name for name in names if not is_missing_latent(other.sites[name])]
    # By site, the classes of its parts. A walk can return only arrays.
    classes: dict[str, list[type]] = {}

    def abduce(site: Site, key: Any, value: PyTree) -> tuple[PyTree, PyTree]:
        """Returns a site's value in the actual model, and a `_Fact` for each of its parts."""
        value = site.obs if value is None else value
        if site.name not in names or other.sites[site.name].spec.kind != "sample":
            return value, None
        pairs = parts.paired(site.dist, value)
        classes[site.name] = [type(parts.unwrapped(d)) for d, _ in pairs]
        keys = jax.random.split(key, len(pairs))
        return value, [_fact(actual.sites[site.name], key, *pair) for key, pair in zip(keys, pairs)]

    def act(site: Site, key: Any, facts: list[_Fact] | None) -> tuple[PyTree, PyTree]:
        """Returns a site's value in the changed model, made from the noise in `facts`."""
        entry = other.sites[site.name]
        if facts is None:
            value = entry.zeros() if entry.role == "latent" else site.obs
        else:
            own, tree = parts.split(site.dist)
            fresh = tree.flatten_up_to(site.sample(key))
            each = zip(own, facts, classes[site.name], fresh)
            value = entry.cast(tree.unflatten([_outcome(entry, *one) for one in each]))
        return value, (value, jnp.array(True)) if site.name in names else None

    def once(row: tuple[jax.Array, Named]) -> Named:
        first, second = jax.random.split(row[0])
        facts = run_program(actual, abduce, first, row[1])[1]
        results = run_program(other, act, second, {x: facts[x] for x in classes})[1]
        return {name: results[name] for name in names}

    count, rank = math.prod(axes.leading), len(axes.leading)
    rows = jax.tree.map(lambda x: jnp.reshape(x, (count, *x.shape[rank:])), values)
    made = memory.map_in_batches(once, (jax.random.split(key, count), rows))
    made = jax.tree.map(lambda x: x.reshape(axes.leading + x.shape[1:]), made)
    has_branches = any(other.sites[name].in_branch for name in names)
    flags = {name: made[name][1] for name in names} if has_branches else None
    return {name: made[name][0] for name in names}, flags


def _fact(entry: Entry, key: jax.Array, part: parts.Part, value: PyTree) -> _Fact:
    """Recovers the noise behind the value of one part of a site."""
    if not isinstance(part, dist.Distribution):
        raise _no_noise(entry, part)
    d, value = scoring.without_masks(part, value)
    x = jnp.asarray(unmasked(value)).astype(parts.value_type(part).dtype)
    is_known = jnp.broadcast_to(True, x.shape)
    if is_masked(value) and value.fill is None:
        is_known = value.present
    own = noise.behind(d, key, x) if noise.kind_of(d) else None
    return _Fact(own, x, _parameters(d), is_known)


def _outcome(entry: Entry, part: parts.Part, fact: _Fact, cls: Any, fresh: jax.Array) -> jax.Array:
    """Returns the value that one part of a changed site makes of the old noise.

    `cls` is the class of the old distribution. Entries whose distribution is unchanged keep their
    value exactly, and entries that had no value take theirs from `fresh`.
    """
    d: Any = parts.unwrapped(part)
    if fact.noise is None or noise.kind_of(d) is None:
        raise _no_noise(entry, part)
    if isinstance(fact.noise, noise.Quantile) != (noise.kind_of(d) == "quantile"):
        raise entry.spec.error(
            "is Categorical in only one of the two models, so they have no noise in common.",
            "Give it a Categorical in both.",
        )
    x, new = noise.made_of(d, fact.noise), _parameters(d)
    if type(d) is cls and list(map(jnp.shape, new)) == list(map(jnp.shape, fact.parameters)):
        flags = [a == b for a, b in zip(new, fact.parameters)]
        if any(one.ndim > len(d.batch_shape) for one in flags) or d.event_shape:
            flags = [one.all() for one in flags]
        kept = jnp.where(functools.reduce(operator.and_, flags, True), fact.value, x)
        # A value that is kept still has a derivative by the change.
        x = with_value(x.astype(kept.dtype), kept) if kept.dtype.kind == "f" else kept
    return jnp.where(fact.is_known, x, fresh)


def _parameters(d: Any) -> list[jax.Array]:
    return list(map(jnp.asarray, jax.tree.leaves(d)))


def _no_noise(entry: Entry, part: parts.Part) -> Exception:
    return entry.spec.error(
        f"has a {type(parts.unwrapped(part)).__name__}, for which the noise is not defined.",
        "Build it from scalar or Gaussian sites.",
    )
