import contextlib
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import probprim as pp
from probprim import inference
from probprim._util import devices
from probprim.inference.results import convergence
from probprim.native import dispatch

KEY = jax.random.key(0)
MAX_Z = 4.5
# The warnings that a run gets for being too short.
TOO_SHORT = ("R-hat is", "effective sample size")


def close(actual, expected, tolerance=2e-5):
    """Two pytrees of one structure agree. A list may also stand for an array."""
    if isinstance(expected, list) and not isinstance(actual, list):
        actual, expected = np.asarray(actual), np.asarray(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def z_independent(draws, expected):
    """How many standard errors the mean of independent draws is from the truth, at worst."""
    draws = np.asarray(draws, float)
    return np.max(np.abs(draws.mean(0) - expected) / (draws.std(0, ddof=1) / len(draws) ** 0.5))


def z_of_ranks(draws, frozen):
    """The same for the shares of draws in SciPy's quantiles. A count's rank is spread at random."""
    x = np.asarray(draws, float).ravel()
    below = frozen.cdf(x - 1) if hasattr(frozen, "pmf") else frozen.cdf(x)
    ranks = below + np.random.default_rng(0).random(len(x)) * (frozen.cdf(x) - below)
    levels = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    errors = (ranks[:, None] < levels).mean(0) - levels
    return np.max(np.abs(errors) / np.sqrt(levels * (1 - levels) / len(x)))


def z_chains(draws, expected):
    """The same for draws shaped (chain, draw, ...), with their Monte Carlo error."""
    draws = np.asarray(draws, float)
    quantities = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    errors = quantities.mean((1, 2)) - np.ravel(expected)
    return np.max(np.abs(errors) / convergence.mcse_mean(quantities))


def z_normal(draws, mean, sd):
    """Tests the first two moments."""
    white = (np.asarray(draws, float) - mean) / sd
    return max(z_chains(white, 0.0), z_chains(white**2, 1.0))


@contextlib.contextmanager
def model_error(*fragments):
    with pytest.raises(pp.ModelError) as caught:
        yield
    for fragment in fragments:
        assert fragment in str(caught.value)


@contextlib.contextmanager
def inference_warnings():
    """Collects the texts of InferenceWarnings, which are otherwise errors in these tests."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", inference.InferenceWarning)
        yield texts
    texts += [str(w.message) for w in caught if w.category is inference.InferenceWarning]


@contextlib.contextmanager
def tolerated(*fragments):
    """Lets through only the InferenceWarnings that hold one of these texts."""
    with inference_warnings() as texts:
        yield
    assert [text for text in texts if not any(part in text for part in fragments)] == []


@contextlib.contextmanager
def compilations():
    """Collects the name of each program that XLA compiles, and "native" for each of ours."""
    names, lower = [], dispatch.Executable

    def counted(*args):
        made = lower(*args)
        names.append("native")
        return made

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(dispatch, "Executable", counted):
            yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def as_on_an_accelerator():
    """Takes an accelerator's path. Another default device keeps its traces out of the caches."""
    with (
        mock.patch.object(devices, "platform", lambda: "accelerator"),
        jax.default_device(jax.devices()[-1]),
    ):
        yield
