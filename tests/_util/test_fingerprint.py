"""Compiled code is shared only between functions that are proved to compute the same."""

import dataclasses
import functools
import gc
import operator
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import close, compilations, model_error
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy import special
from numpyro.distributions import constraints

import probprim as pp
from probprim._util import cache
from probprim._util.fingerprint import closure, fingerprint_of

RATE = 1.0
X = np.float32(0.5)
SCALAR = jax.ShapeDtypeStruct((), np.float32)


@pytest.fixture
def rebind(monkeypatch):
    return functools.partial(monkeypatch.setitem, globals(), "RATE")


def times_rate(x):
    return RATE * x


def slope(y, t, x):
    return RATE * x


def add_rate(total, x):
    return total + RATE * x, None


jitted = jax.jit(times_rate)
add_times_rate = jnp.frompyfunc(lambda total, x: total + RATE * x, 2, 1)


@jax.custom_gradient
def with_custom_gradient(x):
    return RATE * x, lambda g: RATE * g


@jax.custom_jvp
def with_jvp(x):
    return RATE * x


@jax.custom_vjp
def with_vjp(x):
    return jitted(x)


with_jvp.defjvp(lambda xs, dxs: (with_jvp(*xs), jitted(*dxs)))
with_vjp.defvjp(lambda x: (with_vjp(x), None), lambda _, g: (jitted(g),))


@jax.custom_jvp
def by_callback(x):
    return jax.pure_callback(lambda x: np.float32(RATE * x), SCALAR, x)


by_callback.defjvps(lambda dx, out, x: out / x * dx)

# Each is RATE * x, by way of a function whose trace JAX may have kept.
PRODUCTS = {
    "jit": jitted,
    "checkpoint": jax.checkpoint(times_rate),
    "odeint": lambda x: odeint(slope, 0.0, jnp.array([0.0, 1.0]), x)[1],
    "scan": lambda x: lax.scan(add_rate, 0.0, x[None])[0],
    "cond": lambda x: lax.cond(x > 0, times_rate, jnp.sin, x),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [times_rate, 0.0]),
    "vectorize": jnp.vectorize(jitted),
    "ufunc": lambda x: add_times_rate.reduce(x[None], initial=0.0),
    "custom_root": lambda x: lax.custom_root(
        lambda y: y - jitted(x), x, lambda f, y: y - f(y), lambda g, y: y / g(1.0)
    ),
    "custom_linear_solve": lambda x: lax.custom_linear_solve(
        lambda y: y / RATE, x, lambda _, y: jitted(y), symmetric=True
    ),
    "custom_gradient": with_custom_gradient,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "callback": by_callback,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tilted:
    fun: object = dataclasses.field(metadata={"static": True})
    support = constraints.real

    def sample(self, key):
        return jax.random.normal(key)

    def log_prob(self, x):
        return self.fun(x)


def in_a_factor(fun):
    def model():
        pp.factor("f", fun(pp.sample("x", dist.ImproperUniform(constraints.real, (), ()))))

    return lambda x: pp.log_density(model)({"x": x})


def in_a_log_prob(fun):
    return lambda x: pp.log_density(lambda: pp.sample("x", Tilted(fun)))({"x": x})


def in_a_closure(fun):
    return lambda x: call(closure(fun, X), x)


def by_its_key(fun):
    return lambda x: cache.lookup(fingerprint_of(fun, X), lambda: jax.jit(lambda x: fun(x)))(x)


call = jax.jit(operator.call)
USES = [in_a_factor, in_a_log_prob, in_a_closure, by_its_key]


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("way", PRODUCTS)
def test_a_rebound_global_gives_the_new_value_and_gradient(way, use, rebind):
    for rate in (2.0, 3.0, 4.0):
        rebind(rate)
        close(jax.value_and_grad(use(PRODUCTS[way]))(X), (rate * X, rate))


@jax.custom_gradient
def steeper(x):
    return x, lambda g: RATE * g


steeper_by_jvp, steeper_by_vjp = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
steeper_by_jvp.defjvps(lambda dx, out, x: jitted(dx))
steeper_by_vjp.defvjp(lambda x: (x, None), lambda _, g: (jitted(g),))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fun", [steeper, steeper_by_jvp, steeper_by_vjp, jax.jit(steeper_by_jvp)])
def test_a_global_that_only_a_derivative_reads(fun, use, rebind):
    for rate in (2.0, 3.0):
        rebind(rate)
        close(jax.grad(use(fun))(X), rate)


@pytest.mark.parametrize("use", USES)
def test_a_replaced_rule_gives_the_new_gradient(use):
    for rule in (jnp.tan, jnp.cos):
        sine = jax.custom_jvp(jnp.sin)
        sine.defjvps(lambda dx, out, x, rule=rule: rule(x) * dx)
        close(jax.grad(use(sine))(X), rule(X))
    sine.defjvps(lambda dx, out, x: 7 * dx)
    close(jax.grad(use(sine))(X), 7.0)


def drift(x, t):
    return RATE * jnp.ones_like(x), jnp.ones_like(x)


def test_a_global_read_by_a_function_that_a_numpyro_distribution_holds(rebind):
    def model():
        pp.sample("x", dist.EulerMaruyama(jnp.arange(2.0), drift, dist.Normal()))

    for rate in (2.0, 3.0):
        rebind(rate)
        close(pp.log_density(model)({"x": jnp.zeros(2)}), -np.log(2 * np.pi) - rate**2 / 2)


def test_a_global_read_by_a_support(rebind):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Bounded(Tilted):
        support = property(lambda self: constraints.interval(0.0, RATE))

    for rate in (2.0, 3.0):
        rebind(rate)
        target = pp.unconstrain(lambda: pp.sample("x", Bounded(jnp.sin)))()
        close(target.constrain([0.0]), {"x": rate / 2})


def likelihood(centre, convert=np.asarray):
    data = convert(centre + np.linspace(-1, 1, 1000, dtype=np.float32))
    fun = jax.custom_vjp(lambda x: -jnp.mean((data - x) ** 2) / 2)
    fun.defvjp(lambda x: (fun(x), x), lambda x, g: (g * jnp.mean(data - x),))
    return fun


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, lambda f: jax.grad(jax.jit(f))])
def test_a_thousand_numbers_in_a_custom_derivative_are_told_apart(wrap, convert):
    for centre in (0.0, 3.0):
        fun = wrap(likelihood(centre, convert))
        close(call(closure(fun, X), X), fun(X))
        close(jax.grad(in_a_closure(fun))(X), jax.grad(fun)(X))
    assert len({fingerprint_of(wrap(likelihood(x, convert)), X) for x in (0.0, 3.0, 0.0)}) == 2


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_closure_over_new_data_compiles_nothing(convert):
    def check(centre):
        y, scale = (convert(np.full(size, centre, np.float32)) for size in (1000, 1))

        def model():
            mean = pp.sample("mean", dist.Normal(0.0, scale))
            pp.sample("y", dist.Normal(jax.nn.relu(mean), scale), obs=y)

        closed = closure(jax.grad(lambda x: pp.log_density(model)({"mean": x[None]})), X)
        close(call(closed, X), (1000 * (centre - X) - X) / centre**2)

    check(1.0)
    with compilations() as later:
        check(2.0)
    assert later == []


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("way", [way for way in PRODUCTS if way != "callback"])
def test_an_unchanged_function_compiles_nothing(way, use, rebind):
    rebind(5.0)
    use(PRODUCTS[way])(X)
    with compilations() as later:
        use(PRODUCTS[way])(X)
    assert later == []


@pytest.mark.parametrize("way", ["odeint", "custom_root", "custom_jvp"])
def test_a_model_that_is_traced_afresh_compiles_nothing_for_new_data(way):
    def model(y, scale):
        mean = PRODUCTS[way](pp.sample("x", dist.Normal()))
        # NumPyro validates by default only from 0.22.
        pp.sample("y", dist.Normal(mean, scale, validate_args=True), obs=y)

    pp.log_density(model)({"x": X}, np.zeros(3), np.ones(3))
    with compilations() as later:
        pp.log_density(model)({"x": X}, np.ones(3), np.full(3, 2.0))
    assert later == []
    with model_error("'y'", "scale"):
        pp.log_density(model)({"x": X}, np.ones(3), -np.ones(3))


def test_a_model_that_calls_only_libraries_runs_once():
    runs = []

    def model():
        runs.append(x := pp.sample("x", dist.LogNormal().expand((7,))))
        pp.factor("f", special.logsumexp(x) + special.log_ndtr(x) + jax.nn.softmax(jnp.sinc(x)))
        pp.factor("g", jnp.where(x > 0, x, -jnp.inf) + dist.Gamma(x).log_prob(x))

    # JAX first traces `where` for these shapes while a site is scored, under that site's line.
    pp.log_density(lambda: pp.sample("x", dist.LogNormal().expand((7,))))({"x": jnp.ones(7)})
    pp.log_density(model)({"x": jnp.ones(7)})
    assert len(runs) == 1


def test_callbacks_are_the_same_only_if_they_are_one_object():
    @dataclasses.dataclass(eq=False)
    class Times:
        factor: float

        def __call__(self, x):
            return np.float32(self.factor * x)

    for factor in (2.0, 3.0):
        for callback in (Times(factor), lambda x, factor=factor: np.float32(factor * x)):
            fun = functools.partial(jax.pure_callback, callback, SCALAR)
            close(in_a_closure(fun)(X), factor * X)


@pytest.mark.parametrize("use", USES)
def test_a_rebound_global_beside_a_callback_that_is_new_at_each_trace(use, rebind):
    def fun(x):
        return jitted(x) + jax.pure_callback(lambda: np.float32(0), SCALAR)

    for rate in (2.0, 3.0):
        rebind(rate)
        close(use(fun)(X), rate * X)


def test_a_closure_over_a_new_python_number_gives_the_new_value():
    for rate in (2.0, 3.0):
        close(in_a_closure(functools.partial(operator.mul, rate))(X), rate * X)


def test_a_closure_copies_numpys_arrays_and_the_cache_keeps_no_data():
    on_host, on_device = np.ones(16, np.float32), jnp.ones(16)
    closed = closure(lambda x, y=on_device: x * on_host + y, X)
    on_host[:] = 0
    close(closed(X), np.full(16, 1.5))
    reference = weakref.ref(on_device)
    del closed, on_device
    gc.collect()
    assert reference() is None


def test_a_closure_refuses_other_shapes():
    with pytest.raises(TypeError, match="traced for"):
        closure(jnp.sum, np.ones(2))(np.ones(3))
