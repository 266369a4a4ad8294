"""Where chains start: at a point of finite density, and not in a mode of negligible mass.

More chains than are needed run the early part of warm-up, as scouts. Any that ends far below the
best is dropped. Modes of comparable mass are all kept, so that R-hat can see them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import ModelError, Target

from . import chain, driver, noise, warmup
from .chain import Chain
from .kernel import Kernel
from .sampler import Sampler

_SCOUTS = 8
_SHORTEST_SCOUTING = 25
_MAX_ROUNDS = 10
# The first attempts are in the box (-2, 2). Later ones alternate between the prior and wider boxes.
_BOX_ATTEMPTS = 10
_MAX_ATTEMPTS = 200


class Search:
    """Begins chains at random points. `given` holds values for some latents, for each chain."""

    def __init__(self, kernel: Kernel, target: Target, key: jax.Array, length: int, given: dict):
        self._kernel, self._length, self._given = kernel, length, given
        self._shared = (target, key, np.int32(length))
        self._is_given = given.keys() >= target.slices.keys()
        self._examples = (*self._shared, np.int32(0), np.int32(0), _take(given, 0))
        self._in_box = driver.Prepared(_begin, (kernel, False), self._examples)
        self.example: Chain = self._in_box.types

    def start(self, sampler: Sampler, num_chains: int) -> Chain:
        """The chains, stacked. They may be some way into warm-up already."""
        stop = np.int32(warmup.early_length(self._length))
        scouts = not self._is_given and stop >= _SHORTEST_SCOUTING
        indices = np.arange(max(num_chains, _SCOUTS) if scouts else num_chains, dtype=np.int32)
        rows = (indices * _MAX_ROUNDS, _take(self._given, indices % num_chains))
        chains = driver.each(lambda row: self._find_finite(*row), rows)
        if self._is_given:
            return chains
        if not scouts:
            return _choose(chains, chains.is_started, num_chains)

        def one_round(state: tuple[Any, Chain, Any]) -> tuple[Any, Chain, Any]:
            count, chains, good = state

            def scout(row: Any) -> Chain:
                (serial, given), old, is_good = row
                one = driver.either(
                    is_good, lambda: old, lambda: self._again(old, serial + count, given)
                )
                return sampler.run(one, stop)[0]

            chains = driver.each(scout, (rows, chains, good))
            return count + np.int32(1), chains, _is_good(chains)

        def needs_more(state: tuple[Any, Chain, Any]) -> Any:
            count, chains, good = state
            is_short = (good.sum() < num_chains) & (count < _MAX_ROUNDS)
            return chains.is_started.any() & ((count == 0) | is_short)

        first = (np.int32(0), chains, np.ones(len(indices), bool))
        _, chains, good = driver.repeat_while(needs_more, one_round, first)
        return _choose(chains, good, num_chains)

    def _again(self, old: Chain, serial: Any, given: dict) -> Chain:
        new = self._find_finite(serial, given)
        return new._replace(num_gradients=driver.read(new.num_gradients) + old.num_gradients)

    def _find_finite(self, serial: Any, given: dict) -> Chain:
        def begin(attempt: Any) -> Chain:
            args = (*self._shared, serial, attempt, given)
            return driver.either(
                (attempt >= _BOX_ATTEMPTS) & (attempt % 2 == 1),
                lambda: driver.Prepared(_begin, (self._kernel, True), self._examples)(*args),
                lambda: self._in_box(*args),
            )

        def goes_on(state: tuple[Any, Chain]) -> Any:
            return ~driver.read(state[1].is_started) & (state[0] <= _MAX_ATTEMPTS)

        def retry(state: tuple[Any, Chain]) -> tuple[Any, Chain]:
            # The last attempt repeats the first, whose failure is the one to explain.
            return state[0] + np.int32(1), begin(state[0] % np.int32(_MAX_ATTEMPTS))

        first = self._in_box(*self._shared, serial, np.int32(0), given)
        return (
            first
            if self._is_given
            else driver.repeat_while(goes_on, retry, (np.int32(1), first))[1]
        )


def given_values(target: Target, init: Any, num_chains: int) -> dict[str, Any]:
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


def _begin(
    kernel: Kernel,
    from_prior: bool,
    target: Target,
    key: jax.Array,
    length: jax.Array,
    serial: jax.Array,
    attempt: jax.Array,
    given: dict,
) -> Chain:
    seed = noise.derive(noise.seed_of(key), serial * _MAX_ATTEMPTS + attempt)
    place, exponent = noise.uniform(seed, jnp.arange(2 * target.size)).reshape(2, -1).astype(float)
    x = 4 * place - 2
    if from_prior:
        drawn = target.sample_prior(noise.key_of(seed), x)
        x = jnp.where(jnp.isfinite(drawn), drawn, x)
    else:
        # Each coordinate draws its own width, in the end from about 1e-3 to 1e7.
        x *= 10 ** (jnp.clip((attempt - _BOX_ATTEMPTS) / 100, 0, 1) * (10 * exponent - 3))
    if given:
        x = target.unconstrain(given, fill=x)
    return chain.begin(kernel, target, seed, x, length)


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
    chosen = _take(
        chains, xp.argsort(~good, stable=True)[places % xp.where(good.any(), good.sum(), len(good))]
    )
    # The work of the chains that are dropped still counts.
    dropped = chains.num_gradients.sum() - chosen.num_gradients.sum()
    num_gradients = chosen.num_gradients + (dropped * (places == 0)).astype(
        chosen.num_gradients.dtype
    )
    return chosen._replace(seed=chains.seed[:num_chains], num_gradients=num_gradients)


def _take(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)
