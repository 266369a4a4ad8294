"""Checks that a guide matches its model, and chooses the gradient estimator of each site."""

import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp
from probprim._util.declared import AUXILIARY
from probprim._util.errors import listed, usage_error
from probprim._util.gradients import has_pathwise_gradient

from .guide_runs import is_point_mass, parts_of, unwrapped


class Pair(NamedTuple):
    """A model and a guide that match, both frozen with their arguments.

    Attributes:
        estimators: That of each random site of the guide, but for the point masses.
        with_score: The sites whose score has a mean of zero, and is worth taking out.
        num_enumerated: The joint values of the enumerated sites, for one entry of each.
        kink: If a second derivative would be biased, the message that says why.
    """

    model: Callable
    guide: Callable
    estimators: dict[str, str]
    with_score: frozenset[str]
    num_enumerated: int
    kink: str | None

    @property
    def scored(self) -> list[str]:
        return [name for name, one in self.estimators.items() if one == "score"]


def paired(
    model: Callable, guide: Callable, given: tuple, asked: Mapping[str, str], check: bool
) -> Pair:
    """Returns the model and the guide as a `Pair`, or raises if they do not match.

    `given` has the arguments and the keywords, and `asked` the user's choice of estimators by site.
    """
    model, guide = (pp.freeze(fun)(*given[0], **given[1]) for fun in (model, guide))
    names = _matched_names(model, guide)
    if unknown := asked.keys() - set(names):
        raise usage_error(
            f"the objective names {min(unknown)!r}, but the guide has no such latent.",
            f"It has: {', '.join(names)}.",
        )
    estimators, with_score, counts, smooth = {}, set(), {}, {}

    def note(site: pp.Site, key: Any, value: Any) -> tuple[Any, None]:
        if site.kind == "sample":
            has_path = all(map(has_pathwise_gradient, parts_of(site)))
            estimator = asked.get(site.name, "pathwise" if has_path else "score")
            smooth[site.name] = estimator == "pathwise"
            if not is_point_mass(site):
                estimators[site.name] = estimator
            if estimator == "enumerate":
                counts[site.name] = _num_values(site)
            elif not (is_point_mass(site) or _has_moving_support(site, estimator)):
                with_score.add(site.name)
        return site.sample(key), None

    jax.eval_shape(lambda: pp.interpret(guide, note)(jax.random.key(0), {})[1])
    of_guide = [name for name, flag in smooth.items() if flag]
    of_model = [name for name in of_guide if AUXILIARY not in name]
    sides = ((model, of_model), (guide, of_guide)) if check and of_guide else ()
    kink = next(filter(None, [_check_and_find_kink(*side) for side in sides]), None)
    return Pair(model, guide, estimators, frozenset(with_score), math.prod(counts.values()), kink)


def _has_moving_support(site: pp.Site, estimator: str) -> bool:
    """Returns whether a continuous site's support has parameters.

    The score's mean is then not zero, so this raises if the site needs the score-function
    estimator.
    """
    supports = [getattr(part, "support", None) for part in parts_of(site)]
    is_discrete = all(getattr(one, "is_discrete", False) for one in supports)
    moves = any(isinstance(x, jax.Array) for x in jax.tree.leaves(supports))
    if moves and estimator == "score" and not is_discrete:
        raise pp.ModelError(
            f"site {site.name!r} needs the score-function estimator, which is biased where a "
            "support has parameters.",
            site.source,
            "Draw from a distribution of fixed support, and transform the draw.",
        )
    return moves and not is_discrete


def _num_values(site: pp.Site) -> int:
    """Returns the number of values of one entry of a Categorical. Any other site counts as 2."""
    d = unwrapped(site.dist)
    return d.probs.shape[-1] if type(d).__name__.startswith("Categorical") else 2


def row_axes(fun: Callable, plate: str | None) -> dict[str, int | None]:
    """Returns the axis of a plate's rows in each scored site that is inside it.

    With no plate, every scored site is returned with None.
    """
    graph = pp.graph(fun)()
    if plate is None:
        return {name: None for name, x in graph.sites.items() if x.kind != "deterministic"}
    if plate not in graph.plates:
        raise usage_error(
            f"per names {plate!r}, but the model and the guide do not both have such a plate.",
            f"Put each row's sites in pp.plate({plate!r}, ...), in the model and in a custom_guide."
            " An automatic guide has none. The plates here are: "
            f"{listed(graph.plates) or 'none'}.",
        )

    def frames(fun: Callable) -> dict[str, Any]:
        def note(site: pp.Site, key: Any, _: Any) -> tuple[Any, Any]:
            is_real = site.kind == "sample" and site.obs is None
            value = jax.tree.map(jnp.zeros_like, _types(site)) if is_real else site.obs
            return value, None if site.kind == "deterministic" else jnp.zeros(())

        return jax.eval_shape(lambda: pp.interpret(fun, note)(None, {})[1])

    if graph.plates[plate] == 1:
        raise usage_error(f"plate {plate!r} has one row.", "Leave per out.")
    # `minibatch` refuses a plate whose rows are not independent.
    shorter = frames(pp.minibatch(fun, {plate: np.zeros(1, int)}))
    pairs = (
        (name, x.shape, shorter[name].shape) for name, x in frames(fun).items() if x is not None
    )
    return {str(name): int(np.argmax(np.not_equal(a, b))) for name, a, b in pairs if a != b}


def _types(site: pp.Site) -> Any:
    """Returns the shapes of a site's value. An improper prior has no draws to show them."""

    def of_part(part: Any) -> Any:
        if not hasattr(part, "event_shape"):
            return jax.eval_shape(part.sample, jax.random.key(0))
        return jax.ShapeDtypeStruct(
            part.shape(), jnp.result_type(int if part.is_discrete else float)
        )

    return jax.tree.map(of_part, site.dist, is_leaf=lambda node: hasattr(node, "log_prob"))


def _check_and_find_kink(fun: Callable, names: list[str]) -> str | None:
    """Raises any error about a first derivative. Returns the message of one about a second."""
    try:
        pp.check(fun, smooth_in=names, order=2)()
        return None
    except pp.ModelError as error:
        message = str(error)
    pp.check(fun, smooth_in=names)()
    return message


def _matched_names(model: Callable, guide: Callable) -> list[str]:
    """Returns the names of the guide's latents, or raises if they are not the model's."""
    wanted, offered = (pp.graph(fun)().sites for fun in (model, guide))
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
    return list(offered)
