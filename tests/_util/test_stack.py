"""Each of JAX's private names that `stack.py` matches as text, so that a change in one is loud."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental import ode

from probprim._util import cache, compat, stack


def equations(fun, *args):
    with jax.disable_jit():
        return jax.make_jaxpr(fun)(*args).eqns


def test_an_equation_has_the_users_line():
    (eqn,) = equations(lambda x: jnp.sin(x), 1.0)
    assert "test_stack.py" in stack.equation_source(eqn) and "jnp.sin" in stack.equation_source(eqn)


@pytest.mark.parametrize("fun", [lambda x: jnp.mean(x), lambda x: x.mean()])
def test_the_function_that_the_user_called_is_named(fun):
    assert {stack.library_call(x).name for x in jax.make_jaxpr(fun)(np.ones(3)).eqns} == {"mean"}


def test_indexing_is_told_from_the_users_own_arithmetic():
    indexing = equations(lambda x, i: x[i], np.ones(3), np.arange(2))
    assert all(map(stack.is_part_of_indexing, indexing))
    assert all(map(stack.is_normalising_an_index, indexing))
    assert all(
        map(stack.is_normalising_an_index, equations(lambda x, i: x.at[i].add(1), np.ones(3), 1))
    )
    (own,) = equations(lambda i: i + 3, 1)
    assert not stack.is_part_of_indexing(own) and not stack.is_normalising_an_index(own)


def test_the_frames_are_known_in_which_jax_looks_at_an_index():
    seen = []

    class Index:
        def __getattribute__(self, name):
            frame = stack.caller()
            seen.append((stack.is_parsing_an_index(frame), stack.is_finding_a_type(frame)))
            return object.__getattribute__(self, name)

    for use in (lambda: jnp.ones(3)[Index()], lambda: jax.typeof(Index())):
        with pytest.raises((TypeError, IndexError)):
            use()
    assert np.any(seen, 0).all()


@pytest.mark.parametrize(
    ("fun", "is_own"),
    [
        (lambda x: jnp.floor(x), True),
        (lambda x: jax.nn.softplus(x), False),
        (lambda x: jax.scipy.special.expit(x), False),
        (lambda x: dist.Normal().log_prob(x), False),
    ],
)
def test_a_librarys_formula_is_not_the_users_own(fun, is_own):
    assert set(map(stack.is_users_own_operation, equations(fun, 1.0))) == {is_own}


def test_a_distribution_of_scipy_is_known_by_its_file():
    made = equations(lambda x: jax.scipy.stats.uniform.pdf(x), 1.0)
    assert all(stack.is_in_scipy_stats(x, {"uniform"}) for x in made)
    assert not any(stack.is_in_scipy_stats(x, {"expon"}) for x in made)


def test_a_comparison_knows_whether_it_pairs_up_trees():
    seen = []

    class Key(str):
        def __ne__(self, other):
            seen.append(stack.is_mapping_trees())
            return str.__ne__(self, other)

    first, second = {Key("a"): 1}, {Key("a"): 2}
    jax.tree.map(max, first, second)
    assert seen and all(seen)
    assert Key("a") != Key("b") and not seen[-1]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_batched_map_is_seen_as_far_as_the_boundary(batch_size):
    seen = set()

    def row(x):
        seen.add((stack.is_under_batched_map("absent"), stack.is_under_batched_map("row")))
        return x

    jax.eval_shape(lambda xs: jax.lax.map(row, xs, batch_size=batch_size), np.ones(4))
    assert seen == {(batch_size is not None, False)}


def test_only_other_modules_of_probprim_count_as_callers():
    assert not stack.is_under_probprim(besides="absent")
    assert cache.lookup(object(), lambda: stack.is_under_probprim(besides="absent"))
    assert not cache.lookup(object(), lambda: stack.is_under_probprim(besides=cache.__name__))


def test_jaxs_functions_are_known_by_their_sources():
    def only_equation(fun):
        (eqn,) = jax.make_jaxpr(fun)(1.0).eqns
        return eqn

    softplus = only_equation(jax.nn.softplus).params["jaxpr"]
    assert stack.is_first_order(compat.function_source(softplus))
    assert not stack.is_first_order(__file__)
    assert stack.is_in_odeint(ode.odeint.__code__.co_filename)
    assert not stack.is_in_odeint(__file__)
    pieces = jax.make_jaxpr(lambda x: jnp.piecewise(x, [x < 0], [0.0, 1.0]))(1.0)
    assert any(stack.is_piecewise(x) for x in pieces.eqns if x.primitive.name == "jit")
    assert __file__ in stack.files_behind([only_equation(lambda x: jnp.sin(x))])
