"""`minibatch`: a model on some rows of its plates, weighted to stand for all of them."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._util import stack
from .._util.compat import Equation
from .._util.errors import ModelError, listed, usage_error
from ..analysis.missing import stage_whole
from ..core import control_flow
from ..core.plates import plate_name
from ..core.site import Key, Named, Site
from ..core.staging import Model, Program, require_model
from ..core.walker import Walker
from ..data.arrays import as_array
from ..jaxpr.layout import PyTree
from ..rewrites.bounds import with_bounds


def minibatch(model: Model, rows: Mapping[str, Any]) -> Model:
    """Returns the model in which each named `plate` runs on these rows only.

    The sites inside count as many times over as makes up for the rest, so for uniformly drawn
    rows the log density is unbiased. What a plate returns may only go into a plate of that name.

    >>> def model(y):
    ...     pp.plate("rows", lambda one: pp.factor("f", one))(y)
    >>> float(pp.log_density(pp.minibatch(model, {"rows": [0, 3]}))({}, [1.0, 2.0, 3.0, 5.0]))
    12.0
    """
    require_model(model)

    def batched(*args: Any, **kwargs: Any) -> PyTree:
        program = with_bounds(stage_whole(model, args, kwargs))
        sizes = program.sites.plates()
        chosen = {name: _checked(name, indices, sizes) for name, indices in rows.items()}
        return _Batcher(program, chosen).run()[0]

    return batched


def _checked(name: str, indices: Any, sizes: dict[str, int]) -> jax.Array:
    """Returns a plate's chosen rows as an array, and refuses an unknown plate or bad indices."""
    if name not in sizes:
        raise usage_error(
            f"the model has no plate {name!r} with a site inside.",
            f"Its plates are: {listed(sizes) or 'none'}. Make one with pp.plate.",
        )
    indices = as_array(indices, f"the rows of plate {name!r}")
    is_sound = indices.ndim == 1 and indices.dtype.kind in "iu" and 0 < len(indices) < sizes[name]
    if is_sound and not isinstance(indices, jax.core.Tracer):
        is_sound = np.asarray(indices).min() >= 0 and np.asarray(indices).max() < sizes[name]
    if not is_sound:
        raise usage_error(
            f"plate {name!r} has {sizes[name]:,} rows, and was given {indices!r:.80}.",
            "Give a vector of fewer indices than that, counted from 0.",
        )
    return jnp.asarray(indices)


class _Batcher(Walker):
    """Runs plates on the chosen rows. Their outputs are then shorter than the jaxpr says."""

    def __init__(self, program: Program, rows: dict[str, jax.Array]):
        super().__init__(program, self._weigh)
        self._rows = rows
        # For each plate that the walk is inside, its number of rows over the number chosen.
        self._open: dict[str, float] = {}

    def _weigh(self, site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        """Makes a site again, scaled to stand for all the rows of the plates around it."""
        if not self._open:
            return site.emit(), None
        weight = float(np.prod(list(self._open.values())))
        return site.emit(scale=weight * (1.0 if site.scale is None else site.scale)), None

    def _require_whole(self, eqn: Equation, operands: list, exempt: Collection[int] = ()) -> None:
        """Refuses an operand that holds only a minibatch's rows, unless its position is exempt."""
        if _shortened(eqn, operands).difference(exempt):
            raise ModelError(
                f"the model computes with what plate {listed(self._rows)} returned, which in "
                "a minibatch has only some of the rows.",
                stack.equation_source(eqn),
                "Do that inside the plate's function.",
            )

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        self._require_whole(eqn, operands)
        return super().apply(eqn, operands, results)

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        self._require_whole(eqn, operands)
        return super().visit(eqn, operands, key, values, results)

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        if (name := plate_name(eqn)) not in self._rows:
            self._require_whole(eqn, operands)
            return super().enter(eqn, operands, key, values)
        rows, size, axes = self._rows[name], eqn.params["size"], eqn.params["in_axes"]
        self._require_whole(eqn, operands, [i for i, axis in enumerate(axes) if axis is not None])
        if name in self._open or (len(self._rows) > 1 and _shortened(eqn, operands)):
            raise ModelError(
                f"plate {name!r} is inside itself, or takes rows from one of several minibatches.",
                stack.equation_source(eqn),
                "Give nested plates their own names, and make one plate of those that share rows.",
            )
        chosen = [
            x if axis is None or len(x) < size else _take(jnp.asarray(x), rows)
            for x, axis in zip(operands, axes)
        ]
        self._open[name] = size / len(rows)
        walked = control_flow.walk_plate(self, eqn, chosen, None, {}, len(rows))
        del self._open[name]
        return walked


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `x[rows]`, or all NaN if any index is out of range. One test is faster than many."""
    is_within = (rows.astype(int).min() >= -len(x)) & (rows.astype(int).max() < len(x))
    return jnp.where(is_within, x.at[rows].get(mode="clip"), x.at[len(x)].get(mode="fill"))


def _shortened(eqn: Equation, operands: list) -> set[int]:
    """Returns the positions of the operands that hold only a minibatch's rows."""
    return {i for i, x in enumerate(operands) if jnp.shape(x) != eqn.invars[i].aval.shape}
