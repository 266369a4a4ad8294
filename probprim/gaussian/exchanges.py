"""A move for sparse priors, which hands one column's coefficient and its local scale to another.

With more coefficients than rows, many sets of columns explain the data. Each set is a mode, and a
gradient seldom leads from one to the next. An exchange jumps there. It leaves an exchangeable prior
as it was, and changes the predictor by only two columns, so hundreds cost a few gradients.

The exchanges are reversible for the likelihood alone. So their result is a proposal, which the
caller accepts by the rest of the density (Liu 2001, surrogate transitions).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..core.site import Named
from ..flat.expressions import Value, upstream
from ..flat.graph import compute
from .plan import Plan

# The number of exchanges before each draw, a round choice. On 1,536 columns they take far less time
# than the draw's trajectory. Fewer would cross between modes less often.
_NUM_EXCHANGES = 256
# This share of the proposals goes to any column, and the rest to the columns that correlate with
# the data. It is a judgement. A larger share wastes proposals, and a smaller one seldom reaches a
# column that matters only beside others.
_UNIFORM_SHARE = 0.2


class Sparse(NamedTuple):
    """A latent vector of `coefficients`, and the latents that have a local scale for each entry."""

    coefficients: str
    scales: tuple[str, ...]
    variable: Value


def sparse_part(plan: Plan) -> Sparse | None:
    """Returns the coefficients that outnumber the rows of the one predictor, if there are any."""
    system, latents = plan.system, plan.system.sites.latents
    if len(plan.predictors) != 1 or system.constraints:
        return None
    first = len(system.sites.data)
    others = system.sites.owners([x for x in latents if x not in system.names])

    def read_by(results: list[Value]) -> set[str]:
        leaves = upstream(results, lambda _: False)[1]
        return {name for name, x in zip(others, system.inputs[first:]) if x in leaves}

    for name, variable in zip(system.sites.owners(system.names), system.variables):
        like = [x for x, some in latents.items() if [y.own.shape for y in some] == [variable.shape]]
        scales = read_by([one.difference for one in system.equations[name]]) & {*like}
        is_wide = len(variable.shape) == 1 and variable.size > plan.predictors[0].size
        if is_wide and name in like and scales and scales.isdisjoint(read_by(plan.totals)):
            return Sparse(name, tuple(x for x in like if x in scales), variable)
    return None


def columns_of(plan: Plan, sparse: Sparse, given: dict[Value, Any]) -> jax.Array:
    """Returns the design matrix, shaped (coefficient, row). It depends on the data alone."""
    zeros = plan.system.at(given, jnp.zeros(plan.system.size))

    def predictor(coefficients: jax.Array) -> jax.Array:
        return compute(zeros | {sparse.variable: coefficients}, plan.predictors)[0].ravel()

    return jnp.nan_to_num(jax.jacrev(predictor)(zeros[sparse.variable]).T)


def proposal(
    key: jax.Array, plan: Plan, sparse: Sparse, columns: jax.Array, data: list, coordinates: Named
) -> tuple[Named, jax.Array]:
    """Returns new coordinates, and the log ratio of likelihoods by which they were accepted.

    If the model does not treat the columns alike, that ratio is infinite, so the caller refuses
    the proposal. `columns` are those of `columns_of`.
    """
    system, (predictor,) = plan.system, plan.predictors

    def graph_at(coordinates: Named) -> dict[Value, Any]:
        return system.at(system.given(data, coordinates), system.to_variables(data, coordinates))

    def total(flat: jax.Array) -> Any:
        shaped = {predictor: flat.reshape(predictor.shape)}
        return sum(x.sum() for x in compute(given | shaped, plan.totals))

    given = graph_at(coordinates)
    values = given[sparse.variable]
    start = compute(given, [predictor])[0].ravel()
    scores = _scores(columns, jax.grad(total)(start - values @ columns))
    signs = jnp.where(scores < 0, -1, 1).astype(values.dtype)
    chances = (1 - _UNIFORM_SHARE) * jax.nn.softmax(scores**2 / 4) + _UNIFORM_SHARE / len(values)

    def exchange(state: tuple, drawn: tuple) -> tuple[tuple, None]:
        """Proposes to swap the coefficient `moved` with the one in the column `there`.

        `places` has the column that each coefficient is now in, and `held` is its inverse. `flat`
        is the predictor, and `height` its log likelihood.
        """
        places, held, flat, height = state
        moved, there, log_uniform = drawn
        here, other = places[moved], held[there]
        change = signs[other] * values[other] - signs[moved] * values[moved]
        new = flat + change * (signs[here] * columns[here] - signs[there] * columns[there])
        new_height = total(new)
        is_accepted = log_uniform < new_height - height + jnp.log(chances[here] / chances[there])
        there, other = jnp.where(is_accepted, there, here), jnp.where(is_accepted, other, moved)
        places, held = places.at[other].set(here), held.at[here].set(other)
        places, held = places.at[moved].set(there), held.at[there].set(moved)
        kept = jnp.where(is_accepted, new, flat), jnp.where(is_accepted, new_height, height)
        return (places, held, *kept), None

    uniforms = jax.random.uniform(key, (3, _NUM_EXCHANGES))
    order = jnp.arange(len(values))
    drawn = _choices(values**2, uniforms[0]), _choices(chances, uniforms[1]), jnp.log(uniforms[2])
    (_, held, _, height), _ = lax.scan(exchange, (order, order, start, total(start)), drawn)
    flips = signs * signs[held]
    new = coordinates | {name: [coordinates[name][0][held]] for name in sparse.scales}
    new[sparse.coefficients] = [flips * coordinates[sparse.coefficients][0][held]]
    is_alike = jnp.allclose(graph_at(new)[sparse.variable], flips * values[held], 1e-4, 0)
    return new, jnp.where(is_alike, height - total(start), jnp.inf)


def _scores(columns: jax.Array, slopes: jax.Array) -> jax.Array:
    """Returns each column's z-score, from the likelihood's slopes at coefficients of zero."""
    slopes = slopes - slopes.mean()
    spreads = (columns**2).sum(1) - columns.sum(1) ** 2 / len(slopes)
    return jnp.nan_to_num(columns @ slopes / jnp.sqrt(spreads * slopes.var()), posinf=0, neginf=0)


def _choices(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Returns an index for each uniform draw, with chances in proportion to the weights."""
    totals = jnp.cumsum(weights)
    return jnp.searchsorted(totals[:-1], uniforms * totals[-1]).astype(int)
