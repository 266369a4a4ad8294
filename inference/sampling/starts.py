"""Begins chains at points of finite density, or at the values in `init`."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target
from probprim._util.errors import usage_error
from probprim._util.labels import labels_of
from probprim._util.tables import is_concrete

from ..adaptation.ensemble import CHAINS
from ..adaptation.windows import early_length
from ..initialization.starts import MAX_ATTEMPTS, candidate, prior_starts, search
from ..kernels.kernel import SharedInit
from ..results.fit import Fit
from ..runtime import noise
from ..runtime.arrays import barrier, keep_rows, read, take
from ..runtime.programs import CompiledProgram
from .chain import AXES, AdaptiveKernel, Chain
from .options import RunOptions

# The fewest pilot chains, a round choice of twice the default number of chains. Fewer miss more
# modes, and more lengthen every warm-up.
_FEWEST_PILOTS = 8
# If the early part of warm-up is shorter than this round choice, there are no pilots. They would be
# ranked by where they began, and not by the modes that they were bound for.
_SHORTEST_PILOT_RUN = 25
# The most rounds in which poor pilots are replaced, a round choice. Fewer leave more chains to be
# copied from others, and more waste time on a mode that is rarely found. Each start's seed depends
# on this number.
MAX_ROUNDS = 10


def given_values(target: Target, init: Any, num_chains: int, key: jax.Array) -> dict[str, Any]:
    """Returns the latents in `init`, checked and with a leading axis for the chains."""
    if init is None:
        return {}
    if isinstance(init, Fit):
        drawn = init.sample(key, num_chains)
        target.unconstrain(take(drawn, 0))  # It must be of the same model.
        if labels_of(drawn).axes != target.model.labels.axes:
            drawn = jax.vmap(lambda one: target.constrain(target.unconstrain(one)))(drawn)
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

    def stacked(*values: Any) -> Any:
        xp = np if all(map(is_concrete, values)) else jnp
        return xp.stack(values * (num_chains // len(values)))

    return jax.tree.map(stacked, *checked)


def num_pilot_steps(options: RunOptions, is_given: bool, num_warmup: int) -> int:
    """Returns the iterations for which pilot chains run, or 0 if the run has no pilots."""
    steps = early_length(num_warmup)
    has_pilots = options.adaptation.uses_gradients and not is_given
    return steps if has_pilots and steps >= _SHORTEST_PILOT_RUN else 0


class Starts:
    """Makes new stacked chains. `given` holds the values of some latents, for each chain.

    With `plain`, the target before any transport, some of the first pilots start from its prior.

    Attributes:
        num_pilot_steps: How long the chains run before the best are chosen. It is 0 for no choice.
        example: The types of the chains. There may be more of them than the run keeps.
    """

    def __init__(
        self,
        options: RunOptions,
        adaptive: AdaptiveKernel,
        like: Target,
        key: jax.Array,
        num_warmup: int,
        given: dict[str, Any],
        plain: Target | None = None,
    ):
        self._plain = plain
        self.key, self.given, self._executor = key, given, options.executor()
        self.is_given, self.num_warmup = given.keys() >= like.slices.keys(), num_warmup
        self.num_pilot_steps = num_pilot_steps(options, self.is_given, num_warmup)
        count = max(options.num_chains, _FEWEST_PILOTS if self.num_pilot_steps else 0)
        self._args = (key, np.int32(num_warmup), take(given, np.arange(count) % options.num_chains))
        self._nowhere = np.broadcast_to(
            np.array(np.nan, jnp.result_type(float)), (count, like.size)
        )
        examples = (like, *self._args, np.int32(0), np.int32(0), self._nowhere)
        is_expensive = isinstance(adaptive.kernel.init, SharedInit)

        @functools.cache
        def program(from_prior: bool) -> CompiledProgram:
            static = (adaptive, count, options.vectorised, from_prior)
            return self._executor.compile(_begin_all, static, examples, is_expensive)

        self._program, self.example = program, program(False).types

    def chains(self, target: Target, round_number: Any = None) -> Chain:
        """Returns new chains for a round of pilots, by default the first."""
        first = self._nowhere
        if self._plain is not None and self.num_pilot_steps and round_number is None:
            moved, seed = target.reparameterization, read(noise.seed_of(self.key))
            but = [*self.given, *(moved.latents if moved else ())]
            first = prior_starts(self._executor, self._plain, seed, len(first), but)
            is_kept = np.ones(self._plain.size, bool)
            for name in self._plain.slices.keys() - target.slices.keys():  # These are collapsed.
                is_kept[self._plain.slices[name]] = False
            first = first[:, is_kept]

        serial = np.int32(0) if round_number is None else round_number

        def attempt(from_prior: bool, number: Any) -> Chain:
            rows = self._executor.cond(number == 0, lambda: first, lambda: self._nowhere)
            begun = self._program(from_prior)(target, *self._args, serial, number, rows)
            return self._executor.place(begun)

        if self.is_given:
            return attempt(False, np.int32(0))
        return search(self._executor, attempt, replaced)

    def at(self, target: Target, positions: Any) -> Chain:
        """Returns new chains at `positions`, which are repeated if there are too few."""
        rows, zero = positions[np.arange(len(self._nowhere)) % len(positions)], np.int32(0)
        return self._executor.place(self._program(False)(target, *self._args, zero, zero, rows))


def replaced(is_good: Any, old: Chain, new: Chain) -> Chain:
    """Returns the `old` chains that are good, and `new` ones in place of the rest."""
    new = new._replace(num_gradients=new.num_gradients + old.num_gradients)
    return keep_rows(is_good, old.sharing(None), new.sharing(None)).sharing(old.warmup.shared)


def _begin_all(
    adaptive: AdaptiveKernel,
    count: int,
    is_vectorised: bool,
    from_prior: bool,
    target: Target,
    key: jax.Array,
    num_warmup: jax.Array,
    given: dict[str, Any],
    round_number: jax.Array,
    attempt: jax.Array,
    positions: jax.Array,
) -> Chain:
    """Returns `count` stacked chains, for one `attempt` of one round.

    A coordinate comes from `positions` unless it is NaN there, then from `given`, and is otherwise
    drawn.
    """

    def origin(row: tuple[jax.Array, dict, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, given, position = row
        serial = (index * MAX_ROUNDS + round_number) * MAX_ATTEMPTS + attempt
        seed = barrier(noise.derive(noise.seed_of(key), serial))
        x = candidate(target, seed, attempt, from_prior)
        x = target.unconstrain(given, fill=x) if given else x
        return barrier((seed, jnp.where(jnp.isnan(position), x, position)))

    def begin(seed: jax.Array, x: jax.Array, state: Any = None) -> Chain:
        return adaptive.begin(target, seed, x, num_warmup, state)

    rows, init = (jnp.arange(count, dtype=jnp.int32), given, positions), adaptive.kernel.init
    if is_vectorised:
        return jax.vmap(lambda row: begin(*origin(row)), out_axes=AXES, axis_name=CHAINS)(rows)
    if isinstance(init, SharedInit) and count > 1:
        seeds, xs = lax.map(origin, rows)
        states = init.all_chains(jax.vmap(noise.derive, (0, None))(seeds, 0), target, xs)
        return lax.map(lambda row: begin(*row), (seeds, xs, states))
    return lax.map(lambda row: begin(*origin(row)), rows)
