"""NumPyro's handlers and plates take the model's arguments as they do in NumPyro."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import KEY, close, model_error
from numpyro import factor, handlers, plate, sample, subsample
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import probprim as pp
from probprim import inference

Y, WEIGHTS = np.array([0.3, 1.1, -0.4, 2.0]), np.array([0.5, 1.0, 0.25, 0.75])
FLAGS = np.array([True, False, True, True])
TERMS = stats.norm.logpdf(Y, 0.7)
HOLDERS = {
    "NumPy": np.asarray,
    "a list": np.ndarray.tolist,
    "pandas": pd.Series,
    "nullable": lambda x: pd.Series(x).convert_dtypes(),
    "polars": pl.Series,
    "Arrow": pa.array,
    "xarray": xr.DataArray,
}


def observe(y=None, **options):
    with plate("rows", 4):
        sample("y", dist.Normal(0.7), obs=y, **options)


def nested(y, w, flags):
    with handlers.scale(scale=w), handlers.mask(mask=flags):
        handlers.scale(handlers.mask(observe, flags), w)(y)


def weighted_factor(y, w, flags):
    with handlers.scale(scale=w):
        factor("f", y)


# Each has a model of the observations, weights and flags; the values of its latents; the density.
HANDLERS = {
    "scale": (lambda y, w, flags: handlers.scale(observe, w)(y), {}, WEIGHTS @ TERMS),
    "mask": (lambda y, w, flags: handlers.mask(observe, flags)(y), {}, FLAGS @ TERMS),
    "nested": (nested, {}, (FLAGS * WEIGHTS**2) @ TERMS),
    "a factor": (weighted_factor, {}, WEIGHTS @ Y),
    "obs_mask": (lambda y, w, flags: observe(y, obs_mask=flags), {"y_unobserved": Y}, TERMS.sum()),
    "condition": (lambda y, w, flags: handlers.condition(observe, {"y": y})(), {}, TERMS.sum()),
    "substitute": (lambda y, w, flags: handlers.substitute(observe, {"y": y})(), {}, TERMS.sum()),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_handler_takes_an_argument_of_the_model(handler, holder):
    model, values, expected = HANDLERS[handler]
    data = map(HOLDERS[holder], (Y, WEIGHTS, FLAGS))
    close(pp.trace(pp.substitute(pp.from_numpyro(model), values))(KEY, *data).log_density, expected)


def test_the_degree_of_centring_may_be_an_argument():
    model = pp.from_numpyro(lambda w: handlers.reparam(observe, {"y": LocScaleReparam(w)})())
    density = pp.log_density(model)({"y_decentered": Y}, WEIGHTS)
    close(density, stats.norm.logpdf(Y, 0.7 * WEIGHTS).sum())


def test_a_weight_of_zero_is_named():
    model = pp.from_numpyro(lambda d: handlers.scale(observe, d.w)(d.y))
    with model_error("column 'w'", "0.0 at index 1", "handlers.mask"):
        pp.check(model)(pd.DataFrame({"y": Y, "w": WEIGHTS * FLAGS}))


def own_batch(y):
    b = sample("b", dist.Normal())
    with plate("rows", 40, subsample_size=len(y)):
        sample("y", dist.Normal(b * y), obs=y)


def sized_by_the_batch(y):
    b = sample("b", dist.Normal())
    with plate("rows", len(y), subsample_size=2):
        sample("y", dist.Normal(b + jnp.zeros(2)), obs=subsample(y, 0))


def reshaped(y):
    b = sample("b", dist.Normal())
    with plate("rows", len(y), subsample_size=2) as rows:
        sample("y", dist.Normal(b), obs=y[rows].reshape(2))


def own_factor(y):
    with plate("rows", 40, subsample_size=len(y)):
        factor("f", sample("b", dist.Normal()) * y)


@pytest.mark.parametrize("method", [inference.vi, inference.mcmc])
@pytest.mark.parametrize("model", [own_batch, sized_by_the_batch, reshaped, own_factor])
def test_a_model_that_runs_only_on_a_batch_is_refused(model, method):
    with model_error("one batch of plate 'rows'", f"in {model.__name__}", "len(indices)"):
        method(pp.from_numpyro(model))(KEY, Y)


def test_another_fault_in_a_subsampled_plate_is_not_blamed_on_the_batch():
    def model(y):
        with plate("rows", len(y), subsample_size=2):
            sample("y", dist.Normal(jnp.zeros(3)), obs=subsample(y, 0))

    with pytest.raises(ValueError, match="broadcasting"):
        pp.check(pp.from_numpyro(model))(Y)
