"""Models as a NumPyro user writes them. Each takes no argument, and is listed in `MODELS`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, param, plate, plate_stack, sample, subsample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import reparam

RNG = np.random.default_rng(0)
X, Y, GRID = RNG.normal(size=(5, 2)), RNG.normal(size=5), RNG.normal(size=(5, 3))
COUNTS, SEEN = np.array([0, 2, 1, 2, 7]), np.array([True, False, True, True, False])
MODELS = {}


def listed(model):
    MODELS[getattr(model, "fn", model).__name__] = model  # A handler holds its function as `fn`.
    return model


@listed
def regression():
    w = sample("w", dist.Normal(0, 2).expand([2]).to_event(1))
    mean = deterministic("mean", X @ w)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal())), obs=Y)
    return {"mean": mean}


@listed
def grouped_counts():
    with plate("groups", 3):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
    with plate("rows", 5) as rows:
        sample("y", dist.Poisson(rate[rows % 3]), obs=subsample(COUNTS, event_dim=0))


@listed
def crossed_plates():
    rows, columns = plate("rows", 5, dim=-2), plate("columns", 3)
    with rows:
        a = sample("a", dist.Normal())
    with columns:
        b = sample("b", dist.Laplace(), sample_shape=(2, 1))
    with rows, columns:
        sample("y", dist.Normal(a + b.sum(0)), obs=GRID)
    with plate_stack("stack", (2, 3)):
        sample("c", dist.Exponential())


@listed
def covariance():
    tril = sample("tril", dist.LKJCholesky(2))
    sample("x", dist.MultivariateNormal(scale_tril=tril), obs=X)


@listed
def mixture():
    weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
    means = sample("means", dist.Normal(), sample_shape=(3,))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means)), obs=Y)


@listed
def dependent_support():
    high = sample("high", dist.LogNormal())
    sample("x", dist.Uniform(0, high))
    sample("flat", dist.ImproperUniform(dist.constraints.positive, (), (2,)))


@listed
def factors():
    x = sample("x", dist.Normal())
    factor("once", -(x**4))
    with plate("rows", 5):
        factor("repeated", x)
        with handlers.mask(mask=SEEN), handlers.scale(scale=COUNTS + 0.5):
            factor("weighted", x * Y)


@listed
def flags_and_one_value_for_a_plate():
    logit = sample("logit", dist.Normal())
    with plate("rows", 5):
        seen = sample("seen", dist.Bernoulli(logits=logit), obs=SEEN)
        one = sample("ones", dist.Bernoulli(logits=logit * Y), obs=1)
    sample("y", dist.Normal(logit * ~seen + jnp.sum(one)), obs=Y)


@listed
def masks():
    with plate("rows", 5), handlers.mask(mask=SEEN):
        x = sample("x", dist.Normal())
        y = sample("y", dist.Normal(x), obs=Y)
    grid = sample("grid", dist.Normal(x[:, None]).mask(GRID > 0).to_event(1), obs=GRID)
    # The hidden entries are still data to what follows.
    sample("sum", dist.Normal(y.sum() + grid.sum() + x.sum()), obs=0.5)


@listed
def imputation():
    mean = sample("mean", dist.Normal())
    with plate("rows", 5):
        x = sample("x", dist.Normal(mean), obs=np.where(SEEN, Y, np.nan), obs_mask=SEEN)
        sample("y", dist.Normal(x), obs=X[:, 0])


@listed
def scales():
    with handlers.scale(scale=0.3):
        spread = sample("spread", dist.HalfCauchy())
        with handlers.scale(scale=COUNTS + 1):
            sample("y", dist.Normal(0, spread), obs=Y)


@listed
@handlers.reparam(config={"x": reparam.LocScaleReparam(0), "z": reparam.LocScaleReparam(0.4)})
def funnel():
    scale = jnp.exp(sample("v", dist.Normal()))
    with plate("rows", 5):
        sample("z", dist.Normal(sample("x", dist.Normal(1, scale)), scale))


@listed
@handlers.reparam(config={"x": reparam.TransformReparam(), "angle": reparam.CircularReparam()})
def other_reparameterisations():
    x = sample("x", dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform()))
    sample("angle", dist.VonMises(0.5, x))


@listed
def sub_models():
    with handlers.scope(prefix="a"), handlers.condition(data={"a/sigma": 0.7, "sigma": 0.7}):
        regression()
    with handlers.scope(prefix="b", divider="."), handlers.block(hide=["y"]):
        regression()
    return handlers.do(regression, {"sigma": 2.0})()


@listed
def parameters_with_a_prior_or_a_value():
    with handlers.lift(prior={"a": dist.Normal(1)}), handlers.substitute(data={"b": 3.0}):
        sample("y", dist.Normal(param("a", 0.0), param("b", 1.0)), obs=Y)


@listed
@handlers.reparam(config={"z": reparam.LocScaleReparam()})
def parameters_at_their_first_values():
    scale = param("scale", 2.0, constraint=dist.constraints.positive)
    sample("y", dist.Normal(sample("z", dist.Normal(1, scale)), scale), obs=Y)


@listed
def an_observation_that_lacks_an_axis_of_one():
    with plate("once", 1, dim=-2), plate("rows", 5):
        y = sample("y", dist.Normal(sample("mean", dist.Normal())), obs=Y)
    return 2 * y


@listed
def masked_bounded_latents():
    with handlers.mask(mask=False):
        flat = sample("flat", dist.Dirichlet(jnp.full(3, 5.0)))
        sample("positive", dist.LogNormal())
    with plate("rows", 5), handlers.mask(mask=SEEN):
        shares = sample("shares", dist.Dirichlet(1 + flat))
        sample("y", dist.Categorical(shares), obs=COUNTS % 3)


@listed
def imputation_of_positive_values():
    with plate("rows", 5):
        x = sample("x", dist.LogNormal(), obs=np.where(SEEN, Y**2, np.nan), obs_mask=SEEN)
        sample("y", dist.Normal(x), obs=X[:, 0])


@listed
def chosen_rows():
    mean = sample("mean", dist.Normal())
    with handlers.substitute(data={"rows": jnp.array([4, 1])}), plate("rows", 5, subsample_size=2):
        sample("y", dist.Normal(mean), obs=subsample(Y, event_dim=0))


@listed
def state_space():
    spread = sample("spread", dist.HalfNormal())

    def step(x, row):
        with plate("series", 3):
            x = sample("x", dist.Normal(x, spread))
            with handlers.mask(mask=row > -1), handlers.scale(scale=np.array([1.0, 2.0, 3.0])):
                sample("y", dist.Normal(deterministic("mean", 2 * x)), obs=row)
        return x, x.sum()

    with handlers.scale(scale=0.7):
        return scan(step, jnp.zeros(3), GRID)


def autoregression(reverse=False):
    slope = sample("slope", dist.Normal())

    def step(y, _):
        y = sample("y", dist.Normal(slope * y, sample("spread", dist.Exponential())))
        return y, y

    return scan(step, 0.0, None, length=5, reverse=reverse)


@listed
def conditioned_scan():
    return handlers.condition(autoregression, {"y": jnp.asarray(Y)})()


@listed
def conditioned_backward_scan():
    return handlers.condition(autoregression, {"y": jnp.asarray(Y), "spread": 0.5})(reverse=True)


def branches(x):
    def wide(mean):
        return sample("z", dist.Normal(mean, 3.0))

    def narrow(mean):
        return 2 * sample("z", dist.Normal(-mean, 0.5))

    return cond(x > 0, wide, narrow, x)


@listed
def both_branches():
    x = sample("x", dist.Normal())
    first = branches(x)
    second = cond(
        x <= 0,
        lambda mean: sample("y", dist.Normal(-mean, 1.0), obs=Y),
        lambda mean: sample("y", dist.Normal(mean, 2.0), obs=Y),
        first,
    )
    return first + second


@listed
def branches_in_a_scan():
    return scan(lambda total, y: (total + branches(y), None), 0.0, Y)[0]


def hidden_markov():
    moves = jax.nn.softmax(GRID[:3])

    def step(state, y):
        state = sample("state", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(state), obs=y)
        return state, None

    scan(step, 0, Y)
