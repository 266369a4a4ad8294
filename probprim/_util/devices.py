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
# JAX's caches keep programs apart by its value.
_num_lanes = jax.make_user_context(1)


def default_device() -> Any:
    """That of `jax.default_device`, which may also be given a platform's name."""
    chosen = _CONFIG.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platform() -> str:
    return default_device().platform


def is_nvidia() -> bool:
    """JAX calls AMD's platform "gpu" too."""
    return "cuda" in default_device().client.platform_version.lower()


def is_quick_at_doubles() -> bool:
    return is_nvidia() and default_device().compute_capability in _QUICK_AT_DOUBLES


def num_lanes() -> int:
    """Returns at how many points the density that is being traced will be computed side by side."""
    return _num_lanes.value


def in_lanes(count: int | None) -> contextlib.AbstractContextManager:
    """Sets `num_lanes`. No program for a CPU depends on it, so there it stays 1."""
    return contextlib.nullcontext() if count is None or platform() == "cpu" else _num_lanes(count)


def is_elsewhere(tree: Any) -> bool:
    """Whether the user has put some array on another device than the default, or on several."""
    placed = (
        x
        for x in jax.tree.leaves(tree)
        if type(x) is not np.ndarray and getattr(x, "committed", False)
    )
    return any(x.devices() != {default_device()} for x in placed)


def exact_products() -> contextlib.AbstractContextManager:
    """Unless the user has chosen otherwise. A GPU's default, TF32, is too coarse for an energy."""
    # A CPU has full precision anyway, and asking for it makes XLA emit a loop three times slower.
    wanted = None if platform() == "cpu" and len(backends()) == 1 else "highest"
    return jax.default_matmul_precision(_CONFIG.jax_default_matmul_precision or wanted)
