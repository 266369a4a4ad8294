"""The device on which new work runs, what kind it is, and the settings that depend on that."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

_CONFIG: Any = jax.config
# NVIDIA's cards of these compute capabilities do float64 at half the rate of float32. The others,
# such as the T4, the L4 and all the GeForce cards, do it at 1/32 or 1/64 of that rate.
_QUICK_AT_DOUBLES = {"6.0", "7.0", "8.0", "9.0", "10.0"}
# The value of `num_lanes`. JAX's caches keep programs apart by it.
_num_lanes = jax.make_user_context(1)


def default_device() -> Any:
    """Returns the device that `jax.default_device` chose, by itself or by its platform's name."""
    chosen = _CONFIG.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platform() -> str:
    return default_device().platform


def is_nvidia() -> bool:
    """Returns whether the default device is NVIDIA's. JAX calls AMD's platform "gpu" too."""
    return "cuda" in default_device().client.platform_version.lower()


def is_quick_at_doubles() -> bool:
    return is_nvidia() and default_device().compute_capability in _QUICK_AT_DOUBLES


def num_lanes() -> int:
    """Returns at how many points the density that is being traced will be computed side by side."""
    return _num_lanes.value


def in_lanes(count: int | None) -> contextlib.AbstractContextManager:
    """Returns a context that sets `num_lanes`, except on a CPU, where no program depends on it."""
    return contextlib.nullcontext() if count is None or platform() == "cpu" else _num_lanes(count)


def is_elsewhere(tree: Any) -> bool:
    """Returns whether the user has put some array on a device other than the default."""
    placed = (
        x
        for x in jax.tree.leaves(tree)
        if type(x) is not np.ndarray and getattr(x, "committed", False)
    )
    return any(x.devices() != {default_device()} for x in placed)


def exact_products() -> contextlib.AbstractContextManager:
    """Returns a context in which matrix products have full precision.

    A GPU's default, TF32, is too coarse for an energy. A precision that the user has chosen is
    kept.
    """
    # A CPU has full precision anyway, and asking for it makes XLA emit a loop three times slower.
    wanted = None if platform() == "cpu" and len(backends()) == 1 else "highest"
    return jax.default_matmul_precision(_CONFIG.jax_default_matmul_precision or wanted)
