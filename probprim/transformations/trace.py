"""`trace`: simulate a model once, and record all that happened."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from ..analysis.missing import stage_whole
from ..core import trace_table as tables
from ..core.control_flow import Key, Named
from ..core.interpret import interpret
from ..core.inventory import Entry
from ..core.records import Absorbed
from ..core.site import Site, activity
from ..core.staging import Model, Program, compiled, require_model
from ..data.boundary import as_key
from ..data.masked import unmasked
from ..jaxpr.layout import PyTree
from .log_density import tally, total


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One run of a model. Each dict is by site name, with the site's leading axes.

    Attributes:
        values: The latents.
        observed: The observations.
        deterministic: The recorded values.
        log_probs: The log density of each draw, and the log weights of factors.
        active: Whether the site's branch was taken. Where it was not, its entries are zero.
        output: What the model returned.

    >>> run = pp.trace(lambda: pp.sample("y", dist.Exponential(), obs=2.0))(jax.random.key(0))
    >>> run.values, float(run.log_probs["y"])
    ({}, -2.0)
    """

    values: Named
    observed: Named
    deterministic: Named
    log_probs: Named
    active: Named
    output: PyTree
    _log_density: jax.Array
    _unrecorded: tuple[Entry, ...] = field(metadata={"static": True})
    _order: tuple[str, ...] = field(metadata={"static": True})

    @property
    def log_density(self) -> jax.Array:
        """The sum of `log_probs`."""
        for entry in self._unrecorded:
            entry.refuse_in_while()
        return self._log_density

    def __repr__(self) -> str:
        caption, rows = tables.of_trace(self)
        return f"{caption}\n{tables.as_text(rows)}"

    def _repr_html_(self) -> str:
        return tables.as_html(*tables.of_trace(self))


def trace(model: Model) -> Callable[..., Trace]:
    """Simulates the model, as a function `(key, *args)` that returns a `Trace`.

    Of the sites in a `while_loop`, only the effect on the rest of the model is seen.

    >>> def model():
    ...     return jax.vmap(lambda m: pp.sample("x", dist.Normal(m)))(jnp.zeros(3))
    >>> pp.trace(model)(jax.random.key(0)).log_probs["x"].shape
    (3,)
    """
    require_model(model)

    def traced(key: jax.Array, /, *args: Any, **kwargs: Any) -> Trace:
        return _simulate(as_key(key), stage_whole(model, args, kwargs))

    return traced


@compiled
def _simulate(key: jax.Array, program: Program) -> Trace:
    def draw(site: Site, key: Key, _: PyTree) -> tuple[PyTree, jax.Array]:
        value = site.sample(key)
        return value, site.log_prob(value)

    return record(program, draw, key, {})


def record(program: Program, choose: Callable, key: Key, values: Named) -> Trace:
    """The trace in which `choose(site, key, value)` gives each latent and its log density."""
    sites = program.sites

    def note(site: Site, key: Key, given: PyTree) -> tuple[PyTree, PyTree]:
        entry = sites[site.name]
        if entry.role == "latent":
            value, log_prob = choose(site, key, given)
        else:
            value, log_prob = site.obs, site.log_prob(site.obs)
        kept = None if site.kind == "factor" else with_site_types(entry, value)
        return value, None if entry.in_while else (kept, log_prob, activity(site))

    output, notes = interpret(program, note)(key, values)

    def column(index: int, *roles: str) -> Named:
        return {name: notes[name][index] for name in sites.names(*roles) if notes[name]}

    log_probs = column(1, "latent", "observed", "factor")
    active = column(2, "latent", "observed", "factor", "deterministic")
    # A latent that was moved out of its branch by `marginalize` is active if that was taken.
    taken: Named = {}
    for name, flags in column(2, "hidden").items():
        taken[Absorbed.site(name)] = taken.get(Absorbed.site(name), False) | flags
    active |= {
        x: flags for x, flags in taken.items() if x in log_probs and not sites[x].may_be_idle
    }
    return Trace(
        values=column(0, "latent"),
        observed=column(0, "observed"),
        deterministic=column(0, "deterministic"),
        log_probs=log_probs,
        active=active,
        output=output,
        _log_density=total(map(tally, log_probs.values())),
        _unrecorded=tuple(entry for entry in sites.values() if entry.in_while),
        _order=tuple(sites),
    )


def with_site_types(entry: Entry, value: PyTree) -> PyTree:
    leaves = jax.tree.leaves(unmasked(value))
    typed = [
        x if x.dtype == to.dtype else x.astype(to.dtype) for x, to in zip(leaves, entry.spec.leaves)
    ]
    return entry.spec.tree.unflatten(typed)
