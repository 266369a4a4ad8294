"""`Predictions`: the dict that `predict` returns, with its summary and its DataFrame."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._util.errors import usage_error
from .._util.labels import Labels, Samples, unlabelled
from .._util.quantities import (
    ELEMENTS_AT_ONCE,
    Interval,
    as_dataframe,
    chosen,
    describe_active,
    draw_axes,
    in_batches,
    quantities,
    stacked,
)
from .._util.summary import Summary
from ..core.site import Named


class Shapes(NamedTuple):
    """The shapes that `predict` gave its result."""

    leading: tuple[int, ...]  # The axes of the samples.
    repeats: tuple[int, ...]  # The axis that `num_samples` adds, if any.
    by_site: dict[str, tuple[int, ...]]  # In program order, one draw of each site's first array.


@dataclasses.dataclass(frozen=True)
class _Structure:
    """The static part of `Predictions`.

    Predictions under two interventions are equal here, so that `jax.tree.map` can contrast them.
    """

    names: tuple[str, ...]
    compared_labels: Labels
    labels: Labels = dataclasses.field(compare=False)
    shapes: Shapes = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_with_keys_class
class Predictions(Samples):
    """Predictive draws by name. If the model has branches, `active[name]` flags those made."""

    def __init__(self, draws: Named, labels: Labels, shapes: Shapes, active: Named | None = None):
        super().__init__(draws, labels)
        self._shapes = shapes
        if active is not None:
            self.active = active

    def summary(
        self,
        sites: str | Sequence[str] | None = None,
        *,
        prob: float = 0.9,
        interval: str = "central",
    ) -> Summary:
        """Returns the means, sds and quantiles, with the options of `Posterior.summary`."""
        shown = Interval(prob, interval)
        samples, active, shape, num_run_axes = self._table_of("summary", sites)
        one_chain = (*shape[:num_run_axes], 1, math.prod(shape[num_run_axes:]))
        samples, active = jax.tree.map(
            lambda x: x.reshape(one_chain + x.shape[len(shape) :]), (samples, active)
        )
        rows = list(quantities(samples, active, num_run_axes, self.labels))
        with np.errstate(all="ignore"):
            parts = [
                describe_active(*stacked(x), shown) for x in in_batches(rows, ELEMENTS_AT_ONCE)
            ]
        return Summary.of(rows, shown.columns, parts)

    def to_dataframe(self, sites: str | Sequence[str] | None = None) -> Any:
        """Returns a pandas DataFrame: a row for each draw, and the summary's rows as columns."""
        samples, active, shape, num_run_axes = self._table_of("to_dataframe", sites)
        shape, own = shape or (1,), shape[num_run_axes:]
        has_repeats = len(own) > 1 and own == self._shapes.leading + self._shapes.repeats
        last = ["repeat"] * len(self._shapes.repeats) if has_repeats else []
        names = ["chain", "draw"] if len(own) - len(last) > 1 else ["draw"]
        names = draw_axes(len(shape) - len(names + last), *names, *last)
        if not own:
            samples, active = jax.tree.map(lambda x: x[None], (samples, active))
        return as_dataframe(samples, active, dict(zip(names, shape)), self.labels)

    def _table_of(self, method: str, sites: Any) -> tuple[Named, Named, tuple[int, ...], int]:
        """Returns the chosen sites' draws and flags, their leading shape, and a count of its axes.

        The count is of the first axes that index separate runs. `method` names the caller in
        errors.
        """
        # This kind of dict keeps its order in `jax.tree.map`.
        samples = OrderedDict(chosen(self, list({**self._shapes.by_site, **self}), sites))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(samples)):
            raise usage_error(
                f"{method}() needs the draws themselves.", "Call it outside jit, vmap and grad."
            )
        samples, active = jax.tree.map(np.asarray, (samples, getattr(self, "active", {})))
        shape = self._draw_shape(jax.tree.leaves(samples))
        if shape is None:
            raise usage_error(
                f"{method}() cannot tell which axes of these arrays are the draws.",
                "Give all of them the same leading axes, or use inference.draws.",
            )
        # An axis that `vmap` has put before those of the samples holds separate runs.
        made = self._shapes.leading + self._shapes.repeats
        has_runs = bool(made) and shape[-len(made) :] == made
        return samples, active, shape, len(shape) - len(made) if has_runs else 0

    def _draw_shape(self, arrays: list[np.ndarray]) -> tuple[int, ...] | None:
        """Returns the leading axes, which `vmap` and `jax.tree.map` may have changed.

        They are what comes before each site's own shape, unless the user has changed that instead.
        """
        made, starts = self._shapes.leading + self._shapes.repeats, set()
        for name in self._shapes.by_site.keys() & self.keys():
            own, whole = self._shapes.by_site[name], np.shape(jax.tree.leaves(self[name])[0])
            count = max(0, len(whole) - len(own))
            starts.add(whole[:count] if whole[count:] == own else None)
        start = starts.pop() if len(starts) == 1 else None
        for shape in (start, made) if len(start or ()) >= len(made) else (made, start):
            if shape is not None and all(x.shape[: len(shape)] == shape for x in arrays):
                return shape
        return None

    def __or__(self, other: Mapping) -> Samples:  # type: ignore[override]
        merged = super().__or__(other)
        if merged.learnt:
            return merged
        return Predictions(merged, merged.labels, self._shapes, getattr(self, "active", None))

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        names = tuple(sorted(unlabelled(self)))
        children: list = [(jax.tree_util.DictKey(x), self[x]) for x in names]
        children.append((jax.tree_util.GetAttrKey("active"), getattr(self, "active", None)))
        compared = dataclasses.replace(self.labels, interventions=None, predictors=None)
        return children, _Structure(names, compared, self.labels, self._shapes)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Predictions":
        *draws, active = children
        return cls(dict(zip(static.names, draws)), static.labels, static.shapes, active)
