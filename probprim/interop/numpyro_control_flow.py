"""Runs NumPyro's `scan` and `cond` as JAX's own, with the sites inside them.

NumPyro hides a body from the handlers around it, and shows them the stacked sites afterwards. Here
they see one step's sites, so what they did to a site is read as NumPyro would have meant it.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.contrib.control_flow.cond import cond_wrapper
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from .._util.errors import usage_error
from ..data.arrays import as_array
from ..jaxpr.layout import PyTree

Message = dict[str, Any]
# After a body, NumPyro sends this trace's sites to the outer handlers. They have seen ours already.
_NO_SITES = SimpleNamespace(trace={})


class _Exit(NamedTuple):
    """A site as it left a body. `step` counts the steps taken, and is None for a branch."""

    name: str
    kind: str
    value: PyTree
    shape: tuple[int, ...]
    step: jax.Array | None
    length: int


class _Body(Messenger):
    """A handler around the body of a scan or a branch, which notes each site as it leaves.

    Those notes show later what the handlers outside the body changed.
    """

    def __init__(self, step: jax.Array | None = None, length: int = 0):
        super().__init__()
        self._step, self._length = step, length

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic"):
            shape = msg["fn"].batch_shape if msg["type"] == "sample" else ()
            on_exit = _Exit(msg["name"], msg["type"], msg["value"], shape, self._step, self._length)
            msg["exits"] = {**msg.get("exits", {}), self: on_exit}

    def postprocess_message(self, msg: Message) -> None:
        on_exit = msg.get("exits", {}).get(self)
        if on_exit is None or on_exit.value is msg["value"] or on_exit.kind != msg["type"]:
            return
        if not msg.get("is_carried_over"):
            raise usage_error(
                f"a handler around a scan or cond replaces the value of site {on_exit.name!r}. "
                "In NumPyro, the body would not see that.",
                "Move the handler into the body, or use pp.intervene.",
            )


def _scan(fun: Callable, init: PyTree, xs: PyTree, length: int | None, reverse: bool) -> tuple:
    """Runs a scan with `lax.scan`, and returns its results as NumPyro's `scan_wrapper` does."""
    size = len(jax.tree.leaves(xs)[0]) if length is None else length

    def body(state: tuple[jax.Array, PyTree], x: PyTree) -> tuple[tuple, PyTree]:
        step, carry = state
        with _Body(step, size):
            carry, y = fun(carry, x)
        return (step + 1, carry), y

    (_, carry), ys = jax.lax.scan(body, (jnp.zeros((), int), init), xs, length, reverse)
    return (size, None, carry), (_NO_SITES, ys)


def _cond(flag: jax.Array, if_true: Callable, if_false: Callable, operand: PyTree) -> tuple:
    """Runs a branch with `lax.cond`, and returns its result as NumPyro's `cond_wrapper` does."""

    def branch(fun: Callable) -> PyTree:
        with _Body():
            return fun(operand)

    return jax.lax.cond(flag, lambda: branch(if_true), lambda: branch(if_false)), _NO_SITES


CONTROL_FLOW: dict[Callable, Callable] = {scan_wrapper: _scan, cond_wrapper: _cond}


def value_at_this_step(msg: Message) -> tuple[PyTree, jax.Array | None]:
    """Returns a `sample` message's value at the current step, and whether that step has one.

    A value that came from outside a scan may hold every step's. If it holds only the first steps',
    the second result says whether this step is among them. Otherwise that result is None.
    """
    name, value = msg["name"], msg["value"]
    scans = [x for x in msg.get("exits", {}).values() if x.step is not None][::-1]
    if any(x.shape != msg["fn"].batch_shape for x in scans):
        raise usage_error(
            f"a mask around a scan enlarges site {name!r}, as one with an axis for time does.",
            "Scan over the mask too, and apply each step's part in the body.",
        )
    scans = [x for x in scans if x.value is not value]
    if not scans or value is None:
        return value, None
    value = as_array(value, f"the value of site {name!r}")
    shape = msg["fn"].shape(msg["kwargs"]["sample_shape"])
    if value.ndim == len(shape):
        return value, None
    lengths = tuple(x.length for x in scans)
    if len(scans) == value.ndim - len(shape) == 1 and 0 < len(value) < lengths[0]:
        step: Any = scans[0].step
        last = jnp.minimum(step, len(value) - 1)
        return jax.tree.map(lambda x: jnp.asarray(x)[last], value), step < len(value)
    if value.shape[: value.ndim - len(shape)] != lengths or value.ndim < len(shape):
        raise usage_error(
            f"a handler around a scan gives site {name!r} a value of shape {value.shape}, but all "
            f"its steps have shape {lengths + shape}.",
            "Give a value for every step, or to forecast, for the first steps of a single scan.",
        )
    return jax.tree.map(lambda x: jnp.asarray(x)[tuple(x.step for x in scans)], value), None
