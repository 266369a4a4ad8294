"""Runs a guide so that gradients can be taken through it, by the estimator that suits each site.

A guide is run twice. `draw` lets gradients flow through its draws. `replay` holds those draws
still, and so isolates the score, the derivative of log q at a fixed point, whose mean is zero.
Subtracting it is "sticking the landing", and needs no access to the guide's parameters. The draws
are held only for the first derivative, as `surrogates.py` explains.
"""

import math
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

import probprim as pp
from probprim._util.declared import AUXILIARY
from probprim._util.errors import usage_error

from .surrogates import held_once

_MOST_ENUMERATED = 1024


class Choices(NamedTuple):
    """The sites that the user has asked to enumerate, or to score although they need not be."""

    enumerated: tuple[str, ...] = ()
    scored: tuple[str, ...] = ()
    sticks: bool = True


class Run(NamedTuple):
    values: dict[str, Any]
    held: dict[str, Any]  # What `replay` holds still: a value, or what it was transformed from.
    log_q: jax.Array
    # Parts of the log density: of the sites that stick, that are scored and that are enumerated.
    # Only the first has a minibatch's scale, since the others are the probabilities of the draws.
    sticky: jax.Array
    scored: jax.Array
    enumerated: jax.Array

    @property
    def latents(self) -> dict[str, Any]:
        """The values that are the model's."""
        return {name: x for name, x in self.values.items() if AUXILIARY not in name}


class Survey(NamedTuple):
    has_scores: bool
    assignments: dict[str, Any]  # Every joint value of the enumerated sites, along a new axis.
    kink: str | None  # If a second derivative would be biased, the message that says why.


def _parts(site: pp.Site) -> list[Any]:
    return jax.tree.leaves(site.dist, is_leaf=lambda node: hasattr(node, "log_prob"))


def _unwrapped(d: Any) -> Any:
    wrappers = dist.ExpandedDistribution | dist.Independent
    return _unwrapped(d.base_dist) if isinstance(d, wrappers) else d


def _estimator(site: pp.Site, choices: Choices) -> str:
    if site.name in choices.enumerated:
        return "enumerated"
    supports = [getattr(part, "support", None) for part in _parts(site)]
    # Where a support moves, the score's mean is not zero.
    moves = any(isinstance(x, jax.Array) for x in jax.tree.leaves(supports))
    if site.name not in choices.scored and all(map(_has_pathwise_gradient, _parts(site))):
        return "sticky" if choices.sticks and not (moves or _is_point_mass(site)) else "plain"
    if moves and not all(getattr(one, "is_discrete", False) for one in supports):
        raise pp.ModelError(
            f"site {site.name!r} needs the score-function estimator, which is biased where a "
            "support has parameters.",
            site.source,
            "Draw from a distribution of fixed support, and transform the draw.",
        )
    return "scored"


def _is_point_mass(site: pp.Site) -> bool:
    return any(isinstance(_unwrapped(part), dist.Delta) for part in _parts(site))


def has_point_masses(guide: Callable) -> bool:
    found = []

    def note(site: pp.Site, key: Any, _: Any) -> tuple[Any, None]:
        found.append(site.kind == "sample" and _is_point_mass(site))
        return site.sample(key), None

    jax.eval_shape(lambda: pp.interpret(guide, note)(jax.random.key(0), {})[1])
    return any(found)


def log_prob_at_a_fixed_point(guide: Callable) -> jax.Array:
    """A number that depends on the guide, and on no random generator."""

    def score(site: pp.Site, key: Any, _: Any) -> tuple[Any, jax.Array]:
        value = site.obs if site.dist is None else site.dist.support.feasible_like(site.sample(key))
        value = site.sample(key) if site.kind == "sample" and _is_point_mass(site) else value
        return value, site.log_prob(value).sum()

    terms = pp.interpret(guide, score, summed=True)(jax.random.key(0), {})[1]
    return sum(terms.values(), jnp.zeros(()))


def _has_pathwise_gradient(part: Any) -> bool:
    part = _unwrapped(part)
    if isinstance(part, dist.Delta):
        return True
    if isinstance(part, dist.TransformedDistribution):
        return _has_pathwise_gradient(part.base_dist)
    return bool(getattr(part, "has_rsample", False)) and not getattr(part, "is_discrete", False)


def _transformed(site: pp.Site) -> Any:
    """The site's transforms and a base of its full shape, if it is a transformed distribution."""
    d = _unwrapped(site.dist)
    if not isinstance(d, dist.TransformedDistribution) or site.substitute is not None:
        return None
    shape = site.dist.shape()
    for transform in reversed(d.transforms):
        shape = transform.inverse_shape(shape)
    return d.transforms, d.base_dist.expand(shape[: len(shape) - d.base_dist.event_dim])


def _run(guide: Callable, choices: Choices, key: jax.Array, given: dict, args: Any) -> Run:
    def handle(site: pp.Site, key: Any, held: Any) -> tuple[Any, Any]:
        if site.kind == "deterministic":
            return site.obs, None
        estimator, scale = _estimator(site, choices), 1.0 if site.scale is None else site.scale
        is_drawn = held is None or estimator == "plain"
        if estimator in ("sticky", "plain") and (found := _transformed(site)):
            # A draw is scored as it is made, since a saturated transform cannot be inverted.
            value = held = found[1].sample(key) if is_drawn else held
            own = found[1].log_prob(held).sum()
            log_q = own
            for transform in found[0]:
                before, value = value, transform(value)
                log_q -= jnp.sum(transform.log_abs_det_jacobian(before, value))
            own, log_q = scale * own, scale * log_q
        else:
            held = site.sample(key) if is_drawn else held
            value = jax.lax.stop_gradient(held) if estimator == "scored" else held
            own = log_q = site.log_prob(value).sum()
        terms = [own] if estimator == "sticky" else [jnp.zeros(())]
        terms += [
            own / scale if estimator == one else jnp.zeros(()) for one in ("scored", "enumerated")
        ]
        return value, (value, held, jnp.stack([log_q, *terms]))

    results = pp.interpret(guide, handle)(key, given, *args[0], **args[1])[1]
    results = {name: found for name, found in results.items() if found is not None}
    totals = sum((found[2].reshape(-1, 4).sum(0) for found in results.values()), jnp.zeros(4))
    values, held = ({name: found[i] for name, found in results.items()} for i in (0, 1))
    return Run(values, held, *totals)


def draw(guide: Callable, choices: Choices, key: jax.Array, assigned: dict, args: Any) -> Run:
    return _run(guide, choices, key, assigned, args)


def replay(
    guide: Callable, choices: Choices, key: jax.Array, run: Run, log_weight: jax.Array, args: Any
) -> Run:
    """Runs the guide again, with the draws of `run` held in the first derivative of its weight."""
    return _run(guide, choices, key, held_once(run.held, log_weight), args)


def survey(model: Callable, guide: Callable, choices: Choices, args: Any, check: bool) -> Survey:
    """Holds the guide against the model, and finds each site's estimator."""
    shapes = _matched_shapes(model, guide, args)
    for name in {*choices.enumerated, *choices.scored} - set(shapes):
        raise usage_error(
            f"the objective names {name!r}, but the guide has no such latent.",
            f"It has: {', '.join(shapes)}.",
        )
    estimators, classes = {}, {}

    def note(site: pp.Site, key: Any, value: Any) -> tuple[Any, None]:
        if site.kind == "sample":
            estimators[site.name] = _estimator(site, choices)
        if site.name in choices.enumerated:
            classes[site.name] = _num_classes(site)
        return site.sample(key), None

    run = pp.interpret(guide, note)
    jax.eval_shape(lambda: run(jax.random.key(0), {}, *args[0], **args[1])[1])
    smooth = [name for name, one in estimators.items() if one in ("sticky", "plain")]
    of_model = [name for name in smooth if AUXILIARY not in name]
    pairs = ((model, of_model), (guide, smooth)) if check and smooth else ()
    kinks = [_check_and_find_kink(fun, names, args) for fun, names in pairs]
    assignments = _assignments({name: (count, shapes[name]) for name, count in classes.items()})
    return Survey("scored" in estimators.values(), assignments, next(filter(None, kinks), None))


def _check_and_find_kink(fun: Callable, names: list[str], args: Any) -> str | None:
    """Raises any error about a first derivative. Returns the message of one about a second."""
    try:
        pp.check(fun, smooth_in=names, order=2)(*args[0], **args[1])
        return None
    except pp.ModelError as error:
        message = str(error)
    pp.check(fun, smooth_in=names)(*args[0], **args[1])
    return message


def _matched_shapes(model: Callable, guide: Callable, args: Any) -> dict[str, Any]:
    wanted, offered = (pp.graph(fun)(*args[0], **args[1]).sites for fun in (model, guide))
    wanted = {name: x for name, x in wanted.items() if x.kind == "sample" and not x.observed}
    offered = {name: x for name, x in offered.items() if x.kind != "deterministic"}
    faults = [(x, f"it lacks {name!r}") for name, x in wanted.items() if name not in offered]
    for name, x in offered.items():
        if x.observed or x.kind == "factor":
            faults.append((x, f"its {name!r} is not a latent"))
        elif AUXILIARY in name:
            continue
        elif name not in wanted:
            hint = "".join(
                f" (did you mean {one!r}?)" for one in get_close_matches(name, wanted, 1)
            )
            faults.append((x, f"the model has no latent {name!r}{hint}"))
        elif x.shape != wanted[name].shape:
            faults.append((x, f"its {name!r} has shape {x.shape}, not {wanted[name].shape}"))
    if faults:
        raise pp.ModelError(
            f"the guide does not match the model: {'; '.join(text for _, text in faults)}.",
            faults[0][0].source,
            "Give the guide one latent for each of the model's, of the same name and shape.",
        )
    return {name: x.shape for name, x in offered.items()}


def _num_classes(site: pp.Site) -> int:
    d = _unwrapped(site.dist)
    if isinstance(d, dist.BernoulliLogits | dist.BernoulliProbs):
        return 2
    if isinstance(d, dist.CategoricalLogits | dist.CategoricalProbs):
        return d.probs.shape[-1]
    raise pp.ModelError(
        f"site {site.name!r} cannot be enumerated: it is neither Bernoulli nor Categorical.",
        site.source,
        "Leave it out of enumerate=, and it gets the score-function estimator.",
    )


def _assignments(sites: dict[str, tuple[int, tuple[int, ...]]]) -> dict[str, Any]:
    sizes = [math.prod(shape) for _, shape in sites.values()]
    log_count = sum(size * math.log10(count) for size, (count, _) in zip(sizes, sites.values()))
    if log_count > math.log10(_MOST_ENUMERATED) + 1e-9:
        raise usage_error(
            f"enumerating {', '.join(map(repr, sites))} would take 10^{log_count:.1f} terms.",
            f"Enumerate at most {_MOST_ENUMERATED:,} joint values. Other sites get the "
            "score-function estimator.",
        )
    counts = np.repeat([count for count, _ in sites.values()], sizes).astype(int)
    table = np.array(list(np.ndindex(*counts)), np.int32)
    columns = np.split(table, np.cumsum(sizes[:-1], dtype=int), axis=1)
    return {name: x.reshape(len(x), *sites[name][1]) for name, x in zip(sites, columns)}
