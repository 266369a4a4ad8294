"""The walker that makes the tests of `findings` at every site and equation of a program."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import while_p

from .._util import stack
from .._util.compat import Equation
from ..core import site
from ..core.records import Absorbed, Noise
from ..core.site import Key, Named, Site
from ..core.staging import Program, compiled
from ..core.walker import Walker
from ..data.sharding import gathered
from ..distributions import parts, supports
from ..jaxpr.layout import PyTree
from . import findings
from .dependence import independent_of, tied_to
from .findings import Finding

# Latents are scored at an arbitrary point, whose real coordinates differ and are about this size.
# Any moderate number would serve. At zero a coefficient would hide its predictor, and at a large
# value a density might overflow.
_PROBE = 0.37


class Auditor(Walker):
    """A walker that numbers the findings, and returns each as the result named "#number".

    Every latent is made to depend on `probe`. `spoiled`, if given, is the number of a finding: the
    values that its bad indices read are corrupted, and the results are the sites' log densities.
    """

    has_own_results = True

    def __init__(self, program: Program, probe: jax.Array, spoiled: jax.Array | None = None):
        super().__init__(program, self._score)
        self._probe, self._spoiled = probe, spoiled
        self._while_depth = 0
        self.sources: list[str | None] = []  # The line of each finding.

    def results(self) -> Named:
        has_loop = any(entry.in_while for entry in self.sites.values())
        return self.run(jax.random.key(0) if has_loop else None)[1]

    def findings(self) -> dict[int, Finding]:
        """Runs the program, and returns its findings by their number in program order."""
        return {int(name[1:]): x for name, x in self.results().items() if name not in self.sites}

    def _score(self, one: Site, key: Key, _: PyTree) -> tuple[PyTree, PyTree]:
        """Returns a site's value and, if some finding may be spoiled, the site's log density."""
        entry = self.sites[one.name]
        if isinstance(one.obs, Noise):
            value = tied_to(self._probe, one.obs)
        elif entry.role != "latent":
            value = one.obs
        elif entry.in_while:  # A fixed value might keep the loop from ever ending.
            value = tied_to(self._probe, one.sample(key))
        else:
            value = tied_to(self._probe, self.point_of(one))
        if self._spoiled is None or entry.in_while:
            return value, None
        one = _as_it_was(one)
        scored = one.obs if entry.role != "latent" else value
        is_scored = one.kind != "deterministic" and scored is not None
        return value, one.log_prob(scored) if is_scored else value

    def point_of(self, latent: Site) -> PyTree:
        """Returns an arbitrary value inside a latent's support."""

        def point(like: jax.ShapeDtypeStruct, support: supports.Constraint) -> jax.Array:
            if self._spoiled is None:  # Only its dependence on the probe is used.
                return jnp.zeros_like(like)
            if support.is_discrete or (onto := supports.bijection(support)) is None:
                return supports.replace_events(jnp.array(False), jnp.zeros_like(like), support)
            shape = onto.inverse_shape(like.shape)
            return onto(_PROBE * jnp.cos(jnp.arange(math.prod(shape))).reshape(shape))

        leaves, tree = parts.value_leaves(latent.dist)
        return tree.unflatten([point(*leaf) for leaf in leaves])

    def _note(self, results: Named, finding: Finding, source: str | None) -> int:
        """Gives a finding its number, which it returns, and adds the finding to the results."""
        number = len(self.sources)
        self.sources.append(source)
        if not self._while_depth and self._spoiled is None:
            results[f"#{number}"] = finding
        return number

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        spec = eqn.params["site"]
        for finding in findings.at_site(_as_it_was(site.rebuild(spec, operands))):
            self._note(results, finding, spec.source)
        return super().visit(eqn, operands, key, values, results)

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        outs = super().apply(eqn, operands, results)
        for finding in findings.at_equation(eqn, operands):
            number = self._note(results, finding, stack.equation_source(eqn))
            if self._spoiled is not None and isinstance(outs[0].dtype, np.dtype):
                is_spoilt = finding.is_bad & (self._spoiled == number)
                outs = [findings.spoil(eqn, outs[0], is_spoilt)]
        return outs

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        self._while_depth += eqn.primitive is while_p
        walked = super().enter(eqn, operands, key, values)
        self._while_depth -= eqn.primitive is while_p
        return walked


def _as_it_was(one: Site) -> Site:
    """Returns the original site if `one` records a site that `marginalize` absorbed, else `one`."""
    if not isinstance(one.obs, Absorbed):
        return one
    dist, obs = one.obs.fields.unpack()
    name = Absorbed.site(one.name)
    return Site(name, "factor" if dist is None else "sample", one.source, dist, obs)


def about_data(program: Program) -> dict[int, Finding]:
    """Returns the findings that depend on no latent, by their number in program order."""
    return independent_of(lambda probe: Auditor(program, probe).findings())


# The findings of `about_data` in full, which are compiled only once some test has failed.
details = compiled(about_data)


def source_of(program: Program, number: int) -> str | None:
    """Returns the user's line for the finding that has this number.

    The program is traced again, since compiled code is shared by like models on other lines.
    """

    def run(program: Program, probe: jax.Array) -> None:
        auditors.append(Auditor(program, probe))
        auditors[0].results()

    auditors: list[Auditor] = []
    jax.eval_shape(run, program, jnp.zeros(()))
    return auditors[0].sources[number]


def differ(first: Named, second: Named) -> bool:
    """Returns whether the results of two runs differ anywhere."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return any(
        not np.array_equal(gathered(a), gathered(b), equal_nan=True)
        for a, b in pairs
        if isinstance(a.dtype, np.dtype)
    )
