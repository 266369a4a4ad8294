"""Traces the methods of the user's own distributions, so that a program keeps its meaning.

A site holds its distribution as a Python object, whose `log_prob` runs only when a density is
traced. For a target or a frozen model that may be much later, after a global has changed. So the
distribution is replaced by a copy that replays traces of `log_prob` and `sample`, taken now.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from numpyro import distributions as dist

from .._util.fingerprint import Closure, closure
from ..data.masked import unmasked
from ..distributions import parts, samplers, scoring, stable, supports
from ..distributions.parts import Part
from ..jaxpr import layout
from ..jaxpr.layout import PyTree
from .site import Site
from .staging import Program, restage
from .structure import may_run_users_code
from .walker import remake


def sealed(program: Program) -> Program:
    """Returns the same program, whose densities and draws run none of the user's Python code."""
    specs = program.sites.specs
    names = [name for name in specs if any(_is_unsealed(spec.fields) for spec in specs[name])]

    def make(site: Site, _: None) -> PyTree:
        values = parts.value_types(site.dist) if site.obs is None else unmasked(site.obs)
        return site.emit(dist=parts.map_parts(_sealed_part, site.dist, values))

    names = [name for name in names if program.sites[name].spec.kind == "sample"]
    return restage(lambda: remake(program, dict.fromkeys(names), make)) if names else program


def _is_unsealed(fields: layout.Layout) -> bool:
    """Returns whether a layout holds a class that may run the user's code, and no trace of it."""
    classes = set(fields.classes())
    return _Trace not in classes and any(map(may_run_users_code, classes))


def _sealed_part(part: Part, value: PyTree) -> Part:
    """Returns one distribution of a site, made to replay traces if it may run the user's code.

    `value` gives the shape and type of what the distribution will score.
    """
    if not _is_unsealed(layout.flatten(part)[1]):
        return part
    if isinstance(part, parts.Repeated):
        return dataclasses.replace(part, base=_sealed_part(part.base, parts.value_type(part.base)))
    if not isinstance(part, dist.Distribution):
        density = _Trace.of(lambda own, x: own.log_prob(x), part, parts.value_type(part))
        return _SealedOwn(part, density, _Trace.of(samplers.sample, part, _key_type()))
    if isinstance(part, parts.WRAPPERS):  # Scoring looks inside it, for its mask.
        plain = _copy_as(
            type(part), vars(part) | {"base_dist": _sealed_part(part.base_dist, value)}
        )
        density = None
    else:
        dtype = value.dtype if supports.is_discrete(part) else parts.value_type(part).dtype
        example = jax.ShapeDtypeStruct(value.shape, dtype)
        plain = part
        density = _Trace.of(lambda d, x: stable.log_prob(d, x, scoring.score), part, example)
    traces = density, _Trace.of(samplers.sample, plain, _key_type())
    return _copy_as(_sealed_class(plain.__class__), vars(plain) | {"_traces": traces})


def _key_type() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0))


def _copy_as(cls: type, attributes: dict[str, Any]) -> Any:
    """Returns an instance of `cls` with these attributes, without calling its constructor."""
    copy: Any = object.__new__(cls)
    vars(copy).update(attributes)
    return copy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Trace:
    """What a method did when traced, as a function of its object's arrays and an argument."""

    fun: Closure
    types: tuple = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, method: Callable, part: Part, example: PyTree) -> "_Trace | None":
        """Traces `method(part, example)`, or returns None if the distribution lacks that method."""
        arrays, form = layout.flatten(part)
        try:
            fun = closure(lambda arrays, x: method(form.build(arrays), x), arrays, example)
        except (NotImplementedError, ImportError):  # It fails again where it is used.
            return None
        return cls(fun, _types_of((arrays, example)))


def _replay(trace: _Trace | None, method: Callable, part: Part, argument: PyTree) -> Any:
    """Returns `method(part, argument)`, from the trace if its inputs had these types."""
    inputs = layout.flatten(part)[0], argument
    is_traced = trace is not None and trace.types == _types_of(inputs)
    return trace.fun(*inputs) if trace and is_traced else method(part, argument)


def _types_of(tree: PyTree) -> tuple:
    leaves, structure = jax.tree.flatten(tree)
    types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
    return structure, *((x.shape, x.dtype) for x in types)


@functools.cache
def _sealed_class(cls: type) -> type:
    """Returns a subclass of a NumPyro distribution that replays its density and its draws."""

    def plain(self: Any) -> dist.Distribution:
        return _copy_as(cls, {name: x for name, x in vars(self).items() if name != "_traces"})

    def log_prob(self: Any, value: jax.Array) -> jax.Array:
        live = functools.partial(stable.log_prob, score=scoring.score)
        return _replay(self._traces[0], live, plain(self), value)

    def sample(self: Any, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if sample_shape:
            return samplers.sample(plain(self).expand_by(sample_shape), key)
        return _replay(self._traces[1], samplers.sample, plain(self), key)

    members = {"log_prob": log_prob, "sample": sample, "_traces": (None, None)}
    return type(cls)(cls.__name__, (cls,), members | {"__module__": cls.__module__})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SealedOwn:
    """A stand-in for a distribution that is not NumPyro's, which replays its density and draws."""

    _own: Part
    _density: _Trace | None
    _draw: _Trace | None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class that `isinstance` sees, so that a handler still knows its own distribution."""
        return type(self._own)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def log_prob(self, value: PyTree) -> jax.Array:
        return _replay(self._density, lambda own, x: own.log_prob(x), self._own, value)

    def sample(self, key: jax.Array) -> PyTree:
        return _replay(self._draw, samplers.sample, self._own, key)
