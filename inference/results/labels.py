"""Draws by site as xarray Datasets, with named axes and one variable for each array."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probprim import ModelError
from probprim._util.errors import usage_error

from ..runtime import arguments
from ..runtime.arrays import along
from .summary import path_text

DRAW_AXES = ("chain", "draw")


def variables(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Each array, named by its path. Neither a DataTree nor netCDF allows a slash in a name."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield (name + path_text(path)).replace("/", "."), leaf


class Labels:
    """The user's `dims` and `coords`, applied alike to every group."""

    def __init__(self, dims: Mapping[str, Sequence[str]] | None, coords: Mapping[str, Any] | None):
        for what, given in (("dims", dims), ("coords", coords)):
            if not isinstance(given, Mapping | None):
                raise usage_error(f"{what} is {given!r:.80}.", "Give a dict, by name.")
        self._dims = {name: arguments.names(axes) for name, axes in (dims or {}).items()}
        self._coords = dict(coords or {})
        self._sizes: dict[str, int] = {}
        self._ranks: dict[str, int] = {}

    def dataset(
        self,
        values: Mapping[str, Any],
        leading: tuple[str, ...],
        active: Mapping[str, Any] | None = None,
        counts: Mapping[str, Any] | None = None,
    ) -> Any:
        """What is not `active` becomes NaN, and the points that are not in `counts` are dropped."""
        import xarray  # It comes with ArviZ.

        found: dict[str, Any] = {}
        for site, tree in values.items():
            for name, leaf in variables(site, tree):
                array = np.asarray(leaf)
                if active and not np.all(active[site]):
                    array = np.where(along(active[site], array), array, np.float32("nan"))
                axes = leading + self._axes(site, name, array.shape[len(leading) :])
                coords = {axis: self._labels(axis, n) for axis, n in zip(axes, array.shape)}
                if name in found:
                    raise _clash(name)
                found[name] = xarray.DataArray(array, coords, axes)
                if counts and not counts[site].all():
                    found[name] = _thinned(found[name], site, len(leading), counts[site])
        for name in found.keys() & {axis for x in found.values() for axis in x.coords}:
            raise _clash(name)
        return xarray.Dataset(found, attrs={"inference_library": "probprim"})

    def require_all_used(self, sites: Sequence[str]) -> None:
        """`sites` are the model's, some of which may be in no group."""
        for name in self._dims:
            arguments.require_among("dims", name, dict.fromkeys([*self._ranks, *sites]), "site")
        for name, rank in self._ranks.items():
            if len(self._dims.get(name, ())) > rank:
                raise usage_error(
                    f"dims gives {name!r} the axes {self._dims[name]}, but it has {rank}.",
                    "Name its own axes, without chain and draw.",
                )
        named = [*self._sizes, *DRAW_AXES, *(x for axes in self._dims.values() for x in axes)]
        for name in self._coords:
            arguments.require_among("coords", name, named, "axis")

    def _axes(self, site: str, name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
        for one in (site, name):
            self._ranks[one] = max(self._ranks.get(one, 0), len(shape))
        given = self._dims.get(name, self._dims.get(site, ()))[: len(shape)]
        axes = (*given, *(f"{name}_dim_{i}" for i in range(len(given), len(shape))))
        if len({*axes, *DRAW_AXES}) < len(axes) + 2:
            raise usage_error(
                f"dims gives {name!r} the axes {given}.",
                "Give each its own name, without chain and draw.",
            )
        for axis, size in zip(given, shape):
            if self._sizes.setdefault(axis, size) != size:
                raise usage_error(
                    f"the axis {axis!r} has {self._sizes[axis]} entries, but {size} in {name!r}.",
                    "Give axes of different lengths different names.",
                )
        self._sizes |= dict(zip(axes, shape))
        return axes

    def _labels(self, axis: str, size: int) -> Any:
        if axis not in self._coords:
            return np.arange(size)
        labels = np.asarray(self._coords[axis])
        if labels.shape != (size,):
            raise usage_error(
                f"coords gives the axis {axis!r} labels of shape {labels.shape}, but it has "
                f"{size} entries.",
                "Give one label for each.",
            )
        return labels


def _thinned(array: Any, site: str, start: int, counts: np.ndarray) -> Any:
    """The points that count, along one new axis. Their old labels become coordinates on it."""
    import xarray

    axis, axes = f"{site.replace('/', '.')}_point", array.dims[start : start + counts.ndim]
    places = [xarray.DataArray(x, dims=axis) for x in np.nonzero(counts)]
    thinned = array.isel(dict(zip(axes, places))).rename({x: f"{axis}_{x}" for x in axes})
    if len(axes) == 1:
        old = f"{axis}_{axes[0]}"
        return thinned.assign_coords({axis: thinned[old].values}).drop_vars(old)
    return thinned.assign_coords({axis: np.flatnonzero(counts)})


def _clash(name: str) -> ModelError:
    return usage_error(
        f"for ArviZ, {name!r} would name both a site and another site or an axis.",
        "Rename one of them. A slash in a site's name becomes a dot.",
    )
