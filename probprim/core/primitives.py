"""The JAX primitives behind sites, and how they behave under JAX's own transformations.

`vmap` stays symbolic: batching a site, or a loop or branch that holds one, wraps the unbatched
equation in `vmapped_p`. The walker opens that with a key and a value for each lane.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from .._util import callbacks, compat, stack
from .._util.compat import Jaxpr
from .._util.errors import ModelError
from ..jaxpr.calls import batched_outputs
from ..jaxpr.layout import Layout, PyTree, TreeDef


@dataclass(frozen=True, repr=False)
class SiteSpec:
    """All that is static about a site, which its equation holds as a parameter.

    Attributes:
        is_partial: Whether it is a latent of which only some draws stand for missing values.
        fields: How the equation's operands make up the distribution, the observation and the
            other arrays of a `Site`.
        tree: The structure of the site's value.
        leaves: The shape and type of each leaf of the value.
    """

    name: str
    kind: Literal["sample", "factor", "deterministic"]
    observed: bool
    is_partial: bool
    fields: Layout
    sample_shape: tuple[int, ...]
    tree: TreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    source: str = field(compare=False)

    @property
    def outline(self) -> PyTree:
        """The distribution, with each array replaced by its position among the site's fields."""
        return self.fields.build(itertools.count())[0]

    @property
    def observation(self) -> list[int]:
        """The positions of the observation's arrays among the site's fields."""
        return jax.tree.leaves(self.fields.build(itertools.count())[1])

    def error(self, predicate: str, remedy: str) -> ModelError:
        """Returns an error at the site's line, which reads "site 'x' " and then `predicate`."""
        return ModelError(f"site {self.name!r} {predicate}", self.source, remedy)

    def __repr__(self) -> str:
        return repr(self.name) + (" (observed)" if self.observed else "")


class SiteEffect(core.Effect):
    """The effect that saves a site from removal as dead code, and marks what holds a site."""

    def __repr__(self) -> str:
        return "Site"


site_effect = SiteEffect()
compat.allow_effect(SiteEffect)
callbacks.call_once_for_each_lane()

SITE_PRIMITIVES = {kind: core.Primitive(kind) for kind in ("sample", "factor", "deterministic")}
vmapped_p = core.Primitive("vmapped")

# The name of the frame at which a search for `lax.map` stops.
STAGING_FRAME = "<staging>"
_bound: contextvars.ContextVar[dict[str, SiteSpec] | None] = contextvars.ContextVar(
    "bound", default=None
)


@contextlib.contextmanager
def recording_sites() -> Iterator[dict[str, SiteSpec]]:
    """Yields a dict of the sites that are made, so that staging can tell if JAX drops one."""
    bound: dict[str, SiteSpec] = {}
    token = _bound.set(bound)
    try:
        yield bound
    finally:
        _bound.reset(token)


def bind_site(spec: SiteSpec, operands: Sequence[Any]) -> list[Any]:
    """Adds a site's equation to the jaxpr that is being traced, and returns its value's leaves."""
    if stack.is_under_batched_map(STAGING_FRAME):
        raise spec.error(
            "is inside lax.map with a batch_size, which splits its axis.",
            "Use jax.vmap, or lax.map without batch_size.",
        )
    if (bound := _bound.get()) is not None:
        bound[spec.name] = spec
    return SITE_PRIMITIVES[spec.kind].bind(*operands, site=spec)


def sites_in(params: dict[str, Any]) -> Iterator[SiteSpec]:
    """Yields the sites in the equation that has these parameters, for an error to name one."""
    if isinstance(params.get("site"), SiteSpec):
        yield params["site"]
    for jaxpr in core.jaxprs_in_params(params):
        yield from (x for eqn in jaxpr.eqns for x in sites_in(eqn.params))


def refuse_bare_call(*_: Any, **params: Any) -> NoReturn:
    raise next(sites_in(params)).error(
        "was reached outside any probprim transformation.",
        "A model is not called directly. To run it, use pp.trace(model)(key, *args).",
    )


def refuse_derivative(*_: Any, **params: Any) -> NoReturn:
    raise next(sites_in(params)).error(
        "is inside a function that is differentiated.",
        "Make the site outside grad or jvp and pass its value in, or differentiate "
        "pp.log_density(model).",
    )


def _defer_vmap(
    primitive: core.Primitive,
    axis: Any,
    operands: Sequence[Any],
    in_axes: Sequence[int | None],
    is_batched: Sequence[bool] | None = None,
    /,  # The parameters of an inner `vmapped_p` have some of these names.
    **params: Any,
) -> tuple[list[Any], list[int | None]]:
    """Batches an equation by binding `vmapped_p` around it, and returns the outputs and their axes.

    `is_batched` says which outputs vary between lanes. By default all do, as a site's do.
    """
    lanes = [core.mapped_aval(axis.size, dim, jax.typeof(x)) for x, dim in zip(operands, in_axes)]
    body = jax.make_jaxpr(lambda *xs: primitive.bind(*xs, **params))(*lanes)
    out_axes = [0 if b else None for b in is_batched or [True] * len(body.out_avals)]
    outs = vmapped_p.bind(
        *operands,
        body=body,
        size=axis.size,
        axis_name=axis.name,
        in_axes=tuple(in_axes),
        out_axes=tuple(out_axes),
    )
    return outs, out_axes


def _batch_vmapped(axis: Any, operands: Sequence, dims: Sequence, **params: Any) -> tuple:
    """Batches a `vmapped_p` equation by wrapping it in another.

    The batching rule of the equation inside says which outputs vary along the new axis.
    """
    outer = (core.mapped_aval(axis.size, dim, jax.typeof(x)) for x, dim in zip(operands, dims))
    lanes = [core.mapped_aval(params["size"], *pair) for pair in zip(params["in_axes"], outer)]
    (inner,) = params["body"].eqns
    stacked = [
        aval if dim is None else core.unmapped_aval(axis.size, 0, aval)
        for aval, dim in zip(lanes, dims)
    ]
    rule = batching.fancy_primitive_batchers[inner.primitive]
    lane_dims = [None if dim is None else 0 for dim in dims]
    batched = batched_outputs(rule, axis, stacked, lane_dims, inner.params)
    return _defer_vmap(vmapped_p, axis, operands, dims, batched, **params)


def _defer_when_holding_sites(primitive: core.Primitive) -> None:
    """Makes `vmap` wrap a loop or branch that holds sites, and leave any other to JAX's own rule.

    With sites, JAX's rule would put a scan's axis before the vmap's, and run both branches of a
    cond.
    """
    original = batching.fancy_primitive_batchers[primitive]

    def rule(axis: Any, operands: Sequence, dims: Sequence, **params: Any) -> tuple:
        if not any(site_effect in jaxpr.effects for jaxpr in core.jaxprs_in_params(params)):
            return original(axis, operands, dims, **params)
        batched = batched_outputs(original, axis, map(jax.typeof, operands), dims, params)
        return _defer_vmap(primitive, axis, operands, dims, batched, **params)

    batching.fancy_primitive_batchers[primitive] = rule


def _site_outputs(*_: Any, site: SiteSpec) -> tuple:
    return [jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in site.leaves], {site_effect}


def _vmapped_outputs(*_: Any, body: Jaxpr, size: int, out_axes: tuple, **__: Any) -> tuple:
    avals = [core.unmapped_aval(size, dim, aval) for aval, dim in zip(body.out_avals, out_axes)]
    return avals, {site_effect}


def _define(primitive: core.Primitive, outputs: Callable, batch: Callable) -> None:
    """Registers a primitive that can be traced and batched, but not run or differentiated."""
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(outputs)
    primitive.def_impl(refuse_bare_call)
    mlir.register_lowering(primitive, refuse_bare_call)
    batching.fancy_primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = refuse_derivative
    # Differentiating a scan would otherwise hoist a site out of it, leaving one shared draw.
    partial_eval.custom_partial_eval_rules[primitive] = refuse_derivative


for _primitive in SITE_PRIMITIVES.values():
    _define(_primitive, _site_outputs, functools.partial(_defer_vmap, _primitive))
_define(vmapped_p, _vmapped_outputs, _batch_vmapped)
for _primitive in (core.primitives.scan_p, core.primitives.cond_p, core.primitives.while_p):
    _defer_when_holding_sites(_primitive)
