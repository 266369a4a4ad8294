"""Each of JAX's private names that `stack.py` matches as text, so that a change in one is loud."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from probprim._util import stack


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
