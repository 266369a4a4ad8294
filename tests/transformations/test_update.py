"""`update`, against densities by hand and as a Metropolis-Hastings sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from scipy import stats

import probprim as pp

YS = np.array([2.5, 0.1, -1.5])


def outliers(ys):
    def step(_, y):
        def shift():
            return pp.sample("shift", dist.Normal(0, 2))

        mean = jax.lax.cond(pp.sample("is_shifted", dist.Bernoulli(0.3)), shift, lambda: 0.0)
        return None, pp.sample("y", dist.Normal(mean), obs=y)

    jax.lax.scan(step, None, ys)


@pytest.mark.slow
def test_latents_stay_are_given_or_are_drawn_when_their_branch_is_entered():
    start = {"is_shifted": np.array([1, 1, 0]), "shift": np.array([2.0, 1.0, 0.0])}
    old = pp.trace(pp.substitute(outliers, start))(KEY, YS)
    new, log_weight, discarded = pp.update(outliers)(KEY, old, {"is_shifted": [1, 0, 1]}, YS)
    kept, left, drawn = new.values["shift"]
    assert kept == 2 and left == 0 and drawn != 0
    close(
        log_weight,
        (stats.norm.logpdf(YS - [2, 0, drawn]) - stats.norm.logpdf(YS - [2, 1, 0])).sum(),
    )
    close(discarded, {"is_shifted": start["is_shifted"]})
    close(new.log_density, pp.log_density(outliers)(new.values, YS))


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_its_weight_makes_metropolis_hastings_exact(is_right):
    def accept(key, old, new, log_weight, _):
        log_weight = log_weight if is_right else new.log_density - old.log_density
        accepts = jnp.log(jax.random.uniform(key)) < log_weight
        return jax.tree.map(lambda a, b: jnp.where(accepts, a, b), new, old)

    def sweep(run, key):
        keys = jax.random.split(key, 6)
        run = accept(keys[0], run, *pp.update(outliers, redraw="is_shifted")(keys[1], run, {}, YS))
        run = accept(keys[2], run, *pp.update(outliers, redraw=["shift"])(keys[3], run, {}, YS))
        moved = {"shift": run.values["shift"] + jax.random.normal(keys[4], (3,))}
        return accept(keys[5], run, *pp.update(outliers)(key, run, moved, YS)), None

    def chain(key):
        return jax.lax.scan(sweep, pp.trace(outliers)(key, YS), jax.random.split(key, 150))[
            0
        ].values

    draws = jax.jit(jax.vmap(chain))(jax.random.split(KEY, 2000))
    odds = 0.3 * stats.norm.pdf(YS, 0, 5**0.5) / (0.7 * stats.norm.pdf(YS))
    expected = odds / (1 + odds)
    z = max(
        z_independent(draws["is_shifted"], expected),
        z_independent(draws["shift"], 0.8 * YS * expected),
    )
    assert (z < MAX_Z) == is_right


def test_an_impossible_value_has_no_weight_and_mistakes_are_named():
    def model():
        pp.sample("y", dist.Normal(0, pp.sample("scale", dist.Exponential())), obs=1.0)

    run = pp.trace(model)(KEY)
    assert pp.update(model)(KEY, run, {"scale": -1.0})[1] == -np.inf
    with model_error("'scal'", "Did you mean 'scale'"):
        pp.update(model, redraw="scal")(KEY, run, {})
    with model_error("'scale'", "redraw"):
        pp.update(model, redraw="scale")(KEY, run, {"scale": 1.0})
    with model_error("in place of a trace"):
        pp.update(model)(KEY, run.values, {})
