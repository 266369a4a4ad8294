"""Runs the tests of `findings` over a whole program, and reports those that the data alone fail.

A test that involves a latent says nothing about the data, and is dropped, though such an index goes
to `latent_indices.py`. A bad index or a NaN is an error only if it reaches a site. To find that
out, the program is run again with it changed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .._util.errors import ModelError, describe_first
from ..core.inventory import SCORED
from ..core.site import Named
from ..core.staging import Program, compiled
from ..data import gaps
from ..data.sharding import gathered, is_sharded
from .auditor import Auditor, about_data, details, differ, source_of
from .findings import Finding
from .latent_indices import audit_latent_indices


@compiled
def _any_failure(program: Program) -> jax.Array:
    """Returns whether the data fail any test.

    One flag compiles in a fraction of the time that all the details would.
    """
    return jnp.array([x.is_bad.any() for x in about_data(program).values()], bool).any()


@compiled
def _outcomes(program: Program, spoiled: jax.Array) -> Named:
    """Returns each site's log densities or recorded value, with finding `spoiled` corrupted.

    If `spoiled` is -1, nothing is corrupted.
    """
    return Auditor(program, jnp.zeros(()), spoiled).results()


def audit(program: Program) -> None:
    """Raises a `ModelError` for the first fault in a program's data. Traced data are skipped."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return
    with jax.core.eval_context():
        if _any_failure(program):
            for number, finding in sorted(details(program).items()):
                _report(program, number, finding)
        _check_predictors(program)
    audit_latent_indices(program)


def _report(program: Program, number: int, finding: Finding) -> None:
    """Raises the error for a finding that has failed, if it is at a site or changes one."""
    is_bad, values = gathered(finding.is_bad), gathered(finding.values)
    if not is_bad.any():
        return
    if finding.kind == "wraparound" and not _has_missing_code(program):
        return
    if finding.kind == "site" or differ(_outcomes(program, -1), _outcomes(program, number)):
        problem = finding.problem.format(describe_first(is_bad, values))
        is_gap = values.dtype.kind == "f" and not np.isfinite(values[is_bad]).all()
        cell = gaps.origin(values, program.facts.gaps) if is_gap else None
        if cell and "column" in cell:  # Any other description would repeat the finding.
            problem += f" In the data, {cell}."
        raise ModelError(problem, source_of(program, number), finding.remedy)


def _has_missing_code(program: Program) -> bool:
    """Returns whether the data hold a -1 that may be pandas' code for a missing category.

    An index that the model computes, such as t - 1, is meant to wrap or is not used.
    """
    arrays = (gathered(x) for x in _arrays(program, "i").values() if x.ndim)
    return "wraps" not in program.facts.tags and any((x == -1).any() for x in arrays)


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
