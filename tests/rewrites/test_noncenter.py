import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, model_error
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy import stats

import probprim as pp

TRIL = np.array([[2.0, 0.0], [-1.0, 0.5]], "f")


def many_kinds():
    s = pp.sample("s", dist.LogNormal(0.5, 0.3))
    parts = {
        "t": dist.StudentT(4, 1.0, s).expand([2]).to_event(1),
        "c": dist.Cauchy(-1.0, jnp.array([1.0, 2.0]) * s),
        "e": dist.Exponential(s),
    }
    m = pp.sample("tree", parts)["t"]
    pp.sample("mvn", dist.MultivariateNormal(m, scale_tril=s * TRIL), sample_shape=2)
    pp.sample("mvt", dist.MultivariateStudentT(5.0, m, s * TRIL))

    def step(x, _):
        x = pp.sample("x", dist.Normal(x, s))
        pp.sample("y", dist.Normal(x), obs=1.0)
        return x, None

    jax.vmap(lambda start: lax.scan(step, start, length=2))(m)
    lax.cond(
        s > 0, lambda: pp.sample("b", dist.Gumbel(s, s)), lambda: pp.sample("b", dist.Exponential())
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "centring", [0.0, {"mvn": np.array([[0.2, 1], [0.7, 0]]), "x": 0.5, "s": 1, "tree": 0.3}]
)
def test_the_density_changes_by_exactly_the_jacobian(centring):
    model = pp.noncenter(many_kinds, centring=centring)
    raw, tree = ravel_pytree(pp.trace(model)(KEY).values)
    assert set(tree(raw)) == {f"{name}/raw" for name in ("s", "tree", "mvn", "mvt", "x", "b")}

    def restore(raw):
        run = pp.trace(pp.substitute(model, tree(raw)))(KEY)
        return ravel_pytree(run.deterministic)[0], run

    jacobian, run = jax.jit(jax.jacfwd(restore, has_aux=True))(raw)
    expected = pp.log_density(many_kinds)(run.deterministic) + np.linalg.slogdet(jacobian)[1]
    close(run.log_density, expected, 1e-4)
    # What was substituted before the rewrite comes out again after it.
    again = pp.noncenter(pp.substitute(many_kinds, run.deterministic), centring=centring)
    close(pp.trace(again)(KEY).values, tree(raw), 1e-3)


def test_neals_funnel_becomes_standard_and_a_degree_of_one_changes_nothing():
    def funnel():
        v = pp.sample("v", dist.Normal(0, 3))
        pp.sample("x", dist.Normal(0, jnp.exp(v / 2)), sample_shape=3)

    x = np.array([0.5, -1.0, 2.0, 0.1])
    close(pp.unconstrain(pp.noncenter(funnel))().log_density(x), stats.norm.logpdf(x).sum())
    same = pp.unconstrain(pp.noncenter(funnel, "x", centring=1.0))()
    assert list(same.slices) == ["v", "x/raw"]
    close(same.log_density(x), pp.unconstrain(funnel)().log_density(x))


def test_a_negative_scale_has_no_finite_density():
    def model():
        x = pp.sample("x", dist.Normal(0, pp.sample("s", dist.Normal())))
        pp.sample("y", dist.Normal(x), obs=0.0)

    standard = pp.noncenter(model, "x")
    assert not np.isfinite(pp.log_density(standard)({"s": -1.0, "x/raw": 0.0}))
    assert pp.graph(standard)().parents["x/raw"] == set()


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"names": "e"}, "no location and scale"),
        ({"names": "y"}, "observed"),
        ({"names": "xx"}, "Did you mean 'x'"),
        ({"centring": 1.5}, "from 0 to 1"),
        ({"centring": {"x": np.zeros(2)}}, "(3,)"),
    ],
)
def test_bad_options_are_refused(options, fragment):
    def model():
        x = pp.sample("x", dist.Normal(0, pp.sample("e", dist.Exponential())), sample_shape=3)
        pp.sample("y", dist.Normal(x), obs=jnp.zeros(3))

    with model_error(fragment):
        pp.graph(pp.noncenter(model, **options))()
