"""`predict`: simulate the rest of a model, for each of many draws."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._util import compat, memory
from ..._util.errors import usage_error
from ..._util.keys import as_key
from ..._util.labels import labels_of, unlabelled
from ..._util.shards import on_each_shard
from ...analysis.audit import audit
from ...analysis.influence import causes
from ...analysis.missing import known_gaps
from ...analysis.pooling import Growth, require_unshifted
from ...analysis.roles import missing_name
from ...analysis.row_data import with_row_digests
from ...core.site import Named
from ...core.staging import Model, Program, require_model, restage
from ...core.walker import remake
from ..given import stage_given
from ..given_values import Given, matched
from ..predictions import Predictions, Shapes
from .draws import Axes, is_missing_latent, is_returned, require_finite_means, simulated
from .reuse import Roles, leading_axes, reused


def predict(
    model: Model,
    *,
    num_samples: int | None = None,
    extend: str | Sequence[str] = (),
    check: bool = True,
    expected: bool = False,
    given: str | Sequence[str] | None = None,
) -> Callable[..., Predictions]:
    """Returns a function `(key, samples, *args)` that makes predictive draws, in a dict by name.

    For each draw in `samples`, every site that is not there is drawn afresh, observed ones too,
    and deterministic values are computed anew. So is each latent below a site that `intervene` sets
    otherwise than in the fit. The leading axes of `samples` are kept, and `num_samples` adds one
    after them. With `{}` for `samples`, the draws are from the prior. Labelled axes are matched by
    label.

    The dict has the methods `.summary()` and `.to_dataframe()`, as a `Posterior` does. If the model
    has branches, its `.active` says which draws were made.

    Args:
        extend: Sites that may be longer than in `samples`, or have labels that it lacks. Their
            known entries are kept, the others are drawn given those, and the result has them all.
        check: Whether to run `pp.check` first, on all but the observations that are not used;
            and to refuse a draw that is NaN, or a count that overflows.
        expected: Whether each observed site gives its distribution's mean in place of a draw.
        given: The observed sites that keep their data, so that only their hidden entries are
            inferred or drawn. By default they are the fit's predictors: the sites that had a mask,
            on which another observed site depends, and which do not depend on themselves.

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
    extended = _names("extend", extend)
    to_keep = None if given is None else _names("given", given)
    repeats = () if num_samples is None else (int(num_samples),)

    @on_each_shard
    def predicted(key: jax.Array, samples: Any, /, *args: Any, **kwargs: Any) -> Predictions:
        key, active = as_key(key), getattr(samples, "active", {})
        if hasattr(samples, "stats") and not hasattr(samples, "log_weights"):  # It is a Posterior.
            samples = samples.samples
        kept = frozenset(samples if isinstance(samples, Mapping) else ())
        program = stage_given(model, args, kwargs, samples, kept=kept)
        if not isinstance(samples, Mapping):
            program.sites.check_names(samples, "predict", ())
        valid, roles = reused(program, samples, to_keep, extended, bool(expected))
        values, leading = matched(program, valid, active, extended)
        values = unlabelled(values)
        axes = Axes(leading if valid else leading_axes(program, samples), repeats)
        _require_no_factor_on_draws(program, values, roles)
        require_unshifted(program, _growths(program, valid, values))
        _require_memory(program, values, math.prod(axes.leading + repeats))
        if check:
            audit(_unobserved(program, roles))
        draws, flags = simulated(key, program, values, roles, axes)
        if check:
            require_finite_means(program, draws, roles)
            program.sites.require_numbers(draws)
        return with_record(program, samples, draws, flags, axes)

    return predicted


def _names(option: str, names: Any) -> list[str]:
    """Returns an option's one name or several names as a list, and refuses anything else."""
    listed = [names] if isinstance(names, str) else names
    if not hasattr(listed, "__iter__") or (option == "given" and isinstance(listed, Mapping)):
        raise usage_error(
            f"predict was given {option}={names!r:.80}.",
            "Give a list of the names of sites. Their data go in the model's arguments.",
        )
    return list(listed)


def with_record(
    program: Program, samples: Mapping, draws: Named, flags: Named | None, axes: Axes
) -> Predictions:
    """Returns the draws with their record, in which the sites have the roles of the fit."""
    labels, fitted = with_row_digests(program.facts).labels, labels_of(samples)
    if fitted.observed is not None:
        labels = dataclasses.replace(
            labels, predictors=fitted.predictors, observed=fitted.observed, gaps=fitted.gaps
        )
    by_site = {
        name: jax.tree.leaves(draws[name])[0].shape[len(axes.leading + axes.repeats) :]
        for name in program.sites
        if jax.tree.leaves(draws.get(name))
    }
    return Predictions(draws, labels, Shapes(axes.leading, axes.repeats, by_site), flags)


def _growths(program: Program, samples: Mapping, values: dict[str, Given]) -> list[Growth]:
    """Returns the axes along which some entries are new."""
    growths = []
    for name, one in values.items():
        for leaf, gaps in enumerate(one.gaps):
            for gap in gaps:
                size = program.sites[name].arrays(samples[name])[leaf].shape[gap.axis]
                is_in_place = gap.is_at_end and not gap.drops_some
                growths.append(Growth(name, leaf, gap.axis, size if is_in_place else 0))
    return growths


def _require_no_factor_on_draws(program: Program, values: dict[str, Given], roles: Roles) -> None:
    """Refuses to draw a site on which a factor depends, since no draw would heed the factor."""
    sites = program.sites
    # The factor that `marginalize` makes stands for observations, which are not used.
    factors = [name for name in sites.names("factor") if not name.endswith("/marginal")]
    if not factors:
        return

    def is_drawn(name: str) -> bool:
        if name in values:
            return values[name].known is not None
        if name not in roles.kept:
            return not is_missing_latent(sites[name])
        if name in roles.imputed or missing_name(name) not in sites:
            return False
        return bool(np.any(known_gaps(program).get(missing_name(name), True)))

    drawn = list(filter(is_drawn, sites.names("latent", "observed")))
    causes_of = causes(program.code.jaxpr) if drawn else {}
    for factor in factors:
        weighed = [name for name in drawn if name in causes_of.get(factor, ())]
        if weighed:
            name = weighed[0]
            raise sites[factor].spec.error(
                f"is a factor that weighs the values of {name!r}, so those cannot be simulated.",
                "If it is part of the prior, draw with inference.mcmc from the model without its "
                "observations. If it is a likelihood, let the model skip it when given no data.",
            )


def _require_memory(program: Program, values: dict[str, Given], count: int) -> None:
    """Refuses a result that cannot fit. The work on it is done in small batches."""
    sizes = {
        name: math.prod(entry.axes) * memory.size_of(entry.spec.leaves)
        for name, entry in program.sites.items()
        if is_returned(entry, values.get(name))
    }
    if sizes and compat.is_eager():
        largest = max(sizes, key=sizes.__getitem__)
        memory.require(
            count * sum(sizes.values()),
            f"{count:,} predictive draws, whose largest site is {largest!r},",
            "Predict for fewer rows at a time, or for fewer draws, as with "
            "jax.tree.map(lambda x: x[:, ::10], posterior.samples).",
        )


def _unobserved(program: Program, roles: Roles) -> Program:
    """Returns the program without the observations that the prediction does not use."""
    names = dict.fromkeys(x for x in program.sites.names("observed") if x not in roles.kept)
    if not names:
        return program
    return restage(lambda: remake(program, names, lambda site, _: site.emit(obs=None, mask=None)))
