"""Pointwise terms with shared discrete latents summed out, against sums over all their values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import close, model_error
from jax import lax
from scipy import special, stats

import probprim as pp
from probprim._util.points import Points

pytestmark = pytest.mark.slow

SEEN = np.array([[0, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
SITE, VISIT = np.divmod(np.arange(12), 3)
SHUFFLE = np.random.default_rng(0).permutation(12)
PSI, P = np.array([0.3, 0.5, 0.6, 0.8]), 0.4


def by_brute_force(counts, terms, groups=None, held_out=False):
    """`terms(z)` gives the log prior and the points' terms. Returns each group's given the rest."""
    with np.errstate(divide="ignore"):
        priors, points = zip(*(terms(np.array(z)) for z in itertools.product(*map(range, counts))))
    priors, points = np.array(priors), np.array(points).reshape(len(priors), -1)
    groups = np.arange(points.shape[1]) if groups is None else np.ravel(groups)

    def log_sum(flags):
        return special.logsumexp(priors + points[:, flags].sum(1))

    others = [(groups == g, (groups != g) & ~np.ravel(held_out)) for g in range(groups.max() + 1)]
    return np.array([log_sum(own | rest) - log_sum(rest) for own, rest in others])


def occupancy_terms(z):
    return stats.bernoulli.logpmf(z, PSI).sum(), stats.bernoulli.logpmf(SEEN, z[:, None] * P)


def in_rows(spread):
    def model():
        p, z = pp.sample("p", dist.Uniform()), pp.sample("z", dist.Bernoulli(PSI))
        pp.deterministic("occupied", z.sum())
        pp.sample("y", dist.Bernoulli(spread(z) * p), obs=SEEN.ravel())

    return model


def one_site(p, psi, seen, name=""):
    z = pp.sample(f"z{name}", dist.Bernoulli(psi))
    pp.sample(f"y{name}", dist.Bernoulli(z * p), obs=seen)


def as_matrix():
    p, z = pp.sample("p", dist.Uniform()), pp.sample("z", dist.Bernoulli(PSI).to_event(1))
    pp.sample("y", dist.Bernoulli(jnp.where(z[:, None] == 1, p, 0.0)), obs=SEEN)


def in_plate():
    p = pp.sample("p", dist.Uniform())
    pp.plate("sites", lambda row: one_site(p, *row))((PSI, SEEN))


def in_scan():
    p = pp.sample("p", dist.Uniform())
    lax.scan(lambda _, row: (None, one_site(p, *row)), None, (PSI, SEEN))


def in_branches():
    def site(psi, seen):
        lax.cond(
            pp.sample("z", dist.Bernoulli(psi)),
            lambda: pp.sample("y", dist.Bernoulli(p), obs=seen),
            lambda: pp.sample("y", dist.Bernoulli(0.0), obs=seen),
        )

    p = pp.sample("p", dist.Uniform())
    jax.vmap(site)(PSI, SEEN)


def in_both_branches():
    def site(psi, seen):
        lax.cond(psi > 0.55, lambda: one_site(p, psi, seen), lambda: one_site(p, psi, seen))

    p = pp.sample("p", dist.Uniform())
    jax.vmap(site)(PSI, SEEN)


def indexed_in_scan():
    def visit(i, seen):
        pp.sample("y", dist.Bernoulli(z[i // 3] * p), obs=seen)
        return i + 1, None

    p, z = pp.sample("p", dist.Uniform()), pp.sample("z", dist.Bernoulli(PSI))
    lax.scan(visit, 0, SEEN.ravel())


@pp.from_numpyro
def in_numpyro():
    p = numpyro.sample("p", dist.Uniform())
    with numpyro.plate("sites", 4, dim=-2):
        z = numpyro.sample("z", dist.Bernoulli(PSI[:, None]), infer={"enumerate": "parallel"})
        with numpyro.plate("visits", 3, dim=-1):
            numpyro.sample("y", dist.Bernoulli(z * p), obs=SEEN)


SPELLINGS = {
    "index": in_rows(lambda z: z[SITE]),
    "two indices": in_rows(lambda z: z.reshape(2, 2)[SITE // 2, SITE % 2]),
    "index of an index": in_rows(lambda z: z[::-1][3 - SITE[SHUFFLE]][np.argsort(SHUFFLE)]),
    "repeat": in_rows(lambda z: jnp.repeat(z, 3)),
    "ragged repeat": in_rows(lambda z: jnp.repeat(z, np.full(4, 3), total_repeat_length=12)),
    "dummies": in_rows(lambda z: np.eye(4)[SITE] @ z),
    "scatter": in_rows(lambda z: jnp.zeros((4, 3)).at[np.arange(4)].add(z[:, None]).ravel()),
    "matrix": as_matrix,
    "plate": in_plate,
    "scan": in_scan,
    "branches": in_branches,
    "latent in both branches": in_both_branches,
    "index in a scan": indexed_in_scan,
    "numpyro": in_numpyro,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_visit_is_scored_given_the_others_at_its_site(spelling):
    z = np.ones((4, 1) if spelling == "numpyro" else 4, int)
    terms = pp.log_density(SPELLINGS[spelling], pointwise=True)({"p": P, "z": z})
    exact = by_brute_force([2] * 4, occupancy_terms)
    close(terms["y"].ravel(), exact)
    close(terms["z"].sum(), np.log(PSI).sum())
    assert np.abs(exact - occupancy_terms(np.ones(4))[1].ravel()).max() > 1


def test_a_python_loop_has_a_latent_for_each_site():
    def model():
        for i in range(4):
            one_site(P, PSI[i], SEEN[i], i)

    terms = pp.log_density(model, pointwise=True)({f"z{i}": 1 for i in range(4)})
    found = np.concatenate([terms[f"y{i}"] for i in range(4)])
    close(found, by_brute_force([2] * 4, occupancy_terms))


def test_labels_index_the_sites_and_a_masked_visit_is_no_sibling():
    def model(d):
        z = pp.sample("z", dist.Bernoulli(PSI))
        pp.sample("y", dist.Bernoulli(z[d.site] * P), obs=d.y, mask=d.made)

    def terms(z):
        prior, points = occupancy_terms(z)
        return prior, np.where(d.made, points.ravel()[SHUFFLE], 0)

    columns = {"site": np.array(list("abcd"))[SITE], "y": SEEN.ravel(), "made": VISIT != 1}
    d = pd.DataFrame(columns).iloc[SHUFFLE]
    found = pp.log_density(model, pointwise=True)({"z": np.ones(4, int)}, d)["y"]
    close(found, by_brute_force([2] * 4, terms))


def test_a_latent_class_is_shared_by_several_sites_and_a_changepoint_keeps_its_value():
    means, x = np.array([-1.0, 0.5, 40.0]), np.array([0.3, -1.2, 39.0, 0.0])
    rates = np.array([0.1, 0.5, 0.9])

    def model():
        change = pp.sample("change", dist.DiscreteUniform(0, 3))
        k = pp.sample("k", dist.Categorical(np.ones(3) / 3), sample_shape=4)
        shift = jnp.arange(4) >= change
        pp.sample("x", dist.Normal(jnp.array(means)[k] + shift, 0.2), obs=x)
        pp.sample("y", dist.Bernoulli((jnp.array(rates)[k] / (1 + shift))[:, None]), obs=SEEN)

    def terms(k):
        shift = np.arange(4) >= 2
        items = stats.bernoulli.logpmf(SEEN, (rates[k] / (1 + shift))[:, None])
        return 0.0, np.r_[stats.norm.logpdf(x, means[k] + shift, 0.2), items.ravel()]

    found = pp.log_density(model, pointwise=True)({"change": 2, "k": np.zeros(4, int)})
    close(np.r_[found["x"], found["y"].ravel()], by_brute_force([3] * 4, terms), 1e-4)


def test_a_sample_within_a_site_has_a_latent_of_its_own():
    seen = np.random.default_rng(1).binomial(2, 0.2, (2, 12))

    def model():
        z = pp.sample("z", dist.Bernoulli(0.6), sample_shape=2)
        w = pp.sample("w", dist.Bernoulli(0.7 * z[:, None] * np.ones(12)))
        pp.sample("y", dist.Binomial(2, w * P), obs=seen)

    each = stats.binom.pmf(seen, 2, P) * 0.7 + 0.3 * (seen == 0)
    whole = 0.6 * each.prod(1) + 0.4 * (seen == 0).all(1)
    are_others_empty = (seen > 0).sum(1, keepdims=True) == (seen > 0)
    without = 0.6 * each.prod(1, keepdims=True) / each + 0.4 * are_others_empty
    values = {"z": np.ones(2, int), "w": np.ones((2, 12), int)}
    close(pp.log_density(model, pointwise=True)(values)["y"], np.log(whole[:, None] / without))


def test_a_chain_with_a_latent_below_each_state_is_summed_out_in_float64():
    def model():
        a = pp.sample("a", dist.Bernoulli(0.3))
        b = pp.sample("b", dist.Bernoulli(0.7 * a))
        pp.sample("x", dist.Normal(a + b), obs=0.5)
        c = pp.sample("c", dist.Bernoulli(0.2 + 0.6 * a))
        pp.sample("y", dist.Normal(c + pp.sample("d", dist.Bernoulli(0.7 * c))), obs=2.0)

    def terms(z):
        prior = stats.bernoulli.logpmf(z, [0.3, 0.7 * z[0], 0.2 + 0.6 * z[0], 0.7 * z[2]])
        return prior.sum(), stats.norm.logpdf([0.5, 2.0], [z[0] + z[1], z[2] + z[3]])

    with jax.enable_x64(True):
        found = pp.log_density(model, pointwise=True)(dict.fromkeys("abcd", 0))
    close(np.array([found["x"], found["y"]]), by_brute_force([2] * 4, terms), 1e-10)


CAUGHT = (np.random.default_rng(2).random((14, 3)) < 0.4) & (np.arange(14)[:, None] < [3, 14, 8])


def capture():
    def year(alive, caught):
        alive = pp.sample("z", dist.Bernoulli(0.8 * alive))
        pp.sample("y", dist.Bernoulli(P * alive), obs=caught)
        return alive, None

    lax.scan(year, jnp.ones(3, int), CAUGHT.astype(int))


def capture_terms(lifetimes):
    alive = np.arange(14)[:, None] < lifetimes
    prior = lifetimes * np.log(0.8) + np.where(lifetimes < 14, np.log(0.2), 0)
    return prior.sum(), np.log(np.where(CAUGHT, P * alive, 1 - P * alive))


@pytest.mark.parametrize("asked", ["points", "animals", "years", "held out"])
def test_a_chain_of_states_is_summed_out(asked):
    years, animals = np.indices(CAUGHT.shape)
    groups = {"animals": animals, "years": years // 4}.get(asked)
    hidden = (years % 3 == 0) & (asked == "held out")
    points = Points({} if groups is None else {"y": groups}, {"y": hidden})
    found = pp.log_density(capture, pointwise=points)({"z": np.ones((14, 3), int)})["y"]
    close(found.ravel(), by_brute_force([15] * 3, capture_terms, groups, hidden), 5e-5)


def test_a_latent_that_too_many_are_tied_to_keeps_its_value_alone():
    def model():
        z = pp.sample("z", dist.Bernoulli(PSI))
        many = pp.sample("many", dist.Bernoulli(0.5), sample_shape=(2, 20))
        pp.sample("total", dist.Normal(many.sum(1)), obs=np.array([3.0, 9.0]))
        pp.sample("y", dist.Bernoulli(z[:, None] * P), obs=SEEN)

    values = {"z": np.ones(4, int), "many": np.zeros((2, 20), int)}
    found = pp.log_density(model, pointwise=True)(values)
    close(found["total"], stats.norm.logpdf([3.0, 9.0]))
    close(found["y"].ravel(), by_brute_force([2] * 4, occupancy_terms))


def test_traced_data_are_scored_with_a_gradient_unless_they_say_which_rows_are_siblings():
    def mixture(y):
        k = pp.sample("k", dist.Bernoulli(0.3), sample_shape=4)
        pp.sample("y", dist.Normal(pp.sample("m", dist.Normal()) * k[:, None]), obs=y)

    def total(m, y):
        return pp.log_density(mixture, pointwise=True)({"m": m, "k": np.ones(4, int)}, y)["y"].sum()

    def exact(m):
        def terms(k):
            return stats.bernoulli.logpmf(k, 0.3).sum(), stats.norm.logpdf(SEEN, m * k[:, None])

        return by_brute_force([2] * 4, terms).sum()

    found = jax.jit(jax.value_and_grad(total))(2.0, SEEN * 1.0)
    close(np.array(found), [exact(2.0), (exact(2.001) - exact(1.999)) / 0.002], 1e-4)

    def indexed(site):
        pp.sample("y", dist.Bernoulli(pp.sample("z", dist.Bernoulli(PSI))[site] * P), obs=VISIT % 2)

    with model_error("traced data", "'z'", "close over"):
        jax.jit(pp.log_density(indexed, pointwise=True))({"z": np.ones(4, int)}, SITE)
