"""`Trace`: the record of one run of a model, and how it is made and shown."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util.tables import Cells, as_html, as_text
from ..jaxpr.layout import ARRAY_TYPES, PyTree
from .inventory import SCORED, Entry
from .records import Absorbed
from .site import Key, Named, Site, activity
from .staging import Program
from .walker import run_program

# A printed trace shows this many sites, and this many numbers of each. Both are round choices.
_SHOWN_SITES, _SHOWN_NUMBERS = 30, 4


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
        caption, rows = _table(self)
        return f"{caption}\n{as_text(rows, 'left')}"

    def _repr_html_(self) -> str:
        caption, rows = _table(self)
        return as_html(rows, caption, align="left")


def record(program: Program, choose: Callable, key: Key, values: Named) -> Trace:
    """Runs the program, and returns its `Trace`.

    `choose(site, key, value)` returns each latent's value and its log density.
    """
    sites = program.sites

    def note(site: Site, key: Key, given: PyTree) -> tuple[PyTree, PyTree]:
        entry = sites[site.name]
        if entry.role == "latent":
            value, log_prob = choose(site, key, given)
        else:
            value, log_prob = site.obs, site.log_prob(site.obs)
        kept = None if site.kind == "factor" else entry.cast(value)
        return value, None if entry.in_while else (kept, log_prob, activity(site))

    output, notes = run_program(program, note, key, values)

    def column(index: int, *roles: str) -> Named:
        return {name: notes[name][index] for name in sites.names(*roles) if notes[name]}

    log_probs = column(1, *SCORED)
    active = column(2, *SCORED, "deterministic")
    # A latent that was moved out of its branch by `marginalize` is active if that was taken.
    taken: Named = {}
    for record_name, flags in column(2, "hidden").items():
        name = Absorbed.site(record_name)
        if name in log_probs and not sites[name].may_be_inactive:
            taken[name] = taken.get(name, False) | flags
    return Trace(
        values=column(0, "latent"),
        observed=column(0, "observed"),
        deterministic=column(0, "deterministic"),
        log_probs=log_probs,
        active=active | taken,
        output=output,
        _log_density=sum_tallies(map(tally, log_probs.values())),
        _unrecorded=tuple(entry for entry in sites.values() if entry.in_while),
        _order=tuple(sites),
    )


def tally(log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sum of a site's log densities, and whether any of them is -inf."""
    return log_probs.sum(), (log_probs == -jnp.inf).any()


def sum_tallies(tallies: Iterable[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Returns the total log density, given the `tally` of each site.

    The total is -inf if any term is, though an impossible value often makes later terms NaN.
    """
    log_prob, num_impossible = jnp.zeros(()), jnp.zeros((), int)
    for term, impossible in tallies:
        log_prob, num_impossible = log_prob + term, num_impossible + impossible
    return unless_impossible(num_impossible, log_prob)


@jax.jit  # `estimators.terms` recognises this call by its name, and looks through it for a sum.
def unless_impossible(num_impossible: jax.Array, log_prob: jax.Array) -> jax.Array:
    return jnp.where(num_impossible > 0, -jnp.inf, log_prob)


def _table(run: Trace) -> tuple[str, Cells]:
    """Returns the caption and the rows of a printed trace."""
    # A site is in `log_probs` and at most one of the others, which then takes precedence.
    roles = ("factor", "latent", "deterministic", "observed")
    columns = zip(roles, (run.log_probs, run.values, run.deterministic, run.observed))
    by_name = {name: (role, x) for role, column in columns for name, x in column.items()}
    sites = {name: by_name[name] for name in run._order if name in by_name}
    rows = [["site", "role", "shape", "value", "log density"]]
    for name, (role, value) in list(sites.items())[:_SHOWN_SITES]:
        flags = run.active[name]
        is_inactive = _is_concrete(flags) and not np.any(flags)
        terms = run.log_probs.get(name)
        score = _preview(np.asarray(terms).sum()) if _is_concrete(terms) else ""
        shape = str(getattr(value, "shape", ""))
        rows.append([name, role, shape, "inactive" if is_inactive else _preview(value), score])
    if len(sites) > _SHOWN_SITES:
        rows.append([f"and {len(sites) - _SHOWN_SITES} more", "", "", "", ""])
    is_scored = _is_concrete(run._log_density) and not run._unrecorded
    return "Trace" + (f" of log density {_preview(run._log_density)}" if is_scored else ""), rows


def _is_concrete(value: Any) -> bool:
    is_array = isinstance(value, ARRAY_TYPES) and isinstance(value.dtype, np.dtype)
    return is_array and not isinstance(value, jax.core.Tracer)


def _preview(value: PyTree) -> str:
    """Returns the first few numbers of an array as text, or a few words on any other value."""
    if not jax.tree_util.all_leaves([value]):
        return f"{type(value).__name__} of {len(jax.tree.leaves(value))} arrays"
    if not _is_concrete(value):
        return f"{value!r:.40}"
    first = np.asarray(value).flat[:_SHOWN_NUMBERS].tolist()
    numbers = [f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in first]
    return ", ".join(numbers + ["..."] * (value.size > _SHOWN_NUMBERS))
