"""Refuses an index that a bounded latent can take out of range, as with too few means for `mu[z]`.

JAX would clamp the index, so two values of the latent would read one entry. The program is run with
the latents that reach an index at the lower ends of their supports, and then at the upper ends. A
bad index is an error only if the model gives that point some mass, and what is read reaches a site.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import select_n_p
from numpyro.distributions import constraints

from .._util import stack
from .._util.cache import cached
from .._util.compat import Atom, Equation
from .._util.errors import ModelError, listed
from ..core.inventory import SCORED
from ..core.site import Named, Site
from ..core.staging import Code, Program, compiled
from ..data.sharding import gathered
from ..distributions import parts, supports
from ..jaxpr.layout import PyTree
from .auditor import Auditor, details, differ, source_of
from .findings import Finding
from .influence import steps_on_draws

# A real latent stops this share of its interval short of each end, where its density may be zero.
# This is a round choice. A larger share misses the last entries of a longer array.
_MARGIN = 1e-4


class _AtEnds(Auditor):
    """An auditor that puts each bounded latent which reaches an index at one end of its support."""

    def __init__(self, program: Program, is_upper: jax.Array, spoiled: jax.Array | None = None):
        super().__init__(program, jnp.zeros(()), spoiled)
        self._is_upper = is_upper

    def point_of(self, latent: Site) -> PyTree:
        inner = super().point_of(latent)
        if latent.name not in _indexing_latents(self.code):
            return inner
        leaves, tree = jax.tree.flatten(inner)
        return jax.tree.unflatten(tree, map(self._end, leaves, parts.all_supports(latent.dist)))

    def _end(self, inner: jax.Array, support: supports.Constraint) -> jax.Array:
        ends, support = supports.integer_bounds(support), supports.elementwise(support)
        if ends is None and isinstance(support, constraints.interval):
            margin = _MARGIN * (support.upper_bound - support.lower_bound)
            ends = support.lower_bound + margin, support.upper_bound - margin
        if ends is None:
            return inner
        return jnp.full_like(inner, jnp.where(self._is_upper, ends[1], ends[0]))


@cached
def _indexing_latents(code: Code) -> tuple[str, ...]:
    """Returns the latents that reach an index of plain `x[i]`."""

    def wraps_an_index(eqn: Equation, result: Atom) -> bool:
        is_choice = eqn.primitive is select_n_p and result.aval.dtype.kind == "i"
        return is_choice and stack.is_part_of_indexing(eqn)

    names = {name for _, some in steps_on_draws(code.jaxpr, wraps_an_index) for name in some}
    return tuple(name for name in code.sites.names("latent") if name in names)


@compiled
def _indices(program: Program, is_upper: jax.Array) -> dict[int, Finding]:
    """Returns the findings about indices at one end, by their number in program order."""
    findings = _AtEnds(program, is_upper).findings()
    return {number: x for number, x in findings.items() if x.kind == "index"}


@compiled
def _outcomes(program: Program, is_upper: jax.Array, spoiled: jax.Array) -> Named:
    return _AtEnds(program, is_upper, spoiled).results()


def audit_latent_indices(program: Program) -> None:
    """Raises a `ModelError` if a latent can put an index out of range. Traced data are skipped."""
    names = _indexing_latents(program.code)
    if not names or any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return
    with jax.core.eval_context():
        for is_upper in (False, True):
            for number, finding in sorted(_indices(program, is_upper).items()):
                is_bad = gathered(finding.is_bad)
                is_latents_fault = is_bad.any() and number not in details(program)
                if is_latents_fault and _matters(program, is_upper, number):
                    problem = finding.problem.format(gathered(finding.values)[is_bad].flat[0])
                    raise ModelError(
                        f"at the {'upper' if is_upper else 'lower'} end of the support of "
                        f"{listed(names)}, {problem}",
                        source_of(program, number),
                        "Give the array an entry for each value that the index can take, from 0. "
                        'If the nearest entry is meant, write x.at[i].get(mode="clip").',
                    )


def _matters(program: Program, is_upper: bool, number: int) -> bool:
    """Returns whether this end has some mass, and the bad index of this finding changes a site."""
    outcomes = _outcomes(program, is_upper, -1)
    densities = jax.tree.leaves([outcomes[name] for name in program.sites.names(*SCORED)])
    has_mass = all((gathered(x) > -np.inf).all() for x in densities)
    return has_mass and differ(outcomes, _outcomes(program, is_upper, number))
