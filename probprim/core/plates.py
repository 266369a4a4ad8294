"""`plate`: a `vmap` that stays one equation, so that its rows can be chosen later."""

import dataclasses
from collections.abc import Callable

import jax
from jax.extend import core

from .._util import compat
from .._util.compat import Equation
from .._util.errors import usage_error
from ..data.boundary import as_arrays
from ..jaxpr.layout import PyTree
from .primitives import site_effect, vmapped_p


@dataclasses.dataclass(frozen=True)
class PlateAxis:
    """The `axis_name` that marks a `vmap` as a plate."""

    name: str


def plate_name(eqn: Equation) -> str | None:
    """Returns the name of the plate that an equation is, or None if it is no plate."""
    axis = eqn.params["axis_name"] if eqn.primitive is vmapped_p else None
    return axis.name if isinstance(axis, PlateAxis) else None


def plate(name: str, fun: Callable) -> Callable:
    """Returns `jax.vmap(fun)` with a name for the axis, by which an algorithm can draw minibatches.

    Pass the rows of data as arguments, and let `fun` close over all that they share.

    >>> def model(y):
    ...     mean = pp.sample("mean", dist.Normal())
    ...     pp.plate("rows", lambda one: pp.sample("y", dist.Normal(mean), obs=one))(y)
    >>> pp.graph(model)([1.0, 2.0, 3.0]).plates
    {'rows': 3}
    """
    if not isinstance(name, str) or not name or not callable(fun):
        raise usage_error(
            f"plate was given {name!r:.80} and {fun!r:.80}.", 'Write pp.plate("name", fun)(*rows).'
        )

    def mapped(*rows: PyTree) -> PyTree:
        rows = as_arrays(rows, f"the rows of plate {name!r}")
        sizes = {jax.numpy.shape(leaf)[:1] for leaf in jax.tree.leaves(rows)}
        if len(sizes) != 1 or sizes == {()}:
            raise usage_error(
                f"the arguments of plate {name!r} must be arrays of one length, but their leading "
                f"axes are {sorted(sizes)}.",
                "Let the function close over what the rows share.",
            )
        return bind_plate(name, fun, rows, sizes.pop()[0])

    return mapped


def bind_plate(name: str, fun: Callable, rows: tuple, size: int) -> PyTree:
    """Maps `fun` over `size` rows, as one named equation if it makes sites, or else by `vmap`."""
    arrays, tree = jax.tree.flatten(rows)
    one_row = [core.mapped_aval(size, 0, jax.typeof(x)) for x in arrays]
    trace = jax.make_jaxpr(lambda *xs: fun(*jax.tree.unflatten(tree, xs)), return_shape=True)
    closed, types = trace(*one_row)
    jaxpr, consts = compat.open_jaxpr(closed)

    def row(shared: list, own: list) -> list:
        return jax.core.eval_jaxpr(jaxpr, shared, *own)

    if site_effect not in jaxpr.effects:
        outs = jax.vmap(row, (None, 0), axis_size=size)(list(consts), arrays)
    else:
        outs = vmapped_p.bind(
            *consts,
            *arrays,
            body=jax.make_jaxpr(jax.jit(row))(list(consts), one_row),
            size=size,
            axis_name=PlateAxis(name),
            in_axes=(None,) * len(consts) + (0,) * len(arrays),
            out_axes=(0,) * len(jaxpr.outvars),
        )
    return jax.tree.unflatten(jax.tree.structure(types), outs)
