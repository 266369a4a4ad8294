"""Finds which entries of some latents each term of a log density reads.

The terms and the entries are each numbered end to end. A probe gives every entry a mark, and
`marks.py` carries the highest mark to each term. A second probe, with the marks in reverse order,
finds the lowest.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..._util import compat
from ..._util.cache import cached
from ..._util.compat import Jaxpr
from ...core.inventory import SCORED
from ...core.primitives import SITE_PRIMITIVES, site_effect
from ...core.site import Key, Named, Site, activity
from ...core.staging import Code, Program
from ...core.walker import run_program
from ...jaxpr.layout import PyTree
from ...native import dispatch
from ..terms import site_terms, within_support
from .marks import Cell, carry_marks, marks_of


def flat(tree: PyTree) -> jax.Array:
    """Returns the entries of all the leaves, end to end."""
    return jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(tree)] or [jnp.zeros(0)])


def with_entries(program: Program, names: Sequence[str], entries: jax.Array) -> Named:
    """Returns the values of the named latents, given all their entries end to end."""
    shapes = [shape for name in names for shape in program.sites[name].shapes]
    pieces = jax.lax.split(entries, list(map(math.prod, shapes)))
    return program.sites.unflatten(names, map(jnp.reshape, pieces, shapes))


def flat_terms(program: Program, values: Named, clipped: Collection[str] = ()) -> Named:
    """Returns each site's terms as a vector, and whether the site is active.

    An observed site or a factor has a term for each point. A latent's terms are split as finely as
    its distribution allows. After a `clipped` latent, the model goes on within its support.
    """
    scored = program.sites.names(*SCORED)

    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        entry = program.sites[site.name]
        if entry.role != "latent":
            return site.obs, (site.log_prob(site.obs), activity(site))
        terms = site_terms(entry, site, value).terms
        value = within_support(site, value) if site.name in clipped else value
        return value, (flat(terms), activity(site))

    by_site = run_program(program, score, None, values)[1]
    return {name: (by_site[name][0].ravel(), by_site[name][1]) for name in scored}


def made_in_every_run(closed: Jaxpr) -> set[str]:
    """Returns the names of the sites that are made whichever branches are taken."""
    names: set[str] = set()
    for eqn in (x for x in compat.open_jaxpr(closed)[0].eqns if site_effect in x.effects):
        if eqn.primitive in SITE_PRIMITIVES.values():
            names.add(eqn.params["site"].name)
        else:
            names |= set.intersection(*map(made_in_every_run, compat.inner_jaxprs(eqn)))
    return names


class Reads:
    """Answers which entries of the latents in `names` each term reads, given the known data.

    Attributes:
        entries: By latent, where its entries lie among those of all the `names`.
        terms: By site, where its terms lie among those of the whole program.
    """

    def __init__(self, program: Program, names: Sequence[str]):
        self._data = [x if compat.is_readable(x) else None for x in program.data]
        with jax.core.eval_context():
            self._probe, sizes = _probe(program.code, program.data_types, tuple(names))
        self.terms = _spans(sizes)
        self.entries = _spans({x: sum(map(math.prod, program.sites[x].shapes)) for x in names})
        self.num_terms = sum(sizes.values())
        self.num_entries = sum(map(len, self.entries.values()))

    def extremes(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and the highest label among the entries that each term reads.

        An entry whose label is -1 is passed over, and a term that reads no other gets -1.
        """
        top = labels.max(initial=0) + 1
        flipped = self._carried(np.where(labels < 0, 0, top - labels))[0]
        return np.where(flipped > 0, top - flipped, -1), self._carried(labels + 1)[0] - 1

    def deciding_entry(self, flags: np.ndarray) -> int | None:
        """Returns a flagged entry that helps to decide whether some latent exists, or None."""
        mark = self._carried(np.where(flags, np.arange(len(flags)) + 1, 0))[1]
        return int(mark) - 1 if mark else None

    def owner_of(self, entry: int) -> str:
        """Returns the name of the latent that has this entry."""
        return next(name for name, span in self.entries.items() if int(entry) in span)

    def _carried(self, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each term's mark, and the highest mark that reaches any latent's activity."""
        with jax.core.eval_context():
            return jax.device_get(self._probe(self._data, marks.astype(np.int32)))


def places(spans: Mapping[str, range], names: Iterable[str]) -> np.ndarray:
    """Returns the numbers in the `spans` of the `names`, end to end."""
    each = [np.arange(spans[name].start, spans[name].stop) for name in names]
    return np.concatenate([np.zeros(0, int), *each])


def _spans(sizes: Mapping[str, int]) -> dict[str, range]:
    """Lays runs of these sizes end to end, and returns the range of each."""
    ends = np.cumsum(list(sizes.values()))
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends)}


@cached
def _probe(code: Code, data_types: tuple, names: tuple[str, ...]) -> tuple[Callable, dict]:
    """Returns a function from the entries' marks to the terms', and each site's number of terms."""
    sites, scored = code.sites, code.sites.names(*SCORED)
    certain = made_in_every_run(code.jaxpr)
    others = [name for name in sites.names("latent") if name not in names]
    types = [[sites[x].stacked(jax.ShapeDtypeStruct) for x in some] for some in (names, others)]

    def outputs(data: list, marked: list, unmarked: list) -> tuple[list, jax.Array]:
        by_site = flat_terms(Program(data, code), dict(zip((*names, *others), marked + unmarked)))
        flags = [by_site[name][1] for name in (*names, *others) if name not in certain]
        return [by_site[name][0] for name in scored], flat(flags)

    jaxpr, (terms, _) = jax.make_jaxpr(outputs, return_shape=True)(list(data_types), *types)
    shapes = [x.shape for x in jax.tree.leaves(types[0])]

    def probe(data: list, marks: jax.Array) -> tuple[jax.Array, jax.Array]:
        pieces = map(jnp.reshape, jax.lax.split(marks, list(map(math.prod, shapes))), shapes)
        cells = [*map(Cell, data), *(Cell(None, x) for x in pieces)]
        outs = carry_marks(jaxpr, cells + [Cell()] * len(jax.tree.leaves(types[1])))
        *of_terms, of_flags = map(marks_of, outs, compat.open_jaxpr(jaxpr)[0].outvars)
        return flat(of_terms), of_flags.max(initial=0)

    return dispatch.quickly_compiled(probe), {name: x.size for name, x in zip(scored, terms)}
