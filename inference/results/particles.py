"""`Particles`: the result of `smc` and `particle_filter`."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from probprim import InferenceWarning
from probprim._util.errors import usage_error

from .. import tables
from ..runtime import arguments, driver
from . import weights
from .summary import Summary, summarize


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Doubt:
    """A warning that a traced run can carry out with it. `figure` goes in the text's braces."""

    holds: Any
    figure: Any
    text: str = field(metadata={"static": True})
    # Whether it concerns only what a summary shows, and not the evidence or the last state.
    waits_for_summary: bool = field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Particles:
    """Weighted draws, and an estimate of the evidence. Each array is shaped (particle, ...).

    Attributes:
        samples: The latents and deterministic values, by name.
        log_weights: Their exponentials sum to 1.
        log_evidence: The log of the estimated marginal likelihood of the data.
        active: By name, whether the site's branch was taken. Where it was not, the draw is zero.
        stats: By name, a number for each stage of `smc` or step of `particle_filter`.
        num_gradients: The gradients of the model that the run took.

    >>> step = lambda x, _: (pp.sample("x", dist.Normal(x)), None)
    >>> run = inference.particle_filter(lambda: jax.lax.scan(step, 0.0, length=3), num_particles=50)
    >>> run(jax.random.key(0)).resample(jax.random.key(1), 10)["x"].shape
    (10, 3)
    """

    samples: dict[str, Any]
    log_weights: jax.Array
    log_evidence: jax.Array
    active: dict[str, jax.Array]
    stats: dict[str, jax.Array]
    num_gradients: jax.Array
    _doubts: tuple[Doubt, ...]
    _site_order: tuple[str, ...] = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Particles({', '.join(' '.join(row) for row in self._facts())})"

    def _repr_html_(self) -> str:
        notes = list(_texts(self, in_summary=True)) if self._is_concrete() else []
        return tables.as_html([["Particles", ""], *self._facts()], notes=notes)

    def resample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Equally weighted draws by name, shaped (n, ...), in random order and with repeats."""
        if np.ndim(self.log_evidence):
            raise usage_error(
                "these are the particles of several runs.", "Call resample inside the vmap."
            )
        key, n = arguments.random_key(key), arguments.count("n", n)
        return _resample(key, self.samples, self.log_weights, n)

    def summary(self) -> Summary:
        """The weighted means, standard deviations and quantiles.

        It raises an `InferenceWarning` for each reason to doubt them.
        """
        if not self._is_concrete():
            raise usage_error(
                "summary() was called inside jit or vmap.", "Return the particles, then call it."
            )
        for text in _texts(self, in_summary=True):
            warnings.warn(text, InferenceWarning, stacklevel=2)
        *runs, count = self.log_weights.shape
        sums = np.cumsum(np.exp(np.asarray(self.log_weights, float)), -1).reshape(-1, count)
        quantiles = (np.arange(count) + 0.5) / count
        places = np.array([np.searchsorted(row, quantiles * row[-1]) for row in sums])

        def evened(x: Any) -> np.ndarray:
            rows = np.asarray(x).reshape(len(places), count, *x.shape[len(runs) + 1 :])
            chosen = rows[np.arange(len(places))[:, None], places]
            return chosen.reshape(*runs, 1, *chosen.shape[1:])

        samples, active = jax.tree.map(evened, (self.samples, self.active))
        ordered = {name: samples[name] for name in self._names()}
        return summarize(ordered, active, len(runs), independent=True)

    def _names(self) -> list[str]:
        return [name for name in self._site_order if name in self.samples]

    def _is_concrete(self) -> bool:
        return not isinstance(self.log_evidence, jax.core.Tracer)

    def _facts(self) -> list[list[str]]:
        shape = " x ".join(map(str, self.log_weights.shape))
        facts = [[shape, f"of {', '.join(self._names()) or 'nothing'}"]]
        if self._is_concrete() and not np.ndim(self.log_evidence):
            size = 1 / np.exp(2 * np.asarray(self.log_weights, float)).sum()
            facts += [["ESS", f"{size:.0f}"], ["log evidence", f"{self.log_evidence:.2f}"]]
        return facts


@functools.partial(jax.jit, static_argnums=3)
def _resample(key: jax.Array, samples: dict, log_weights: jax.Array, count: int) -> dict:
    offset_key, order_key = jax.random.split(key)
    places = weights.systematic(jax.random.uniform(offset_key), log_weights, count)
    return weights.take(samples, jax.random.permutation(order_key, places))


def _texts(particles: Particles, *, in_summary: bool) -> Iterator[str]:
    for doubt in particles._doubts:
        if in_summary or not doubt.waits_for_summary:
            for run in np.flatnonzero(np.asarray(doubt.holds))[:1]:
                yield doubt.text.format(np.asarray(doubt.figure).ravel()[run])


def reviewed(particles: Particles) -> Particles:
    """Warns the caller's caller, unless the run is being traced."""
    for text in _texts(particles, in_summary=False) if driver.on_host() else ():
        warnings.warn(text, InferenceWarning, stacklevel=3)
    return particles
