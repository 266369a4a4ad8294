"""`ICAR`: the intrinsic conditional autoregressive prior over the nodes of a graph."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import constraints
from scipy import sparse
from scipy.sparse import csgraph, linalg

from .._util.errors import listed, usage_error


class ICAR(dist.Distribution):
    """A field that sums to zero, and whose neighbours differ by about `scale` (Besag 1974).

    The log density is `-sum((x[i] - x[j])**2) / (2 * scale**2)` over the edges, and is normalised.

    Args:
        edges: A pair of nodes in each row, counted from 0. An edge counts once, however often and
            in whichever direction it is listed. They must join all the nodes.

    >>> field = pp.ICAR([(0, 1), (1, 2)], scale=2.0)
    >>> x = pp.trace(lambda: pp.sample("x", field))(jax.random.key(0)).values["x"]
    >>> x.shape, bool(abs(x.sum()) < 1e-5)
    ((3,), True)
    """

    arg_constraints: ClassVar = {"scale": constraints.positive}  # type: ignore[misc]
    support = constraints.zero_sum(1)
    reparametrized_params: ClassVar = ["scale"]  # type: ignore[misc]
    pytree_data_fields = ("scale", "edges", "_log_constant")

    def __init__(self, edges: Any, scale: ArrayLike = 1.0, *, validate_args: bool | None = None):
        self.edges, self.scale = _distinct_edges(edges), scale
        size = int(self.edges.max()) + 1
        laplacian = csgraph.laplacian(_adjacency(self.edges, size)).tocsc()
        # By Kirchhoff's theorem, this is the log of the product of its positive eigenvalues.
        log_det = math.log(size) + np.log(np.abs(linalg.splu(laplacian[1:, 1:]).U.diagonal())).sum()
        self._log_constant = float(0.5 * (log_det - (size - 1) * math.log(2 * math.pi)))
        super().__init__(jnp.shape(scale), (size,), validate_args=validate_args)

    def contrasts(self, value: jax.Array) -> jax.Array:
        """The difference along each edge."""
        return value[..., self.edges[:, 0]] - value[..., self.edges[:, 1]]

    def log_prob(self, value: jax.Array) -> jax.Array:
        squares = (self.contrasts(jnp.asarray(value)) ** 2).sum(-1) / jnp.square(self.scale)
        return self._log_constant - 0.5 * squares - (self.event_shape[0] - 1) * jnp.log(self.scale)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """The least-squares fit of a field to independent noise on its edges."""
        shape, like = (*sample_shape, *self.batch_shape), jnp.zeros(self.event_shape)
        to_nodes = jax.linear_transpose(self.contrasts, like)

        def fit(noise: jax.Array) -> jax.Array:
            def normal_equations(x: jax.Array) -> jax.Array:
                return to_nodes(self.contrasts(x))[0] + x.mean()

            field = jax.scipy.sparse.linalg.cg(normal_equations, to_nodes(noise)[0], tol=1e-6)[0]
            return field - field.mean()

        noise = jax.random.normal(key, (*shape, len(self.edges)))
        return jnp.expand_dims(self.scale, -1) * jnp.vectorize(fit, signature="(e)->(n)")(noise)


def _distinct_edges(edges: Any) -> np.ndarray:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(edges)):
        raise usage_error("the edges of an ICAR are traced.", "Give them as a NumPy array.")
    pairs = np.asarray(edges)
    is_whole = pairs.dtype.kind in "iuf" and pairs.size and (pairs % 1 == 0).all()
    if pairs.shape[1:] != (2,) or not is_whole or pairs.min() < 0 or not np.ptp(pairs, 1).any():
        raise usage_error(
            f"the edges of an ICAR are {pairs!r:.80}.",
            "Give a row for each edge, with the positions of its two nodes, counted from 0.",
        )
    return np.unique(np.sort(pairs[np.ptp(pairs, 1) > 0], 1).astype(np.int32), axis=0)


def _adjacency(edges: np.ndarray, size: int) -> sparse.csr_array:
    matrix = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (size, size))
    count, component = csgraph.connected_components(matrix, directed=False)
    if count > 1:
        apart = np.flatnonzero(component != np.bincount(component).argmax()).tolist()
        raise usage_error(
            f"the edges of an ICAR do not join these nodes to the rest: {listed(apart)}.",
            "Count nodes from 0. Join an island to a neighbour, or give it a prior of its own.",
        )
    return matrix + matrix.T
