"""Each observation's log density with the discrete latents of its own row summed out."""

import collections
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._util.cache import cached
from ..core.inventory import SCORED
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program, compiled
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from .ranges import finite_ranges
from .sums.loops import LoopTabulator
from .sums.tables import At, Read, Table, Variable
from .terms import score_sites, within_support

_MOST_JOINT_VALUES = 1024


class _Rows(NamedTuple):
    """Latents of one shape, of which each row of these sites reads only the same row."""

    shape: tuple[int, ...]
    latents: tuple[tuple[str, range], ...]
    sites: tuple[str, ...]


@jax.tree_util.register_static
class _AllRows(tuple):
    pass


def pointwise(program: Program, latents: Named) -> Named:
    """By site, the log density of each draw. Discrete latents that rows share keep their values."""
    sites = program.sites
    finite = tuple(
        (name, ranges[0])
        for name, ranges in finite_ranges(program).items()
        if len(ranges) == 1 and sites[name].shapes[0] and not sites[name].may_be_inactive
    )
    rows = _independent_rows(program.code, program.data_types, finite) if finite else ()
    return _pointwise(program, latents, _AllRows(rows))


@cached
def _independent_rows(code: Code, data_types: tuple, finite: tuple) -> tuple[_Rows, ...]:
    by_shape = collections.defaultdict(list)
    for name, values in finite:
        by_shape[code.sites[name].shapes[0]].append((name, values))
    proved: list[_Rows] = []

    def prove(program: Program, values: Named) -> None:
        for shape, latents in by_shape.items():
            if math.prod(len(values) for _, values in latents) <= _MOST_JOINT_VALUES:
                proved.extend(_proved(program, values, shape, latents))

    types = {x: code.sites[x].stacked(jax.ShapeDtypeStruct) for x in code.sites.names("latent")}
    jax.eval_shape(prove, Program(list(data_types), code), types)
    return tuple(proved)


def _proved(program: Program, values: Named, shape: tuple[int, ...], latents: list) -> list[_Rows]:
    names, scored = [name for name, _ in latents], program.sites.names(*SCORED)
    variables = [Variable(name, shape, len(one)) for name, one in latents]
    owners: list[str] = []

    def terms(labels: list[jax.Array]) -> list[jax.Array]:
        given = program.sites.unflatten(
            names, (x + one.start for x, (_, one) in zip(labels, latents))
        )
        by_site = score_sites(program, values | given, scored, names)
        owners[:] = [name for name, one in by_site.items() for _ in one.terms]
        return [term for one in by_site.values() for term in one.terms]

    jaxpr = jax.make_jaxpr(terms)([jax.ShapeDtypeStruct(shape, jnp.result_type(int))] * len(names))
    tables = LoopTabulator().run(jaxpr, list(map(Table.of, variables)))
    reading = [(name, table) for name, table in zip(owners, tables) if table.names or table.mixed]
    if not all(_is_by_row(table, shape) for _, table in reading):
        return []
    return [_Rows(shape, tuple(latents), tuple(dict(reading)))]


def _is_by_row(table: Table, shape: tuple[int, ...]) -> bool:
    def is_own_row(read: object) -> bool:
        return isinstance(read, Read) and read.indices == tuple(map(At, read.variable.plates))

    return (
        not table.mixed and table.shape[: len(shape)] == shape and all(map(is_own_row, table.names))
    )


def _log_probs(program: Program, latents: Named, clipped: dict) -> Named:
    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, jax.Array]:
        value = site.obs if value is None else value
        return within_support(site, value) if site.name in clipped else value, site.log_prob(value)

    by_site = run_program(program, score, None, latents)[1]
    return {name: by_site[name] for name in program.sites.names(*SCORED)}


@compiled
def _pointwise(program: Program, latents: Named, all_rows: _AllRows) -> Named:
    log_probs = _log_probs(program, latents, {})
    for rows in all_rows:
        log_probs |= _summed(program, latents, rows)
    return log_probs


def _summed(program: Program, latents: Named, rows: _Rows) -> Named:
    """Scores each observed site given the rest of its row. All rows try a value at once."""
    sites, ranges = program.sites, dict(rows.latents)

    def at(joint: jax.Array) -> Named:
        filled = (jnp.full(rows.shape, x) for x in joint)
        log_probs = _log_probs(program, latents | sites.unflatten(ranges, filled), ranges)
        return {name: log_probs[name] for name in rows.sites}

    each = jax.lax.map(at, np.array(list(itertools.product(*ranges.values()))))
    if any(x.shape[1 : 1 + len(rows.shape)] != rows.shape for x in each.values()):
        return {}
    by_row = {name: x.reshape(len(x), *rows.shape, -1).sum(-1) for name, x in each.items()}
    summed = {}
    for name in sites.names("observed", "factor"):
        if name in each and each[name].shape == by_row[name].shape:
            others = sum(x for other, x in by_row.items() if other != name)
            whole = jnp.where(others == -jnp.inf, others, others + each[name])
            summed[name] = jax.nn.logsumexp(whole, 0) - jax.nn.logsumexp(others, 0)
    return summed
