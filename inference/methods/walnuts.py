"""WALNUTS: the No-U-Turn sampler, with a step size that adapts within each orbit.

An orbit doubles in a random direction until it turns back, as in NUTS, and one of its leaves is
drawn by weight. Each leaf is a macro step of fixed duration, taken as 1, 2, 4 or more leapfrog
steps: the fewest that keep the energy within a tolerance. A leaf is valid only if the way back
needs the same number, which makes the macro step reversible. So the sampler is exact, and takes
short steps only where the posterior is narrow (Bou-Rabee, Carpenter, Kleppe and Liu 2025).
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import probprim as pp
from probprim import inference

# The gain of energy above which a step diverges early in warm-up. It is NUTS's usual threshold.
_DIVERGENCE = 1000.0


def walnuts(
    *,
    target_acceptance: float = 0.8,
    max_error: float = 1.0,
    max_halvings: int = 10,
    max_tree_depth: int = 10,
) -> "inference.Kernel":
    """Returns the WALNUTS kernel (Bou-Rabee, Carpenter, Kleppe and Liu 2025).

    It suits scales that vary with the position. Each leaf of NUTS's tree is a macro step, which is
    halved until it keeps the energy.

    Args:
        target_acceptance: The mean acceptance rate of an unhalved macro step, which warm-up seeks.
        max_error: The change of energy that a macro step may have.
        max_halvings: A macro step that needs more halvings than this is a divergence.
        max_tree_depth: An orbit has fewer than 2 to this power macro steps.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> posterior = inference.mcmc(model, inference.walnuts())(jax.random.key(0))
    >>> round(float(posterior.samples["x"].std()))
    1
    """
    if not (max_error > 0 and max_halvings in range(21) and max_tree_depth in range(1, 21)):
        raise pp.ModelError(
            f"walnuts was given {max_error=}, {max_halvings=} and {max_tree_depth=}.",
            remedy="Give a positive error, from 0 to 20 halvings, and a depth from 1 to 20.",
        )
    step = _Walnuts(float(max_error), 2 ** int(max_halvings), int(max_tree_depth))
    return inference.Kernel(
        _init, step, target_acceptance, num_warmup=400, any_coordinates=True, cached=tuple
    )


class _Point(NamedTuple):
    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array


class _Phase(NamedTuple):
    """A point and its momentum."""

    point: _Point
    momentum: jax.Array  # In the metric's whitened coordinates.

    @property
    def energy(self) -> jax.Array:
        return self.momentum @ self.momentum / 2 - self.point.log_density


class _Tally(NamedTuple):
    """Sums over macro steps. `acceptance` is that of each step if it were taken whole."""

    count: Any = 0
    gradients: Any = 0
    acceptance: Any = 0.0
    divergences: Any = 0


class _Orbit(NamedTuple):
    """Consecutive leaves, and one of them, drawn in proportion to exp(-energy)."""

    end: _Phase
    draw: _Phase
    log_weight: jax.Array
    momentum_sum: jax.Array
    is_valid: jax.Array
    tally: _Tally


def _init(key: Any, target: pp.Target, x: jax.Array) -> _Point:
    return _Point(x, *jax.value_and_grad(target.log_density)(x))


def _where(flag: jax.Array, a: Any, b: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, flag), a, b)


def _turns(left: tuple, right: tuple) -> jax.Array:
    """Returns whether two adjacent spans of leaves make a U-turn.

    A span is given as its first momentum, its last, and the sum of all its momenta. Each span is
    also tested with one leaf of the other, since a whole period looks like no turn.
    """
    (a, b, left_sum), (c, d, right_sum) = left, right
    spans = ((a, d, left_sum + right_sum), (a, c, left_sum + c), (b, d, b + right_sum))
    advances = [(end * total).sum(-1) for *ends, total in spans for end in ends]
    return ~(functools.reduce(jnp.minimum, advances) > 0)


@dataclass(frozen=True)
class _Walnuts:
    """The step of WALNUTS, which builds one orbit and returns a draw from it."""

    max_error: float
    max_steps: int  # Leapfrog steps in one macro step.
    max_depth: int

    def __call__(self, key: jax.Array, target: pp.Target, point: _Point, tuning: Any) -> tuple:
        momentum_key, key = jax.random.split(key)
        start = _Phase(point, jax.random.normal(momentum_key, point.position.shape))
        # Row 0 jitters the duration. Each later row picks a doubling's direction, and its draw.
        choices = jax.random.uniform(key, (1 + self.max_depth, 2))
        jitter, *_ = choices
        # A fixed duration can resonate with the density's period, so it varies by up to a fifth.
        duration = tuning.step_size * (0.8 + 0.4 * jitter[0])
        macro_step = functools.partial(self._macro_step, target, tuning)

        def double(state: tuple) -> tuple:
            depth, old, other_end, step = state
            turn, take = choices[1 + depth]
            end, other_end, step = _where(
                turn < 0.5, (other_end, old.end, -step), (old.end, other_end, step)
            )
            new, first = self._subtree(
                jax.random.fold_in(key, depth), macro_step, end, step, depth, old.tally
            )
            # Favouring the new half moves further, and is still reversible.
            is_taken = new.is_valid & (jnp.log(take) < new.log_weight - old.log_weight)
            left = (other_end.momentum, end.momentum, old.momentum_sum)
            whole = new._replace(
                draw=_where(is_taken, new.draw, old.draw),
                log_weight=jnp.logaddexp(old.log_weight, new.log_weight),
                momentum_sum=old.momentum_sum + new.momentum_sum,
                is_valid=new.is_valid & ~_turns(left, (first, new.end.momentum, new.momentum_sum)),
            )
            return depth + 1, whole, other_end, step

        def goes_on(state: tuple) -> jax.Array:
            depth, orbit, *_ = state
            return (
                orbit.is_valid & (depth < self.max_depth) & (orbit.tally.count < tuning.max_steps)
            )

        first = _Orbit(start, start, -start.energy, start.momentum, jnp.array(True), _Tally())
        depth, orbit, *_ = lax.while_loop(goes_on, double, (0, first, start, duration))
        return orbit.draw.point, {
            "lp": orbit.draw.point.log_density,
            "energy": orbit.draw.energy,
            "acceptance_rate": orbit.tally.acceptance / orbit.tally.count,
            "diverging": orbit.tally.divergences > 0,
            "n_steps": orbit.tally.gradients,
            "tree_depth": depth,
            "reached_max_treedepth": orbit.is_valid,
        }

    def _subtree(
        self, key: jax.Array, macro_step: Any, start: _Phase, step: Any, depth: Any, tally: _Tally
    ) -> tuple[_Orbit, jax.Array]:
        """Returns an orbit of 2**depth leaves that follow `start`, and the momentum of the first.

        The orbit is invalid if a leaf is, or if a balanced span of its leaves turns.
        """
        lengths = 2 ** jnp.arange(self.max_depth + 1)

        def add_leaf(state: tuple) -> tuple:
            count, old, marks = state
            leaf, is_valid, cost = macro_step(old.end, step)
            log_weight = jnp.logaddexp(old.log_weight, -leaf.energy)
            uniform = jax.random.uniform(jax.random.fold_in(key, count))
            is_taken = jnp.log(uniform) < -leaf.energy - log_weight
            # For the latest span of each length: its first momentum, the one before that, and
            # the sum of all before it.
            mark = (leaf.momentum, old.end.momentum, old.momentum_sum)
            firsts, lasts, sums = marks = _where((count % lengths == 0)[:, None], mark, marks)
            momentum_sum = old.momentum_sum + leaf.momentum
            ends = (count + 1) % lengths[1:] == 0  # Which spans end at this leaf.
            left = (firsts[1:], lasts[:-1], sums[:-1] - sums[1:])
            right = (firsts[:-1], leaf.momentum, momentum_sum - sums[:-1])
            is_valid &= ~(ends & _turns(left, right)).any()
            tally = jax.tree.map(jnp.add, old.tally, cost)
            new = _Orbit(
                leaf, _where(is_taken, leaf, old.draw), log_weight, momentum_sum, is_valid, tally
            )
            return count + 1, new, marks

        rows = jnp.zeros((len(lengths), len(start.momentum)))
        empty = _Orbit(start, start, jnp.full((), -jnp.inf), rows[0], jnp.array(True), tally)
        _, orbit, (firsts, *_) = lax.while_loop(
            lambda s: s[1].is_valid & (s[0] < 2**depth), add_leaf, (0, empty, (rows, rows, rows))
        )
        return orbit, firsts[-1]

    def _macro_step(self, target: pp.Target, tuning: Any, start: _Phase, step: Any) -> tuple:
        """Takes one macro step, and returns its end, whether it is valid, and its tally."""
        # Far from the posterior, good steps lose much energy, and halving them stalls the chain.
        # So early in warm-up each macro step is one leapfrog step, judged as NUTS judges it.
        metric, may_fall = tuning.metric, tuning.is_early
        tolerance = jnp.where(may_fall, _DIVERGENCE, self.max_error)

        def refine(start: _Phase, step: Any, most: Any) -> tuple:
            """Tries 1, 2, 4 and up to `most` leapfrog steps, until they keep the energy.

            It returns the last number tried, where those steps end, whether they kept the energy,
            and the error of the first attempt.
            """

            def attempt(state: tuple) -> tuple:
                tried, _, _, first_error = state
                count = jnp.maximum(2 * tried, 1)
                end = lax.fori_loop(
                    0, count, lambda _, x: _leapfrog(target, metric, x, step / count), start
                )
                gain = jnp.nan_to_num(end.energy - start.energy, nan=jnp.inf)
                error = jnp.maximum(gain, jnp.where(may_fall, 0, -gain))
                first_error = jnp.where(tried == 0, error, first_error)
                return count, end, error <= tolerance, first_error

            untried = (jnp.zeros((), int), start, jnp.array(False), jnp.zeros(()))
            return lax.while_loop(lambda s: ~s[2] & (s[0] < most), attempt, untried)

        count, end, is_kept, first_error = refine(
            start, step, jnp.where(may_fall, 1, self.max_steps)
        )
        # If fewer steps would do for the way back, the reversed step would not end at `start`.
        back, _, has_shortcut, _ = refine(end, -step, jnp.where(is_kept, count // 2, 0))
        gradients = 2 * count - 1 + jnp.maximum(2 * back - 1, 0)
        tally = _Tally(1, gradients, jnp.exp(-first_error), 1 - is_kept)
        return end, is_kept & ~has_shortcut, tally


def _leapfrog(target: pp.Target, metric: Any, phase: _Phase, step: jax.Array) -> _Phase:
    momentum = phase.momentum + step / 2 * metric.scale_gradient(phase.point.gradient)
    point = _init(None, target, phase.point.position + step * metric.scale(momentum))
    return _Phase(point, momentum + step / 2 * metric.scale_gradient(point.gradient))
