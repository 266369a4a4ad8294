"""Draws by site as xarray Datasets, with named axes and one variable for each array."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from probprim import ModelError
from probprim._util.errors import usage_error
from probprim._util.labels import LabelledAxis, Labels, Row, path_text

from ..runtime import arguments
from ..runtime.arrays import along
from .grouping import Groups

DRAW_AXES = ("chain", "draw")


def variables(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """Yields each array with its path as a name, in which slashes become dots.

    Neither a DataTree nor netCDF allows a slash in a name.
    """
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield (name + path_text(path)).replace("/", "."), leaf


def blanked(active: Any, array: np.ndarray) -> np.ndarray:
    """Returns the draws with NaN where their branch was not taken."""
    return np.where(along(active, array), array, np.float32("nan"))


class Datasets:
    """A maker of ArviZ's groups, which gives an axis the same name and labels in each of them.

    The user's `dims` and `coords` come first, and then the data's own `labels`. `plates` has the
    names that the model gives to axes, by site and axis.
    """

    def __init__(
        self,
        dims: Mapping[str, Sequence[str]] | None,
        coords: Mapping[str, Any] | None,
        labels: Labels = Labels(),
        sites: Collection[str] = (),
        plates: Mapping[tuple[str, int], str] | None = None,
    ):
        for what, given in (("dims", dims), ("coords", coords)):
            if not isinstance(given, Mapping | None):
                raise usage_error(f"{what} is {given!r:.80}.", "Give a dict, by name.")
        self._dims = {name: arguments.names(axes) for name, axes in (dims or {}).items()}
        self._coords, self._plates = dict(coords or {}), plates or {}
        self._sites = {*sites, *DRAW_AXES}
        self._own = {(one.path.replace("/", "."), one.axis): one for one in labels.axes}
        self._taken = {*self._sites, *(x for axes in self._dims.values() for x in axes)}
        self._rows: dict[str, Row] = {}  # By axis, the data's own labels.
        self._seen: dict[str, tuple[str, ...]] = {}  # By array, the names of its axes.
        self._sizes: dict[str, int] = {}  # By axis.
        self._ranks: dict[str, int] = {}  # By site or array, its largest number of axes.

    def dataset(
        self,
        values: Mapping[str, Any],
        leading: tuple[str, ...],
        active: Mapping[str, Any] | None = None,
        counts: Mapping[str, Any] | None = None,
        is_terms: bool = False,
    ) -> Any:
        """Returns one group as a Dataset, from values by site whose first axes are named `leading`.

        A draw that is not `active` becomes NaN. If `counts` has flags by site, the values hold only
        the flagged points. With `is_terms` they are terms of a log density, and take the leading
        axes of their site, which an earlier group has shown.
        """
        import xarray  # It comes with ArviZ.

        arrays: dict[str, Any] = {}
        for site, tree in values.items():
            for name, leaf in variables(site, tree):
                array = np.asarray(leaf)
                if active and not np.all(active[site]):
                    array = blanked(active[site], array)
                shape = array.shape[len(leading) :]
                flags = counts[site] if counts else np.ones((), bool)
                shape = shape if flags.all() else flags.shape + shape[1:]
                if is_terms and name in self._seen:
                    axes = leading + self._seen[name][: len(shape)]
                else:
                    seen = self._seen.setdefault(name, self._axes(site, name, shape))
                    # A predicted event time has one axis fewer than its observed interval.
                    axes = leading + seen[: len(shape)]
                sizes = array.shape[: len(leading)] + shape
                coords = {axis: self._labels(axis, n) for axis, n in zip(axes, sizes)}
                if not flags.all():
                    axes, coords = _thinned(axes, coords, site, len(leading), flags)
                if name in arrays:
                    raise _clash(name)
                arrays[name] = xarray.DataArray(array, coords, axes)
        for name in arrays.keys() & {axis for x in arrays.values() for axis in x.coords}:
            raise _clash(name)
        return xarray.Dataset(arrays, attrs={"inference_library": "probprim"})

    def with_groups(self, dataset: Any, site: str, terms: np.ndarray, groups: Groups) -> Any:
        """Returns the dataset with a site's terms by group, on an axis named after their column."""
        import xarray

        name, axis = site.replace("/", "."), groups.name
        is_taken = axis in dataset.coords and list(dataset[axis].values) != list(groups.labels)
        if not axis or "/" in axis or axis in self._sites or is_taken:
            axis = f"{name}_group"
        axes = (*DRAW_AXES, axis)
        coords = {x: self._labels(x, n) for x, n in zip(DRAW_AXES, terms.shape)}
        return dataset.assign({name: xarray.DataArray(terms, coords | {axis: groups.labels}, axes)})

    def require_all_used(self, sites: Sequence[str]) -> None:
        """Raises if `dims` or `coords` has an unknown name, or `dims` gives a site too many axes.

        `sites` are the model's, some of which may be in no group.
        """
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
        """Returns the names of an array's axes, and records their sizes and labels."""
        for one in (site, name):
            self._ranks[one] = max(self._ranks.get(one, 0), len(shape))
        given = self._dims.get(name, self._dims.get(site, ()))[: len(shape)]
        axes = given
        for i in range(len(shape)):
            own = self._own.get((name, i - len(shape)))
            if i >= len(given):
                plate = self._plate_of(site, i - len(shape), shape[i], axes)
                axes += (plate or self._column_of(own, axes) or f"{name}_dim_{i}",)
            if own is not None:
                self._rows.setdefault(axes[i], own.labels)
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

    def _plate_of(self, site: str, axis: int, size: int, earlier: tuple[str, ...]) -> str | None:
        """Returns the name of an axis's plate, unless that already names something else."""
        name = self._plates.get((site, axis), "").replace("/", ".")
        is_free = name not in {*self._sites, *earlier} and self._sizes.get(name, size) == size
        return name if name and is_free else None

    def _column_of(self, own: LabelledAxis | None, earlier: tuple[str, ...]) -> str | None:
        """Returns the name of the column that labels an axis, unless that name is taken."""
        if (
            own is None
            or own.column is None
            or "/" in own.column
            or own.column in {*self._taken, *earlier}
        ):
            return None
        return own.column if self._rows.get(own.column, own.labels) == own.labels else None

    def _labels(self, axis: str, size: int) -> Any:
        """Returns an axis's labels: the user's, or else the data's, or else 0, 1, 2 and so on."""
        if axis not in self._coords:
            if axis not in self._rows:
                return np.arange(size)
            row = self._rows[axis]
            return np.array([f"#{i}" if label is None else label for i, label in enumerate(row)])
        labels = np.asarray(self._coords[axis])
        if labels.shape != (size,):
            raise usage_error(
                f"coords gives the axis {axis!r} labels of shape {labels.shape}, but it has "
                f"{size} entries.",
                "Give one label for each.",
            )
        own = list(self._rows.get(axis, ()))
        if labels.tolist() != own and set(labels.tolist()) == set(own):
            raise usage_error(
                f"coords gives the axis {axis!r} its own labels in another order.",
                "Leave it out: the axis has its labels already.",
            )
        return labels


def _thinned(
    axes: tuple[str, ...], coords: dict[str, Any], site: str, start: int, counts: np.ndarray
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the axes and coordinates of the points that count, which lie along one new axis.

    Their old labels become coordinates on it.
    """
    new, old = f"{site.replace('/', '.')}_point", axes[start : start + counts.ndim]
    labels = {f"{new}_{x}": (new, coords[x][at]) for x, at in zip(old, np.nonzero(counts))}
    own = {new: labels.popitem()[1]} if len(old) == 1 else labels | {new: np.flatnonzero(counts)}
    others = {axis: x for axis, x in coords.items() if axis not in old}
    return (*axes[:start], new, *axes[start + counts.ndim :]), others | own


def _clash(name: str) -> ModelError:
    return usage_error(
        f"for ArviZ, {name!r} would name both a site and another site or an axis.",
        "Rename one of them. A slash in a site's name becomes a dot.",
    )
