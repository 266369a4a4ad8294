"""Cholesky factors of matrices that float32 cannot hold, such as a Gaussian process's kernel.

Rounding the entries of a smooth kernel moves its eigenvalues by more than the usual jitter, so
factoring in 64 bits is not enough. The matrix itself has to be computed again in 64 bits.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from .._util import compat
from .._util.compat import Equation
from . import calls

# The fewest rows of a matrix that is treated with care, a judgement. A smaller matrix is usually
# one of covariances, whose factor loses few digits, and the care would only add to its program.
_SMALLEST_SIZE = 6
# With a pivot under this share of its diagonal entry, a float32 factor may have only two digits.
# The value is a round choice. A larger one repeats more factors in 64 bits, and a smaller one
# accepts factors with fewer digits.
_SMALLEST_PIVOT = 1e-3


def is_fragile_factor(eqn: Equation) -> bool:
    """Returns whether an equation factors a large float32 matrix, or is a call that does."""
    if calls.can_inline(eqn):
        return any(map(is_fragile_factor, compat.open_jaxpr(calls.body_of(eqn))[0].eqns))
    if eqn.primitive is not lax.linalg.cholesky_p:
        return False
    matrix = eqn.invars[0].aval
    return matrix.dtype == jnp.float32 and matrix.shape[-1] >= _SMALLEST_SIZE


@jax.custom_jvp
def careful_factor(matrix: jax.Array, compute_wide: Partial) -> jax.Array:
    """Returns the lower factor of a float32 matrix, which `compute_wide()` gives in 64 bits.

    The wide matrix is factored only if the float32 factor has lost its digits. It may still be
    indefinite, if it was made from data that were rounded. Its diagonal then gains as much as
    that rounding can have taken from an eigenvalue. If that is too little, the factor is NaN.
    """
    rounding = 2 * matrix.shape[-1] ** 0.5 * float(jnp.finfo(matrix.dtype).eps)

    def has_failed(attempt: jax.Array, factor: jax.Array) -> jax.Array:
        """Returns, for each matrix, whether a pivot is NaN or too small for this attempt."""
        least = jnp.where(attempt == 0, _SMALLEST_PIVOT, 0) * _diagonal(matrix)
        return ~(_diagonal(factor) ** 2 > least).all(-1)

    def try_again(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        attempt, factor = state
        with jax.enable_x64(True):
            wide = compute_wide()
            wide *= 1 + attempt * rounding * jnp.eye(wide.shape[-1], dtype=wide.dtype)
            new = lax.linalg.cholesky(wide, symmetrize_input=False).astype(factor.dtype)
        return attempt + 1, jnp.where(has_failed(attempt, factor)[..., None, None], new, factor)

    # Unlike a `cond`, a loop that no lane of a `vmap` needs costs nothing.
    first = jnp.zeros((), jnp.int32), lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lax.while_loop(lambda x: (x[0] < 2) & has_failed(*x).any(), try_again, first)[1]


@careful_factor.defjvp
def _careful_factor_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Returns the factor L and its tangent, L Φ(L⁻¹ dA L⁻ᵀ).

    Φ keeps the lower triangle, and halves the diagonal (Murray 2016).
    """
    factor = careful_factor(*primals)
    white = lax.linalg.triangular_solve(factor, tangents[0], lower=True, transpose_a=True)
    white = lax.linalg.triangular_solve(factor, white, lower=True, left_side=True)
    lower_half = jnp.tril(white) / (1 + jnp.eye(white.shape[-1], dtype=white.dtype))
    return factor, jnp.matmul(factor, lower_half, precision="highest")


def _diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)
