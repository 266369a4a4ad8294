"""Compiles each algorithm's loop for an H100, on a machine with no GPU, and says what is in it.

make gpu-report

It shows kernels, memory and precision. It runs nothing there, so it says nothing about time.
"""

import argparse
import functools
import itertools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gpu_checks
import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist
from contenders import numpyro_chain
from gpu import PROBLEMS
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding
from results import figure, record

import probprim as pp
from probprim import inference
from probprim._util import cache, devices
from probprim.inference.runtime import executors, programs
from probprim.inference.runtime.gpus import FOR_NVIDIA

H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "device_address_bits": 64,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "dnn_version": '"9.10.0"',
}
H100 |= {f"registers_per_{x}_limit": 2**16 for x in ("core", "block")}
H100 |= {f"block_dim_limit_{x}": n for x, n in zip("xyz", (2**31 - 1, 2**16 - 1, 2**16 - 1))}
H100 |= {f"thread_dim_limit_{x}": n for x, n in zip("xyz", (1024, 1024, 64))}
H100 |= {f"{x}_version": '"13.0.0"' for x in ("driver", "runtime", "compile_time_toolkit")}
KEY, NUM_CHAINS = jax.random.key(0), 1024
_NO_LAUNCH = {"CommandBuffer", "While", "Conditional", "Sequential", "AsyncStart", "AsyncDone"}


class Compiled(NamedTuple):
    executable: Any
    thunks: str  # XLA's list of what it launches, in which indentation shows the loops.
    names: dict[int, str]  # Of the instruction that each thunk came from.


def compiled(
    fun: Callable, args: tuple, options: dict | None, state: int | None = None
) -> Compiled:
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
    config += f"dnn_version_info {{ major: 9 minor: 10 }} device_description_str: {H100['name']}"
    card = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    sharding = SingleDeviceSharding(card.devices[0])
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda: jax.tree.map(jnp.zeros_like, args)),
    )
    lowered = jax.jit(fun, donate_argnums=state).lower(*types)
    with tempfile.TemporaryDirectory() as folder:
        executable = lowered.compile(compiler_options=(options or {}) | {"xla_dump_to": folder})
        (path,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        (notes,) = Path(folder).glob("*thunk_metadata.txt")
        names = re.findall(r'annotation: "(\S+)"\s+thunk_id: (\d+)', notes.read_text())
        return Compiled(executable, path.read_text(), {int(i): name for name, i in names})


class _Reached(Exception):
    pass


def ours(loop: str, make: Callable, model: Callable, *data: Any, skipped: int = 0) -> Compiled:
    """The run goes on, on the CPU, until it asks for a program with the name `loop`."""
    calls = itertools.count()

    def compile(
        _: Any, fun: Callable, static: tuple, examples: tuple, hot=False, state=None
    ) -> Any:
        if fun.__name__ != loop or next(calls) < skipped:
            return programs.CompiledProgram(
                programs.jit_sharded(fun, static, None, False, None), examples
            )
        with devices.exact_products():
            raise _Reached(compiled(functools.partial(fun, *static), examples, FOR_NVIDIA, state))

    try:
        with mock.patch.object(executors.Executor, "compile", compile), as_on_a_gpu():
            cache._entries.clear()
            make(model)(KEY, *data)
    except _Reached as reached:
        return reached.args[0]
    raise LookupError(loop)


def as_on_a_gpu() -> Any:
    return mock.patch.multiple(devices, platform=lambda: "gpu", is_quick_at_doubles=lambda: True)


def numpyros(name: str) -> Compiled:
    data = PROBLEMS[name].source()
    arrays = {name: jnp.asarray(x) for name, x in data.items() if np.ndim(x)}
    chain = numpyro_chain(PROBLEMS[name], dense=False)
    chains = jax.vmap(lambda key, arrays: chain(key, data | arrays)[0], (0, None))
    return compiled(chains, (jax.random.split(KEY, NUM_CHAINS), arrays), None)


class Loop(NamedTuple):
    launches: int  # In one pass, with one pass of each loop inside it, and every branch.
    waits: bool  # Whether the host reads its condition, and so waits for each pass.
    depth: int


def loops_of(program: Compiled) -> list[Loop]:
    counted = re.findall(r"%(\S+) = .* while\(.*known_trip_count", program.executable.as_text())
    found = re.findall(r"(?m)^( *)(\d+): k(\w+)", program.thunks)
    lines, loops, around = [(len(indent), kind) for indent, _, kind in found], [], []
    for place, (indent, kind) in enumerate(lines):
        around = [x for x in around if x[0] < indent]
        if kind == "While":
            inside = itertools.takewhile(lambda x, own=indent: x[0] > own, lines[place + 1 :])
            kinds, name = [x[1] for x in around], program.names[int(found[place][1])]
            waits = "CommandBuffer" not in kinds and name not in counted
            loops.append(
                Loop(sum(x[1] not in _NO_LAUNCH for x in inside), waits, kinds.count("While"))
            )
        around.append((indent, kind))
    return loops


def outline(loops: list[Loop], depth: int = 0) -> str:
    """The launches of each loop, with "w" if the host waits, and its inner loops in brackets."""
    parts = []
    for place, loop in enumerate(loops):
        if loop.depth == depth:
            inner = list(itertools.takewhile(lambda x: x.depth > depth, loops[place + 1 :]))
            own = f"{loop.launches}{'w' * loop.waits}"
            parts.append(f"{own} ({outline(inner, depth + 1)})" if inner else own)
    return ", ".join(parts)


def row(name: str, program: Compiled) -> list[str]:
    lines, used = program.executable.as_text().splitlines(), program.executable.memory_analysis()
    products = [x for x in lines if " dot(" in x or "__cublas$lt" in x or "__cublas$gemm" in x]
    coarse = sum("highest" not in x.lower() and "f32[" in x for x in products)
    scatters = [x for x in lines if re.search(r"= f\d+\[\S+ scatter\(", x)]  # Integers sum exactly.
    atomic = sum("unique_indices=true" not in x for x in scatters)
    new = used.output_size_in_bytes - used.alias_size_in_bytes
    peak = used.argument_size_in_bytes + new + used.temp_size_in_bytes
    sizes = [figure(x / 1e6) for x in (used.alias_size_in_bytes, new, peak)]
    return [name, outline(loops_of(program)), *sizes, str(coarse), str(atomic)]


def wide() -> None:
    pp.sample("x", dist.Logistic(), sample_shape=1_000_000)


def cases() -> dict[str, Callable]:
    def sampler(kernel: Any, count: int = NUM_CHAINS, **options: Any) -> Callable:
        return lambda model: inference.mcmc(model, kernel, num_chains=count, **options)

    logistic = (functools.partial(models.logistic, pp), PROBLEMS["logistic"].source())
    flow = functools.partial(inference.vi, guide=inference.flow())
    smc = functools.partial(inference.smc, num_particles=NUM_CHAINS)
    return {
        "NumPyro": lambda: numpyros("logistic"),
        "nuts": lambda: ours("advance", sampler(inference.nuts()), *logistic),
        "chees": lambda: ours("advance", sampler(inference.chees()), *logistic),
        "mams": lambda: ours("advance", sampler(inference.mams()), *logistic),
        "vi": lambda: ours("_block", inference.vi, *logistic),
        "flow": lambda: ours("_block", flow, *logistic, skipped=1),
        "smc": lambda: ours("_advance", smc, *logistic),
        "million": lambda: ours("advance", sampler(None, 4, num_samples=100), wide),
    } | {
        f"{name}, {count:,}": functools.partial(ours, "advance", sampler(None, count), *make())
        for name, make in gpu_checks.ORDINARY.items()
        for count in (4, NUM_CHAINS)
    }


def gradient_row(name: str, count: int) -> list[str]:
    """Describes the gradients of so many chains, and those with atomic sums and plain loops."""

    def described(options: dict) -> list[str]:
        with as_on_a_gpu(), devices.exact_products(), devices.in_lanes(count):
            cache._entries.clear()
            target = gpu_checks.as_sampled(name)
            slopes = jax.vmap(jax.grad(pp.Target.log_density, 1), (None, 0))
            program = compiled(slopes, (target, np.zeros((count, target.size), "f")), options)
        launches = [
            x for x in re.findall(r"(?m)^ *\d+: k(\w+)", program.thunks) if x not in _NO_LAUNCH
        ]
        scratch = program.executable.memory_analysis().temp_size_in_bytes
        num_sorts = len(
            re.findall(r" sort\(|cub_sort|DeviceRadixSort", program.executable.as_text())
        )
        return [str(len(launches)), figure(scratch / 1e6), str(num_sorts)]

    ours = described(FOR_NVIDIA)
    with gpu_checks.plainly():
        plain = described(FOR_NVIDIA | {"xla_gpu_exclude_nondeterministic_ops": False})
    return [name, f"{count:,}", *ours, *plain[:2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=cases(), default=list(cases()))
    parser.add_argument("--gradients", nargs="*", default=list(gpu_checks.GRADIENTS))
    options = parser.parse_args()
    header = ["Program", "Launches in a pass", "State, MB", "New results", "Peak"]
    rows = (row(name, cases()[name]()) for name in options.only)
    record("compiled", [*header, "TF32 products", "Atomic scatters"], rows)
    header = ["Gradient", "Chains", "Launches", "Scratch, MB", "Sorts"]
    rows = itertools.starmap(gradient_row, itertools.product(options.gradients, (4, NUM_CHAINS)))
    record("compiled_gradients", [*header, "Plain: launches", "Plain: scratch"], rows, keys=2)


if __name__ == "__main__":
    main()
