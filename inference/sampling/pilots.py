"""Where chains start: at a point of finite density, and not in a mode of negligible mass.

More chains than are needed run the early part of warm-up, as scouts. Any that ends far below the
best is dropped. Modes of comparable mass are all kept, so that R-hat can see them.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation import ensemble, windows
from ..kernels.langevin import LangevinInit
from ..results.fit import Fit
from ..runtime import driver, noise
from . import chain
from .chain import Chain
from .plan import Plan
from .state import Scouting

_SCOUTS = 8
_SHORTEST_SCOUTING = 25
_MAX_ROUNDS = 10
# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS = 10
_MAX_ATTEMPTS = 200

# From the chains, an iteration and the number of the round, to the chains at that iteration.
Scout = Callable[[Chain, Any, Any], Chain]


class Search:
    """Begins chains at random points. `given` holds values for some latents, for each chain."""

    def __init__(self, plan: Plan, like: Target, key: jax.Array, length: int, given: dict):
        self._plan = plan
        self._shared = (key, np.int32(length))
        self._is_given = given.keys() >= like.slices.keys()
        self._stop = np.int32(windows.early_length(length))
        self._scouts = (
            not (self._is_given or plan.tunes_itself) and self._stop >= _SHORTEST_SCOUTING
        )
        self._count = max(plan.num_chains, _SCOUTS) if self._scouts else plan.num_chains
        self._given = _take(given, np.arange(self._count) % plan.num_chains)
        examples = (like, *self._shared, np.int32(0), np.int32(0), self._given)

        @functools.cache
        def program(from_prior: bool) -> Any:
            static = (plan._replace(num_chains=self._count, num_samples=0, keep=None), from_prior)
            if plan.together:
                return driver.spread(_begin_all, static, plan.mesh)
            return driver.Prepared(_begin_all, static, examples, hot=plan.tunes_itself)

        self._program, first = program, program(False)
        self.example = jax.eval_shape(first, *examples) if plan.together else first.types

    def start(self, target: Target, scout: Scout) -> Chain:
        """The chains, stacked. They may be some way into warm-up already."""
        chains = self._find_finite(target, np.int32(0))
        if self._is_given:
            return chains
        if not self._scouts:
            return _choose(self._plan, chains, chains.is_started)
        return self.go_on(target, scout, chains, np.int32(0))

    def paused(self, number: Any) -> Scouting:
        return Scouting(self._shared[0], number, _take(self._given, slice(self._plan.num_chains)))

    def go_on(self, target: Target, scout: Scout, chains: Chain, first_round: Any) -> Chain:
        """The chosen chains, from scouts that are anywhere in that round."""
        plan = self._plan

        def one_round(state: tuple[Any, Chain, Any]) -> tuple[Any, Chain, Any]:
            number, old, good = state
            chains = driver.either(
                good.all(), lambda: old, lambda: _mend(good, old, self._find_finite(target, number))
            )
            chains = scout(chains, self._stop, number)
            return number + np.int32(1), chains, _is_good(chains)

        def needs_more(state: tuple[Any, Chain, Any]) -> Any:
            number, chains, good = state
            # A crowd has enough good chains to copy.
            is_short = (good.sum() < plan.num_chains) & (number < _MAX_ROUNDS) & (not plan.is_crowd)
            return chains.is_started.any() & ((number == first_round) | is_short)

        first = (first_round, chains, np.ones(self._count, bool))
        _, chains, good = driver.repeat_while(needs_more, one_round, first)
        return _choose(plan, chains, good)

    def _find_finite(self, target: Target, number: Any) -> Chain:
        def begin(from_prior: bool, attempt: Any) -> Chain:
            found = self._program(from_prior)(target, *self._shared, number, attempt, self._given)
            return driver.to_host(found) if driver.on_host() else found

        def goes_on(state: tuple[Any, Chain]) -> Any:
            return ~state[1].is_started.all() & (state[0] <= _MAX_ATTEMPTS)

        def retry(state: tuple[Any, Chain]) -> tuple[Any, Chain]:
            # The last attempt repeats the first, whose failure is the one to explain.
            attempt = state[0] % np.int32(_MAX_ATTEMPTS)
            from_prior = (attempt >= _BOX_ATTEMPTS) & (attempt % 2 == 1)
            new = driver.either(
                from_prior, lambda: begin(True, attempt), lambda: begin(False, attempt)
            )
            return state[0] + np.int32(1), _mend(state[1].is_started, state[1], new)

        first = begin(False, np.int32(0))
        return (
            first
            if self._is_given
            else driver.repeat_while(goes_on, retry, (np.int32(1), first))[1]
        )


def _mend(good: Any, old: Chain, new: Chain) -> Chain:
    """The good chains as they were, and new ones in place of the rest."""
    new = new._replace(num_gradients=new.num_gradients + old.num_gradients, pool=None)

    def pick(kept: Any, other: Any) -> Any:
        return driver.namespace(other).where(good.reshape(-1, *[1] * (kept.ndim - 1)), kept, other)

    return jax.tree.map(pick, old._replace(pool=None), new)._replace(pool=old.pool)


def given_values(target: Target, init: Any, num_chains: int, key: jax.Array) -> dict[str, Any]:
    """The latents in `init`, with a leading axis for the chains."""
    if init is None:
        return {}
    if isinstance(init, Fit):
        drawn = init.sample(key, num_chains)
        target.unconstrain(jax.tree.map(lambda x: x[0], drawn))  # It must be of the same model.
        return {name: drawn[name] for name in target.slices}
    each_chain = list(init) if isinstance(init, list | tuple) else [init]
    if isinstance(init, list | tuple) and len(init) != num_chains:
        raise usage_error(
            f"init is a list of {len(init)}, but there are {num_chains} chains.",
            "Give one dict of values by site name, or a list with one for each chain.",
        )
    checked = []
    for values in each_chain:
        # Fails here, with the site's name, if a name, shape or value is wrong.
        fill = None if not isinstance(values, Mapping) else np.zeros(target.size)
        latents = target.constrain(target.unconstrain(values, fill=fill))
        checked.append({name: latents[name] for name in target.slices if name in values})
    if any(one.keys() != checked[0].keys() for one in checked):
        raise usage_error("the dicts in init name different sites.", "Name the same in each.")
    xp: Any = np if driver.on_host() else jnp
    return jax.tree.map(lambda *xs: xp.stack(xs * (num_chains // len(xs))), *checked)


def _begin_all(
    plan: Plan,
    from_prior: bool,
    target: Target,
    key: jax.Array,
    length: jax.Array,
    round_number: jax.Array,
    attempt: jax.Array,
    given: dict,
) -> Chain:
    def origin(row: tuple[jax.Array, dict]) -> tuple[jax.Array, jax.Array]:
        index, given = row
        serial = (index * _MAX_ROUNDS + round_number) * _MAX_ATTEMPTS + attempt
        seed = noise.once(noise.derive(noise.seed_of(key), serial))
        place, exponent = (
            noise.uniform(seed, jnp.arange(2 * target.size)).reshape(2, -1).astype(float)
        )
        x = noise.in_box(place, exponent, 0 if from_prior else (attempt - _BOX_ATTEMPTS) / 100)
        if from_prior:
            drawn = target.sample_prior(noise.key_of(seed), x)
            x = jnp.where(jnp.isfinite(drawn), drawn, x)
        if given:
            x = target.unconstrain(given, fill=x)
        return noise.once((seed, x))

    def begin(seed: jax.Array, x: jax.Array, state: Any = None) -> Chain:
        return chain.begin(plan.kernel, target, seed, x, length, plan.is_crowd, state)

    rows, init = (jnp.arange(plan.num_chains, dtype=jnp.int32), given), plan.kernel.init
    if plan.together:
        chains = jax.vmap(lambda row: begin(*origin(row)))(rows)
    elif isinstance(init, LangevinInit) and plan.num_chains > 1 and init.shares_climbs(target):
        seeds, xs = jax.lax.map(origin, rows)
        states = init.all_chains(jax.vmap(noise.derive, (0, None))(seeds, 0), target, xs)
        chains = jax.lax.map(lambda row: begin(*row), (seeds, xs, states))
    else:
        chains = jax.lax.map(lambda row: begin(*origin(row)), rows)
    return chains._replace(pool=ensemble.begin(target.size) if plan.is_crowd else None)


def _is_good(chains: Chain) -> Any:
    """Compares the log mass around each chain, roughly: its density times its metric's volume."""
    scales = chains.warmup.metric.scales
    xp = driver.namespace(scales)
    log_mass = xp.where(chains.is_started, chains.log_density + xp.log(scales).sum(-1), -xp.inf)
    return log_mass > log_mass.max() - (10 + 2 * scales.shape[-1])


def _choose(plan: Plan, chains: Chain, good: Any) -> Chain:
    """The first good chains. If there are too few they are repeated, each with its own key."""
    xp, num_chains = driver.namespace(good), plan.num_chains
    places = xp.arange(num_chains)
    origins = places % (plan.num_superchains or num_chains)
    best = xp.argsort(~good, stable=True)[origins % xp.where(good.any(), good.sum(), len(good))]
    chosen = _take(chains._replace(pool=None), best)._replace(pool=chains.pool)
    # The work of the chains that are dropped still counts.
    dropped = chains.num_gradients.sum() - chosen.num_gradients.sum()
    num_gradients = chosen.num_gradients + (dropped * (places == 0)).astype(
        chosen.num_gradients.dtype
    )
    return chosen._replace(seed=chains.seed[:num_chains], num_gradients=num_gradients)


def _take(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)
