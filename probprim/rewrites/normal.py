"""Integrals over Normal latents whose children are Normal, with means affine in them.

The log density is then quadratic. Its precision is block diagonal in the largest latent and those
that go with it, as group effects do, so it takes one product with the Hessian for each coordinate
of a block, and one for each coordinate of the other latents.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from .._util.compat import Jaxpr
from .._util.errors import ModelError, listed
from ..analysis.affinity import AFFINE
from ..core.site import Named
from ..core.staging import Program
from .conjugacy import innermost, why_not_conjugate
from .protocol import OTHER_KIND, Latents, Marginal, Match, Reason, Rewrite, dependents, verified
from .sums.elimination import Mixed, tabulate, with_joint_axes
from .sums.tables import Table, Variable
from .terms import all_terms, score_sites

_PRIORS = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_MEANS = dict.fromkeys((*_PRIORS, dist.LogNormal), "loc")
_LARGEST_MATRIX = 1000


class _Blocks(NamedTuple):
    """The latents as a matrix with a row for each group, and a vector that all groups share."""

    variables: list[Variable]
    local: list[Variable]

    @property
    def shared(self) -> list[Variable]:
        return [one for one in self.variables if one not in self.local]

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int]]:
        groups = math.prod(_plate_shape(self.local[0]))
        width = sum(one.block for one in self.local)
        return (groups, width), (sum(math.prod(one.shape) for one in self.shared),)

    def leaves(self, rows: jax.Array, shared: jax.Array) -> list[jax.Array]:
        arrays = {}
        for one, x in zip(self.local, jax.lax.split(rows, [one.block for one in self.local], 1)):
            order = np.argsort([i in one.joint for i in range(len(one.shape))], kind="stable")
            arrays[one] = x.reshape([one.shape[i] for i in order]).transpose(np.argsort(order))
        for one in self.shared:
            arrays[one], shared = jnp.split(shared, [math.prod(one.shape)])
        return [arrays[one].reshape(one.shape) for one in self.variables]


class _Conditional(NamedTuple):
    """The latents' conditional: its mean, and the Cholesky factors of its precisions.

    `slopes` says how the mean of the rows moves with each shared coordinate.
    """

    rows: jax.Array
    shared: jax.Array
    slopes: jax.Array
    row_roots: jax.Array
    shared_root: jax.Array


class Gaussian(Rewrite):
    """Integrates all the Normal latents out together."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        def is_normal(name: str) -> bool:
            return all(type(d) in _PRIORS for d in innermost(program.sites[name].spec))

        if not is_normal(name):
            return OTHER_KIND
        names = tuple(filter(is_normal, latents))
        if reason := why_not_conjugate(program, names, _MEANS, AFFINE):
            return reason
        return verified(program, Match(self, names, dependents(program, names)))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        sites, names = program.sites, match.names

        def terms(leaves: list[jax.Array]) -> list[jax.Array]:
            latents = sites.unflatten(names, leaves)
            return all_terms(score_sites(program, values | latents, match.sites))

        variables = [Variable(name, shape, 1) for name in names for shape in sites[name].shapes]
        jaxpr = jax.make_jaxpr(terms)([jnp.zeros(one.shape) for one in variables])
        blocks = with_joint_axes(functools.partial(_arrange, jaxpr), variables)
        if (size := max(shape[-1] for shape in blocks.shapes)) > _LARGEST_MATRIX:
            raise ModelError(
                f"integrating out {listed(names)} would factor a dense matrix of {size:,} "
                f"rows for each gradient. The limit is {_LARGEST_MATRIX:,}.",
                sites[names[0]].spec.source,
                "Integrate out fewer latents, or only effects of which each row reads one group's.",
            )
        joint = jax.jit(lambda pair: sum(x.sum() for x in terms(blocks.leaves(*pair))))
        rows, shared, slopes, row_roots, shared_root = _condition(joint, blocks)

        def log_density() -> jax.Array:
            diagonals = [jnp.diagonal(x, 0, -2, -1) for x in (row_roots, shared_root)]
            log_volume = sum((0.5 * math.log(2 * math.pi) - jnp.log(x)).sum() for x in diagonals)
            return joint((rows, shared)) + log_volume

        def draw(key: jax.Array) -> Named:
            own, common = map(jax.random.normal, jax.random.split(key), blocks.shapes)
            move = _divide(shared_root, common, "T")
            moved_rows = rows + jnp.tensordot(move, slopes, 1) + _divide(row_roots, own, "T")
            return sites.unflatten(names, blocks.leaves(moved_rows, shared + move))

        return Marginal(log_density, draw)


def _plate_shape(variable: Variable) -> list[int]:
    return [variable.shape[i] for i in variable.plates]


def _arrange(jaxpr: Jaxpr, variables: list[Variable]) -> _Blocks:
    """Picks the local latents: the largest, and those that each term reads at the same index."""
    reads = [term.reads for term in tabulate(jaxpr, list(map(Table.of, variables)))]
    if crossed := frozenset(
        (a.variable, plate)
        for some in reads
        for a in some
        for b in some
        if a.variable is b.variable
        for plate, first, second in zip(a.variable.plates, a.indices, b.indices)
        if first != second
    ):
        raise Mixed(crossed)
    local: list[Variable] = []
    for one in sorted(variables, key=lambda x: -math.prod(_plate_shape(x))):
        indices = ({x.indices for x in some if x.variable in (one, *local)} for some in reads)
        if _plate_shape(one) == _plate_shape((*local, one)[0]) and all(len(x) < 2 for x in indices):
            local.append(one)
    return _Blocks(variables, local)


def _condition(density: Callable, blocks: _Blocks) -> _Conditional:
    (groups, width), (size,) = blocks.shapes
    rows, shared = map(jnp.zeros, blocks.shapes)
    slope, hessian_times = jax.linearize(jax.grad(density), (rows, shared))
    probes = jnp.eye(width + size)
    of_rows = jnp.broadcast_to(probes[:, None, :width], (width + size, groups, width))
    columns = -jax.vmap(hessian_times)((of_rows, probes[:, width:]))[0]
    roots = _root(columns[:width].transpose(1, 2, 0))
    rows = _solve(roots, slope[0])
    if not size:
        return _Conditional(rows, shared, columns[width:], roots, jnp.zeros((0, 0)))
    slopes = -jax.vmap(_solve, (None, 0))(roots, columns[width:])

    def along_slopes(gradient: tuple) -> jax.Array:
        return jnp.tensordot(slopes, gradient[0], 2) + gradient[1]

    # The curvature along the slopes equals the Schur complement, but does not cancel in a funnel.
    root = _root(-jax.vmap(lambda *move: along_slopes(hessian_times(move)))(slopes, jnp.eye(size)))
    shared = _solve(root, along_slopes(jax.grad(density)((rows, shared))))
    return _Conditional(rows + jnp.tensordot(shared, slopes, 1), shared, slopes, roots, root)


def _root(matrices: jax.Array) -> jax.Array:
    return jnp.sqrt(matrices) if matrices.shape[-1] == 1 else jnp.linalg.cholesky(matrices)


def _divide(roots: jax.Array, vectors: jax.Array, transposed: str = "N") -> jax.Array:
    if roots.shape[-1] <= 1:
        return vectors / roots.sum(-1)
    return solve_triangular(roots, vectors[..., None], transposed, lower=True)[..., 0]


def _solve(roots: jax.Array, vectors: jax.Array) -> jax.Array:
    return _divide(roots, _divide(roots, vectors), "T")
