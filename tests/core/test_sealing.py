"""A target or a frozen model keeps the meaning that its distributions had when it was made."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close
from numpyro.distributions.distribution import COERCIONS

import probprim as pp

SETTINGS = {"shift": 0.0}


class Shifted(dist.Distribution):
    support = dist.constraints.real

    def log_prob(self, value):
        return -0.5 * (value - SETTINGS["shift"]) ** 2

    def sample(self, key, sample_shape=()):
        return SETTINGS["shift"] + 0 * jax.random.normal(key, sample_shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Own:
    support = dist.constraints.real

    def log_prob(self, value):
        return Shifted().log_prob(value)

    def sample(self, key):
        return Shifted().sample(key)


SPELLINGS = {
    "subclass": lambda: pp.sample("x", Shifted()),
    "expanded": lambda: pp.sample("x", Shifted(), sample_shape=1),
    "vmap": lambda: jax.vmap(lambda: pp.sample("x", Shifted()), axis_size=1)(),
    "mixture": lambda: pp.sample(
        "x", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), [Shifted(), Shifted()])
    ),
    "own": lambda: pp.sample("x", Own()),
    "repeated": lambda: pp.sample("x", Own(), sample_shape=1),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_global_that_changes_later_changes_nothing(spelling, monkeypatch):
    model = SPELLINGS[spelling]
    first, frozen = pp.unconstrain(model)(), pp.freeze(model)()
    monkeypatch.setitem(SETTINGS, "shift", 2.0)
    close(first.log_density([1.0]), -0.5)
    close(pp.trace(frozen)(KEY).values["x"].sum(), 0.0)
    changed = pp.unconstrain(model)()
    monkeypatch.setitem(SETTINGS, "shift", 0.0)
    close(jax.grad(changed.log_density)(np.zeros(1)), [2.0])
    close(pp.unconstrain(model)().log_density([3.0]), -4.5)


@pytest.mark.parametrize("cls", [Shifted, Own])
def test_a_handler_still_knows_the_class(cls):
    def handler(site, key, value):
        return 0.0, isinstance(site.dist, cls)

    frozen = pp.freeze(lambda: pp.sample("x", cls()))()
    assert pp.interpret(frozen, handler)(None, {})[1]["x"]


def test_threads_that_stage_at_once_leave_numpyro_as_it_was():
    before = dist.Distribution.validate_args, list(COERCIONS)
    has_entered, has_left = [threading.Event(), threading.Event()], threading.Event()

    def first():
        pp.freeze(lambda: (has_entered[0].set(), has_entered[1].wait(30)))()
        has_left.set()

    def second():
        has_entered[1].set()
        has_left.wait(30)
        pp.sample("x", dist.TruncatedDistribution(dist.Gamma(2.0), low=1.0))

    thread = threading.Thread(target=first)
    thread.start()
    has_entered[0].wait(30)
    with pytest.raises(AssertionError):  # A thread that stages nothing has NumPyro's own classes.
        dist.TruncatedDistribution(dist.Gamma(2.0), low=1.0)
    pp.freeze(second)()
    thread.join()
    assert (dist.Distribution.validate_args, COERCIONS) == before
