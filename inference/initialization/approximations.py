"""Approximations over a flat vector. Each makes its draws from rows of standard normal noise."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ..storage.records import record


class Approximation(Protocol):
    """A distribution over a flat vector, each of whose draws takes `noise_size` normal numbers."""

    @property
    def noise_size(self) -> int: ...

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a draw for each row of `noise`, and the log density of each draw."""

    def log_prob(self, x: jax.Array) -> jax.Array:
        """Returns the log density of each row of `x`."""


def log_standard_normal(z: jax.Array) -> jax.Array:
    return -0.5 * ((z**2).sum(-1) + z.shape[-1] * jnp.log(2 * jnp.pi))


def log_determinant(tril: jax.Array) -> jax.Array:
    return jnp.log(jnp.abs(jnp.diagonal(tril))).sum()


@record("full_rank")
class FullRank(NamedTuple):
    """A Gaussian whose covariance is `scale_tril @ scale_tril.T`."""

    loc: jax.Array
    scale_tril: jax.Array

    @property
    def noise_size(self) -> int:
        return len(self.loc)

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_prob = log_standard_normal(noise) - log_determinant(self.scale_tril)
        return self.loc + noise @ self.scale_tril.T, log_prob

    def whiten(self, x: jax.Array) -> jax.Array:
        return solve_triangular(self.scale_tril, (x - self.loc).T, lower=True).T

    def log_prob(self, x: jax.Array) -> jax.Array:
        return log_standard_normal(self.whiten(x)) - log_determinant(self.scale_tril)

    def after(self, inner: "FullRank") -> "FullRank":
        """Returns the distribution of this Gaussian's draws if its noise comes from `inner`."""
        return FullRank(self.loc + self.scale_tril @ inner.loc, self.scale_tril @ inner.scale_tril)


@record("mean_field")
class MeanField(NamedTuple):
    """A Gaussian with independent coordinates."""

    loc: jax.Array
    scale: jax.Array

    @property
    def noise_size(self) -> int:
        return len(self.loc)

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.loc + noise * self.scale, log_standard_normal(noise) - jnp.log(self.scale).sum()

    def whiten(self, x: jax.Array) -> jax.Array:
        return (x - self.loc) / self.scale

    def log_prob(self, x: jax.Array) -> jax.Array:
        return log_standard_normal(self.whiten(x)) - jnp.log(self.scale).sum()


@record("low_rank")
class LowRank(NamedTuple):
    """A Gaussian whose covariance is `diag(scale**2) + factor @ factor.T`."""

    loc: jax.Array
    scale: jax.Array
    factor: jax.Array

    @property
    def noise_size(self) -> int:
        return sum(self.factor.shape)

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, shared = jnp.split(noise, [len(self.loc)], axis=-1)
        x = self.loc + own * self.scale + shared @ self.factor.T
        return x, self.log_prob(x)

    def log_prob(self, x: jax.Array) -> jax.Array:
        z, loadings = (x - self.loc) / self.scale, self.factor / self.scale[:, None]
        tril = jnp.linalg.cholesky(jnp.eye(loadings.shape[1]) + loadings.T @ loadings)
        # This is Woodbury's identity, as a sum of squares so that nothing cancels.
        shared = jax.scipy.linalg.cho_solve((tril, True), (z @ loadings).T).T
        rest = log_standard_normal(z - shared @ loadings.T) - 0.5 * (shared**2).sum(-1)
        return rest - jnp.log(self.scale).sum() - log_determinant(tril)


@record("mixture")
class Mixture(NamedTuple):
    """A mixture of like approximations. The last column of the noise chooses the component."""

    components: Any  # An approximation whose arrays have a leading axis.
    log_weights: jax.Array

    @property
    def noise_size(self) -> int:
        return jax.tree.map(lambda x: x[0], self.components).noise_size + 1

    def draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        bounds = jnp.cumsum(jax.nn.softmax(self.log_weights))[:-1]
        chosen = (jax.scipy.special.ndtr(noise[:, -1:]) > bounds).sum(1)
        each = jax.vmap(lambda one: one.draw(noise[:, :-1])[0])(self.components)
        x = each[chosen, jnp.arange(noise.shape[0])]
        return x, self.log_prob(x)

    def log_prob(self, x: jax.Array) -> jax.Array:
        each = jax.vmap(lambda one: one.log_prob(x), out_axes=1)(self.components)
        return jax.nn.logsumexp(each + jax.nn.log_softmax(self.log_weights), axis=1)
