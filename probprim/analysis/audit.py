"""Runs the tests of `findings` over a whole program, and reports those that the data alone fail.

A test that involves a latent says nothing about the data, and is dropped. A bad index or a NaN is
an error only if it reaches a site. To find that out, the program is run again with it changed.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import while_p

from .._util import stack
from .._util.compat import Equation
from .._util.errors import ModelError, describe_first
from ..core import site
from ..core.inventory import SCORED
from ..core.records import Absorbed, Noise
from ..core.site import Key, Named, Site
from ..core.staging import Program, compiled
from ..core.walker import Walker
from ..data import gaps
from ..data.sharding import gathered, is_sharded
from ..distributions import parts, supports
from ..jaxpr.layout import PyTree
from . import findings
from .dependence import independent_of, tied_to
from .findings import Finding

# Latents are scored at an arbitrary point, whose real coordinates differ and are about this size.
# Any moderate number would serve. At zero a coefficient would hide its predictor, and at a large
# value a density might overflow.
_PROBE = 0.37


class _Auditor(Walker):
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
            value = tied_to(self._probe, self._inner_point(one.dist))
        if self._spoiled is None or entry.in_while:
            return value, None
        one = _as_it_was(one)
        scored = one.obs if entry.role != "latent" else value
        is_scored = one.kind != "deterministic" and scored is not None
        return value, one.log_prob(scored) if is_scored else value

    def _inner_point(self, distribution: PyTree) -> PyTree:
        """Returns an arbitrary value inside a distribution's support."""

        def point(like: jax.ShapeDtypeStruct, support: supports.Constraint) -> jax.Array:
            if self._spoiled is None:  # Only its dependence on the probe is used.
                return jnp.zeros_like(like)
            if support.is_discrete or (onto := supports.bijection(support)) is None:
                return supports.replace_events(jnp.array(False), jnp.zeros_like(like), support)
            shape = onto.inverse_shape(like.shape)
            return onto(_PROBE * jnp.cos(jnp.arange(math.prod(shape))).reshape(shape))

        leaves, tree = parts.value_leaves(distribution)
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


def _about_data(program: Program) -> dict[int, Finding]:
    """Returns the findings that depend on no latent, by their number in program order."""

    def run(probe: jax.Array) -> Named:
        results = _Auditor(program, probe).results()
        return {name: x for name, x in results.items() if name not in program.sites}

    return {int(name[1:]): finding for name, finding in independent_of(run).items()}


_details = compiled(_about_data)


@compiled
def _any_failure(program: Program) -> jax.Array:
    """Returns whether the data fail any test.

    One flag compiles in a fraction of the time that all the details would.
    """
    return jnp.array([x.is_bad.any() for x in _about_data(program).values()], bool).any()


def _source(program: Program, number: int) -> str | None:
    """Returns the user's line for the finding that has this number.

    The program is traced again, since compiled code is shared by like models on other lines.
    """

    def run(program: Program, probe: jax.Array) -> None:
        auditors.append(_Auditor(program, probe))
        auditors[0].results()

    auditors: list[_Auditor] = []
    jax.eval_shape(run, program, jnp.zeros(()))
    return auditors[0].sources[number]


@compiled
def _outcomes(program: Program, spoiled: jax.Array) -> Named:
    """Returns each site's log densities or recorded value, with finding `spoiled` corrupted.

    If `spoiled` is -1, nothing is corrupted.
    """
    return _Auditor(program, jnp.zeros(()), spoiled).results()


def audit(program: Program) -> None:
    """Raises a `ModelError` for the first fault in a program's data. Traced data are skipped."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return
    with jax.core.eval_context():
        if _any_failure(program):
            for number, finding in sorted(_details(program).items()):
                _report(program, number, finding)
        _check_predictors(program)


def _report(program: Program, number: int, finding: Finding) -> None:
    """Raises the error for a finding that has failed, if it is at a site or changes one."""
    is_bad, values = gathered(finding.is_bad), gathered(finding.values)
    if not is_bad.any():
        return
    if finding.kind == "wraparound" and not _has_missing_code(program):
        return
    if finding.kind == "site" or _differ(_outcomes(program, -1), _outcomes(program, number)):
        problem = finding.problem.format(describe_first(is_bad, values))
        is_gap = values.dtype.kind == "f" and not np.isfinite(values[is_bad]).all()
        cell = gaps.origin(values, program.facts.gaps) if is_gap else None
        if cell and "column" in cell:  # Any other description would repeat the finding.
            problem += f" In the data, {cell}."
        raise ModelError(problem, _source(program, number), finding.remedy)


def _has_missing_code(program: Program) -> bool:
    """Returns whether the data hold a -1 that may be pandas' code for a missing category.

    An index that the model computes, such as t - 1, is meant to wrap or is not used.
    """
    arrays = (gathered(x) for x in _arrays(program, "i").values() if x.ndim)
    return "wraps" not in program.facts.tags and any((x == -1).any() for x in arrays)


def _differ(first: Named, second: Named) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return any(
        not np.array_equal(gathered(a), gathered(b), equal_nan=True)
        for a, b in pairs
        if isinstance(a.dtype, np.dtype)
    )


def _arrays(program: Program, kind: str) -> dict[int, jax.Array]:
    """Returns the program's arrays that have this `dtype.kind`, by their places among the data."""
    numbered = enumerate(program.data)
    return {i: x for i, x in numbered if isinstance(x.dtype, np.dtype) and x.dtype.kind == kind}


def _check_predictors(program: Program) -> None:
    """Refuses an array whose NaN or infinite entries make some site's density invalid."""

    def is_suspect(x: jax.Array) -> bool:
        xp = jnp if is_sharded(x) else np
        return not (xp.isfinite(xp.asarray(x)).all() if x.ndim else ~xp.isnan(xp.asarray(x)))

    suspects = {i: gathered(x) for i, x in _arrays(program, "f").items() if is_suspect(x)}
    if suspects:
        _refuse_spoiler(program, suspects, with_infinities=True)
        _refuse_spoiler(program, suspects, with_infinities=False)


def _refuse_spoiler(program: Program, suspects: dict, with_infinities: bool) -> None:
    """Raises if replacing the suspects' NaNs, or their infinities too, mends some site's density.

    An infinity may give a latent or a factor no mass on purpose, which a NaN never does.
    """
    posinf, neginf = (1, 1) if with_infinities else (np.inf, -np.inf)

    def needs_mass(name: str) -> bool:
        return program.sites[name].spec.observed or not with_infinities

    def count_spoilt(*kept: int) -> dict[str, int]:
        """Counts each site's invalid log densities, with every suspect but `kept` mended."""
        data = list(program.data)
        for i in suspects.keys() - kept:
            data[i] = np.nan_to_num(suspects[i], nan=1, posinf=posinf, neginf=neginf)
        outcomes = _outcomes(Program(data, program.code), -1)
        counts = {}
        for name in program.sites.names(*SCORED):
            if outcomes[name] is not None:
                x = gathered(outcomes[name])
                counts[name] = int((~np.isfinite(x) if needs_mass(name) else np.isnan(x)).sum())
        return counts

    with_none, with_all = count_spoilt(), count_spoilt(*suspects)
    name = next((name for name in with_all if with_all[name] > with_none[name]), None)
    if name:
        _, index = max((count_spoilt(i)[name], i) for i in suspects)
        culprit = suspects[index]
        first = describe_first(~np.isfinite(culprit), culprit)
        cell = gaps.origin(culprit, program.facts.gaps)
        cell = cell or f"an array of shape {culprit.shape} has {first}"
        raise ModelError(
            f"{cell}, which spoils the density of site {name!r}.",
            program.sites[name].spec.source,
            "Drop those rows, or infer the missing predictor: give it a site of its own, with "
            "obs=np.ma.masked_invalid(x).",
        )
