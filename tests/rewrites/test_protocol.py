"""The protocol of a rewrite: `match` answers without raising, and a new rewrite needs no more."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, model_error, z_independent
from scipy import stats

import probprim as pp
from probprim.core.staging import stage
from probprim.rewrites import selection
from probprim.rewrites.protocol import (
    OTHER_KIND,
    Marginal,
    Match,
    Reason,
    Rewrite,
    dependents,
    verified,
)
from probprim.rewrites.ranges import finite_ranges


class Childless(Rewrite):
    """A toy: a standard Laplace or Normal latent on which nothing depends integrates to 1."""

    def match(self, program, name, latents):
        spec = program.sites[name].spec
        if type(spec.outline) not in (dist.Laplace, dist.Normal):
            return OTHER_KIND
        if dependents(program, [name]) != (name,):
            return Reason(f"site {name!r} has a child.", spec.source, "Remove the child.")
        return verified(program, Match(self, (name,), (name,), type(spec.outline)))

    def apply(self, program, match, values, pseudo):
        (name,) = match.names
        return Marginal(lambda: jnp.zeros(()), lambda key: {name: match.details().sample(key)})


class Expensive(Childless):
    def match(self, program, name, latents):
        answer = super().match(program, name, latents)
        return dataclasses.replace(answer, cost=10**9) if isinstance(answer, Match) else answer


def add(monkeypatch, rewrite):
    monkeypatch.setattr(selection, "REWRITES", (*selection.REWRITES, rewrite))


def answers(model, name):
    """Each built-in rewrite's answer, by its class, for a program without data."""
    program = stage(model)
    latents = {name: finite_ranges(program).get(name)}
    abstract = jax.eval_shape(lambda: program)
    return {type(x).__name__: x.match(abstract, name, latents) for x in selection.REWRITES}


def lonely(family=dist.Laplace):
    pp.sample("x", family())
    pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=1.0)


def test_a_new_rewrite_is_applied_and_its_latent_is_drawn_again(monkeypatch):
    density = pp.log_density(pp.marginalize(lonely, ["x", "m"]))
    with model_error("site 'x' cannot be marginalised"):
        density({})
    add(monkeypatch, Childless())
    close(density({}), stats.norm.logpdf(1, 0, 2**0.5))
    x = pp.predict(pp.marginalize(lonely, ["x", "m"]), num_samples=4000)(KEY, {})["x"]
    assert z_independent(np.abs(x), 1.0) < MAX_Z


def test_a_new_rewrites_reason_reaches_the_user(monkeypatch):
    def model():
        pp.sample("y", dist.Normal(pp.sample("x", dist.Laplace())), obs=1.0)

    add(monkeypatch, Childless())
    with model_error("site 'x' has a child.", "test_protocol.py", "Remove the child."):
        pp.log_density(pp.marginalize(model, "x"))({})


@pytest.mark.parametrize(("toy", "winner"), [(Childless, "Childless"), (Expensive, "Gaussian")])
def test_the_cheapest_match_is_chosen(monkeypatch, toy, winner):
    add(monkeypatch, toy())
    (match,) = selection.choose(stage(lonely, (dist.Normal,)), ["x"])
    assert type(match.rewrite).__name__ == winner


def mixture(rows):
    z = pp.sample("z", dist.Bernoulli(0.5), sample_shape=rows)
    pp.sample("y", dist.Normal(z), obs=jnp.zeros(rows))


def test_a_match_has_its_sites_and_a_cost_that_grows_with_the_model():
    small, large = answers(lambda: mixture(10), "z"), answers(lambda: mixture(1000), "z")
    assert small["Counts"] is small["Gaussian"] is OTHER_KIND
    assert (small["Discrete"].names, small["Discrete"].sites) == (("z",), ("z", "y"))
    assert 0 < 10 * small["Discrete"].cost < large["Discrete"].cost


def too_many_terms():
    z = pp.sample("z", dist.Bernoulli(0.5), sample_shape=30)
    pp.sample("y", dist.Normal(z.sum()), obs=0.0)


def too_dense():
    z = pp.sample("z", dist.Normal(), sample_shape=1001)
    pp.sample("y", dist.Normal(z.sum()), obs=0.0)


def not_conjugate():
    pp.sample("y", dist.Poisson(pp.sample("z", dist.Gamma(2.0)) + 1), obs=1)


def moving_support():
    pp.sample("x", dist.Uniform(0, 1.0 + pp.sample("z", dist.Bernoulli(0.5))))


@pytest.mark.parametrize(
    ("model", "rewrite", "fragment"),
    [
        (too_many_terms, "Discrete", "would take 1,073,741,824 terms"),
        (too_dense, "Gaussian", "dense matrix of 1,001 rows"),
        (not_conjugate, "Counts", "is not provably a multiple"),
        (moving_support, "Discrete", "the support of site 'x' depends on 'z'"),
    ],
)
def test_a_limit_is_a_reason_and_not_an_exception(model, rewrite, fragment):
    reason = answers(model, "z")[rewrite]
    assert isinstance(reason, Reason)
    assert fragment in reason.problem
    with pytest.raises(pp.ModelError) as caught:
        pp.graph(pp.marginalize(model, "z"))()
    assert str(caught.value) == str(pp.ModelError(*reason))
