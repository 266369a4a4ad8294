import jax
import jax.numpy as jnp
import line
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, TOO_SHORT, model_error, tolerated
from line import DESIGN, X, Y
from scipy import special, stats

import probprim as pp
from probprim import inference

pytestmark = pytest.mark.slow

COUNTS = np.array([[0, 1, 0], [4, 7, 2]])


def rates():
    rate = pp.sample("rate", dist.Gamma(0.7, 2.0), sample_shape=(2, 1))
    pp.sample("y", dist.Poisson(rate), obs=COUNTS)


def evidence_of_rates():
    totals = 0.7 + COUNTS.sum(1)
    each = 0.7 * np.log(2) - special.gammaln(0.7) + special.gammaln(totals) - totals * np.log(5)
    return each.sum() - special.gammaln(COUNTS + 1).sum()


def shares():
    pp.sample("y", dist.Multinomial(13, pp.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=COUNTS[1])


def choice():
    on = pp.sample("on", dist.Bernoulli(0.3))
    shift = jax.lax.cond(on, lambda: pp.sample("shift", dist.Normal(0, 2)), lambda: 0.0)
    pp.sample("y", dist.Normal(shift), obs=1.5)


OF_LINE = stats.multivariate_normal(cov=DESIGN @ DESIGN.T + np.eye(6)).logpdf(Y)
MODELS = {
    "regression": (line.bound, OF_LINE),
    "non-centred": (lambda: pp.noncenter(line.regression)(X, Y), OF_LINE),
    "simplex": (shares, -np.log(special.comb(15, 2))),
    "branch": (choice, np.log(stats.norm.pdf(1.5, 0, [1, 5**0.5]) @ [0.7, 0.3])),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_evidence_of_a_conjugate_model(name):
    model, truth = MODELS[name]
    result = inference.evidence(inference.mcmc(model)(KEY))(jax.random.key(1))
    assert abs(result.log_evidence - truth) < MAX_Z * result.error < 0.1


def test_the_error_is_the_spread_of_the_estimates():
    keys, fit = jax.random.split(KEY, (60, 2)), inference.mcmc(rates, num_samples=500)
    with tolerated(*TOO_SHORT, "diverged"):
        estimates, errors = np.array([inference.evidence(fit(a))(b) for a, b in keys]).T
    squares = ((estimates - evidence_of_rates()) / errors) ** 2
    low, high = stats.chi2.ppf([0.001, 0.999], len(keys))
    assert low < squares.sum() < high
    assert not low < squares.sum() / 4 < high


def test_what_has_no_evidence_is_refused():
    def flat():
        m = pp.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))
        pp.sample("y", dist.Normal(m), obs=Y)

    with model_error("'m'", "evidence"):
        inference.evidence(inference.mcmc(flat)(KEY))
    with model_error("Posterior"):
        inference.evidence(line.fit())
    with model_error("'line'", "keep="):
        inference.evidence(inference.mcmc(line.regression, keep=["mean"])(KEY, X, Y))
