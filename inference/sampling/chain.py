"""One chain, and the pure functions that begin it and record its transitions."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from probprim import Target
from probprim._util.fingerprint import fingerprint_of

from ..adaptation.ensemble import CHAINS
from ..adaptation.metric import Metric
from ..adaptation.tuning import FOR_ADAPTATION, Info, Transition, Tuning
from ..adaptation.windows import Adaptation, Warmup
from ..kernels.kernel import Kernel, gradient_at, init_state, log_density_at
from ..runtime import noise
from ..runtime.arrays import get_row, put_row
from ..runtime.bundle import Bundle, bundle
from ..runtime.point import Point, evaluate
from ..runtime.programs import is_library_code
from ..storage.records import record


@record("chains")
class Chain(NamedTuple):
    """The whole state of one chain: its kernel's `state`, its `warmup`, and its counts.

    Stacked chains have a leading axis on every array, except the arrays in `warmup.shared`.
    """

    seed: jax.Array
    iteration: jax.Array
    state: Any
    warmup: Warmup
    log_density: jax.Array  # At the state's position.
    is_started: jax.Array
    num_gradients: jax.Array

    @property
    def key(self) -> jax.Array:
        """Returns the key of the next transition.

        The key depends only on the seed and the iteration, so stopping and going on changes no
        draw.
        """
        return noise.key_of(noise.nth(self.seed, self.iteration))

    def sharing(self, shared: Any) -> "Chain":
        """Returns the chain with this `warmup.shared`. With None, all arrays have a chain axis."""
        return self._replace(warmup=self.warmup._replace(shared=shared))


# For `vmap`: where the chain axis is in each part of stacked chains.
AXES: Any = Chain._make([0] * len(Chain._fields))._replace(
    warmup=Warmup._make([0] * len(Warmup._fields))._replace(shared=None)
)


class RawDraws(NamedTuple):
    """Draws, as positions and the kernel's statistics."""

    positions: jax.Array
    stats: Bundle


class AdaptiveKernel(NamedTuple):
    """A kernel with its adaptation. It is the static argument of a run's programs."""

    kernel: Kernel
    adaptation: Adaptation
    fingerprint: Hashable = None

    def begin(
        self, target: Target, seed: jax.Array, x: jax.Array, num_warmup: Any, state: Any = None
    ) -> Chain:
        """Returns a new chain at `x`. `state` is the kernel's first, if that is already made."""
        kernel, length = self.kernel, jnp.asarray(num_warmup, jnp.int32)
        if state is None:
            state = init_state(kernel, noise.key_of(noise.derive(seed, 0)), target, x)
        start = Point(x, log_density_at(kernel, target, state), self._gradient(target, state))
        return Chain(
            seed=noise.derive(seed, 1),
            iteration=jnp.int32(0),
            state=state,
            warmup=self.adaptation.init(target, start, length, kernel.target_acceptance),
            log_density=start.log_density,
            is_started=start.is_finite & jnp.isfinite(x).all(),
            num_gradients=jnp.ones((), int),
        )

    def tuning(self, chain: Chain, form: type[Metric]) -> Tuning:
        """Returns the settings of the chain's next transition.

        `form` is the subclass of `Metric` whose products are fastest in the caller's loop.
        """
        tuning = self.adaptation.tuning(chain.warmup, chain.iteration)
        return tuning._replace(metric=form(*tuning.metric))

    def exchanged(self, target: Target, chain: Chain) -> Chain:
        """Returns the chain after the target's exchanges, if it has any and the kernel allows."""
        done = target.reparameterization
        if not (done and done.has_exchanges and isinstance(chain.state, Point)):
            return chain
        key = noise.key_of(noise.nth(noise.derive(chain.seed, 0), chain.iteration))
        state = evaluate(target, target.exchange(key, chain.state.position))
        return chain._replace(state=state, num_gradients=chain.num_gradients + 1)

    def after_step(
        self, target: Target, chain: Chain, tuning: Tuning, state: Any, info: Info
    ) -> tuple[Chain, RawDraws]:
        """Returns the chain after the kernel has given `state` and `info`, and the new draw."""
        num_gradients = chain.num_gradients + jnp.asarray(info.get("n_steps", 0), int)
        if self.adaptation.uses_gradients and self.kernel.cached(state) is None:
            is_warming, zeros = chain.iteration < chain.warmup.length, jnp.zeros(target.size)
            gradient = lax.cond(is_warming, lambda: self._gradient(target, state), lambda: zeros)
            num_gradients += is_warming
        else:
            gradient = self._gradient(target, state)
        transition = Transition(
            iteration=chain.iteration,
            before=chain.state.position,
            after=state.position,
            gradient=gradient,
            tuning=tuning,
            info=info,
            target_acceptance=self.kernel.target_acceptance,
        )
        chain = chain._replace(
            iteration=chain.iteration + 1,
            state=state,
            warmup=self.adaptation.update(chain.warmup, transition),
            num_gradients=num_gradients,
        )
        stats = {name: value for name, value in info.items() if name != FOR_ADAPTATION}
        return chain, RawDraws(state.position, bundle({"step_size": tuning.step_size} | stats))

    def as_of_now(self, target: Target) -> "AdaptiveKernel":
        """Adds a fingerprint of the user's code, so that a rebound global compiles anew."""
        if is_library_code(self.kernel):
            return self

        def iteration(target: Target, seed: jax.Array, x: jax.Array) -> Any:
            chain = self.begin(target, seed, x, seed[0])
            tuning = self.tuning(chain, Metric)
            state, info = self.kernel.step(chain.key, target, chain.state, tuning)
            chain, row = self.after_step(target, chain, tuning, state, info)
            is_ours = is_library_code(self.adaptation)
            return chain, row, None if is_ours else self.adaptation.refit(chain.warmup)

        # Nothing is batched, but an ensemble's collectives need the axis.
        alone = jax.vmap(iteration, None, axis_name=CHAINS, axis_size=1)
        examples = (target, np.zeros(2, np.uint32), np.zeros(target.size))
        return self._replace(fingerprint=fingerprint_of(alone, *examples))

    def with_log_density(self, target: Target, chain: Chain) -> Chain:
        """Brings the chain's `log_density` up to date, which a transition does not."""
        return chain._replace(log_density=log_density_at(self.kernel, target, chain.state))

    def _gradient(self, target: Target, state: Any) -> jax.Array:
        if self.adaptation.uses_gradients:
            return gradient_at(self.kernel, target, state)
        return jnp.zeros_like(state.position)


def store(thin: int, rows: RawDraws, row: RawDraws, number: jax.Array) -> RawDraws:
    """Writes a transition's `row` into `rows`, each of which covers `thin` transitions.

    `number` counts transitions from the first that the first row covers.
    """
    number = jnp.maximum(number, 0)  # Warm-up reuses the first row.
    place = number if thin == 1 else number // thin

    def put(rows: jax.Array, x: jax.Array) -> jax.Array:
        if thin > 1 and x.dtype == bool:  # A divergence between kept draws is still reported.
            x |= get_row(rows, place) & (number % thin > 0)
        return put_row(rows, place, x)

    return jax.tree.map(put, rows, row)
