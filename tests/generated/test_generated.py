"""The seeded run of every property, and tests that the oracle and the checks can be trusted."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import close
from scipy import stats

import probprim as pp

from . import checks, integrals, mathematics, spellings
from .cases import PROPERTIES
from .language import Apply, Case, Const, Model, Read, Site, Step
from .search import search

RATE = Site("a", "Gamma", "", (Const(2.0), Const(0.2)))
COUNTS = Model(4, 2, (RATE, Site("b", "Poisson", "r", (Read("a"),), is_observed=True)))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROPERTIES)
def test_generated_models_agree_with_the_oracle(name):
    examples = PROPERTIES[name].examples
    found = search(name, 0, examples)
    assert not found.failures, "\n".join(found.failures)
    # A refusal is allowed, but a property whose cases are mostly refused tests nothing.
    assert found.counts["passed"] > examples / 2, found.refusals


@pytest.mark.slow
def test_most_generated_models_compile_natively():
    with pp.compiler("native"):
        found = search("views", 1, 8)
    assert not found.failures, "\n".join(found.failures)
    assert found.counts["passed"] >= 6, found.refusals


@pytest.mark.slow
def test_the_oracle_needs_neither_jax_nor_probprim():
    code = (
        "import sys, generated.integrals; sys.exit(not {'jax', 'probprim'}.isdisjoint(sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_quadrature_gives_a_gammas_closed_form():
    counts = np.array([3.0, 5, 4, 6])
    found = integrals.integrate(COUNTS, {"a": np.ones((1, 1)), "b": counts[:, None]}, ["a"])
    after = stats.gamma(20, scale=1 / 4.2)
    exact = stats.gamma(2, scale=5).logpdf(1) + stats.poisson(1).logpmf(counts).sum()
    close(found.log_value, exact - after.logpdf(1), 1e-10)
    close([found.mean[0], found.covariance[0, 0]], [after.mean(), after.var()], 1e-10)


def test_the_oracle_refuses_to_integrate_what_is_not_gaussian():
    parent = Site("a", "Normal", "", (Const(0.0), Const(1.0)))
    child = Site("b", "Normal", "", (Apply("tanh", (Read("a"),)), Const(1.0)), is_observed=True)
    with pytest.raises(integrals.NoClosedForm):
        integrals.integrate(Model(1, 2, (parent, child)), dict.fromkeys("ab", np.ones((1, 1))), "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "steps"),
    [
        (checks.density, ()),
        (checks.pointwise, ()),
        (checks.prior, ()),
        (checks.target, (Step("unconstrain"),)),
        (checks.redraws, (Step("marginalize", ("a",)),)),
        (mathematics.conditional, (Step("conditional", ("a",)),)),
        (mathematics.distribution, ()),
        (mathematics.expectation, (Step("intervene", ("a",)),)),
        (mathematics.counterfactual, (Step("intervene", ("a",)),)),
    ],
)
def test_each_check_fails_on_another_model(check, steps):
    # A multiple of the rate keeps the model conjugate, but hardly moves a counterfactual.
    distort = (lambda x: x**1.2) if check is mathematics.counterfactual else lambda x: 1.3 * x
    poisson = spellings.dist.Poisson
    wrong = mock.Mock(wraps=spellings.dist, Poisson=lambda rate: poisson(distort(rate)))
    with mock.patch.object(spellings, "dist", wrong), pytest.raises(AssertionError, match="oracle"):
        checks.run(check, Case(COUNTS._replace(rows=40), steps=steps, bits=32, order=0))
