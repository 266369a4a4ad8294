"""Integrals over Normal latents whose children are Normal, with means affine in them.

The log density is then quadratic. Its precision is block diagonal in the largest latent and those
that go with it, as group effects do, so it takes one product with the Hessian for each coordinate
of a block, and one for each coordinate of the other latents.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from .._util.errors import ModelError, listed
from ..analysis.affinity import AFFINE
from ..core.control_flow import Named
from ..core.staging import Program
from . import terms
from .conjugacy import require_conjugate
from .sums.elimination import Mixed, tabulate, with_joint_axes
from .sums.tables import Table, Variable

PRIORS = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_MEANS = dict.fromkeys((*PRIORS, dist.LogNormal), "loc")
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
        found = {}
        for one, x in zip(self.local, jax.lax.split(rows, [one.block for one in self.local], 1)):
            order = sorted(range(len(one.shape)), key=lambda i, one=one: i in one.joint)  # type: ignore[misc]
            found[one] = jnp.moveaxis(
                x.reshape([one.shape[i] for i in order]), range(len(order)), order
            )
        for one in self.shared:
            found[one], shared = jnp.split(shared, [math.prod(one.shape)])
        return [found[one].reshape(one.shape) for one in self.variables]


class _Conditional(NamedTuple):
    """`slopes` move the rows' mean with each shared coordinate. The roots are of precisions."""

    rows: jax.Array
    shared: jax.Array
    slopes: jax.Array
    row_roots: jax.Array
    shared_root: jax.Array


@dataclasses.dataclass(frozen=True)
class Gaussian:
    names: tuple[str, ...]
    sites: tuple[str, ...]

    def require_exact(self, program: Program) -> None:
        require_conjugate(program, self.names, _MEANS, AFFINE)

    def log_marginal(self, program: Program, values: Named, idle: Named) -> jax.Array:
        blocks, density = self._quadratic(program, values)
        found = _condition(density, blocks)
        diagonals = [jnp.diagonal(x, 0, -2, -1) for x in (found.row_roots, found.shared_root)]
        log_volume = sum((0.5 * math.log(2 * math.pi) - jnp.log(x)).sum() for x in diagonals)
        return density((found.rows, found.shared)) + log_volume

    def draw(self, key: jax.Array, program: Program, values: Named, idle: Named) -> Named:
        blocks, density = self._quadratic(program, values)
        found = _condition(density, blocks)
        own, common = map(jax.random.normal, jax.random.split(key), blocks.shapes)
        move = _divide(found.shared_root, common, "T")
        rows = (
            found.rows + jnp.tensordot(move, found.slopes, 1) + _divide(found.row_roots, own, "T")
        )
        return self._values(program, blocks.leaves(rows, found.shared + move))

    def _values(self, program: Program, leaves: list[jax.Array]) -> Named:
        tree = jax.tree.structure([program.sites[name].zeros() for name in self.names])
        return dict(zip(self.names, jax.tree.unflatten(tree, leaves)))

    def _quadratic(self, program: Program, values: Named) -> tuple[_Blocks, Callable]:
        def each(leaves: list[jax.Array]) -> list[jax.Array]:
            found = terms.score_sites(program, values | self._values(program, leaves), self.sites)
            return [term for one in found.values() for term in one.terms]

        variables = [
            Variable(name, shape, 1) for name in self.names for shape in program.sites[name].shapes
        ]
        jaxpr = jax.make_jaxpr(each)([jnp.zeros(one.shape) for one in variables])
        blocks = with_joint_axes(lambda found: _arrange(jaxpr, found), variables)
        if (size := max(shape[-1] for shape in blocks.shapes)) > _LARGEST_MATRIX:
            raise ModelError(
                f"integrating out {listed(self.names)} would factor a dense matrix of {size:,} "
                f"rows for each gradient. The limit is {_LARGEST_MATRIX:,}.",
                program.sites[self.names[0]].spec.source,
                "Integrate out fewer latents, or only effects of which each row reads one group's.",
            )
        return blocks, jax.jit(lambda pair: sum(x.sum() for x in each(blocks.leaves(*pair))))


def _plate_shape(variable: Variable) -> list[int]:
    return [variable.shape[i] for i in variable.plates]


def _arrange(jaxpr: Any, variables: list[Variable]) -> _Blocks:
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
    slope, bend = jax.linearize(jax.grad(density), (rows, shared))
    probes = jnp.eye(width + size)
    of_rows = jnp.broadcast_to(probes[:, None, :width], (width + size, groups, width))
    columns = -jax.vmap(bend)((of_rows, probes[:, width:]))[0]
    roots = _root(columns[:width].transpose(1, 2, 0))
    rows = _solve(roots, slope[0])
    if not size:
        return _Conditional(rows, shared, columns[width:], roots, jnp.zeros((0, 0)))
    slopes = -jax.vmap(_solve, (None, 0))(roots, columns[width:])

    def along_slopes(gradient: Any) -> jax.Array:
        return jnp.tensordot(slopes, gradient[0], 2) + gradient[1]

    # The curvature along the slopes is Schur's complement, without its cancellation in a funnel.
    root = _root(-jax.vmap(lambda *move: along_slopes(bend(move)))(slopes, jnp.eye(size)))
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
