"""`trace`: simulate a model once, and record all that happened."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..core.control_flow import Key, Named
from ..core.data import as_key
from ..core.interpret import interpret
from ..core.inventory import Entry
from ..core.layout import ARRAY_TYPES, PyTree
from ..core.masked import unmasked
from ..core.missing import stage_whole
from ..core.records import Absorbed
from ..core.site import Site, activity
from ..core.staging import Model, Program, compiled, require_model
from .log_density import tally, total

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
        caption, rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([caption, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in row)
            return f"<tr>{''.join(cells)}</tr>"

        caption, (header, *rows) = self._table()
        return (  # The classes turn MathJax off.
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(caption)}</b></p>'
            f"<table><thead>{line('th', header)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table></div>"
        )

    def _table(self) -> tuple[str, list[list[str]]]:
        by_role = {
            "latent": self.values,
            "deterministic": self.deterministic,
            "observed": self.observed,
        }
        sites = {name: (role, x) for role, found in by_role.items() for name, x in found.items()}
        sites |= {name: ("factor", x) for name, x in self.log_probs.items() if name not in sites}
        sites = {name: sites[name] for name in self._order if name in sites}
        rows = [["site", "role", "shape", "value", "log density"]]
        for name, (role, value) in list(sites.items())[:_SHOWN_SITES]:
            is_idle = _is_concrete(flags := self.active[name]) and not np.any(flags)
            terms = self.log_probs.get(name)
            score = _preview(np.asarray(terms).sum()) if _is_concrete(terms) else ""
            shape = str(getattr(value, "shape", ""))
            rows.append([name, role, shape, "idle" if is_idle else _preview(value), score])
        if len(sites) > _SHOWN_SITES:
            rows.append([f"and {len(sites) - _SHOWN_SITES} more", "", "", "", ""])
        is_scored = _is_concrete(self._log_density) and not self._unrecorded
        return "Trace" + (
            f" of log density {_preview(self._log_density)}" if is_scored else ""
        ), rows


def _is_concrete(value: Any) -> bool:
    is_array = isinstance(value, ARRAY_TYPES) and isinstance(value.dtype, np.dtype)
    return is_array and not isinstance(value, jax.core.Tracer)


def _preview(value: PyTree) -> str:
    if not jax.tree_util.all_leaves([value]):
        return f"{type(value).__name__} of {len(jax.tree.leaves(value))} arrays"
    if not _is_concrete(value):
        return f"{value!r:.40}"
    first = np.asarray(value).flat[:_SHOWN_NUMBERS].tolist()
    numbers = [f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in first]
    return ", ".join(numbers + ["..."] * (value.size > _SHOWN_NUMBERS))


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
