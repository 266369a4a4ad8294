"""What the computer offers: its backend, cores, memory and threads."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jax import lax
from jax.extend.backend import backends
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from probprim._util import meshes
from probprim._util.errors import usage_error
from probprim._util.tables import is_concrete

_ALIGNMENT = 64


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def num_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A NumPy array that is aligned so that JAX can take it over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def require_memory(num_bytes: float, what: str, remedy: str) -> None:
    """Refuses a result that would not fit on the device that is to hold it."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if not memory and hasattr(os, "sysconf"):  # Windows does not say how much it has.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if memory and num_bytes > 0.8 * memory:
        raise usage_error(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, "
            f"but there are {memory / 1e9:,.1f} GB of memory.",
            remedy,
        )


def is_elsewhere(tree: Any) -> bool:
    """Whether the user has put some array on another device than the first, or on several."""
    placed = (
        x
        for x in jax.tree.leaves(tree)
        if type(x) is not np.ndarray and getattr(x, "committed", False)
    )
    return any(x.devices() != {jax.local_devices()[0]} for x in placed)


def mesh_of_data(tree: Any) -> Mesh | None:
    """The devices over which the user has sharded some array of the data, if any."""
    for leaf in jax.tree.leaves(tree):
        if is_concrete(leaf) and isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            return mesh_of(leaf.sharding.mesh.devices.flat)  # type: ignore[attr-defined]
    return None


def mesh_of(devices: Iterable[jax.Device]) -> Mesh:
    return Mesh(np.array(list(devices)), ("rows",))


def divide(mesh: Mesh | None, tree: Any) -> Any:
    """Asks for the leading axis of every leaf to be divided between the devices of the mesh."""
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec("rows")))


@contextlib.contextmanager
def settings() -> Iterator[None]:
    """JAX's settings for an algorithm: no explicit mesh, and matrix products that are not rounded.

    A GPU's default ones are so coarse that they spoil an energy.
    """
    # A CPU has full precision anyway, and asking for it makes XLA emit a loop three times slower.
    wanted = None if is_cpu() and len(backends()) == 1 else "highest"
    config: Any = jax.config
    precision = config.jax_default_matmul_precision or wanted
    with jax.default_matmul_precision(precision), meshes.outside_explicit():
        yield


def on_all_cores(fun: Callable, arguments: list) -> list:
    """`fun` of each argument, each in a thread. An interrupt does not wait for them to end."""
    # The cores are taken, and BLAS's own threads would spin on them after each call.
    with blas().limit(limits=1):
        return in_threads(fun, arguments)


def in_threads(fun: Callable, arguments: list) -> list:
    config: Any = jax.config
    has_x64, precision = config.jax_enable_x64, config.jax_default_matmul_precision

    def run(argument: Any) -> Any:
        # Each thread has its own JAX settings.
        with jax.enable_x64(has_x64), jax.default_matmul_precision(precision):
            return fun(argument)

    try:
        return list(_threads(os.getpid(), threading.get_ident(), num_cores()).map(run, arguments))
    except BaseException:  # A running program cannot be stopped, so its threads are abandoned.
        _threads.cache_clear()
        raise


@functools.lru_cache(maxsize=8)
def _threads(process: int, caller: int, count: int) -> ThreadPoolExecutor:
    """Each caller keeps its own, since new threads cost a small fit a tenth of its time."""
    return ThreadPoolExecutor(count)


@functools.cache
def blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
