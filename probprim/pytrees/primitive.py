"""Defines `primitive`, which makes any function of pytrees one named equation of a jaxpr."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from .._util.errors import ModelError, usage_error
from .._util.stack import format_source
from ..data.arrays import require_finite
from ..jaxpr import layout
from ..jaxpr.calls import Call, bind_call
from ..jaxpr.layout import PyTree
from .compare import first_difference, outline


class Primitive:
    """A function that appears in a jaxpr as one equation. Made by `primitive`."""

    def __init__(self, fun: Callable, name: str):
        functools.update_wrapper(self, fun, updated=())
        self.__name__ = name
        self._fun = fun
        self._attach_rule: Callable | None = None

    def __repr__(self) -> str:
        return f"primitive({self.__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        is_custom = self._attach_rule is not None
        if is_custom:  # Rules take their arguments by position.
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        require_finite((args, kwargs), f"an argument of primitive {self.__name__!r}")
        operands, arguments = layout.flatten((args, kwargs), numbers=(float, complex))
        results = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = arguments.build(arrays)
            fun = self._attach_rule(args, kwargs) if self._attach_rule else None
            result = fun(*args) if fun else self._fun(*args, **kwargs)
            require_finite(result, f"the result of primitive {self.__name__!r}")
            outs, result_layout = layout.flatten(result)
            results.append(result_layout)
            return outs

        jaxpr = jax.make_jaxpr(flat)(*operands)
        call = Call(self.__name__, arguments, len(operands), results[0], is_custom, self)
        return results[0].build(bind_call(call, jaxpr, operands))

    def defjvp(self, rule: Callable) -> Callable:
        """Sets `rule(primals, tangents) -> (result, its tangent)`, as for `jax.custom_jvp`."""

        def attach(args: tuple, kwargs: dict) -> Callable:
            fun = _with_keywords(self._fun, kwargs)

            @functools.wraps(rule)
            def checked(primals: tuple, tangents: tuple) -> PyTree:
                answer = rule(primals, tangents, **kwargs)
                result = jax.eval_shape(fun, *primals)
                return self._require(rule, (result, result), _as_tuple(answer), "(result, tangent)")

            custom = jax.custom_jvp(fun)
            custom.defjvp(checked)
            return custom

        self._attach_rule = attach
        return rule

    def defvjp(self, forward: Callable, backward: Callable) -> None:
        """Sets the rules of `jax.custom_vjp`.

        `forward(*args)` returns `(result, residuals)`. `backward(residuals, cotangent)` returns a
        tuple with a cotangent for each argument, in which None stands for zeros.
        """

        def attach(args: tuple, kwargs: dict) -> Callable:
            fun = _with_keywords(self._fun, kwargs)
            types = jax.eval_shape(lambda: args)

            @functools.wraps(forward)
            def checked_forward(*args: PyTree) -> PyTree:
                answer = _as_tuple(forward(*args, **kwargs))
                residuals = answer[1] if isinstance(answer, tuple) and len(answer) == 2 else ...
                expected = (jax.eval_shape(fun, *args), residuals)
                return self._require(forward, expected, answer, "(result, residuals)")

            @functools.wraps(backward)
            def checked_backward(residuals: PyTree, cotangent: PyTree) -> PyTree:
                answer = _as_tuple(backward(residuals, cotangent))
                meaning = "a cotangent for each argument"
                return self._require(backward, types, answer, meaning, allow_none=True)

            custom = jax.custom_vjp(fun)
            custom.defvjp(checked_forward, checked_backward)
            return custom

        self._attach_rule = attach

    def _require(
        self,
        rule: Callable,
        expected: PyTree,
        answer: PyTree,
        meaning: str,
        allow_none: bool = False,
    ) -> PyTree:
        """Returns a rule's `answer`, or raises if its structure or shapes are not as `expected`.

        `meaning` tells the user what to return. With `allow_none`, None may stand for any subtree.
        """
        difference = first_difference(
            expected, answer, is_wildcard=lambda x: allow_none and x is None
        )
        if difference is None:
            return answer
        code = getattr(rule, "__code__", None)
        raise ModelError(
            f"a derivative rule of primitive {self.__name__!r} returned\n    {outline(answer)}\n"
            f"but must return\n    {outline(expected)}\nThey first differ at {difference[0]}.",
            code and format_source(code.co_filename, code.co_firstlineno, code.co_name),
            f"Return {meaning}, with those containers and shapes.",
        )


def _with_keywords(fun: Callable, kwargs: dict) -> Callable:
    def by_position(*args: PyTree) -> PyTree:
        return fun(*args, **kwargs)

    return by_position


def _as_tuple(answer: PyTree) -> PyTree:
    return tuple(answer) if isinstance(answer, list) else answer


def primitive(fun: Callable, *, name: str | None = None) -> Primitive:
    """Wraps `fun`, a function from pytrees to pytrees, so that a call is one named jaxpr equation.

    The equation's evaluation, shapes, batching and derivatives all come from `fun`, unless
    `.defjvp` or `.defvjp` gives the derivative. Python integers, flags and strings reach `fun` as
    they are.

    >>> both = pp.primitive(lambda a, b: (a + b, {"product": a * b}), name="both")
    >>> [eqn.primitive.name for eqn in jax.make_jaxpr(both)(2.0, 3.0).eqns]
    ['both']
    >>> float(jax.grad(lambda a: both(a, 3.0)[1]["product"])(2.0))
    3.0
    """
    if not callable(fun):
        raise usage_error(f"primitive was given {fun!r:.80}.", "Pass a function.")
    return Primitive(fun, name or str(getattr(fun, "__name__", type(fun).__name__)).strip("<>"))
