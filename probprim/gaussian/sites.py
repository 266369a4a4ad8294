"""Turns a program's sites into a graph, from its latents to their residuals and log densities.

The program is traced once into a `FlatGraph`. Each array of a latent enters twice, once for its own
density and once for the rest of the model, so that an analysis can tell the two uses apart.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..core.coordinates import SiteMap
from ..core.inventory import SCORED, Entry
from ..core.primitives import SiteSpec
from ..core.site import Key, Named, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..data.masked import is_masked, unmasked
from ..distributions import parts, scoring
from ..distributions.icar import ICAR
from ..flat.expressions import Value
from ..flat.graph import FlatGraph
from ..jaxpr import layout
from ..jaxpr.dataflow import Marks
from ..jaxpr.layout import PyTree
from . import families
from .centring import Latent
from .dependence import DATA, OTHER, Dependence
from .families import Residual

# The residuals, the log density and the observations of a site that is not scored.
_NOTHING = (None, None, ())


class Whitened(NamedTuple):
    """The residual of one array of a site, with `white`, which is `difference / scale`."""

    difference: Value
    scale: Value
    white: Value


class SiteGraph(NamedTuple):
    """The graph of a program, with its inputs and results. Each dict is keyed by a site's name.

    Attributes:
        latents: The inputs for each array of a latent. They are coordinates or values, as asked.
        residuals: The residual of each array, for the sites that have residuals.
        log_probs: Each site's summed log density, if that was asked for. No analysis looks
            past a distribution's parameters into its density.
        observations: The arrays of all the observed values.
    """

    graph: FlatGraph
    data: list[Value]
    latents: dict[str, list[Latent]]
    residuals: dict[str, list[Whitened]]
    log_probs: dict[str, Value]
    observations: list[Value]

    def arrays(self, names: Collection[str]) -> list[Latent]:
        return [one for name in names for one in self.latents[name]]

    def owners(self, names: Collection[str]) -> list[str]:
        """Returns the name of the latent that each of `arrays(names)` belongs to."""
        return [name for name in names for _ in self.latents[name]]

    def dependence(self, names: Collection[str]) -> Dependence:
        """Returns the marks of all the values, with the arrays of `names` as the variables."""
        inputs: dict[Value, Marks] = dict.fromkeys(self.data, Marks({DATA}))
        inputs |= {x: Marks({OTHER}) for one in self.arrays(self.latents) for x in one}
        inputs |= {x: Marks({i}) for i, one in enumerate(self.arrays(names)) for x in one}
        return Dependence(inputs, self.graph.steps)


def has_residuals(entry: Entry) -> bool:
    """Returns whether a site is a plain `sample` whose distributions all have residuals."""
    each = parts.split(entry.spec.outline)[0] if entry.spec.kind == "sample" else []
    is_plain = not (entry.is_scaled or entry.spec.is_partial)
    return is_plain and bool(each) and all(map(families.has_residual, each))


def innermost(spec: SiteSpec) -> list[parts.Part]:
    """Returns the site's distributions without their wrappers, with numbers for their arrays."""
    return list(map(parts.unwrapped, parts.split(spec.outline)[0]))


def classes_of(entry: Entry) -> set[type]:
    return set(map(type, innermost(entry.spec)))


def site_graph(
    code: Code,
    data_types: tuple,
    types: dict[str, list],
    in_coordinates: bool,
    is_scored: bool,
    scales_tables: bool = True,
) -> SiteGraph:
    """Returns a program's graph. `types` has the shape and dtype of each array of each latent.

    With `in_coordinates`, those arrays are unconstrained coordinates, and otherwise values. With
    `is_scored`, the graph has the sites' log densities too. `scales_tables` is as for `FlatGraph`.
    """
    sites, graph = code.sites, FlatGraph(scales_tables)
    trees: list[layout.TreeDef] = []
    data = [Value(jax.typeof(x)) for x in data_types]
    latents = {
        name: [Latent(Value(jax.typeof(x)), Value(jax.typeof(x))) for x in some]
        for name, some in types.items()
    }
    inputs, tree = jax.tree.flatten((data, latents))

    def read(site: Site, key: Key, given: list[Latent] | None) -> tuple[PyTree, tuple]:
        entry, value, passed_on, own = sites[site.name], site.obs, site.obs, None
        if given is not None:
            own, used = ([one[i] for one in given] for i in range(2))
            value, passed_on = (_value(site, entry, x, in_coordinates) for x in (own, used))
        if entry.role not in SCORED:
            return passed_on, _NOTHING
        is_alone = len(sites.specs[site.name]) == 1
        coordinates = own if in_coordinates else None
        rows = _residuals(site, value, coordinates) if has_residuals(entry) and is_alone else None
        log_prob = _log_prob(site, value) if is_scored else None
        seen = jax.tree.leaves(unmasked(value)) if entry.role == "observed" else []
        return passed_on, (rows, log_prob, list(map(jnp.asarray, seen)))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        data, given = jax.tree.unflatten(tree, arrays)
        results = run_program(Program(data, code), read, None, given)[1]
        leaves, structure = jax.tree.flatten(results)
        trees.append(structure)
        return leaves

    outputs = graph.call(run, *inputs, rewrite=True)
    results: Named = {name: x or _NOTHING for name, x in trees[0].unflatten(outputs).items()}
    residuals = {
        name: [Whitened(*one, *graph.call(_ratio, *one)) for one in results[name][0]]
        for name in sites
        if results[name][0] is not None
    }
    log_probs = {name: results[name][1] for name in sites if results[name][1] is not None}
    observations = [x for name in sites for x in results[name][2]]
    return SiteGraph(graph, data, latents, residuals, log_probs, observations)


def _ratio(difference: jax.Array, scale: jax.Array) -> jax.Array:
    # A branch that is not taken leaves zeros in both.
    return difference / jnp.where(scale == 0, 1, scale)


def _value(site: Site, entry: Entry, arrays: list, in_coordinates: bool) -> PyTree:
    """Returns a latent's value from its arrays, which are coordinates if `in_coordinates`."""
    if not in_coordinates:
        return entry.spec.tree.unflatten(arrays)
    if families.is_large_field(d := parts.unwrapped(site.dist)):
        # The entries of a field that sums to zero are its coordinates, but for a small multiple of
        # their sum. Leaving that out keeps the rows sparse.
        (x,), (like,) = arrays, entry.spec.leaves
        if isinstance(d, ICAR) and d.sums is not None:
            return d.sums.spread(x)
        return jnp.pad(x, [(0, whole - part) for whole, part in zip(like.shape, x.shape)])
    return SiteMap(site).constrain(arrays)[0]


def _residuals(site: Site, value: PyTree, coordinates: list | None) -> list[Residual]:
    """Returns the residual of each array of a site. A masked entry has a difference of zero."""
    rows = []
    for i, (part, x) in enumerate(parts.paired(site.dist, value)):
        d, x = scoring.without_masks(part, x)
        plain = jnp.asarray(x.data if is_masked(x) else x, float)
        difference, scale = families.residual(d, plain, coordinates[i] if coordinates else None)
        if is_masked(x):
            present = x.present.all(range(-d.event_dim, 0), keepdims=True)
            difference = jnp.where(present, difference, 0)
            is_shared = jnp.size(getattr(d, "scale", 1.0)) == 1
            scale = scale if is_shared else jnp.where(present, scale, 1)
        rows.append(Residual(difference, scale))
    return rows


@jax.custom_jvp
def _opaque(x: jax.Array) -> jax.Array:
    """Returns x, through a call that no analysis looks into."""
    return x


_opaque.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def _log_prob(site: Site, value: PyTree) -> jax.Array:
    """Returns a site's summed log density, with its distribution hidden from the analyses."""

    def hide(x: jax.Array) -> jax.Array:
        return _opaque(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    if site.kind == "factor":
        return site.log_prob(value).sum()
    arrays, fields = layout.flatten((site.dist, value))
    d, value = fields.build(map(hide, arrays))
    return dataclasses.replace(site, dist=d).log_prob(value).sum()
