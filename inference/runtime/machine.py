"""What the computer offers: its backend, cores and threads."""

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
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from probprim._util import devices, meshes, nans
from probprim._util.tables import is_concrete
from probprim.native import dispatch

from . import gpus

# In bytes. XLA copies an array that is not aligned as its own buffers are on a CPU.
_ALIGNMENT = 64


def is_cpu() -> bool:
    return devices.platform() == "cpu"


def num_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns NumPy zeros, aligned so that JAX can take them over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def mesh_of_data(tree: Any) -> Mesh | None:
    """Returns the devices over which the user has sharded some array of the data, or None."""
    for leaf in jax.tree.leaves(tree):
        if is_concrete(leaf) and isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            return mesh_of(leaf.sharding.mesh.devices.flat)  # type: ignore[attr-defined]
    return None


def mesh_of(members: Iterable[jax.Device]) -> Mesh:
    return Mesh(np.array(list(members)), ("rows",))


def divide(mesh: Mesh | None, tree: Any) -> Any:
    """Asks for the leading axis of every leaf to be divided between the devices of the mesh."""
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec("rows")))


@contextlib.contextmanager
def settings(num_lanes: int | None = None) -> Iterator[None]:
    """Sets JAX up for an algorithm: no explicit mesh, exact products, and no test for NaN.

    `num_lanes` is the number of chains or particles whose densities it computes side by side.
    """
    gpus.notice_fallback()
    with (
        devices.exact_products(),
        devices.in_lanes(num_lanes),
        meshes.outside_explicit(),
        nans.unwatched_library(),
    ):
        yield


def on_all_cores(fun: Callable, arguments: list) -> list:
    """Returns `in_threads(fun, arguments)`, with BLAS held to one thread."""
    with one_blas_thread():
        return in_threads(fun, arguments)


def in_threads(fun: Callable, arguments: list) -> list:
    """Returns `fun` of each argument, computed in threads that have the caller's settings.

    An interrupt does not wait for the threads to end.
    """
    config: Any = jax.config
    has_x64, precision = config.jax_enable_x64, config.jax_default_matmul_precision
    device, compiler = config.jax_default_device, dispatch.chosen()
    num_lanes = devices.num_lanes()

    def run(argument: Any) -> Any:
        # Each thread has its own settings.
        with (
            jax.enable_x64(has_x64),
            jax.default_matmul_precision(precision),
            jax.default_device(device),
            dispatch.compiler(compiler),
            devices.in_lanes(num_lanes),
        ):
            return fun(argument)

    try:
        return list(_threads(os.getpid(), threading.get_ident(), num_cores()).map(run, arguments))
    except BaseException:  # A running program cannot be stopped, so its threads are abandoned.
        _threads.cache_clear()
        raise


@functools.lru_cache(maxsize=8)
def _threads(process: int, caller: int, count: int) -> ThreadPoolExecutor:
    """Returns the pool of one calling thread in one process.

    Pools are kept, since new threads cost a small fit a tenth of its time.
    """
    return ThreadPoolExecutor(count)


def one_blas_thread() -> contextlib.AbstractContextManager:
    """Returns a context that holds BLAS to one thread, if programs run on the CPU.

    After each call BLAS's own threads would spin, on cores that those programs need.
    """
    return _blas().limit(limits=1) if is_cpu() else contextlib.nullcontext()


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
