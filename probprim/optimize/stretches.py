"""Runs a long scan as a scan of shorter ones.

On a CPU, each iteration is ten times slower, or more, once the arrays that a scan reads or writes
pass a few hundred kilobytes. XLA then spreads its operations over threads.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def scan_in_stretches(
    step: Callable, carry: Any, rows: Any, length: int, longest: int, **options: Any
) -> tuple[Any, Any]:
    """Does what `lax.scan` does, with at most `longest` iterations in each inner loop."""

    def stretch(carry: Any, rows: Any, length: int = longest) -> tuple[Any, Any]:
        return lax.scan(step, carry, rows, length, **options)

    if length <= longest:
        return stretch(carry, rows, length)
    is_reversed = options.get("reverse", False)
    count, left_over = divmod(length, longest)
    start = left_over if is_reversed else 0
    whole = jax.tree.map(
        lambda x: x[start : start + count * longest].reshape(count, longest, *x.shape[1:]), rows
    )
    carry, outs = lax.scan(stretch, carry, whole, count, is_reversed)
    outs = jax.tree.map(lambda x: lax.collapse(x, 0, 2), outs)
    if not left_over:
        return carry, outs
    last = jax.tree.map(lambda x: x[:left_over] if is_reversed else x[-left_over:], rows)
    carry, more = stretch(carry, last, left_over)
    parts = (more, outs) if is_reversed else (outs, more)
    return carry, jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
