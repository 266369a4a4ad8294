"""Runs the tests over a whole program, and reports those that the data alone make fail.

A test that involves a latent says nothing about the data, and is dropped. An odd index or a NaN
is an error only if it reaches a site: the program is run again with it changed, to see.
"""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import while_p

from .._util import compat
from .._util.compat import Equation
from .._util.errors import InferenceWarning, ModelError, describe_first
from ..core import site
from ..core.control_flow import Key, Named
from ..core.records import Absorbed, Noise
from ..core.site import Site
from ..core.staging import Program, compiled
from ..core.walker import Walker
from ..data.sharding import gathered, is_sharded
from ..distributions import parts, shapes, supports
from ..jaxpr.layout import PyTree
from . import findings
from .dependence import independent_of, tied_to

# Latents are tried at an unremarkable point, whose real coordinates differ and are of this size.
_PROBE = 0.37


@dataclasses.dataclass(frozen=True)
class _Label:
    """The static half of a finding."""

    number: int
    kind: str
    problem: str
    remedy: str
    source: str | None


class _Auditor(Walker):
    """Its results hold each site's log density by name, and each finding by its label's number."""

    has_own_results = True

    def __init__(self, program: Program, probe: jax.Array, spoiled: Any = None):
        super().__init__(program, self._score, summed=False)
        self._probe, self._spoiled = probe, spoiled
        self._while_depth = 0
        self.labels: list[_Label] = []
        self._jaxpr = program.code.jaxpr

    def run(self) -> Named:
        has_loop = any(entry.in_while for entry in self.sites.values())
        return self.walk(self._jaxpr, [], jax.random.key(0) if has_loop else None, {})[1]

    def _score(self, one: Site, key: Key, _: PyTree) -> tuple[PyTree, PyTree]:
        entry = self.sites[one.name]
        if isinstance(one.obs, Noise):
            value = tied_to(self._probe, one.obs)
        elif entry.role != "latent":
            value = one.obs
        elif entry.in_while:  # A fixed value might keep the loop from ever ending.
            value = tied_to(self._probe, one.sample(key))
        else:
            value = tied_to(self._probe, shapes.map_parts(self._inside, one.dist))
        if self._spoiled is None or entry.in_while:
            return value, None
        one = _as_it_was(one)
        scored = one.obs if entry.role != "latent" else value
        return value, value if one.kind == "deterministic" or scored is None else one.log_prob(
            scored
        )

    def _inside(self, part: parts.Part) -> PyTree:
        types, tree = jax.tree.flatten(parts.value_type(part))

        def point(like: Any, support: supports.Constraint) -> jax.Array:
            if self._spoiled is None:  # Only its dependence on the probe is used.
                return jnp.zeros_like(like)
            if support.is_discrete or (onto := supports.bijection(support)) is None:
                return supports.replace_events(jnp.array(False), jnp.zeros_like(like), support)
            shape = onto.inverse_shape(like.shape)
            return onto(_PROBE * jnp.cos(jnp.arange(math.prod(shape))).reshape(shape))

        return jax.tree.unflatten(
            tree, map(point, types, parts.leaf_supports(part, jax.tree.unflatten(tree, types)))
        )

    def _note(self, results: Named, kind: str, finding: findings.Finding, source: Any) -> int:
        number = len(self.labels)
        self.labels.append(_Label(number, kind, finding.problem, finding.remedy, source))
        if not self._while_depth and self._spoiled is None:
            results[f"#{number}"] = finding.is_bad, finding.values
        return number

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        spec = eqn.params["site"]
        for finding in findings.at_site(_as_it_was(site.rebuild(spec, operands))):
            self._note(results, "site", finding, spec.source)
        return super().visit(eqn, operands, key, values, results)

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        outs = super().apply(eqn, operands, results)
        for finding in findings.at_wraparound(eqn, operands):
            self._note(results, "wraparound", finding, compat.equation_source(eqn))
        for lookup in findings.at_lookup(eqn, operands):
            number = self._note(results, "index", lookup.finding, compat.equation_source(eqn))
            if self._spoiled is not None and isinstance(outs[0].dtype, np.dtype):
                outs = [lookup.spoil(outs[0], self._spoiled == number)]
        return outs

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        self._while_depth += eqn.primitive is while_p
        found = super().enter(eqn, operands, key, values)
        self._while_depth -= eqn.primitive is while_p
        return found


def _as_it_was(one: Site) -> Site:
    if not isinstance(one.obs, Absorbed):
        return one
    dist, obs = one.obs.fields.unpack()
    return Site(
        Absorbed.site(one.name), "factor" if dist is None else "sample", one.source, dist, obs
    )


def _about_data(program: Program) -> list[tuple]:
    """Each (label, is_bad, values) in which no latent has a part, in program order."""
    labels: list[_Label] = []

    def run(probe: jax.Array) -> Named:
        auditor = _Auditor(program, probe)
        results = auditor.run()
        labels.extend(auditor.labels)
        return {name: pair for name, pair in results.items() if name not in program.sites}

    found = independent_of(run)
    return [(label, *found[f"#{label.number}"]) for label in labels if f"#{label.number}" in found]


_details = compiled(_about_data)


@compiled
def _any_failure(program: Program) -> jax.Array:
    """One flag compiles in a fraction of the time that all the details would."""
    return jnp.array([is_bad.any() for _, is_bad, _ in _about_data(program)], bool).any()


def _source(program: Program, label: _Label) -> str | None:
    """A cached label may be that of a model with the same structure, written elsewhere."""
    labels: list[_Label] = []
    jax.eval_shape(lambda program: labels.extend(one for one, *_ in _about_data(program)), program)
    return next(one.source for one in labels if one.number == label.number)


@compiled
def _outcomes(program: Program, spoiled: Any) -> Named:
    """Each site's log densities or recorded value, with one lookup's stray reads spoiled."""
    return _Auditor(program, jnp.zeros(()), spoiled).run()


def audit(program: Program) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return
    with jax.core.eval_context():
        if _any_failure(program):
            for label, is_bad, values in _details(program):
                _report(program, label, gathered(is_bad), gathered(values))
        _check_predictors(program)


def _report(program: Program, label: _Label, is_bad: np.ndarray, values: np.ndarray) -> None:
    if not is_bad.any():
        return
    if label.kind == "wraparound":
        # An index that is computed, such as t - 1, is meant to wrap or is not used.
        codes = (gathered(x) for x in _arrays(program, "i").values() if x.ndim)
        matters = any((x == -1).any() for x in codes)
    else:
        matters = label.kind == "site" or _differ(
            _outcomes(program, -1), _outcomes(program, label.number)
        )
    if not matters:
        return
    problem = label.problem.format(describe_first(is_bad, values))
    error = ModelError(problem, _source(program, label), label.remedy)
    if label.kind != "wraparound":
        raise error
    warnings.warn(str(error), InferenceWarning, stacklevel=4)


def _differ(first: Named, second: Named) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    return any(
        not np.array_equal(gathered(a), gathered(b), equal_nan=True)
        for a, b in pairs
        if isinstance(a.dtype, np.dtype)
    )


def _arrays(program: Program, kind: str) -> dict[int, Any]:
    found = enumerate(program.data)
    return {i: x for i, x in found if isinstance(x.dtype, np.dtype) and x.dtype.kind == kind}


def _check_predictors(program: Program) -> None:
    def is_suspect(x: Any) -> bool:
        xp: Any = jnp if is_sharded(x) else np
        return not (xp.isfinite(xp.asarray(x)).all() if x.ndim else ~xp.isnan(xp.asarray(x)))

    suspects = {i: gathered(x) for i, x in _arrays(program, "f").items() if is_suspect(x)}
    if not suspects:
        return

    def count_spoilt(*kept: int) -> dict[str, int]:
        """For each site, with every suspect but these made finite."""
        mended = {
            i: np.nan_to_num(x, nan=1, posinf=1, neginf=1)
            for i, x in suspects.items()
            if i not in kept
        }
        data = [mended.get(i, x) for i, x in enumerate(program.data)]
        outcomes = _outcomes(Program(data, program.code), -1)
        # A latent or a factor may be given no mass on purpose.
        return {
            name: int((~np.isfinite(x) if program.sites[name].spec.observed else np.isnan(x)).sum())
            for name in program.sites.names("latent", "observed", "factor")
            if outcomes[name] is not None
            for x in [gathered(outcomes[name])]
        }

    with_none, with_all = count_spoilt(), count_spoilt(*suspects)
    for name in (name for name in with_all if with_all[name] > with_none[name]):
        _, index = max((count_spoilt(i)[name], i) for i in suspects)
        culprit = suspects[index]
        first = describe_first(~np.isfinite(culprit), culprit)
        raise ModelError(
            f"an array of shape {culprit.shape} has {first}, "
            f"which spoils the density of site {name!r}.",
            program.sites[name].spec.source,
            "Drop those rows, or infer the missing predictor: give it a site of its own, with "
            "obs=np.ma.masked_invalid(x).",
        )
