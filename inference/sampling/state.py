"""`State`: where a run stopped, and whether a model and its data are the ones that it ran on."""

import collections
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from probprim import Target, unconstrain

from ..runtime import driver
from .chain import Chain
from .plan import Plan

# For each array of data, its type and shape as text, and a hash of its numbers.
Digests = tuple[tuple[str, str], ...]


class Scouting(NamedTuple):
    """What it takes to start more scouts, for a run that stopped before its chains were chosen."""

    key: jax.Array
    round: Any
    given: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that `resume` needs, besides the model and its data."""

    chains: Chain
    plan: Plan = field(metadata={"static": True})
    latents: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    site_order: tuple[str, ...] = field(metadata={"static": True})
    # The user's model, frozen. A state from a file has only the digests of its data.
    model: Any = None
    digests: Digests = field(default=(), metadata={"static": True})
    # The draws that an unfinished run has yet to make.
    num_owed: int = field(default=0, metadata={"static": True})
    scouting: Scouting | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A jaxpr cannot be pickled, as a pool of processes would need.
        return vars(self) | {"model": None, "digests": self.data_digests()}

    def data_digests(self) -> Digests:
        is_one_run = np.ndim(self.chains.iteration) == 1
        return digests_of(self.model) if self.model is not None and is_one_run else self.digests

    def target_of(self, model: Callable) -> Target:
        """With the discrete latents in `x` if the run had them there."""
        kept = unconstrain(model, discrete="keep")()
        return kept if latent_sizes(kept) == self.latents else unconstrain(model, discrete="sum")()

    def is_of(self, model: Any, target: Target) -> bool:
        """By the latents and the arrays of data. `has_same_densities` sees the rest."""
        if self.latents != latent_sizes(target):
            return False
        return not driver.on_host() or are_alike(self.data_digests(), digests_of(model))

    def has_same_densities(self, target: Target) -> Any:
        """Another model shows as another density at the points where the chains stopped."""
        chains = self.chains
        densities = driver.spread(_densities, (), self.plan.mesh)
        found = driver.read(densities(target, chains.state.position))
        with np.errstate(invalid="ignore"):
            is_same = is_rounding(found, driver.read(chains.log_density), target.size)
        return (is_same | ~driver.read(chains.is_started)).all()


def is_rounding(found: Any, expected: Any, size: int) -> Any:
    """Whether two log densities of `size` coordinates differ by no more than rounding."""
    eps = max(np.finfo(found.dtype).eps, np.finfo(expected.dtype).eps)
    return abs(found - expected) <= 100 * eps * (size + abs(expected)) + 1e-6


def _densities(target: Target, positions: jax.Array) -> jax.Array:
    return jax.lax.map(target.log_density, positions)


def latent_sizes(target: Target) -> tuple[tuple[str, int], ...]:
    """Coordinates of no latent go under the empty name."""
    sizes = {name: part.stop - part.start for name, part in target.slices.items()}
    spare = target.size - sum(sizes.values())
    return (*sizes.items(), *[("", spare)] * bool(spare))


def digests_of(model: Any) -> Digests:
    """Scalars are left out: which of them a program holds depends on how it was traced."""
    found = set()
    for leaf in jax.tree.leaves(model):
        is_at_hand = getattr(leaf, "is_fully_addressable", True)
        if leaf.shape and isinstance(leaf.dtype, np.dtype) and is_at_hand:
            numbers = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
            found.add((f"{leaf.dtype}{list(leaf.shape)}", hashlib.sha256(numbers.data).hexdigest()))
    return tuple(sorted(found))


def are_alike(first: Digests, second: Digests) -> bool:
    """The same data may reach a model in other pieces, so only like pieces are compared."""
    counts = [collections.Counter(kind for kind, _ in one) for one in (first, second)]
    return all(counts[0][kind] != counts[1][kind] for kind, _ in set(first) ^ set(second))
