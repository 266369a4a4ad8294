"""Tells whether a model and its data are those of a saved result, which holds neither.

Arrays of data are compared by their hashes. Scalars and code show in the log density at a few
points, and in its single terms there: a total over many rows would round a change of prior away.
"""

import collections
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from probprim import Trace

from ..runtime.arrays import read
from .archive import require, texts
from .migration import RAW

# For each array of data, its type and shape as text, and a hash of its numbers.
Digests = tuple[tuple[str, str], ...]
# The most terms of one site's log density that are saved, a round choice. More enlarge the file,
# and fewer miss more changes that touch only some rows.
_MOST_TERMS_OF_A_SITE = 64


def digests_of(model: Any) -> Digests:
    """Returns the digests of the arrays of data in a frozen model.

    Scalars are left out, since which of them a model holds depends on how it was traced.
    """
    digests = set()
    for leaf in jax.tree.leaves(model):
        is_at_hand = getattr(leaf, "is_fully_addressable", True)
        if leaf.shape and isinstance(leaf.dtype, np.dtype) and is_at_hand:
            numbers = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
            digests.add(
                (f"{leaf.dtype}{list(leaf.shape)}", hashlib.sha256(numbers.data).hexdigest())
            )
    return tuple(sorted(digests))


def has_data(model: Any, saved: Digests) -> bool:
    """Returns whether a frozen model's data agree with the `saved` digests.

    The same data may reach a frozen model in other pieces. So the arrays of one type and shape are
    compared only if both sides have equally many.
    """
    if model.has_derived_data and any(kind.startswith(RAW) for kind, _ in saved):
        return True
    old = [(kind.removeprefix(RAW), digest) for kind, digest in saved]
    new = digests_of(model)
    num_old = collections.Counter(kind for kind, _ in old)
    num_new = collections.Counter(kind for kind, _ in new)
    unmatched = set(old) ^ set(new)
    return all(num_old[kind] != num_new[kind] for kind, _ in unmatched)


def is_rounding(new: Any, old: Any, size: int) -> Any:
    """Returns whether two log densities of `size` coordinates differ by no more than rounding."""
    eps = max(np.finfo(new.dtype).eps, np.finfo(old.dtype).eps)
    return abs(new - old) <= 100 * eps * (size + abs(old)) + 1e-6


def digests_from(pairs: list) -> Digests:
    """Returns the digests that a file holds as pairs of strings, after checking them."""
    return tuple((kind, digest) for kind, digest in map(texts, pairs))


def terms_from(saved: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns the terms of the density that a file holds, after checking that they are floats."""
    is_sound = saved is None or all(x.dtype.kind == "f" for x in saved.values())
    require(is_sound, "the terms of the density are not floats")
    return saved


def terms_of(run: Trace) -> dict[str, jax.Array]:
    """Returns some evenly spaced terms of each site's log density."""
    flat = {name: terms.ravel() for name, terms in run.log_probs.items()}
    return {name: x[:: 1 + len(x) // _MOST_TERMS_OF_A_SITE] for name, x in flat.items()}


def has_same_terms(saved: dict[str, Any] | None, terms_at: Callable, point: Any) -> Any:
    """Returns whether `terms_at(point)` is `saved`, up to rounding, or True if none were saved."""
    if saved is None:
        return True

    def nudged(x: Any) -> Any:
        return x * (1 + 4 * np.finfo(x.dtype).eps) if x.dtype.kind == "f" else x

    # Another compiler may move an ill-conditioned term as far as rounding the point would.
    terms, nearby = (read(terms_at(x)) for x in (point, jax.tree.map(nudged, read(point))))
    if jax.tree.map(np.shape, terms) != jax.tree.map(np.shape, saved):
        return False
    is_same: Any = True
    with np.errstate(invalid="ignore"):
        for name, old in read(saved).items():
            new = terms[name]
            slack = 10 * abs(nearby[name] - new).max(initial=0)
            is_near = is_rounding(new, old, 10) | ~(abs(new - old) > slack)
            is_same &= is_near.all()
    return is_same


def has_same_probe(saved: dict[str, Any], densities_at: Callable, values: dict[str, Any]) -> bool:
    """Returns whether `densities_at(values)` has the saved log densities, and the saved `terms`."""
    new, size = read(densities_at(values)), sum(map(np.size, jax.tree.leaves(values)))

    def is_same(name: str) -> bool:
        if name == "terms":
            return has_same_terms(saved[name], lambda x: densities_at(x)[name], values)
        is_equal = np.array_equal(new[name], saved[name], equal_nan=True)
        return is_equal or is_rounding(new[name], saved[name], size)

    return all(map(is_same, new))
