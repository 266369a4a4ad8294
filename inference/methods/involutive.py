"""Involutive MCMC, of which reversible jump is the best-known case.

A step draws auxiliary values u from a proposal q(u | x), and applies a map (x', u') = f(x, u) that
is its own inverse. It accepts with probability min(1, p(x') q(u' | x') |det J| / (p(x) q(u | x))),
where J is the Jacobian of f. That leaves p invariant (Neklyudov et al. 2020). The Jacobian covers
only the continuous entries whose branches are taken, so a move may change the model's dimension.
The step also applies f a second time, and rejects a move that does not lead back.

Below, a "pair" is a dict of the latents' values and a dict of the proposal's draws.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

import probprim as pp
from probprim import inference

Values = dict[str, Any]
# The supports whose values have fewer free numbers than entries.
_THIN = (
    constraints.simplex,
    constraints.corr_cholesky,
    constraints.corr_matrix,
    constraints.lower_cholesky,
    constraints.positive_definite,
)


def involutive(
    proposal: Callable[[Values], Any], involution: Callable[[Values, Values], tuple[Values, Values]]
) -> "inference.Kernel":
    """Returns a kernel from auxiliary draws and a self-inverse map (Neklyudov et al. 2020).

    The Jacobian is found for you, over the continuous entries whose branches are taken. A move that
    does not lead back is rejected, with a warning.

    Args:
        proposal: A model of one argument, the dict of the latents' present values.
        involution: From that dict and the dict of the proposal's draws, to the latents that change
            and the draws that would lead back.

    >>> proposal = lambda values: pp.sample("u", dist.Normal())
    >>> scale = lambda values, drawn: ({"x": values["x"] * jnp.exp(drawn["u"])}, {"u": -drawn["u"]})
    >>> model = lambda: pp.sample("x", dist.Gamma(3.0))
    >>> run = inference.mcmc(model, inference.involutive(proposal, scale), thin=10)
    >>> round(float(run(jax.random.key(0)).samples["x"].mean()))
    3
    """
    if not (callable(proposal) and callable(involution)):
        raise pp.ModelError(
            f"involutive was given {proposal!r:.80} and {involution!r:.80}.",
            remedy="Give a model of the latents' values, and a function of those and its draws.",
        )
    step = functools.partial(_step, proposal, involution)
    return inference.Kernel(_init, step, discrete="keep", diagnose=_diagnose)


def _diagnose(stats: dict[str, Any]) -> Iterator[str]:
    if (flags := stats["irreversible"]).any():
        yield (
            f"{flags.sum()} of {flags.size} transitions proposed a move that does not lead back, "
            "and were rejected. Make the involution its own inverse, with as many active "
            "continuous entries after as before, and return each latent whose branch it changes."
        )


class _State(NamedTuple):
    position: jax.Array


def _init(key: jax.Array, target: pp.Target, x: jax.Array) -> _State:
    return _State(inference.gibbs().init(key, target, x).position)  # Gibbs finds possible integers.


def _step(
    proposal: Callable,
    involution: Callable,
    key: jax.Array,
    target: pp.Target,
    state: _State,
    tuning: Any,
) -> tuple[_State, dict]:
    """Proposes one move by the involution, and accepts or rejects it.

    `old` and `new` are the model's traces before and after the move. `there` and `back` are the
    proposal's traces for the move and for its reverse.
    """
    draw_key, fill_key, accept_key = jax.random.split(key, 3)
    old = target.trace(state.position)
    there = pp.trace(proposal)(draw_key, old.values)
    changed, returning = _checked(target, there, involution(old.values, there.values))

    # A latent that becomes inactive gets a draw from its pseudo-prior, a standard normal.
    fill = state.position
    noise = jax.random.normal(fill_key, state.position.shape)
    for name in changed.keys() - set(target.angles):
        fill = fill.at[target.slices[name]].set(noise[target.slices[name]])
    x = jax.jit(lambda values: target.unconstrain(values, fill=fill))(changed)
    new = target.trace(x)
    back = pp.trace(pp.substitute(proposal, returning))(draw_key, new.values)

    before = ({name: old.values[name] for name in changed}, there.values)
    after = ({name: new.values[name] for name in changed}, back.values)
    charts = (_charts(pp.graph(target.model)()), _charts(pp.graph(proposal)(old.values)))
    free_before, free_after = _mapped(charts, before, True), _mapped(charts, after, True)

    def moved(free: tuple[Values, Values]) -> tuple[Values, ...]:
        values, drawn = _mapped(charts, free, False)
        return _mapped(charts, involution(old.values | values, drawn), True)

    was_active, is_active = _activity(free_before, old, there), _activity(free_after, new, back)
    log_det = _log_jacobian(moved, free_before, was_active, is_active)
    log_det += _log_volume(charts, free_after, new, back)
    log_det -= _log_volume(charts, free_before, old, there)
    log_ratio = new.log_density + back.log_density - old.log_density - there.log_density + log_det
    is_possible = jnp.isfinite(x).all() & jnp.isfinite(new.log_density + back.log_density)

    # The tolerances are round choices, which allow for rounding in float32.
    start, again = (ravel_pytree(one)[0] for one in (before, involution(new.values, back.values)))
    leads_back = (
        jnp.isclose(again, start, 1e-3, 1e-4) | ~ravel_pytree(_activity(before, old, there))[0]
    ).all()
    # A latent that the involution did not return must stay as active as it was.
    others = [
        (new.active[name] == old.active[name]).all() for name in old.values.keys() - changed.keys()
    ]
    is_sound = leads_back & ~jnp.isnan(log_det) & jnp.array([True, *others]).all()
    chance = jnp.where(is_possible & is_sound, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
    x = jnp.where(jax.random.uniform(accept_key) < chance, x, state.position)
    return _State(x), {
        "acceptance_rate": chance,
        "irreversible": is_possible & ~is_sound,
        "n_steps": 0,
    }


def _checked(target: pp.Target, there: pp.Trace, result: Any) -> tuple[Values, Values]:
    """Returns the involution's result, or raises an error if it is not the right two dicts."""
    is_pair = isinstance(result, tuple) and [type(x) for x in result] == [dict, dict]
    if not (
        is_pair
        and result[0].keys() <= target.slices.keys()
        and result[1].keys() == there.values.keys()
    ):
        raise pp.ModelError(
            f"the involution returned {jax.tree.map(jnp.shape, result)!r:.200}.",
            remedy=f"Return two dicts: of some of {[*target.slices]}, and of {[*there.values]}.",
        )
    return result


def _charts(graph: pp.Graph) -> dict[str, Transform]:
    """Returns, for each site whose support is thin, a map from its free numbers onto that support.

    A thin support, such as a simplex, has fewer free numbers than entries.
    """
    charts = {}
    for name, site in graph.sites.items():
        base = getattr(site.support, "base_constraint", site.support)
        if base in _THIN or isinstance(base, constraints.zero_sum):
            charts[name] = biject_to(base)
    return charts


def _mapped(charts: tuple, pair: tuple, is_to_free: bool) -> tuple[Values, ...]:
    """Maps a pair's values to their free numbers if `is_to_free`, and otherwise back.

    `charts` has the model's maps and the proposal's. A value that has no map is left as it is.
    """

    def one(chart: Transform | None, x: Any) -> Any:
        if chart is None:
            return x
        return chart.inv(x) if is_to_free else chart(x)

    return tuple(
        {name: one(own.get(name), x) for name, x in values.items()}
        for own, values in zip(charts, pair)
    )


def _log_volume(charts: tuple, free: tuple, *runs: pp.Trace) -> jax.Array:
    """Returns the charts' log Jacobian at a pair of free numbers, summed over the active sites."""
    terms = [
        jnp.where(run.active[name], own[name].log_abs_det_jacobian(z, run.values[name]), 0).sum()
        for own, values, run in zip(charts, free, runs)
        for name, z in values.items()
        if name in own
    ]
    return sum(terms, jnp.zeros(()))


def _activity(pair: tuple, *runs: pp.Trace) -> tuple[Values, ...]:
    """Returns flags shaped like a pair, which say for each entry whether its branch was taken."""

    def spread(flags: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim)), x.shape)

    return tuple(
        {
            name: jax.tree.map(functools.partial(spread, run.active[name]), x)
            for name, x in values.items()
        }
        for values, run in zip(pair, runs)
    )


def _log_jacobian(fun: Callable, point: Any, was_active: Any, is_active: Any) -> jax.Array:
    """Returns the log determinant of `fun`'s Jacobian at `point`, over active continuous entries.

    `was_active` flags the inputs, and `is_active` the outputs. The result is NaN if their counts
    differ.
    """
    leaves, tree = jax.tree.flatten(point)
    real = [i for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)]
    if not real:
        return jnp.zeros(())

    def continuous(whole: Any) -> tuple[jax.Array, Callable]:
        return ravel_pytree([jax.tree.leaves(whole)[i] for i in real])

    def flat(vector: jax.Array) -> jax.Array:
        whole = dict(enumerate(leaves)) | dict(zip(real, unravel(vector)))
        return continuous(fun(jax.tree.unflatten(tree, whole.values())))[0]

    vector, unravel = continuous(point)
    columns, rows = continuous(was_active)[0], continuous(is_active)[0]
    # The active entries come first, and the identity fills the rest of the matrix.
    jacobian = jax.jacfwd(flat)(vector)[jnp.argsort(~rows)][:, jnp.argsort(~columns)]
    is_inside = jnp.arange(len(vector)) < rows.sum()
    jacobian = jnp.where(is_inside & is_inside[:, None], jacobian, jnp.eye(len(vector)))
    return jnp.where(rows.sum() == columns.sum(), jnp.linalg.slogdet(jacobian)[1], jnp.nan)
