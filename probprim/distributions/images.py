"""The density and the coordinates of a transformed distribution whose support is an `Image`.

NumPyro divides the base's density by the whole determinant of the transforms. That is right only
if the base has volume. A simplex of four entries that is doubled grows by a factor of 8, not 16,
and a shifted count does not grow at all.
"""

import copy
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.transforms import SimplexToOrderedTransform, Transform

from .._util.errors import ModelError
from . import parts, stable, supports
from .supports import Image


def require_known_density(part: parts.Part, name: str, source: str) -> None:
    """Refuses a transformed base that has no volume, unless it is a hyperplane or is discrete."""
    d = parts.unwrapped(part)
    if not isinstance(d, dist.TransformedDistribution) or _has_known_density(d):
        return
    raise ModelError(
        f"site {name!r} transforms values whose entries are tied together, in a way for which the "
        "density is not known.",
        source,
        "Sample from the base distribution, and compute this value from that draw.",
    )


def _has_known_density(d: dist.TransformedDistribution) -> bool:
    """Returns whether `_log_prob` is right for `d`, judging by the sizes along its transforms."""
    image = _image_of(d)
    if image is None or image.base.is_discrete:
        return True
    first = image.transform.inverse_shape(d.shape())
    shapes = itertools.accumulate(image.steps, lambda x, one: one.forward_shape(x), initial=first)
    sizes = [math.prod(shape) for shape in shapes]
    if image.is_hyperplane:
        return len(set(sizes)) == 1 and image.transform.domain.event_dim <= 1
    onto = supports.bijection(image.base)
    return onto is not None and set(sizes[:-1]) == {math.prod(onto.inverse_shape(first))}


def _image_of(d: dist.TransformedDistribution) -> Image | None:
    support = supports.elementwise(supports.support_of(d))
    return support if isinstance(support, Image) else None


def _log_excess(image: Image, y: jax.Array) -> jax.Array | float:
    """Returns the part of the log determinant, for each event, that does not stretch the base.

    For a hyperplane, that is the stretch across it, which the gradient of the base's sum shows.
    """
    if image.base.is_discrete:
        return image.transform.log_abs_det_jacobian(image.transform.inv(y), y)
    if not image.is_hyperplane:
        return 0.0
    normal = jax.grad(lambda y: image.transform.inv(y).sum())(y)
    axes = supports.event_axes(image)
    largest = jax.lax.stop_gradient(jnp.abs(normal).max(axes, keepdims=True))
    return -jnp.log(largest.squeeze(axes)) - jnp.log(jnp.square(normal / largest).mean(axes)) / 2


def _log_prob(d: dist.TransformedDistribution, x: jax.Array, score: stable.Score) -> jax.Array:
    """Returns NumPyro's log density, with the determinant's excess added back."""
    if any(type(one) is SimplexToOrderedTransform for one in d.transforms):
        d = copy.copy(d)
        d.transforms = [
            _Cutpoints(one.anchor_point) if type(one) is SimplexToOrderedTransform else one
            for one in d.transforms
        ]
    image = _image_of(d)
    if image is None:
        return d.log_prob(x)
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, d.shape()))
    excess = jnp.asarray(_log_excess(image, x))
    return d.log_prob(x) + excess.sum(range(x.ndim - d.event_dim, excess.ndim))


stable.LOG_DENSITIES[dist.TransformedDistribution] = _log_prob


class _Cutpoints(SimplexToOrderedTransform):
    """NumPyro's transform, with a Jacobian that heeds the anchor and a stable upper tail.

    NumPyro's own Jacobian forgets the anchor, and its inverse loses its digits in the upper tail.
    """

    def _inverse(self, y: jax.Array) -> jax.Array:
        y = y - jnp.expand_dims(self.anchor_point, -1)
        below, above = jax.nn.sigmoid(y), jax.nn.sigmoid(-y)
        between = below[..., 1:] * above[..., :-1] * -jnp.expm1(-jnp.diff(y))
        return jnp.concatenate([below[..., :1], between, above[..., -1:]], -1)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        y = y - jnp.expand_dims(self.anchor_point, -1)
        return (jax.nn.softplus(y) + jax.nn.softplus(-y)).sum(-1)


class OntoImage(Transform):
    """Maps real arrays onto the base of an image, and from there onto the image."""

    def __init__(self, onto_base: Transform, image: Image):
        self.onto_base, self.image = onto_base, image

    def tree_flatten(self) -> tuple:
        return (self.onto_base, self.image), (("onto_base", "image"), {})

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.image.transform(self.onto_base(x))

    def _inverse(self, y: jax.Array) -> jax.Array:
        return self.onto_base.inv(self.image.transform.inv(y))

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array, intermediates: Any = None) -> Any:
        """Returns the total over all events."""
        middle = self.onto_base(x)
        first = self.onto_base.log_abs_det_jacobian(x, middle)
        second = self.image.transform.log_abs_det_jacobian(middle, y)
        return jnp.sum(first) + jnp.sum(second) - jnp.sum(_log_excess(self.image, y))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.onto_base.inverse_shape(self.image.transform.inverse_shape(shape))
