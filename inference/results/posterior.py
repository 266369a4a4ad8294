"""`Posterior`: the result of MCMC."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from probprim._util import tables
from probprim._util.errors import usage_error, warn
from probprim._util.labels import labelled, labels_of
from probprim._util.quantities import Interval, as_dataframe, chosen, draw_axes
from probprim._util.summary import Summary
from probprim._util.tables import is_concrete

from ..initialization.other_modes import OtherMode
from ..storage import archive
from ..storage.labels import saved_labels
from .diagnostics import Ends, Settings, about_transitions, warnings_about
from .inference_data import to_arviz
from .summary import summarize

# The most rows that a notebook's display computes and shows. It is a round choice, to fit a screen.
_SHOWN_ROWS = 20


class RunState(Protocol):
    """What a `Posterior` reads from the state of the run that made it."""

    @property
    def model(self) -> Any: ...

    @property
    def site_order(self) -> tuple[str, ...]: ...

    @property
    def num_owed(self) -> int: ...

    @property
    def ends(self) -> Ends: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def reparameterization(self) -> str | None: ...

    @property
    def other_mode(self) -> OtherMode | None: ...

    def fields(self) -> dict[str, Any]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from MCMC. Each array is shaped (chain, draw, ...).

    Attributes:
        samples: The latents and deterministic values, by name. If text or categories index some
            axis, the dict has their `.labels`.
        stats: What the kernel reported, under ArviZ's names, and the step size.
        active: By name, whether the site's branch was taken. Where it was not, the draw is zero.
        num_gradients: The gradients that this call used, in all chains, warm-up included. It is
            NaN if the kernel does not report its "n_steps".
        state: What `resume` continues from.

    >>> posterior = inference.mcmc(lambda: pp.sample("x", dist.Normal()))(jax.random.key(0))
    >>> posterior.samples["x"].shape, posterior.stats["diverging"].shape
    ((4, 1000), (4, 1000))
    """

    samples: dict[str, Any]
    stats: dict[str, jax.Array]
    active: dict[str, jax.Array]
    num_gradients: jax.Array
    state: RunState

    @property
    def reparameterization(self) -> str | None:
        """A line that says in which coordinates the chains ran, or None for the model's own."""
        return self.state.reparameterization

    @property
    def log_evidence(self) -> jax.Array:
        """The stepping-stone estimate (Xie et al. 2011), for a run of `parallel_tempering`."""
        if (terms := self.stats.get("stepping_stones")) is None:
            raise AttributeError(
                "only parallel_tempering has a log_evidence. See inference.evidence."
            )
        # Each chain has spaced its own rungs, so only their whole estimates can be averaged.
        by_chain = jax.nn.logsumexp(terms, -2, b=1 / terms.shape[-2]).sum(-1)
        return jax.nn.logsumexp(by_chain, -1, b=1 / terms.shape[-3])

    def __deepcopy__(self, memo: dict) -> "Posterior":
        """Copies the arrays and keeps the model, which a pickle leaves out."""
        return jax.tree.map(lambda x: copy.deepcopy(x, memo), self)

    def __repr__(self) -> str:
        return f"Posterior({_caption(self)})"

    def _repr_html_(self) -> str | None:
        if not (is_concrete(self.num_gradients) and self.stats["step_size"].size):
            return None
        summary = _summarize(self, most_rows=_SHOWN_ROWS + 1)
        if len(summary) > _SHOWN_ROWS:
            notes = ["There are more rows, which .summary() shows and checks."]
            notes += about_transitions(self.stats, self.samples, self.state.settings)
        else:
            notes = list(warnings_of(self, summary))
        return tables.as_html(
            summary._cells(list(summary)[:_SHOWN_ROWS]), f"Posterior: {_caption(self)}", notes
        )

    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        interval: str = "central",
    ) -> Summary:
        """Returns a table of means, quantiles and diagnostics, over the draws that were active.

        It raises an `InferenceWarning` for each reason not to trust the draws. After `vmap`, each
        run has its own rows.

        Args:
            sites: Those whose rows are wanted. By default it has all.
            prob: The probability of the interval. At 0.95 its ends are `q2.5` and `q97.5`.
            interval: "central", or "hdi" for the shortest one, as `hdi_low` and `hdi_high`.
        """
        _require_draws(self, "summary")
        summary = _summarize(self, sites, interval=Interval(prob, interval))
        warn(*warnings_of(self, summary))
        return summary

    def to_dataframe(self, sites: str | Sequence[str] | None = None) -> Any:
        """Returns a pandas DataFrame with a row for each chain and draw.

        Its columns are the summary's rows. A draw that was not active is NaN.
        """
        _require_draws(self, "to_dataframe")
        shape = self.stats["step_size"].shape
        axes = dict(zip(draw_axes(len(shape) - 2, "chain", "draw"), shape))
        samples = chosen(self.samples, self.state.site_order, sites)
        return as_dataframe(samples, self.active, axes, labels_of(self.samples))

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool | Sequence[str] = True,
        predictive: jax.Array | None = None,
        prior: jax.Array | None = None,
        groups: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns an `InferenceData` for ArviZ 0.23, or a `DataTree` for 1.x.

        It has the posterior, the sampler's statistics, the observed data, their pointwise log
        likelihood and the log prior. The last three need the model, which a loaded run has only
        from `like=`.

        Args:
            dims: By site, names for its leading axes.
            coords: By the name of an axis, its labels.
            log_likelihood: False for none, or the observed sites and factors to score.
            predictive: A random key, to add the posterior predictive draws.
            prior: A random key, to add draws from the prior and the prior predictive.
            groups: By observed site, a label for each row. The log likelihood then has a term for
                each group, with the group's own latents summed or integrated out.

        >>> def model(y):
        ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, 10)), 1), obs=y)
        >>> posterior = inference.mcmc(model)(jax.random.key(0), [2.5, 3.0, 3.5])
        >>> posterior.to_arviz(dims={"y": ["day"]}).log_likelihood["y"].dims
        ('chain', 'draw', 'day')
        """
        _require_draws(self, "to_arviz")
        draws = (
            labelled(_in_program_order(self), labels_of(self.samples)),
            self.active,
            self.stats,
        )
        options: tuple = (dims, coords, log_likelihood, predictive, prior, groups)
        return to_arviz(self.state.model, *draws, *options)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the draws and the state to one file, for `load`. The write is atomic."""
        archive.require_untraced(self, "save")
        fields = {x: getattr(self, x) for x in ("samples", "active", "stats", "num_gradients")}
        archive.write(path, "posterior", fields | saved_labels(self.samples) | self.state.fields())


def brief_summary(posterior: Posterior) -> Summary:
    """Returns the columns that warnings need, in a fraction of the whole summary's time."""
    return _summarize(posterior, brief=True)


def warnings_of(posterior: Posterior, summary: Summary) -> Iterator[str]:
    """Yields each reason not to trust a posterior, given its whole or its brief summary."""
    state = posterior.state
    yield from warnings_about(
        summary, posterior.stats, posterior.samples, state.ends, state.settings
    )
    if state.other_mode:
        remedy = "Run more chains, or weigh the modes with inference.smc."
        yield from state.other_mode.warnings(state.site_order, remedy)


def _require_draws(posterior: Posterior, method: str) -> None:
    archive.require_untraced(posterior.num_gradients, method)
    if not posterior.stats["step_size"].size:
        raise usage_error(
            "the run stopped in warm-up, and has no draws.", "Go on with inference.resume."
        )


def _summarize(posterior: Posterior, sites: Any = None, **options: Any) -> Summary:
    return summarize(
        chosen(posterior.samples, posterior.state.site_order, sites),
        posterior.active,
        posterior.stats["step_size"].ndim - 2,
        labels=labels_of(posterior.samples),
        num_superchains=posterior.state.ends.num_superchains,
        **options,
    )


def _caption(posterior: Posterior) -> str:
    shape = " x ".join(map(str, getattr(posterior.stats["step_size"], "shape", "?")))
    parts = [f"{shape} draws of {tables.abridged(list(_in_program_order(posterior)))}"]
    parts += filter(None, [posterior.reparameterization])
    if other := posterior.state.other_mode:
        parts += other.notes(posterior.state.site_order)
    flags: Any = posterior.stats.get("diverging")
    if is_concrete(flags) and np.any(flags):
        parts.append(f"{np.count_nonzero(flags)} diverged")
    if posterior.state.num_owed:
        parts.append(f"stopped {posterior.state.num_owed} draws short")
    return "; ".join(parts)


def _in_program_order(posterior: Posterior) -> dict[str, Any]:
    return chosen(posterior.samples, posterior.state.site_order, None)
