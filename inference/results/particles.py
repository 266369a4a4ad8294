"""`Particles`: the result of `smc` and `particle_filter`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from probprim._util import tables
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key
from probprim._util.labels import Labels, labelled, labels_of
from probprim._util.quantities import Interval, as_dataframe, chosen, draw_axes
from probprim._util.summary import Summary
from probprim._util.tables import is_concrete

from ..runtime import arguments, executors
from ..runtime.arrays import take
from ..storage import archive, templates
from ..storage.labels import saved_labels, with_saved_labels
from . import weights
from .summary import summarize

_SAVED = ("samples", "log_weights", "log_evidence", "active", "stats", "num_gradients")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DeferredWarning:
    """A warning that a traced run returns with its result, to be raised later if it `holds`.

    `figure` goes in the braces of the `text`.
    """

    holds: ArrayLike
    figure: ArrayLike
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
    _warnings: tuple[DeferredWarning, ...]
    _site_order: tuple[str, ...] = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Particles({', '.join(' '.join(row) for row in self._facts())})"

    def _repr_html_(self) -> str:
        notes = list(warnings_of(self, in_summary=True)) if is_concrete(self.log_evidence) else []
        return tables.as_html([["Particles", ""], *self._facts()], notes=notes)

    def resample(self, key: jax.Array, n: int) -> dict[str, Any]:
        """Returns equally weighted draws by name, shaped (n, ...), shuffled and with repeats."""
        if np.ndim(self.log_evidence):
            raise usage_error(
                "these are the particles of several runs.", "Call resample inside the vmap."
            )
        key, n = as_key(key), arguments.count("n", n)
        return labelled(
            executors.current(vectorised=True).call(
                _resample, (n,), key, dict(self.samples), self.log_weights
            ),
            labels_of(self.samples),
        )

    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        interval: str = "central",
    ) -> Summary:
        """Returns the weighted means, standard deviations and quantiles, of `sites` or of all.

        It has the options of `Posterior.summary`, and raises an `InferenceWarning` for each reason
        not to trust the particles.
        """
        archive.require_untraced(self.log_evidence, "summary")
        shown, num_run_axes = Interval(prob, interval), np.ndim(self.log_evidence)
        warn(*warnings_of(self, in_summary=True))
        samples, active = jax.tree.map(lambda x: np.expand_dims(x, num_run_axes), self._evened())
        return summarize(
            chosen(samples, self._site_order, sites),
            active,
            num_run_axes,
            labels=labels_of(self.samples),
            interval=shown,
            independent=True,
        )

    def to_dataframe(self, sites: str | Sequence[str] | None = None) -> Any:
        """Returns a pandas DataFrame of the draws of `summary`, resampled to equal weights."""
        archive.require_untraced(self.log_evidence, "to_dataframe")
        (samples, active), shape = self._evened(), self.log_weights.shape
        axes = dict(zip(draw_axes(len(shape) - 1, "draw"), shape))
        ordered = chosen(samples, self._site_order, sites)
        return as_dataframe(ordered, active, axes, labels_of(self.samples))

    def _evened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the samples and their flags, resampled at evenly spaced levels of the weights."""
        *runs, count = self.log_weights.shape
        sums = np.cumsum(np.exp(np.asarray(self.log_weights, float)), -1).reshape(-1, count)
        quantiles = (np.arange(count) + 0.5) / count
        places = np.array([np.searchsorted(row, quantiles * row[-1]) for row in sums])

        def evened(x: Any) -> np.ndarray:
            rows = np.asarray(x).reshape(len(places), count, *x.shape[len(runs) + 1 :])
            return rows[np.arange(len(places))[:, None], places].reshape(x.shape)

        return jax.tree.map(evened, (self.samples, self.active))

    def save(self, path: str | os.PathLike) -> None:
        """Writes the particles and their warnings to one file, for `load`. The write is atomic."""
        archive.require_untraced(self, "save")
        names = {"sites": list(self._site_order), "warnings": list(warnings_of(self, True))}
        archive.write(
            path,
            "particles",
            {name: getattr(self, name) for name in _SAVED} | names | saved_labels(self.samples),
        )

    def _names(self) -> list[str]:
        return [name for name in self._site_order if name in self.samples]

    def _facts(self) -> list[list[str]]:
        """Returns pairs of texts, which say what the particles are."""
        shape = " x ".join(map(str, self.log_weights.shape))
        facts = [[shape, f"of {', '.join(self._names()) or 'nothing'}"]]
        if is_concrete(self.log_evidence) and not np.ndim(self.log_evidence):
            size = 1 / np.exp(2 * np.asarray(self.log_weights, float)).sum()
            facts += [["ESS", f"{size:.0f}"], ["log evidence", f"{self.log_evidence:.2f}"]]
        return facts


def _resample(count: int, key: jax.Array, samples: dict, log_weights: jax.Array) -> dict:
    offset_key, order_key = jax.random.split(key)
    places = weights.systematic(jax.random.uniform(offset_key), log_weights, count)
    return take(samples, jax.random.permutation(order_key, places))


def with_labels(particles: Particles, labels: Labels) -> Particles:
    return replace(particles, samples=labelled(particles.samples, labels))


def warnings_of(particles: Particles, in_summary: bool) -> Iterator[str]:
    """Yields the warnings that hold. Those that wait for a summary need `in_summary`."""
    for warning in particles._warnings:
        holds, figures = np.ravel(warning.holds), np.ravel(warning.figure)
        if holds.any() and (in_summary or not warning.waits_for_summary):
            yield warning.text.format(figures[holds.argmax()])


def from_fields(fields: dict[str, Any]) -> Particles:
    """Returns the particles that a file's fields describe, after checking their shapes."""
    shape, sites = fields["log_weights"].shape, archive.texts(fields["sites"])
    archive.require_draws(fields["samples"], fields["active"], shape)
    counts = (fields["log_evidence"], fields["num_gradients"], dict(fields["stats"]))
    archive.require_arrays(counts, shape[:-1], "the statistics")
    fields["samples"] = with_saved_labels(fields)
    # A file's text must not be read as a template.
    texts = (x.replace("{", "{{").replace("}", "}}") for x in archive.texts(fields["warnings"]))
    warnings = tuple(DeferredWarning(np.array(True), np.array(0), text) for text in texts)
    return Particles(*archive.on_device([fields[name] for name in _SAVED]), warnings, sites)  # type: ignore[call-arg,arg-type]


def attached(particles: Particles, like: Any) -> Particles:
    """Returns loaded particles with their samples in the pytree classes that `like` has."""
    examples = like.samples if isinstance(like, Particles) else like
    if callable(like):
        examples = templates.of_model(like)
    if not isinstance(examples, Mapping):
        raise templates.unusable(like, "Particles; or a dict of example values by site")
    templates.require_names(examples, particles._site_order)
    return replace(particles, samples=templates.by_name(examples, particles.samples))
