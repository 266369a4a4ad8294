"""The options for XLA's compiler on NVIDIA's GPUs, and a notice if a GPU goes unused."""

import functools
import importlib.util
import os
import pkgutil
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from probprim._util import devices

FOR_NVIDIA = {
    # Atomic sums, as in a scatter whose places are not data, would make one key's draws differ.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # With that, XLA finds no way to compile a product by Triton, so all go to cuBLAS.
    "xla_gpu_enable_triton_gemm": False,
    # Outside a command buffer, the host waits to read the condition of each pass of a loop.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,  # XLA counts a whole loop as one.
    # A loop that holds one of these cannot go into a command buffer.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


def compiler_options() -> dict[str, Any]:
    """Returns those of `FOR_NVIDIA` that this XLA knows, and that `XLA_FLAGS` leaves unset."""
    if not devices.is_nvidia():
        return {}
    flags = os.environ.get("XLA_FLAGS", "")
    if os.path.isfile(flags):  # XLA also takes the name of a file of flags.
        flags = Path(flags).read_text()
    given = re.findall(r"--(?:no)?(xla_\w+)", flags)
    return {name: x for name, x in FOR_NVIDIA.items() if name not in given and _is_known(name, x)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA lists its options nowhere, so a program that does nothing is compiled with this one."""
    try:
        with jax.core.eval_context():
            jax.jit(lambda x: x).lower(np.float32(0)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def notice_fallback() -> None:
    """Warns, once, if JAX has a plugin for a GPU and runs on the CPU without having been asked."""
    config: Any = jax.config
    if jax.default_backend() != "cpu" or config.jax_platforms:
        return
    found = importlib.util.find_spec("jax_plugins")
    modules = pkgutil.iter_modules(found.submodule_search_locations if found else [])
    for name in [one.name for one in modules if re.match("xla_(cuda|rocm)", one.name)][:1]:
        extra = name.removeprefix("xla_")
        warnings.warn(
            f"JAX's plugin for {extra} is installed, but JAX has fallen back to the CPU. If this "
            f'machine has a GPU, run pip install "jax[{extra}]=={jax.__version__}", which matches '
            "the plugin to JAX, and restart Python. To choose the CPU, set JAX_PLATFORMS=cpu.",
            RuntimeWarning,
            stacklevel=1,
        )
