"""`ICAR`: the intrinsic conditional autoregressive prior over the nodes of a graph.

The precision is the graph's Laplacian, which is singular: adding a constant to a connected part
changes no difference. So each part is constrained to sum to zero. Holding one node of each part at
zero instead gives a sparse matrix that can be factored, once for each graph. That factor gives the
normalising constant, by Kirchhoff's theorem, and the variances by which a field is scaled.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro import distributions as dist
from numpyro.distributions import constraints
from scipy import sparse
from scipy.sparse import csgraph, linalg

from .._util.cache import cached
from .._util.errors import usage_error
from .zero_sums import ZeroSums

# The variances of so many nodes are found in one solve. It is a round choice: more take memory in
# proportion, and fewer take more calls.
_NODES_AT_ONCE = 256


class ICAR(dist.Distribution):
    """A field whose neighbours differ by about `scale` (Besag 1974).

    The log density is `-sum((x[i] - x[j])**2) / (2 * scale**2)` over the edges, and is normalised.
    Each connected part of the graph sums to zero, and a node with no neighbour is Normal(0, scale).

    Args:
        edges: A pair of nodes in each row, counted from 0. An edge counts once, however often and
            in whichever direction it is listed.
        size: The number of nodes. By default they end with the last that has an edge.
        scaled: Whether to rescale each part, so that the geometric mean of its nodes' variances is
            `scale**2`, as the BYM2 model needs (Riebler et al. 2016).

    >>> field = pp.ICAR([(0, 1), (1, 2)], scale=2.0)
    >>> x = pp.trace(lambda: pp.sample("x", field))(jax.random.key(0)).values["x"]
    >>> x.shape, bool(abs(x.sum()) < 1e-5)
    ((3,), True)
    """

    arg_constraints: ClassVar = {"scale": constraints.positive}  # type: ignore[misc]
    reparametrized_params: ClassVar = ["scale"]  # type: ignore[misc]
    pytree_data_fields = ("scale", "edges", "_log_constant", "_weights", "_islands", "sums")

    def __init__(
        self,
        edges: Any,
        scale: ArrayLike = 1.0,
        *,
        size: int | None = None,
        scaled: bool = False,
        validate_args: bool | None = None,
    ):
        self.edges, self.scale = _distinct_edges(edges), scale
        size = _number_of_nodes(self.edges, size)
        graph = _analysed(self.edges.tobytes(), size, bool(scaled))
        self._log_constant, self._weights, self._islands, self.sums = graph
        super().__init__(jnp.shape(scale), (size,), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.zero_sum(1) if self.sums is None else self.sums

    def contrasts(self, value: jax.Array) -> jax.Array:
        """Returns the terms whose squares make the exponent, one for each edge and each island."""
        terms = value[..., self.edges[:, 0]] - value[..., self.edges[:, 1]]
        terms = terms if self._weights is None else self._weights * terms
        if self._islands is None:
            return terms
        return jnp.concatenate([terms, value[..., self._islands]], -1)

    def precisions(self) -> jax.Array:
        """Returns the precision of each node with a coordinate, given the rest, at scale 1."""
        squares = 1.0 if self._weights is None else self._weights[:, None] ** 2
        totals = jnp.zeros(self.event_shape).at[self.edges].add(squares)
        return (
            totals[:-1] if self.sums is None else jnp.where(totals > 0, totals, 1)[self.sums.free]
        )

    def log_prob(self, value: jax.Array) -> jax.Array:
        squares = (self.contrasts(jnp.asarray(value)) ** 2).sum(-1) / jnp.square(self.scale)
        rank = self.event_shape[0] - 1 if self.sums is None else len(self.sums.free)
        return self._log_constant - 0.5 * squares - rank * jnp.log(self.scale)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Returns the least-squares fit of a field to independent noise on its contrasts."""
        shape, like = (*sample_shape, *self.batch_shape), jnp.zeros(self.event_shape)
        to_nodes = jax.linear_transpose(self.contrasts, like)
        means = jnp.mean if self.sums is None else self.sums.means

        def fit(noise: jax.Array) -> jax.Array:
            def normal_equations(x: jax.Array) -> jax.Array:
                return to_nodes(self.contrasts(x))[0] + means(x)

            field = jax.scipy.sparse.linalg.cg(normal_equations, to_nodes(noise)[0], tol=1e-6)[0]
            return field - means(field)

        noise = jax.random.normal(key, (*shape, jax.eval_shape(self.contrasts, like).size))
        return jnp.expand_dims(self.scale, -1) * jnp.vectorize(fit, signature="(e)->(n)")(noise)


def _distinct_edges(edges: Any) -> np.ndarray:
    """Checks `edges`, and returns each once, with its lower node first and without self-loops."""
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


def _number_of_nodes(edges: np.ndarray, size: Any) -> int:
    """Returns `size`, checked against the edges, or by default one more than the last node."""
    least = int(edges.max()) + 1
    if size is None and edges.min() > 0:
        raise usage_error(
            "the edges of an ICAR do not join node 0 to any other.",
            "Count nodes from 0. If that node is an island, give the number of nodes as size=.",
        )
    if size is not None and (size != int(size) or size < least):
        raise usage_error(
            f"an ICAR has size={size!r:.80}, and an edge to node {least - 1}.",
            "Count nodes from 0, and give the whole number of nodes as size=.",
        )
    return least if size is None else int(size)


class _Graph(NamedTuple):
    """What an ICAR needs of its graph. Each array is None if the graph has no use for it.

    Attributes:
        log_constant: The log of the density's normalising constant, at a scale of 1.
        weights: The factor on each edge's difference.
        islands: The nodes that have no neighbour.
        sums: The support, if the graph has several parts.
    """

    log_constant: float
    weights: np.ndarray | None
    islands: np.ndarray | None
    sums: ZeroSums | None


@cached
def _analysed(edge_bytes: bytes, size: int, scaled: bool) -> _Graph:
    """Returns what an ICAR needs of a graph, whose edges come as bytes so that they key a cache."""
    edges = np.frombuffer(edge_bytes, np.int32).reshape(-1, 2)
    adjacency = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (size, size))
    count, parts = csgraph.connected_components(adjacency, directed=False)
    sums, sizes = ZeroSums(parts), np.bincount(parts)
    is_island = sizes[parts] == 1
    precision = csgraph.laplacian(adjacency + adjacency.T) + sparse.diags_array(is_island * 1.0)
    grounded = linalg.splu(precision.tocsr()[sums.free].tocsc()[:, sums.free])
    # By Kirchhoff's theorem, this is the log of the product of the positive eigenvalues.
    log_det = np.log(sizes).sum() + np.log(np.abs(grounded.U.diagonal())).sum()
    weights = None
    if scaled:
        log_factors = np.bincount(parts, np.log(_variances(grounded, sums))) / sizes
        log_det = log_det + (sizes - 1) @ log_factors
        weights = np.exp(log_factors / 2)[parts[edges[:, 0]]]
    log_constant = float(0.5 * (log_det - len(sums.free) * math.log(2 * math.pi)))
    islands = np.flatnonzero(is_island).astype(np.int32) if is_island.any() else None
    return _Graph(log_constant, weights, islands, sums if count > 1 else None)


def _variances(grounded: linalg.SuperLU, sums: ZeroSums) -> np.ndarray:
    """Returns each node's variance, from the precision with each part's last node held at zero."""
    count = len(sums.free)
    diagonal, totals = np.zeros(len(sums.parts)), np.zeros(len(sums.parts))
    for start in range(0, count, _NODES_AT_ONCE):
        units = np.eye(count, min(_NODES_AT_ONCE, count - start), -start)
        diagonal[sums.free[start : start + _NODES_AT_ONCE]] = grounded.solve(units).diagonal(-start)
    totals[sums.free] = grounded.solve(np.ones(count))
    shares = sums.shares[sums.parts]
    # This is the variance of each node less the mean of its part.
    return diagonal - 2 * shares * totals + shares**2 * np.bincount(sums.parts, totals)[sums.parts]
