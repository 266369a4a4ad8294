"""Maps between a site's value and real coordinates, one array for each leaf of the value."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import Transform

from .._util.errors import ModelError
from ..distributions import angles, edges, parts, supports
from ..jaxpr.layout import PyTree
from .site import Key, Site
from .stacking import map_alike, sum_alike


class SiteMap:
    """The bijection onto the support of one latent. `parts` has the distribution of each leaf."""

    def __init__(self, site: Site):
        leaves, self._tree = parts.value_leaves(site.dist)
        self._types, self._supports = [x for x, _ in leaves], [support for _, support in leaves]
        pairs = parts.paired(site.dist, self._tree.unflatten(self._types))
        self.parts = [part for part, types in pairs for _ in jax.tree.leaves(types)]
        self._maps = [_bijection(site, *pair) for pair in zip(self.parts, self._supports)]
        refuse_point_mass(site)

    def zeros(self) -> list[jax.Array]:
        """Returns coordinates of zero, one array for each leaf of the value."""
        return [jnp.zeros(f.inverse_shape(like.shape)) for f, like in zip(self._maps, self._types)]

    def constrain(self, coordinates: list[jax.Array]) -> tuple[PyTree, jax.Array]:
        """Returns the value at these coordinates, and the log determinant of the Jacobian."""
        leaves = map_alike(lambda f, x: f(x), list(zip(self._maps, coordinates)))
        log_jacobian = sum_alike(
            lambda f, x, y: jnp.sum(f.log_abs_det_jacobian(x, y)),
            list(zip(self._maps, coordinates, leaves)),
        )
        return jax.tree.unflatten(self._tree, leaves), log_jacobian

    def unconstrain(self, value: PyTree) -> list[jax.Array]:
        """Returns the coordinates of a value.

        They are NaN outside the support, where an inverse might give a finite, wrong point.
        """
        leaves = [jnp.asarray(leaf, float) for leaf in jax.tree.leaves(value)]
        return map_alike(
            lambda f, support, y: jnp.where(supports.contains(support, y).all(), f.inv(y), jnp.nan),
            list(zip(self._maps, self._supports, leaves)),
        )

    def completed(self, coordinates: list[jax.Array], fill: list[jax.Array], key: Key) -> list:
        """Fills in the radius of each angle's point in the plane, which the angle leaves open.

        The radius is drawn from its prior if there is a key, and is otherwise that of the point in
        `fill`. Other coordinates are returned as they are.
        """

        def complete(i: int, x: jax.Array, old: jax.Array) -> jax.Array:
            if not angles.is_in_plane(self._supports[i]):
                return x
            if key is None:
                return angles.at_distance(x, angles.distance_of(old))
            noise = jax.random.normal(jax.random.fold_in(key, ~np.uint32(i)), x.shape[:-1])
            return angles.at_distance(x, jnp.exp(angles.RING_WIDTH * noise))

        return list(map(complete, range(len(fill)), coordinates, fill))


class ClassNumbers:
    """The coordinates of a discrete latent, which are its own values as floats.

    It has the methods of `SiteMap`.
    """

    def __init__(self, site: Site):
        self._leaves, self._tree = parts.value_leaves(site.dist)
        if any(supports.elementwise(support).event_dim for _, support in self._leaves):
            raise ModelError(
                f"site {site.name!r} is a discrete latent whose entries cannot change one by one.",
                site.source,
                "Draw each entry given those before it, as Binomials make up a Multinomial.",
            )

    def zeros(self) -> list[jax.Array]:
        return [jnp.zeros(like.shape) for like, _ in self._leaves]

    def constrain(self, coordinates: list[jax.Array]) -> tuple[PyTree, float]:
        leaves = [jnp.round(x).astype(t.dtype) for x, (t, _) in zip(coordinates, self._leaves)]
        return self._tree.unflatten(leaves), 0.0

    def unconstrain(self, value: PyTree) -> list[jax.Array]:
        pairs = zip(self._leaves, (jnp.asarray(x, float) for x in jax.tree.leaves(value)))
        return [jnp.where(supports.contains(one, x).all(), x, jnp.nan) for (_, one), x in pairs]

    def completed(self, coordinates: list[jax.Array], fill: list[jax.Array], key: Key) -> list:
        return coordinates


def refuse_point_mass(site: Site) -> None:
    if any(map(parts.has_point_mass, parts.split(site.dist)[0])):
        raise ModelError(
            f"site {site.name!r} is a latent with a point mass, which real coordinates miss.",
            site.source,
            "Record a fixed value with pp.deterministic, or sum over the point and the rest.",
        )


def _bijection(site: Site, part: parts.Part, support: supports.Constraint) -> Transform:
    """Returns the map from real numbers onto a support, or raises an error if there is none."""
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
    if (transform := edges.bijection(part, support)) is None:
        raise ModelError(
            f"site {site.name!r} has the support {support}, onto which there is no bijection.",
            site.source,
            "Draw a latent with a simpler support, and compute this value from it. For a "
            "direction, divide a normal vector by its length.",
        )
    return transform
