"""Carries over NumPyro's `param`, and the networks and automatic guides that are built on it."""

from collections.abc import Callable
from typing import Any

import jax
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation

from .._util import declared
from .._util.errors import usage_error
from .._util.labels import Labels
from ..core.language import deterministic
from ..core.walker import site_key
from ..data import notes
from ..data.boundary import as_arrays
from ..jaxpr.layout import PyTree
from .numpyro_control_flow import Message


class Params:
    """The parameters of one run of a model."""

    def __init__(self) -> None:
        self._first: dict[str, PyTree] = {}
        self._being_made: str | None = None

    def key(self) -> jax.Array | None:
        """Returns a key for the first value of the parameter being made, or None if none is.

        The key must serve for no other noise.
        """
        if self._being_made is None:
            return None
        key = declared.supply().key
        return site_key(jax.random.key(0) if key is None else key, self._being_made)

    def value(self, msg: Message) -> PyTree:
        """Returns a parameter's supplied value, or else its first value.

        Returns None if a network asks before it has made its weights.
        """
        name, supply = msg["name"], declared.supply()
        if name in supply.params:
            return jax.tree.map(lambda x: x, supply.params[name])  # A network may change its dict.
        if name in self._first:
            return self._first[name]
        self._being_made = name
        value = msg["fn"](*msg["args"], **msg["kwargs"])
        if value is None:
            return None
        self._first[name] = as_arrays(value, f"parameter {name!r}")
        self._being_made = None
        if supply.noted is not None:
            record = (self._first[name], msg["kwargs"].get("constraint", constraints.real))
            leaves = jax.tree.leaves(deterministic(declared.FIRST_VALUE + name, record))
            supply.noted.ranks[name] = [x.ndim for x in leaves]
        return self._first[name]

    def report(self) -> None:
        """Reports the parameters that kept their first values, and forgets any that are now empty.

        `random_flax_module` and its kin empty a parameter's dict, as they give it a prior.
        """
        real = [name for name, value in self._first.items() if jax.tree.leaves(value)]
        notes.report(notes.Facts(Labels(unlearnt=frozenset(real))))
        if (noted := declared.supply().noted) is not None:
            for name in self._first.keys() - real:
                del noted.ranks[name]


def prepare(guide: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
    """Runs an automatic guide once outside any trace, since it keeps the arrays of its first run.

    It refuses `AutoLaplaceApproximation`, and does nothing for any other function.
    """
    if isinstance(guide, AutoLaplaceApproximation):
        raise usage_error(
            "AutoLaplaceApproximation is a point mass as a guide, and finds its width elsewhere.",
            "Use inference.laplace(pp.from_numpyro(model)).",
        )
    if isinstance(guide, AutoGuide) and guide.prototype_trace is None:
        with jax.core.eval_context(), handlers.block():
            handlers.seed(guide, jax.random.key(0))(*args, **kwargs)
