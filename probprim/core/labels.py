"""A discrete latent's coordinates: its values themselves, as whole floats."""

from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError
from ..distributions import parts, shapes, supports
from ..jaxpr.layout import PyTree
from .site import Site


class Labels:
    """It stands in for `Coordinates`."""

    def __init__(self, site: Site):
        self._types, self._tree = jax.tree.flatten(shapes.map_parts(parts.value_type, site.dist))
        self._supports = parts.all_supports(site.dist)
        if any(supports.elementwise(one).event_dim for one in self._supports):
            raise ModelError(
                f"site {site.name!r} is a discrete latent whose entries cannot change one by one.",
                site.source,
                "Draw each entry given those before it, as Binomials make up a Multinomial.",
            )

    def zeros(self) -> list[jax.Array]:
        return [jnp.zeros(like.shape) for like in self._types]

    def constrain(self, coordinates: list[jax.Array]) -> tuple[PyTree, Any]:
        leaves = [jnp.round(x).astype(like.dtype) for x, like in zip(coordinates, self._types)]
        return jax.tree.unflatten(self._tree, leaves), 0.0

    def unconstrain(self, value: PyTree) -> list[jax.Array]:
        pairs = zip(self._supports, (jnp.asarray(x, float) for x in jax.tree.leaves(value)))
        return [jnp.where(supports.contains(one, x).all(), x, jnp.nan) for one, x in pairs]
