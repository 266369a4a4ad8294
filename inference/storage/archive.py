"""The container: an uncompressed ZIP of one JSON manifest and `.npy` arrays."""

import contextlib
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from probprim import ModelError
from probprim._util.errors import usage_error

from ..runtime import arguments
from . import trees
from .migration import migrated

# The name and version in a manifest. To raise the version, add a step to `migration.py`.
FORMAT, VERSION = "probprim", 3
_MANIFEST = "manifest.json"
# NumPy's format has no name for these, so their bits are stored as unsigned integers.
_EXTRA_TYPES = {
    np.dtype(x).name: np.dtype(x) for x in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)
}
_KINDS_OF_KEY = ("threefry2x32", "rbg", "unsafe_rbg")
# The largest int32, which bounds any count that a file may claim.
LARGEST_COUNT = 2**31 - 1


def write(path: Any, kind: str, fields: dict[str, Any]) -> None:
    """Saves a result of this `kind` in place of any old file. Each of `fields` is a pytree."""
    arrays: list[np.ndarray] = []

    def put(array: Any) -> dict:
        array, marks = _storable(array)
        arrays.append(array)
        return {"array": f"{len(arrays) - 1}.npy"} | marks

    content = {name: trees.encode(tree, put) for name, tree in fields.items()}
    manifest = json.dumps({"format": FORMAT, "version": VERSION, "kind": kind, "fields": content})
    with _replacing(arguments.path("path", path)) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for number, array in enumerate(arrays):
            is_large = array.nbytes > 2**30
            with archive.open(f"{number}.npy", "w", force_zip64=is_large) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)


def _storable(array: Any) -> tuple[np.ndarray, dict]:
    """Returns an array that NumPy can save, and the marks from which its true type is restored."""
    marks = {}
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array, marks = jax.random.key_data(array), {"key": str(jax.random.key_impl(array))}
    array = np.asarray(array, order="C")
    if array.dtype.name in _EXTRA_TYPES:
        array, marks = array.view(f"u{array.itemsize}"), {"dtype": array.dtype.name}
    if array.dtype.kind not in "biufc" or marks.get("key") not in (None, *_KINDS_OF_KEY):
        raise usage_error(
            f"an array of {marks.get('key', array.dtype)} cannot be saved.",
            "Convert it to one of JAX's usual types.",
        )
    return array, marks


def require_untraced(tree: Any, method: str) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise usage_error(
            f"{method}() was called inside jit or vmap.", "Return the result, then call it."
        )


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """Yields a new file, which takes the place of `path` only once it is whole and on the disk."""
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise usage_error(f"{path!r} is not an ordinary file.", "Save under another name.")
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


class _Refusal(ModelError):
    """A file that is sound, but not one that this release can read."""


@contextlib.contextmanager
def reading(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the kind and the fields of a saved result.

    Any failure to make sense of the fields, in the body of the `with` too, is reported as a damaged
    file.
    """
    with open(path, "rb") as file:
        try:
            yield _read(path, file)
        except _Refusal as error:
            raise ModelError(str(error)) from None
        except MemoryError:  # It is no sign of damage: at most the file's size was asked for.
            raise
        except Exception as error:
            raise usage_error(
                f"{path!r} is truncated or damaged: {error!r:.200}.",
                "Copy it again from where it was written, or use an earlier one.",
            ) from error


def _read(path: str, file: IO[bytes]) -> tuple[str, dict[str, Any]]:
    """Returns the kind of a file and its fields, migrated to the present format."""
    foreign = _Refusal(
        f"{path!r} is not a saved probprim run.", None, "Give a file that .save() wrote."
    )
    if not b"PK\3\4".startswith(file.read(4)):
        raise foreign
    with zipfile.ZipFile(file) as archive:
        unread = {member.filename: member for member in archive.infolist()}
        if _MANIFEST not in unread:
            raise foreign
        size = os.fstat(file.fileno()).st_size
        claimed = sum(max(x.file_size, x.compress_size) for x in unread.values())
        require(claimed <= size, f"it claims to hold {claimed:,} bytes in {size:,}")

        def take(name: str) -> bytes:
            member = unread.pop(name)  # Once only, so that a small file cannot fill the memory.
            require(member.compress_type == zipfile.ZIP_STORED, f"{name} is compressed")
            return archive.read(member)

        manifest = json.loads(take(_MANIFEST))
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise foreign
        if count(manifest["version"], 1) > VERSION:
            raise _Refusal(
                f"{path!r} is in version {manifest['version']} of the format, and this release "
                f"reads up to version {VERSION}.",
                None,
                "Install a newer probprim.",
            )

        def get(node: dict) -> Any:
            array = _parsed(take(node["array"]))
            if "key" in node:
                require(node["key"] in _KINDS_OF_KEY, "a key is of an unknown kind")
                return jax.random.wrap_key_data(jnp.asarray(array), impl=node["key"])
            return array.view(_EXTRA_TYPES[node["dtype"]]) if "dtype" in node else array

        fields = {name: trees.decode(node, get) for name, node in manifest["fields"].items()}
        return manifest["kind"], migrated(manifest["kind"], manifest["version"], fields)


def _parsed(content: bytes) -> np.ndarray:
    """Returns the array in the bytes of a `.npy` file, after checking its header against them.

    `np.load` would first allocate whatever the header claims.
    """
    stream = io.BytesIO(content)
    require(np.lib.format.read_magic(stream) == (1, 0), "an array has an unknown header")
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    require(dtype.kind in "biufc" and not is_fortran, "an array is not of plain numbers")
    size = math.prod(shape)
    is_true = min(shape, default=0) >= 0 and size * dtype.itemsize == len(content) - stream.tell()
    is_sane = size > 0 or math.prod(filter(None, shape)) <= LARGEST_COUNT
    require(is_true and is_sane, f"an array of {len(content):,} bytes claims the shape {shape}")
    array = np.frombuffer(content, dtype, size, stream.tell()).reshape(shape)
    return array.astype(dtype.newbyteorder("="), copy=False)


def require(is_sound: Any, problem: str) -> None:
    """Raises unless `is_sound`, with a `problem` that `reading` reports as damage to the file."""
    if not is_sound:
        raise ValueError(problem)


def count(value: Any, least: int = 0) -> int:
    """Returns a value from a file, which must be an int from `least` to `LARGEST_COUNT`."""
    require(type(value) is int and least <= value <= LARGEST_COUNT, f"a count is {value!r:.40}")
    return value


def texts(values: Any) -> tuple[str, ...]:
    """Returns a value from a file as a tuple. The value must be a list of strings."""
    require(isinstance(values, list) and all(type(x) is str for x in values), "a name is no text")
    return tuple(values)


def require_arrays(tree: Any, leading: tuple[int, ...], what: str) -> None:
    """Requires each leaf of `tree` to be an array whose shape starts with `leading`."""
    for leaf in jax.tree.leaves(tree):
        is_sound = isinstance(leaf, trees.ARRAYS) and leaf.shape[: len(leading)] == leading
        require(is_sound, f"the shapes of {what} do not start with {leading}")


def require_draws(samples: dict[str, Any], active: dict[str, Any], leading: tuple) -> None:
    """Requires each site to have flags in `active`, and samples with those flags' leading shape."""
    require_arrays(active, leading, "the flags")
    for name, tree in samples.items():
        require(active[name].dtype == bool, "active is not of flags")
        require_arrays(tree, active[name].shape, name)


def on_device(tree: Any) -> Any:
    """Returns the tree with JAX arrays, except where JAX's present precision would round one."""

    def moved(x: Any) -> Any:
        fits = isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
        return jax.device_put(x) if fits else x

    return jax.tree.map(moved, tree)
