"""MCMC and VI on models with discrete latents: summed out, or kept by `gibbs`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, MAX_Z, close, compilations, model_error, z_chains, z_independent
from scipy import special, stats

import probprim as pp
from probprim import inference


def shifted(y):
    z, b = pp.sample("z", dist.Normal()), pp.sample("b", dist.Bernoulli(0.5))
    pp.sample("y", dist.Normal(pp.deterministic("mean", z + 2 * b)), obs=y)


CHANCE = special.expit(1)
# Of b, z and their product, for y = 2.
MOMENTS = [CHANCE, 1 - CHANCE, 0.0]


def moments(draws):
    return np.stack([draws["b"], draws["z"], draws["b"] * draws["z"]], -1)


@pytest.mark.slow
def test_mcmc_sums_out_and_draws_again():
    fit = inference.mcmc(shifted)
    posterior = fit(KEY, 2.0)
    draws = posterior.samples
    assert z_chains(moments(draws), MOMENTS) < MAX_Z
    assert z_chains(moments(draws | {"b": draws["b"][::-1]}), MOMENTS) > MAX_Z
    close(draws["mean"], draws["z"] + 2 * draws["b"])
    assert list(posterior.summary()) == ["z", "b", "mean"]
    with compilations() as names:
        assert z_chains(fit(KEY, 0.0).samples["b"], 1 - CHANCE) < MAX_Z
    assert not names
    assert inference.resume(shifted, num_samples=1000)(posterior.state, 2.0).samples["b"].any()
    assert pp.predict(shifted)(KEY, draws, 2.0)["y"].shape == (4, 1000)


@pytest.mark.slow
def test_vi_sums_out_and_draws_again():
    draws = inference.vi(shifted)(KEY, 2.0).sample(KEY, 4000)
    assert abs(draws["z"].mean() - MOMENTS[1]) < 0.08
    # Given z, the draw of b is exact.
    assert z_independent(draws["b"] - special.expit(2 - 2 * draws["z"]), 0.0) < MAX_Z


@pytest.mark.slow
def test_with_no_continuous_latent_left():
    def model():
        pp.sample("y", dist.Normal(2.0 * pp.sample("b", dist.Bernoulli(0.5))), obs=2.0)

    assert z_chains(inference.mcmc(model)(KEY).samples["b"], special.expit(2)) < MAX_Z
    fit = inference.vi(model)(KEY)
    close(fit.elbo, np.log(stats.norm.pdf(2, [0, 2]).mean()), 1e-3)
    assert z_independent(fit.sample(KEY, 4000)["b"], special.expit(2)) < MAX_Z


@pytest.mark.slow
def test_vi_on_minibatches_sums_each_row():
    def model(y):
        m = pp.sample("m", dist.Normal(0, 10))

        def row(y):
            pp.sample("y", dist.Normal(m + 20 * pp.sample("z", dist.Bernoulli(0.5))), obs=y)

        pp.plate("rows", row)(y)

    z = np.arange(400) % 2
    draws = inference.vi(model, batch_size={"rows": 40})(
        KEY, np.linspace(2, 4, 400) + 20 * z
    ).sample(KEY, 1000)
    assert abs(draws["m"].mean() - 3) < 0.02 and abs(draws["m"].std() - 0.05) < 0.01
    assert (draws["z"] == z).all()


@pytest.mark.slow
def test_gibbs_with_a_finite_latent_and_resuming():
    posterior = inference.mcmc(shifted, inference.gibbs(), num_samples=2000)(KEY, 2.0)
    assert z_chains(moments(posterior.samples), MOMENTS) < MAX_Z
    assert 0.7 < posterior.stats["acceptance_rate"].mean() < 0.95
    more = inference.resume(shifted, num_samples=2000)(posterior.state, 2.0)
    assert z_chains(moments(more.samples), MOMENTS) < MAX_Z


@pytest.mark.slow
def test_gibbs_with_unbounded_counts_and_blocks_of_several_kernels():
    seen = np.array([40, 55, 3])

    def model():
        rate = pp.sample("rate", dist.Gamma(2.0, 0.05), sample_shape=3)
        n = pp.sample("n", dist.Poisson(rate))
        pp.sample("seen", dist.Binomial(n, 0.8), obs=seen)
        pp.sample("other", dist.Normal(5, 0.01))

    kernel = inference.gibbs(
        {"other": inference.random_walk(), "n": None, "rate": inference.mala()}
    )
    draws = inference.mcmc(model, kernel, thin=4)(KEY).samples
    rate = (2 + seen) / 0.85
    assert z_chains(draws["rate"], rate) < MAX_Z and z_chains(draws["n"], seen + 0.2 * rate) < MAX_Z
    assert z_chains((draws["other"] - 5) ** 2, 1e-4) < MAX_Z
    assert z_chains(draws["n"], seen + 0.22 * rate) > MAX_Z


@pytest.mark.slow
def test_gibbs_where_branches_and_supports_depend_on_the_discrete_latent():
    def model():
        k = pp.sample("k", dist.Bernoulli(0.3))
        u = pp.sample("u", dist.Uniform(0, 1.0 + k))
        v = jax.lax.cond(k, lambda: pp.sample("v", dist.Exponential(3.0)), lambda: 0.0)
        pp.factor("f", jnp.log(u + v))

    # The scale of v changes with the branch, so the usual steps diverge now and then.
    kernel = inference.gibbs({("u", "v"): inference.nuts(target_acceptance=0.95)})
    posterior = inference.mcmc(model, kernel, num_samples=2000)(KEY)
    assert z_chains(posterior.samples["k"], 0.4 / (0.4 + 0.35)) < MAX_Z
    assert (posterior.active["v"] == posterior.samples["k"]).all()


@pytest.mark.slow
def test_a_sum_that_is_too_large_is_swept_an_entry_at_a_time():
    def model():
        z = pp.sample("z", dist.Bernoulli(0.3), sample_shape=30)
        pp.sample("y", dist.Normal(z.sum(), 2), obs=20.0)

    target = pp.unconstrain(model, discrete="keep")()

    def sweep(x, key):
        return (target.redraw(key, x, ["z"]),) * 2

    counts = jax.lax.scan(sweep, jnp.zeros(30), jax.random.split(KEY, 2000))[1].sum(1)
    total = np.arange(31)
    weights = stats.binom.pmf(total, 30, 0.3) * stats.norm.pdf(20, total, 2)
    assert z_chains(counts[None, 10:], np.average(total, weights=weights)) < MAX_Z
    with model_error("'z'", "1,073,741,824", "gibbs"):
        inference.mcmc(model)(KEY)


def test_bad_blocks_and_latents_are_refused():
    def run(blocks, model=shifted):
        inference.mcmc(model, inference.gibbs(blocks))(KEY, 2.0)

    for blocks in (["z"], {"z": "nuts"}, {"z": None, ("z", "b"): None}):
        with model_error("each name once"):
            inference.gibbs(blocks)
    with model_error("Did you mean 'z'"):
        run({"zz": inference.nuts()})
    with model_error("site 'b' is", "None for discrete"):
        run({"b": inference.nuts()})
    with model_error("'n'", "one by one"):
        run({}, lambda _: pp.sample("n", dist.Multinomial(3, jnp.ones(2) / 2)))
    with model_error("'n'", "gibbs"):
        inference.mcmc(lambda: pp.sample("n", dist.Poisson(3.0)))(KEY)


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", [pp.noncenter, pp.marginalize])
def test_centred_eight_schools_is_cured(rewrite):
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def schools():
        mu, tau = pp.sample("mu", dist.Normal(0, 5)), pp.sample("tau", dist.HalfCauchy(5))
        theta = pp.sample("theta", dist.Normal(mu, tau), sample_shape=8)
        pp.sample("y", dist.Normal(theta, sigma), obs=y)

    # A divergence would warn, and so fail.
    draws = inference.mcmc(rewrite(schools, "theta"), inference.nuts(target_acceptance=0.95))(
        KEY
    ).samples
    mu, tau = np.meshgrid(np.linspace(-30, 40, 300), np.linspace(0.025, 99.975, 2000))
    variance = tau[..., None] ** 2 + sigma**2
    weights = (
        stats.norm.pdf(y, mu[..., None], variance**0.5).prod(-1)
        * np.exp(-(mu**2) / 50)
        / (25 + tau**2)
    )
    first = mu + tau**2 / variance[..., 0] * (y[0] - mu)
    found = np.stack([draws["mu"], draws["tau"] < 0.5, draws["theta"][..., 0]], -1)
    assert z_chains(found, [np.average(x, weights=weights) for x in (mu, tau < 0.5, first)]) < MAX_Z


@pytest.mark.slow
def test_learnt_degrees_are_the_best_ones():
    noise = np.array([0.1, 0.5, 1.0, 2.0, 10.0])

    def model():
        x = pp.sample("x", dist.Normal(pp.sample("m", dist.Normal(0, 3)), 1), sample_shape=5)
        pp.sample("y", dist.Normal(x, noise), obs=jnp.ones(5))

    # At these, x/raw and m are independent in the posterior.
    close(inference.learn_centring(model, "x")(KEY)["x"], 1 / (1 + noise**2), 0.04)
