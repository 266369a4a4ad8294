"""Maps between a site's value and real coordinates, one array for each leaf of the value."""

from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError
from ..distributions import parts, shapes, supports
from ..jaxpr.layout import PyTree
from .alike import map_alike, sum_alike
from .site import Site


class Coordinates:
    """The bijection onto the support of one latent."""

    def __init__(self, site: Site):
        value_type = shapes.map_parts(parts.value_type, site.dist)
        self._types, self._tree = jax.tree.flatten(value_type)
        found, tree = parts.split(site.dist)
        self._supports = [
            support
            for part, part_type in zip(found, tree.flatten_up_to(value_type))
            for support in parts.leaf_supports(part, part_type)
        ]
        self._maps = [_bijection(site, support) for support in self._supports]
        if any(map(parts.has_point_mass, found)):
            raise ModelError(
                f"site {site.name!r} is a latent with a point mass, which real coordinates miss.",
                site.source,
                "Record a fixed value with pp.deterministic, or sum over the point and the rest.",
            )

    def zeros(self) -> list[jax.Array]:
        return [jnp.zeros(f.inverse_shape(like.shape)) for f, like in zip(self._maps, self._types)]

    def constrain(self, coordinates: list[jax.Array]) -> tuple[PyTree, Any]:
        """The value, and the log determinant of the Jacobian."""
        leaves = map_alike(lambda f, x: f(x), list(zip(self._maps, coordinates)))
        log_jacobian = sum_alike(
            lambda f, x, y: jnp.sum(f.log_abs_det_jacobian(x, y)),
            list(zip(self._maps, coordinates, leaves)),
        )
        return jax.tree.unflatten(self._tree, leaves), log_jacobian

    def unconstrain(self, value: PyTree) -> list[jax.Array]:
        """NaN outside the support, where an inverse might return a finite, wrong point."""
        leaves = [jnp.asarray(leaf, float) for leaf in jax.tree.leaves(value)]
        return map_alike(
            lambda f, support, y: jnp.where(supports.contains(support, y).all(), f.inv(y), jnp.nan),
            list(zip(self._maps, self._supports, leaves)),
        )


def _bijection(site: Site, support: supports.Constraint) -> Any:
    if support.is_discrete and site._needed is not None:
        raise ModelError(
            f"site {site.name!r} stands for missing discrete values on which later sites depend.",
            site.source,
            "If the mask only hides padding, go on with the data, not with what pp.sample returns. "
            "Otherwise use pp.marginalize, or inference.gibbs if they have no bound.",
        )
    if support.is_discrete:
        raise ModelError(
            f"site {site.name!r} is a discrete latent, so it has no real coordinates.",
            site.source,
            "If it is data, observe it with obs= or pp.condition. If it is finite, sum it out "
            "with pp.marginalize. Otherwise use inference.mcmc(model, inference.gibbs()).",
        )
    if (found := supports.bijection(support)) is None:
        raise ModelError(
            f"site {site.name!r} has the support {support}, onto which there is no bijection.",
            site.source,
            "Draw a latent with a simpler support, and compute this value from it. For a "
            "direction, divide a normal vector by its length.",
        )
    return found
