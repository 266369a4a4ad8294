"""The device on which new work runs, and the precision of its matrix products."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

_CONFIG: Any = jax.config


def default_device() -> Any:
    """That of `jax.default_device`, which may also be given a platform's name."""
    chosen = _CONFIG.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def platform() -> str:
    return default_device().platform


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
