"""Tells modes apart by draws from each, and says why one that was found has been left out."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from probprim import Target
from probprim._util.tables import is_concrete

from ..runtime.arrays import namespace, read
from ..storage.archive import require
from ..storage.records import built, record

# Two modes are distinct if, in some coordinate, they lie more than this many times the sum of their
# standard deviations apart. It is a judgement: a lower one splits a single mode, and a higher one
# merges neighbours.
LEAST_SEPARATION = 3.0
# A mode is negligible if the log of its share of the best mode's mass is under this, which is 0.7%.
# It is a judgement: a lower one warns of modes that do not matter, and a higher one drops some that
# do.
LEAST_LOG_SHARE = -5.0


class ModeKind(enum.IntEnum):
    """What it means to leave a mode out, from the least serious to the most."""

    NONE = 0
    NEGLIGIBLE = 1
    RELABELLING = 2
    COMPARABLE = 3


def rough_log_mass(log_density: Any, scales: Any) -> Any:
    """Returns the log of a density times the volume of a Gaussian, as in Laplace's formula.

    `scales` holds the standard deviations along its last axis, or a Cholesky factor's diagonal.
    """
    return log_density + namespace(scales).log(abs(scales)).sum(-1)


def kind_of(is_relabelling: Any, is_heavy: Any) -> Any:
    """Returns the `ModeKind` of each mode that is left out. A relabelling's mass does not count."""
    xp = namespace(is_heavy)
    by_mass = xp.where(is_heavy, ModeKind.COMPARABLE, ModeKind.NEGLIGIBLE)
    return xp.where(is_relabelling, ModeKind.RELABELLING, by_mass)


@record("other_mode")
class OtherMode(NamedTuple):
    """The `ModeKind` of a mode that a result lacks, and the number of a site that differs."""

    kind: jax.Array
    site: jax.Array

    def notes(self, sites: Sequence[str]) -> Iterator[str]:
        """Yields a note for a caption if the result is right without the mode that it lacks."""
        kind, name = self._worst(sites)
        if kind == ModeKind.RELABELLING:
            yield f"one of several labellings of {name}"
        if kind == ModeKind.NEGLIGIBLE:
            yield f"without a mode of negligible mass in {name}"

    def warnings(self, sites: Sequence[str], remedy: str) -> Iterator[str]:
        """Yields a warning if the result lacks a mode of comparable mass."""
        kind, name = self._worst(sites)
        if kind == ModeKind.COMPARABLE:
            yield (
                f"The search found another mode of comparable mass, which differs in {name!r}, and "
                f"the result leaves it out. {remedy}"
            )

    def _worst(self, sites: Sequence[str]) -> tuple[int, str]:
        """Returns the most serious kind among the runs of a `vmap`, and the name of its site."""
        if not all(map(is_concrete, self)):
            return ModeKind.NONE, ""
        kinds, numbers = map(np.ravel, read(self))
        return kinds.max(), dict(enumerate(sites)).get(numbers[kinds.argmax()], "a site")


def other_mode_from(fields: dict[str, Any]) -> OtherMode | None:
    """Returns the `OtherMode` that a file's fields hold, or None if they hold none."""
    if fields["other_mode"] is None:
        return None
    kind, site = mode = built(fields["other_mode"], "other_mode")
    require(kind.shape == site.shape and kind.size > 0, "the other mode has no site")
    return mode


def worst_of(target: Target, kinds: Any, separations: Any) -> OtherMode:
    """Returns the most serious of several modes, with the site in which it differs most.

    `kinds` has a `ModeKind` for each mode. `separations` has a row for each, with its distance from
    the result's mode in each coordinate.
    """
    numbers, xp = np.zeros(target.size, np.int32), namespace(separations)
    for number, name in enumerate(target.sources):
        numbers[target.slices.get(name, slice(0))] = number
    worst = kinds.argmax()
    return OtherMode(
        kinds[worst].astype(np.int32), xp.asarray(numbers)[separations[worst].argmax()]
    )


class Cloud(NamedTuple):
    """The means and standard deviations of some draws."""

    centre: Any
    spread: Any

    @staticmethod
    def of(draws: Any) -> "Cloud":
        """Returns the cloud of `draws`, which lie along the last axis but one."""
        return Cloud(draws.mean(-2), draws.std(-2))

    def separation(self, other: "Cloud") -> Any:
        """Returns the distance between the centres in each coordinate, over the summed spreads."""
        rounding = 1e-6 * abs(self.centre) + 1e-30
        return abs(self.centre - other.centre) / (self.spread + other.spread + rounding)

    def is_apart(self, other: "Cloud") -> Any:
        return self.separation(other).max(-1) > LEAST_SEPARATION


def unlabelled(target: Target, draws: jax.Array) -> Cloud:
    """Returns a cloud for draws of `x` that does not depend on the labels of a mixture's
    components.

    Each draw becomes the sorted distances of the latents' values from 1/2. Sorting undoes any
    relabelling, and the distance makes a weight count the same as 1 less that weight.
    """

    def in_order(x: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(target.constrain(x))
        real = [x.ravel() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
        return jnp.sort(jnp.abs(jnp.concatenate([*real, x[:0]]) - 0.5))

    values = jax.lax.map(in_order, draws.reshape(-1, target.size))
    return Cloud.of(values.reshape(*draws.shape[:-1], -1))
