"""`Exported`: a fit's methods as exported JAX programs, which is what a pickle of a fit holds.

A fit's model is a jaxpr, and a guide of the user's may be a lambda. Neither can be pickled. An
exported program needs none of the user's code, and keeps the meaning that the model had in the fit.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from probprim._util.errors import ModelError, listed, usage_error
from probprim._util.labels import Labels

from .fitted import Detached, Draws, Fitted, detached, latents_of

_LOAD_IT = "Save the fit with .save(path), and give it its model with inference.load(path, like=)."


@dataclass(frozen=True)
class _Program:
    """A serialised function of a list of arrays, with the tree structure of its result."""

    serialised: bytes = field(repr=False)
    structure: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.structure.unflatten(_runnable(self.serialised)(jax.tree.leaves(arguments)))


@dataclass(frozen=True)
class _Refusal:
    """A stand-in for a method that could not be exported. A call raises the reason."""

    message: str

    def __call__(self, *_: Any) -> NoReturn:
        raise ModelError(self.message)


@functools.lru_cache(maxsize=16)
def _runnable(serialised: bytes) -> Callable:
    """Returns a serialised program as a function of a list of arrays."""
    call = jax.export.deserialize(bytearray(serialised)).call
    # JAX cannot vectorise an exported program, so under `vmap` it runs once for each lane.
    return jax.jit(jax.custom_batching.sequential_vmap(call))


def _export(name: str, method: Callable, *types: Any) -> _Program | _Refusal:
    """Returns the method as a program for arguments of these types."""
    leaves, arguments = jax.tree.flatten(types)
    structures = []

    def on_arrays(arrays: list) -> list:
        results, structure = jax.tree.flatten(method(*jax.tree.unflatten(arguments, arrays)))
        structures.append(structure)
        return results

    try:
        serialised = jax.export.export(jax.jit(on_arrays))(leaves).serialize()
    except ModelError as error:  # The fit itself refuses this method.
        return _Refusal(str(error))
    except (NotImplementedError, ValueError) as error:  # The model calls back to Python.
        problem = f"a pickle of this fit has no {name}, since JAX cannot export it: {error!s:.200}"
        return _Refusal(f"{problem}\n{_LOAD_IT}")
    return _Program(bytes(serialised), structures[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exported:
    """An approximation whose model survives only inside programs.

    Attributes:
        arrays: The leaves of the approximation and its model, which each program takes.
        saved: What a file holds of the fit.
        programs: Those for `sample`, `log_weights` and `log_prob`.
        latents: The name, tree structure and array types of each value that `log_prob` takes.
    """

    arrays: list[Any]
    saved: Detached
    programs: tuple[Callable, Callable, Callable] = field(metadata={"static": True})
    latents: tuple[tuple[str, Any, tuple], ...] = field(metadata={"static": True})
    labels: Labels = field(metadata={"static": True})

    @property
    def params(self) -> Any:
        return self.saved.params

    @property
    def model_params(self) -> Any:
        return self.saved.model_params

    @property
    def names(self) -> tuple[str, ...]:
        return self.saved.names

    @property
    def is_custom(self) -> bool:
        return self.saved.is_custom

    def sample(self, key: jax.Array, count: int) -> Draws:
        return self.programs[0](self.arrays, *_key_and_count(key, count))

    def log_weights(self, key: jax.Array, count: int) -> jax.Array:
        return self.programs[1](self.arrays, *_key_and_count(key, count))

    def log_prob(self, values: Mapping[str, Any]) -> jax.Array:
        program = self.programs[2]
        if isinstance(program, _Refusal):
            program()
        unknown = values.keys() - set(self.names)
        if unknown:
            raise usage_error(
                f"log_prob was given {listed(sorted(unknown))}, which the model lacks.",
                f"Its sites are {listed(self.names)}.",
            )
        return program(self.arrays, [_value_of(values, *latent) for latent in self.latents])

    def transport(self, z: jax.Array) -> NoReturn:
        raise usage_error("a fit from a pickle has no transport, which needs the model.", _LOAD_IT)


def _key_and_count(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the words of a default key, and an array whose length gives a program the count."""
    if key.dtype != jax.random.key(0).dtype:
        key = jax.random.key(jax.random.bits(key, dtype="uint32"))
    return jax.random.key_data(key), jnp.zeros(count, bool)


def _value_of(values: Mapping[str, Any], name: str, structure: Any, types: tuple) -> list:
    """Returns the arrays of one latent's value, in the types that the program takes."""
    if name not in values:
        raise usage_error(f"log_prob was given no value for {name!r}.", "Give one for each latent.")
    parts = structure.flatten_up_to(values[name])
    arrays = [jnp.asarray(x, dtype) for x, (_, dtype) in zip(parts, types)]
    for array, (shape, _) in zip(arrays, types):
        if array.shape != shape:
            raise usage_error(
                f"the value of {name!r} has shape {array.shape}, but the site has shape {shape}.",
                "Give one draw. For several, use jax.vmap.",
            )
    return arrays


def exported(fitted: Fitted, model: Any, num_batch_axes: int) -> Exported:
    """Exports the methods of a fit, or those of one fit among several that `vmap` made."""
    arrays, structure = jax.tree.flatten(fitted)
    types = [jax.ShapeDtypeStruct(np.shape(x)[num_batch_axes:], jnp.result_type(x)) for x in arrays]
    key = jax.random.key(0)
    words = jax.eval_shape(jax.random.key_data, key)
    slots = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count"), bool)

    def drawing(name: str) -> _Program | _Refusal:
        def method(arrays: list, words: jax.Array, slots: jax.Array) -> Any:
            draw = getattr(jax.tree.unflatten(structure, arrays), name)
            return draw(jax.random.wrap_key_data(words), slots.shape[0])

        return _export(name, method, types, words, slots)

    def one_value(arrays: list, model: Callable) -> dict[str, Any]:
        drawn = jax.tree.unflatten(structure, arrays).sample(key, 1).samples
        return jax.tree.map(lambda x: x[0], latents_of(model, drawn))

    def log_prob(arrays: list, values: dict[str, Any]) -> jax.Array:
        return jax.tree.unflatten(structure, arrays).log_prob(values)

    first = jax.tree.map(lambda x: x[(0,) * num_batch_axes], model) if num_batch_axes else model
    values = jax.eval_shape(one_value, types, first)
    latents = tuple(
        (name, jax.tree.structure(x), tuple((y.shape, y.dtype) for y in jax.tree.leaves(x)))
        for name, x in sorted(values.items())
    )
    density = _export("log_prob", log_prob, types, values)
    programs = (drawing("sample"), drawing("log_weights"), density)
    saved = detached(fitted, model, not num_batch_axes)
    return Exported(arrays, saved, programs, latents, model.labels)
