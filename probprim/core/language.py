"""What a model calls: `sample`, `factor` and `deterministic`."""

import operator
from collections.abc import Sequence
from typing import Any

from .._util.errors import ModelError
from .._util.stack import user_source
from ..data.arrays import as_array
from ..distributions import parts, shapes
from ..jaxpr.layout import PyTree
from .site import Site


def sample(
    name: str,
    d: PyTree,
    *,
    obs: PyTree = None,
    mask: Any = None,
    sample_shape: int | Sequence[int] = (),
) -> PyTree:
    """Makes a random choice, and returns its value.

    Args:
        name: Unique in the model, except that branches of one `cond` or `switch` may share it.
        d: A NumPyro distribution; any pytree of them, giving a value of that structure; or a
            pytree of your own with `sample(key)`, `log_prob(value)` and `support`.
        obs: The observed value. The distribution must broadcast to its shape.
        mask: Where it is false, the observation is ignored. It does nothing to a latent.
        sample_shape: Leading axes of independent draws.

    >>> def model():
    ...     return pp.sample("w", {"a": dist.Normal(), "b": dist.Gamma(2.0)}, sample_shape=(3,))
    >>> pp.trace(model)(jax.random.key(0)).output["b"].shape
    (3,)
    """
    source = _checked_source(name)
    shape = _as_shape(sample_shape, name, source)
    d, restore = shapes.set_constants_aside(d, name, source)
    if shape:
        shapes.check_distribution(d, name, source)
        d = parts.map_parts(lambda part: parts.repeat(part, shape), d)
    if mask is not None:
        mask = as_array(mask, f"the mask of site {name!r}", source)
    return restore(Site(name, "sample", source, d, obs, mask, _sample_shape=shape).emit())


def factor(name: str, log_weight: PyTree) -> None:
    """Adds the sum of `log_weight` to the log density, as part of the likelihood.

    >>> float(pp.log_density(lambda: pp.factor("f", jnp.array([1.0, 2.0])))({}))
    3.0
    """
    Site(name, "factor", _checked_source(name), obs=log_weight).emit()


def deterministic(name: str, value: PyTree) -> PyTree:
    """Records a pytree under a name, and returns it.

    >>> def model(x):
    ...     return pp.deterministic("twice", 2 * x)
    >>> float(pp.trace(model)(jax.random.key(0), 1.5).deterministic["twice"])
    3.0
    """
    return Site(name, "deterministic", _checked_source(name), obs=value).emit()


def _checked_source(name: str) -> str:
    """Returns the user's line that is making a site, after checking the site's name."""
    source = user_source()
    if not isinstance(name, str) or not name:
        raise ModelError(
            f"a site's name must be a string, not {name!r:.80}.",
            source,
            'Put the name first, as in pp.sample("x", dist.Normal(0, 1)).',
        )
    return source


def _as_shape(sample_shape: int | Sequence[int], name: str, source: str) -> tuple[int, ...]:
    try:
        sizes = sample_shape if isinstance(sample_shape, tuple | list) else (sample_shape,)
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        shape = (-1,)
    if any(size < 0 for size in shape):
        raise ModelError(
            f"site {name!r} has sample_shape={sample_shape!r:.80}.",
            source,
            "Give a tuple of Python integers, none negative. A shape cannot be traced.",
        )
    return shape
