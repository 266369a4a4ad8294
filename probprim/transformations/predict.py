"""`predict`: simulate the rest of a model, for each of many draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util.errors import usage_error
from .._util.keys import as_key
from .._util.labels import Labels, Samples, labelled
from ..analysis.audit import audit
from ..analysis.influence import causes
from ..analysis.missing import missing_name
from ..core.site import Key, Named, Site
from ..core.staging import Model, Program, compiled, require_model, restage
from ..core.walker import remake, run_program
from ..distributions import parts
from ..jaxpr.layout import PyTree
from .extension import completed
from .given import stage_given
from .matching import Given, matched


@jax.tree_util.register_pytree_node_class
class Predictions(Samples):
    """The predictions of a model with branches. `active[name]` says which draws were made."""

    def __init__(self, draws: Named, labels: Labels, active: Named):
        super().__init__(draws, labels)
        self.active = active

    def tree_flatten(self) -> tuple[tuple[Named, Named], Labels]:
        return (dict(self), self.active), self.labels

    @classmethod
    def tree_unflatten(cls, labels: Labels, children: tuple[Named, Named]) -> "Predictions":
        return cls(children[0], labels, children[1])


def predict(
    model: Model,
    *,
    num_samples: int | None = None,
    extend: str | Sequence[str] = (),
    check: bool = True,
) -> Callable[..., Named]:
    """Predictive draws, as a function `(key, samples, *args)` that returns a dict by name.

    For each draw in `samples`, every site that is not there is drawn afresh, observed ones too,
    and deterministic values are computed anew. The leading axes of `samples` are kept, and
    `num_samples` adds one after them. With `{}` for `samples`, the draws are from the prior.
    Labelled axes are matched by label. If the model has branches, the dict's `.active` says which
    draws were made.

    Args:
        extend: Sites that may be longer than in `samples`, or have labels that it lacks. Their
            known entries are kept, the others are drawn given those, and the result has them all.
        check: Whether to run `pp.check` first, on all but the observations, which are not used;
            and to refuse a draw that is NaN, or a count that overflows.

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
    extended = [extend] if isinstance(extend, str) else list(extend)

    def predicted(key: jax.Array, samples: Any, /, *args: Any, **kwargs: Any) -> Named:
        key, active = as_key(key), getattr(samples, "active", {})
        if hasattr(samples, "stats") and not hasattr(samples, "log_weights"):  # It is a Posterior.
            samples = samples.samples
        kept = frozenset(samples if isinstance(samples, Mapping) else ())
        program = stage_given(model, args, kwargs, samples, kept=kept)
        given, leading = matched(program, samples, active, extended)
        _require_no_factor_on_draws(program, given)
        if check:
            audit(_unobserved(program))
        repeats = () if num_samples is None else (int(num_samples),)
        made = _predict(key, program, given, _Shapes((leading, repeats)))
        draws, labels = {name: value for name, (value, _) in made.items()}, program.facts.labels
        if check:
            program.sites.require_numbers(draws)
        if any(program.sites[name].in_branch for name in made):
            return Predictions(draws, labels, {name: flags for name, (_, flags) in made.items()})
        return labelled(draws, labels)

    return predicted


def _require_no_factor_on_draws(program: Program, given: dict[str, Given]) -> None:
    """Refuses to draw a site on which a factor depends, since no draw would heed the factor."""
    sites = program.sites
    random = sites.names("latent", "observed")
    drawn = [name for name in random if name not in given or given[name].known is not None]
    # The factor that `marginalize` makes stands for observations, which are not used.
    factors = [name for name in sites.names("factor") if not name.endswith("/marginal")]
    causes_of = causes(program.code.jaxpr) if drawn and factors else {}
    for factor in filter(causes_of.__contains__, factors):
        for name in filter(causes_of[factor].__contains__, drawn):
            raise sites[factor].spec.error(
                f"is a factor that weighs the values of {name!r}, so those cannot be simulated.",
                "If it is part of the prior, draw with inference.mcmc from the model without its "
                "observations. If it is a likelihood, let the model skip it when given no data.",
            )


def _unobserved(program: Program) -> Program:
    if not (names := dict.fromkeys(program.sites.names("observed"))):
        return program
    return restage(lambda: remake(program, names, lambda site, _: site.emit(obs=None, mask=None)))


@jax.tree_util.register_static
class _Shapes(tuple):
    """The leading axes of the samples, and the axes that `num_samples` adds."""


@compiled
def _predict(key: jax.Array, program: Program, given: dict[str, Given], shapes: _Shapes) -> Named:
    """Returns each new value, with a flag that is false where its branch was not taken."""
    sites, (leading, repeats) = program.sites, shapes

    def draw(site: Site, key: Key, one: Given | None) -> tuple[PyTree, PyTree]:
        entry = sites[site.name]
        if site.kind == "factor" or entry.role == "hidden":
            return site.obs, None
        if one is not None:
            value = completed(site, key, one)
            return value, None if one.known is None else (entry.cast(value), jnp.array(True))
        if entry.spec.is_partial and site.name.endswith(
            missing_name("")
        ):  # Its observed site is drawn whole.
            return jax.tree.map(jnp.zeros_like, entry.spec.leaves[0]), None
        value = site.sample(key)
        if entry.in_while:
            return value, None
        return value, (_outcome(site, entry.cast(value)), jnp.array(True))

    def simulate(key: jax.Array, values: Named) -> Named:
        return run_program(program, draw, key, values)[1]

    by_draw = {name: one.draw_axes() for name, one in given.items()}
    for in_axes in [(0, None)] * len(repeats) + [(0, by_draw)] * len(leading):
        simulate = jax.vmap(simulate, in_axes)
    keys = jax.random.split(key, math.prod(leading + repeats)).reshape(leading + repeats)
    return {name: pair for name, pair in simulate(keys, given).items() if pair is not None}


def _outcome(site: Site, value: PyTree) -> PyTree:
    """Returns a site's value, but for an interval that was drawn, the one time that it holds."""

    def of_part(part: parts.Part, x: PyTree) -> PyTree:
        is_interval = isinstance(parts.unwrapped(part), dist.IntervalCensoredDistribution)
        return x[..., 0] if is_interval else x

    return parts.map_parts(of_part, site.dist, value) if site.kind == "sample" else value
