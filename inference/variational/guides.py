"""The automatic guides. Each keeps its parameters in units of a first guess at the posterior."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..initialization.approximations import FullRank, LowRank, MeanField, log_determinant
from ..initialization.modes import Mode
from ..runtime import arguments, noise
from ..storage.records import record


class AutomaticGuide:
    """A family of approximations, with the settings of the descent that fits one.

    `build` makes an approximation from parameters that `init` starts near zero. They are in the
    units of a first guess at the posterior, so the settings, which are judgements, need not vary by
    model.
    """

    learning_rate = 0.05
    num_draws = 16
    num_steps: int | None = None
    first_round = 200
    needs_dense_start = False

    def init(self, seed: jax.Array, size: int) -> Any:
        """Returns the first parameters, for a target of `size` coordinates."""
        raise NotImplementedError

    def named(self, params: Any) -> Any:
        """Returns what `init` made with the fields of `Fit.params`, for a user's optimiser to see.

        The default optimiser skips this, since it is faster on one packed array.
        """
        return params

    def means(self, params: Any) -> Any:
        """Returns flags like the parameters, for those that set the mean. They come first."""
        leaves, tree = jax.tree.flatten(params)
        flags = [np.zeros(x.shape, bool) for x in leaves]
        flags[0].flat[: flags[0].shape[-1]] = True
        return jax.tree.unflatten(tree, flags)

    def build(self, params: Any, start: Mode) -> Any:
        """Returns the approximation that the parameters describe, relative to `start`."""
        raise NotImplementedError

    def finish(self, params: Any, start: Mode) -> Any:
        """Returns the approximation of `build`, in the form that a `Fit` keeps."""
        return self.build(params, start)


def _shifted(shift: jax.Array, start: Mode) -> jax.Array:
    """Returns the start's mean, moved by `shift` in the start's own units.

    It moves along the posterior's own axes if they are known, since a ridge is slow to follow.
    """
    if start.dense is None:
        return start.diagonal.loc + start.diagonal.scale * shift
    return start.dense.loc + start.dense.scale_tril @ shift


@dataclass(frozen=True)
class _MeanField(AutomaticGuide):
    """Independent normals. The parameters are a row of shifts and a row of log scales."""

    def init(self, seed: jax.Array, size: int) -> Any:
        return jnp.zeros((2, size))

    def named(self, params: Any) -> MeanField:
        return MeanField(*params)

    def build(self, params: Any, start: Mode) -> MeanField:
        return MeanField(_shifted(params[0], start), start.diagonal.scale * jnp.exp(params[1]))


@dataclass(frozen=True)
class _LowRank(AutomaticGuide):
    rank: int
    # The factor starts near a saddle, where a short round would seem to have converged.
    first_round = 1000

    def init(self, seed: jax.Array, size: int) -> Any:
        # At zero the factor would have no gradient.
        factor = 0.1 * noise.normal_rows(seed, size, min(self.rank, size))
        return LowRank(jnp.zeros(size), jnp.zeros(size), factor)

    def build(self, params: Any, start: Mode) -> LowRank:
        shift, log_scale, factor = params
        scale = start.diagonal.scale
        factor = factor / len(shift) ** 0.25
        factor = scale[:, None] * factor if start.dense is None else start.dense.scale_tril @ factor
        return LowRank(_shifted(shift, start), scale * jnp.exp(log_scale), factor)


@record("within")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Within:
    """An approximation in the coordinates in which the Gaussian `frame` is standard."""

    frame: FullRank | MeanField
    inner: Any

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    def _log_volume(self) -> jax.Array:
        if isinstance(self.frame, FullRank):
            return log_determinant(self.frame.scale_tril)
        return jnp.log(self.frame.scale).sum()

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, log_prob = self.inner.draw(noise)
        return self.frame.draw(y)[0], log_prob - self._log_volume()

    def log_prob(self, x: jax.Array) -> jax.Array:
        return self.inner.log_prob(self.frame.whiten(x)) - self._log_volume()


@dataclass(frozen=True)
class _FullRank(AutomaticGuide):
    """A dense Gaussian. The parameters' rows are the shifts, the log scales, and then a square.

    Only the part of the square below its diagonal is used.
    """

    needs_dense_start = True

    def init(self, seed: jax.Array, size: int) -> Any:
        return jnp.zeros((size + 2, size))

    def named(self, params: Any) -> FullRank:
        return FullRank(params[0], params[2:])

    def build(self, params: Any, start: Any) -> Within:
        if isinstance(params, FullRank):
            params = jnp.vstack([params.loc, jnp.diagonal(params.scale_tril), params.scale_tril])
        # A row's entries add up in a variance, so each must move the less, the more there are.
        rows = jnp.eye(params.shape[1]) + jnp.tril(params[2:], -1) / params.shape[1] ** 0.5
        return Within(start.dense, FullRank(params[0], jnp.exp(params[1])[:, None] * rows))

    def finish(self, params: Any, start: Any) -> FullRank:
        return start.dense.after(self.build(params, start).inner)


def mean_field() -> AutomaticGuide:
    """Returns a guide of independent normals on the unconstrained scale (Kucukelbir et al. 2017).

    It understates the spread of latents that are correlated.

    >>> model = lambda: pp.sample("x", dist.Normal(3, 2))
    >>> round(float(inference.vi(model, inference.mean_field())(jax.random.key(0)).params.scale[0]))
    2
    """
    return _MeanField()


def full_rank() -> AutomaticGuide:
    """Returns a multivariate normal guide on the unconstrained scale (Kucukelbir et al. 2017).

    >>> model = lambda: pp.sample("x", dist.Normal(3, 2))
    >>> inference.vi(model, inference.full_rank())(jax.random.key(0)).params.scale_tril.shape
    (1, 1)
    """
    return _FullRank()


def low_rank(rank: int) -> AutomaticGuide:
    """Returns a guide of independent normals plus `rank` factors (Ong, Nott and Smith 2018).

    >>> model = lambda: pp.sample("x", dist.Normal(), sample_shape=5)
    >>> inference.vi(model, inference.low_rank(2))(jax.random.key(0)).params.factor.shape
    (5, 2)
    """
    return _LowRank(arguments.count("rank", rank))
