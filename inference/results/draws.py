"""`draws`: anyone's samples, with the summary, diagnostics and ArviZ output of our own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from scipy import special

from probprim._util import tables
from probprim._util.errors import usage_error, warn
from probprim._util.labels import labelled, labels_of
from probprim._util.quantities import Interval, as_dataframe, chosen
from probprim._util.summary import Summary

from .diagnostics import about_mixing
from .inference_data import to_arviz
from .summary import summarize

# Weights that leave fewer effective draws earn a warning. It is a round choice, at which a mean is
# uncertain by a tenth of a standard deviation.
_FEWEST_EFFECTIVE = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ForeignDraws:
    """Draws from any algorithm, as `draws` returns them."""

    samples: dict[str, Any]
    log_weights: Any
    chains: bool = field(metadata={"static": True})

    def __repr__(self) -> str:
        shape = " x ".join(map(str, jax.tree.leaves(self.samples)[0].shape[: 1 + self.chains]))
        kind = "draws" if self.log_weights is None else "weighted draws"
        return f"Draws({shape} {kind} of {tables.abridged(list(self.samples))})"

    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        interval: str = "central",
    ) -> Summary:
        """Returns the table of `Posterior.summary`, with diagnostics only if there are chains."""
        samples, active = self._evened()
        ordered, labels = chosen(samples, list(samples), sites), labels_of(self.samples)
        shown = Interval(prob, interval)
        summary = summarize(
            ordered, active, 0, labels=labels, interval=shown, independent=not self.chains
        )
        if self.chains:
            warn(*about_mixing(summary, jax.tree.leaves(samples)[0].shape[:2], 0))
        return summary

    def to_dataframe(self, sites: str | Sequence[str] | None = None) -> Any:
        """Returns the table of `Posterior.to_dataframe`. Weighted draws are resampled first."""
        samples, active = self._evened()
        axes = dict(zip(("chain", "draw"), jax.tree.leaves(active)[0].shape))
        ordered = chosen(samples, list(samples), sites)
        frame = as_dataframe(ordered, active, axes, labels_of(self.samples))
        return frame if self.chains else frame.droplevel("chain")

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns ArviZ's posterior group. Weighted draws are resampled first."""
        samples, active = self._evened()
        return to_arviz(None, labelled(samples, labels_of(self.samples)), active, {}, dims, coords)

    def _evened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns equally weighted draws shaped (chain, draw, ...), and their flags, all active."""
        rows: Any = slice(None) if self.chains else None
        if self.log_weights is not None:
            weights = special.softmax(np.asarray(self.log_weights, float))
            if (size := 1 / (weights**2).sum()) < _FEWEST_EFFECTIVE:
                warn(f"The weights leave {size:.0f} effective draws. Make more, or better ones.")
            levels = (np.arange(len(weights)) + 0.5) / len(weights)
            rows = np.searchsorted(np.cumsum(weights), levels)[None]
        samples = {
            name: jax.tree.map(lambda x: np.asarray(x)[rows], one)
            for name, one in self.samples.items()
        }
        return samples, dict.fromkeys(samples, np.ones(jax.tree.leaves(samples)[0].shape[:2], bool))


def draws(
    samples: Mapping[str, Any], *, log_weights: Any = None, chains: bool = False
) -> ForeignDraws:
    """Wraps any algorithm's draws, for `.summary()`, `.to_arviz()` and `compare`.

    Args:
        samples: By name, arrays or pytrees of them, shaped (draw, ...).
        log_weights: One for each draw. They need not be normalised.
        chains: Whether the arrays are shaped (chain, draw, ...), and so get R-hat and an ESS.

    >>> inference.draws({"x": [0.0, 1.0, 5.0]}).summary()["x"]["mean"]
    2.0
    """

    def as_array(x: Any) -> Any:
        return x if isinstance(x, jax.Array) else np.asarray(x)

    def is_array(x: Any) -> bool:
        return isinstance(x, list) and not isinstance(x[0] if x else 0, Mapping)

    named = samples.items() if isinstance(samples, Mapping) else ()
    arrays = {name: jax.tree.map(as_array, x, is_leaf=is_array) for name, x in named}
    leading = {x.shape[: 1 + bool(chains)] for x in jax.tree.leaves(arrays)}
    if len(leading) != 1 or len(shape := min(leading)) != 1 + bool(chains) or 0 in shape:
        raise usage_error(
            f"draws was given {jax.tree.map(np.shape, arrays) or samples!r:.200}.",
            f"Give a dict of arrays that all begin with the same ({'chain, ' * chains}draw) axes.",
        )
    if log_weights is not None:
        log_weights = as_array(log_weights)
        is_sound = not tables.is_concrete(log_weights) or np.isfinite(
            np.max(log_weights, initial=-np.inf)
        )
        if chains or log_weights.shape != shape or not is_sound:
            raise usage_error(
                f"log_weights is {log_weights!r:.80}, for draws of shape {shape}.",
                "Give one for each draw, with no chains, no NaN, and some that are finite.",
            )
    return ForeignDraws(labelled(arrays, labels_of(samples)), log_weights, bool(chains))
