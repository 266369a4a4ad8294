"""`intervene`: the do-operator."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat
from .._util.digests import UNKNOWN, digest
from .._util.labels import Labels
from ..core.inventory import Entry
from ..core.staging import Model, require_model
from ..core.walker import remake
from ..data import notes
from ..data.masked import is_masked
from ..distributions.shapes import broadcasts_to
from ..jaxpr.layout import PyTree
from .given_values import stage_matched


def intervene(model: Model, values: Mapping[str, PyTree]) -> Model:
    """Returns the model in which the named sites are constants, and no part of the density.

    A value may broadcast to its site, so 0 turns off all of a site's effects. The sites are
    recorded as deterministic values, so a posterior that holds them can be passed to `predict` as
    it is. That draws the latents below them afresh, unless the fit had given them the same values.

    >>> forced = pp.intervene(lambda: pp.sample("x", dist.Normal()), {"x": 2.0})
    >>> float(pp.log_density(forced)({}))
    0.0
    """
    require_model(model)

    def intervened(*args: Any, **kwargs: Any) -> PyTree:
        program, given = stage_matched(model, args, kwargs, values, whole=False)
        program.sites.check_names(values, "intervene", ("latent", "observed", "deterministic"))
        constants = {name: _broadcast(program.sites[name], value) for name, value in given.items()}
        if not notes.current().kept.isdisjoint(constants):
            notes.tag("intervened")
        output = remake(program, constants, lambda site, x: site.emit(kind="deterministic", obs=x))
        notes.report(notes.Facts(Labels(interventions=_record(values))))
        return output

    return intervened


def _broadcast(entry: Entry, value: PyTree) -> PyTree:
    """Returns the value in the site's shapes. One number may stand for all the arrays of a tree."""
    tree = entry.spec.tree
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        value = tree.unflatten([value] * tree.num_leaves)
    arrays = [
        x
        if is_masked(x) or x.shape == shape or not broadcasts_to(x.shape, shape)
        else jnp.broadcast_to(x, shape)
        for x, shape in zip(entry.arrays(value), entry.shapes)
    ]
    return entry.conform(tree.unflatten(arrays))


def _record(values: Mapping[str, PyTree]) -> tuple[tuple[str, str], ...]:
    """Returns each site's name with a digest of its value, for a fit to keep with its draws."""
    return tuple(sorted((str(name), _digest_of(value)) for name, value in values.items()))


def _digest_of(value: PyTree) -> str:
    """Returns a digest of a value as the user gave it, so that it is the same for any new data."""
    leaves = jax.tree.leaves(value)
    if not all(map(compat.is_readable, leaves)):
        return UNKNOWN
    arrays = [np.ravel(np.asarray(leaf)) for leaf in leaves]
    is_constant = all((x == arrays[0][:1]).all() for x in arrays if x.size and arrays[0].size)
    if is_constant:  # However many times one number is repeated, it is the same intervention.
        arrays = [x[:1] for x in arrays[:1]]
    index: Any = getattr(value, "index", None)
    if not is_constant and hasattr(index, "dtype") and index.dtype.kind != "i":
        arrays.append(np.asarray(index))
    return digest([x if x.dtype.kind in "biuf" else _as_bytes(x) for x in arrays])


def _as_bytes(labels: np.ndarray) -> np.ndarray:
    return np.frombuffer(repr(labels.tolist()).encode(), np.uint8)
