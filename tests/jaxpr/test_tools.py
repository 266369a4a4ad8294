"""The evaluation loop, the test for a call, and the dataflow analysis, on plain jaxprs."""

import jax
import jax.numpy as jnp
import pytest
from helpers import close
from jax import lax

import probprim as pp
from probprim._util import compat
from probprim.jaxpr import calls
from probprim.jaxpr.dataflow import Flow
from probprim.jaxpr.evaluation import evaluate_jaxpr


def test_the_loop_reads_constants_literals_and_arguments():
    weights = jnp.arange(3.0)

    def fun(x):
        return [(weights * x + 2).sum(), 7.0, x]

    close(evaluate_jaxpr(jax.make_jaxpr(fun)(1.0), [5.0], compat.rebind), fun(5.0))


@pytest.mark.parametrize(
    ("fun", "is_call", "can_inline"),
    [
        (jax.jit(lambda x: x + 1), True, True),
        (jax.checkpoint(lax.sin), True, True),
        (pp.primitive(lax.sin), True, True),
        (jax.nn.relu, True, False),
        (lax.sin, False, False),
        (lambda x: lax.scan(lambda c, _: (c + 1, None), x, length=2)[0], False, False),
    ],
)
def test_which_equations_are_calls(fun, is_call, can_inline):
    eqn = jax.make_jaxpr(fun)(jnp.ones(())).eqns[-1]
    assert (calls.is_call(eqn), calls.can_inline(eqn)) == (is_call, can_inline)


def shifted(a, b, c):
    return lax.scan(lambda carry, _: ((carry[1], carry[2], carry[2]), None), (a, b, c), length=5)[0]


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (jax.jit(lambda a, b, c: (a + b, 2 * c)), ["ab", "c"]),
        (shifted, ["abc", "bc", "c"]),
        (lambda a, b, c: lax.cond(a > 0, lambda: (b, 1.0), lambda: (c, 2.0)), ["abc", "a"]),
        (
            lambda a, b, c: lax.while_loop(lambda x: x[0] < c, lambda x: (x[0] + 1, -x[1]), (a, b)),
            ["ac", "abc"],
        ),
    ],
)
def test_marks_follow_the_data_and_the_control_flow(fun, expected):
    marks = Flow().run(jax.make_jaxpr(fun)(1.0, 2.0, 3.0), list(map(frozenset, "abc")))
    assert marks == list(map(frozenset, expected))
