import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, model_error
from jax import lax
from scipy import stats

import probprim as pp

Y = np.arange(6.0)


def rows(x, mapper=lambda fun: pp.plate("rows", fun)):
    mean = pp.sample("mean", dist.Normal())

    def row(x):
        z = pp.sample("z", dist.Normal(mean * x))
        return pp.sample("y", dist.Normal(z))

    return mapper(row)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "around",
    [
        lambda model: model,
        lambda model: pp.condition(model, {"y": Y}),
        lambda model: lambda x: jax.vmap(model)(jnp.stack([x, x])),
        lambda model: lambda x: lax.map(pp.scope(model, "inner"), jnp.stack([x, x])),
    ],
)
def test_a_plate_is_a_vmap(around):
    run, mapped = (pp.trace(around(f))(KEY, Y) for f in (rows, lambda x: rows(x, jax.vmap)))
    close((run.output, run.log_probs), (mapped.output, mapped.log_probs))
    assert pp.graph(around(rows))(Y).plates == {"rows": 6}


def test_a_minibatch_is_scaled():
    def model(y):
        pp.plate("rows", lambda one: pp.sample("y", dist.Normal(), obs=one))(y)

    close(pp.log_density(pp.minibatch(model, {"rows": [1, 4]}))({}, Y), -31.013631)
    hidden = np.ma.masked_equal(Y, 4.0)
    close(
        pp.log_density(pp.minibatch(model, {"rows": [1, 4]}))({}, hidden), 3 * stats.norm.logpdf(1)
    )


def test_a_traced_row_that_is_out_of_range_spoils_the_density():
    def model(y):
        pp.plate("rows", lambda one: pp.factor("f", one))(y)

    density = jax.jit(lambda chosen: pp.log_density(pp.minibatch(model, {"rows": chosen}))({}, Y))
    close(density(np.array([1, -1])), 3 * (Y[1] + Y[-1]))
    assert not np.isfinite([density(np.array([1, 6])), density(np.array([-7, 1]))]).any()


def test_local_latents_and_conditioned_data_follow_the_rows():
    observed, z = pp.condition(rows, {"y": Y**2}), np.cos(Y)

    def density(chosen):
        values = {"mean": 0.5, "z": jnp.asarray(z)[chosen]}
        return pp.log_density(pp.minibatch(observed, {"rows": chosen}))(values, Y)

    whole = pp.log_density(observed)({"mean": 0.5, "z": z}, Y)
    close(jax.vmap(density)(np.array([[0, 5], [1, 3], [4, 2]])).mean(), whole)


def test_plates_of_one_name_share_their_rows():
    def model(y):
        doubled = pp.plate("rows", lambda one: pp.deterministic("twice", 2 * one))(y)
        pp.plate("rows", lambda a, b: pp.factor("f", a * b))(doubled, y)

    close(pp.log_density(pp.minibatch(model, {"rows": [1, 4]}))({}, Y), 3.0 * (2 + 32))


def test_mistakes_with_plates():
    with model_error("only some of the rows", "test_plates.py"):
        pp.trace(pp.minibatch(lambda x: rows(x).sum(), {"rows": [0]}))(KEY, Y)
    with model_error("no plate 'row'", "'rows'"):
        pp.trace(pp.minibatch(rows, {"row": [0]}))(KEY, Y)
    with model_error("has 6 rows"):
        pp.trace(pp.minibatch(rows, {"rows": [6]}))(KEY, Y)
    with model_error("one length"):
        pp.trace(lambda: pp.plate("rows", jnp.add)(Y, Y[1:]))(KEY)
