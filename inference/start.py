"""Where chains start: at a point of finite density, and not in a mode of negligible mass.

More chains than are needed run the early part of warm-up, as scouts. Any that ends far below the
best is dropped. Modes of comparable mass are all kept, so that R-hat can see them.
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim import ModelError, Target

from . import chain, driver, warmup
from .chain import Chain
from .kernel import Kernel

_SCOUTS = 8
_SHORTEST_SCOUTING = 25
_MAX_ROUNDS = 10
# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS = 10
_MAX_ATTEMPTS = 200


class Search(NamedTuple):
    kernel: Kernel
    target: Target
    key: jax.Array
    num_warmup: Any
    attempt: Any = np.int32(0)
    round: Any = np.int32(0)


def start_chains(search: Search, num_chains: int, init: Mapping | None) -> Chain:
    """The chains, stacked. They may be some way into warm-up already."""
    given = _given_values(search.target, init, num_chains)
    is_given = given.keys() >= search.target.slices.keys()
    scouts = not is_given and warmup.early_length(search.num_warmup) >= _SHORTEST_SCOUTING
    size = max(num_chains, _SCOUTS) if scouts else num_chains
    rows = (np.arange(size, dtype=np.int32), _take(given, np.arange(size) % num_chains))
    chains = _find_finite(search, rows, 1 if is_given else _MAX_ATTEMPTS, None)
    if driver.on_host() and not (chains.is_started.all() if is_given else chains.is_started.any()):
        failed = chains.state.position[~chains.is_started]
        raise _explain_failure(search.target, failed, is_given)
    if scouts:
        chains = _scout(search, rows, chains, num_chains)
    return _choose(chains, _is_good(chains) if scouts else chains.is_started, num_chains)


def _given_values(target: Target, init: Mapping | None, num_chains: int) -> dict[str, Any]:
    """The latents in `init`, with a leading axis for the chains."""
    if init is None:
        return {}
    each_chain = list(init) if isinstance(init, list | tuple) else [init]
    if isinstance(init, list | tuple) and len(init) != num_chains:
        raise ModelError(
            f"init is a list of {len(init)}, but there are {num_chains} chains.",
            None,
            "Give one dict of values by site name, or a list with one for each chain.",
        )
    checked = []
    for values in each_chain:
        # Fails here, with the site's name, if a name, shape or value is wrong.
        fill = None if not isinstance(values, Mapping) else np.zeros(target.size)
        latents = target.constrain(target.unconstrain(values, fill=fill))
        checked.append({name: latents[name] for name in target.slices if name in values})
    if any(one.keys() != checked[0].keys() for one in checked):
        raise ModelError("the dicts in init name different sites.", None, "Name the same in each.")
    xp: Any = np if driver.on_host() else jnp
    return jax.tree.map(lambda *xs: xp.stack(xs * (num_chains // len(xs))), *checked)


def _find_finite(search: Search, rows: Any, max_attempts: int, kept: Any) -> Chain:
    """Begins chains at random points until each has a finite density. `kept` rows may fail."""

    def attempt(state: tuple[Any, Chain]) -> tuple[Any, Chain]:
        count, chains = state
        current = search._replace(attempt=count)
        fresh = driver.either(
            (count >= _BOX_ATTEMPTS) & (count % 2 == 0),
            lambda: driver.each(_begin_in_prior, current, rows),
            lambda: driver.each(_begin_in_box, current, rows),
        )
        # A chain that still fails keeps its first point, which is the one to explain.
        return count + np.int32(1), driver.where_rows(
            fresh.is_started & ~chains.is_started, fresh, chains
        )

    def is_unfinished(state: tuple[Any, Chain]) -> Any:
        is_done = state[1].is_started if kept is None else state[1].is_started | kept
        return ~is_done.all() & (state[0] < max_attempts)

    first = driver.each(_begin_in_box, search, rows)
    if max_attempts == 1:
        return first
    return driver.repeat_while(is_unfinished, attempt, (np.int32(1), first))[1]


def _begin_in_box(search: Search, row: Any) -> Chain:
    return _begin(search, row, from_prior=False)


def _begin_in_prior(search: Search, row: Any) -> Chain:
    return _begin(search, row, from_prior=True)


def _begin(search: Search, row: Any, from_prior: bool) -> Chain:
    (index, given), target = row, search.target
    serial = (index * _MAX_ROUNDS + search.round) * _MAX_ATTEMPTS + search.attempt
    box_key, chain_key = jax.random.split(jax.random.fold_in(search.key, serial))
    direction, exponent = jax.random.uniform(box_key, (2, target.size))
    # Each coordinate draws its own width, in the end from about 1e-3 to 1e7.
    widening = jnp.clip((search.attempt - _BOX_ATTEMPTS) / 100, 0, 1)
    x = (4 * direction - 2) * 10 ** (widening * (10 * exponent - 3))
    if from_prior:
        drawn = target.sample_prior(jax.random.fold_in(box_key, 2**31), 4 * direction - 2)
        x = jnp.where(jnp.isfinite(drawn), drawn, 4 * direction - 2)
    if given:
        x = target.unconstrain(given, fill=x)
    return chain.begin(search.kernel, target, chain_key, x, search.num_warmup)


def _scout(search: Search, rows: Any, chains: Chain, num_chains: int) -> Chain:
    stop = np.int32(warmup.early_length(search.num_warmup))

    def one_round(state: tuple[Any, Chain]) -> tuple[Any, Chain]:
        count, chains = state

        def restarted() -> Chain:
            good = _is_good(chains)
            fresh = _find_finite(search._replace(round=count), rows, _MAX_ATTEMPTS, good)
            fresh = fresh._replace(num_gradients=fresh.num_gradients + chains.num_gradients)
            return driver.where_rows(good | ~fresh.is_started, chains, fresh)

        chains = driver.either(count > 0, restarted, lambda: chains)
        return count + np.int32(1), advance_all(search.kernel, search.target, chains, stop)[0]

    def needs_more(state: tuple[Any, Chain]) -> Any:
        count, chains = state
        is_short = (_is_good(chains).sum() < num_chains) & chains.is_started.any()
        return (count == 0) | (is_short & (count < _MAX_ROUNDS))

    return driver.repeat_while(needs_more, one_round, (np.int32(0), chains))[1]


def advance_all(kernel: Kernel, target: Target, chains: Chain, stop: Any) -> tuple[Chain, Any]:
    return driver.each(_advance, (kernel, target, stop), chains)


def _advance(shared: tuple[Kernel, Target, Any], one: Chain) -> tuple[Chain, chain.Draws]:
    return chain.advance(shared[0], shared[1], one, shared[2])


def _is_good(chains: Chain) -> Any:
    """Compares the log mass around each chain, roughly: its density times its metric's volume."""
    scales = chains.warmup.metric.scales
    xp = driver.namespace(scales)
    log_mass = xp.where(chains.is_started, chains.log_density + xp.log(scales).sum(-1), -xp.inf)
    return log_mass > log_mass.max() - (10 + 2 * scales.shape[-1])


def _choose(chains: Chain, good: Any, num_chains: int) -> Chain:
    """The first good chains. If there are too few they are repeated, each with its own key."""
    xp = driver.namespace(good)
    places = xp.arange(num_chains)
    chosen = _take(chains, xp.argsort(~good, stable=True)[places % xp.maximum(good.sum(), 1)])
    # The work of the chains that are dropped still counts.
    dropped = chains.num_gradients.sum() - chosen.num_gradients.sum()
    num_gradients = chosen.num_gradients + (dropped * (places == 0)).astype(
        chosen.num_gradients.dtype
    )
    return chosen._replace(key=chains.key[:num_chains], num_gradients=num_gradients)


def _take(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def _explain_failure(target: Target, points: np.ndarray, is_given: bool) -> ModelError:
    faults = collections.Counter(_first_fault(target, x) for x in points[:4])
    name, what = faults.most_common(1)[0][0]
    where = "at the values in init" if is_given else "at any point that was tried"
    remedies = {
        "log density": "Check that its data lie in its support and that its parameters are valid",
        "gradient": "Look before it for sqrt, log, a norm or a power at 0, or a NaN that jnp.where hides",
    }
    if name is None:
        return ModelError(
            f"MCMC cannot start: the {what} is not finite {where}.", None, "Try another init=."
        )
    return ModelError(
        f"MCMC cannot start: the {what} of site {name!r} is not finite {where}.",
        target.sources[name],
        f"{remedies[what]}. If only a small region is allowed, give a point in it as init=.",
    )


def _first_fault(target: Target, x: np.ndarray) -> tuple[str | None, str]:
    log_probs = target.trace(x).log_probs
    names = [name for name in target.sources if name in log_probs]
    for name in names:
        if not np.isfinite(log_probs[name]).all():
            return name, "log density"
    for name in names:
        gradient = jax.grad(lambda x, name=name: target.trace(x).log_probs[name].sum())(x)
        if not np.isfinite(gradient).all():
            return name, "gradient"
    return None, "log density"
