"""Compiles each algorithm's loop for an H100, on a machine with no GPU, and says what is in it.

make gpu-report

It shows kernels, memory and precision. It runs nothing there, so it says nothing about time.
"""

import argparse
import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import models
import numpy as np
import numpyro.distributions as dist
from contenders import numpyro_chain
from gpu import PROBLEMS
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding
from tables import figure, print_table

import probprim as pp
from probprim import inference
from probprim._util import devices
from probprim.inference.runtime import executors, programs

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
LAUNCHES = {"fusion", "copy", "custom-call", "sort", "scatter", "dot", "cholesky"}


def compiled(fun: Callable, args: tuple, options: dict | None, state: int | None = None) -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
    config += f"dnn_version_info {{ major: 9 minor: 10 }} device_description_str: {H100['name']}"
    card = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    sharding = SingleDeviceSharding(card.devices[0])
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda: jax.tree.map(jnp.zeros_like, args)),
    )
    return jax.jit(fun, donate_argnums=state).lower(*types).compile(compiler_options=options)


class _Reached(Exception):
    pass


@contextlib.contextmanager
def as_on_a_gpu(loop: str) -> Iterator[list]:
    """The run goes on, on the CPU, until it asks for the program with this name."""
    found: list = []

    def intercept(original: Callable) -> Callable:
        def compile(
            self: Any, fun: Callable, static: tuple, examples: tuple, hot=False, state=None
        ):
            if fun.__name__ != loop:
                return programs.Program(
                    programs.jit_sharded(fun, static, None, False, None), examples
                )
            found.append(
                compiled(functools.partial(fun, *static), examples, programs.FOR_A_GPU, state)
            )
            raise _Reached

        return compile

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(devices, "platform", lambda: "gpu"))
        for cls in (executors.Executor, executors.PerCore):
            stack.enter_context(mock.patch.object(cls, "compile", intercept(cls.compile)))
        stack.enter_context(contextlib.suppress(_Reached))
        yield found


def ours(loop: str, make: Callable, model: Callable, *data: Any) -> Any:
    with as_on_a_gpu(loop) as found:
        make(model)(KEY, *data)
    return found[0]


def numpyros(name: str) -> Any:
    data = PROBLEMS[name].source()
    arrays = {name: jnp.asarray(x) for name, x in data.items() if np.ndim(x)}
    chain = numpyro_chain(PROBLEMS[name], dense=False)
    chains = jax.vmap(lambda key, arrays: chain(key, data | arrays)[0], (0, None))
    return compiled(chains, (jax.random.split(KEY, NUM_CHAINS), arrays), None)


class Loop(NamedTuple):
    """`launches` counts one pass of each loop inside it too, and the longest of any branches."""

    launches: int
    has_fixed_count: bool
    inner: list["Loop"]


def loops_of(text: str) -> Loop:
    """The whole program, as a loop of one pass."""
    bodies = {x[1]: x[2] for x in re.finditer(r"(?ms)^(?:ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", text)}

    def read(name: str, has_fixed_count: bool = True) -> Loop:
        launches, inner = 0, []
        for line in bodies[name].splitlines():
            operation = re.search(r" ([a-z-]+)\(", line)
            called = re.findall(r"%([\w.-]+)", line.partition("), ")[2].partition("metadata")[0])
            called = [x for x in dict.fromkeys(called) if x in bodies]
            match operation and operation[1]:
                case "while":
                    parts = [read(x) for x in called]
                    count = sum(x.launches for x in parts)
                    deeper = [y for x in parts for y in x.inner]
                    inner.append(Loop(count, "known_trip_count" in line, deeper))
                    launches += count
                case "call" | "conditional" | "async-start":
                    longest = max(map(read, called))
                    launches, inner = launches + longest.launches, inner + longest.inner
                case other:
                    launches += other in LAUNCHES
        return Loop(launches, has_fixed_count, inner)

    return read(re.search(r"(?m)^ENTRY %(\S+)", text)[1])  # type: ignore[index]


def outline(loop: Loop) -> str:
    inner = [outline(x) for x in loop.inner if x.launches > 3]
    own = f"{loop.launches}{'' if loop.has_fixed_count else '?'}"
    return f"{own} ({', '.join(inner)})" if inner else own


def row(name: str, program: Any) -> list[str]:
    text, memory = program.as_text(), program.memory_analysis()
    lines = text.splitlines()
    products = [x for x in lines if " dot(" in x or "__cublas" in x]
    counts = collections.Counter(
        coarse=sum("highest" not in x.lower() and "f32[" in x for x in products),
        atomic=sum(" scatter(" in x and "unique_indices=true" not in x for x in lines),
    )
    sizes = (memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes)
    loops = ", ".join(map(outline, loops_of(text).inner))
    return [name, loops, *(figure(x / 1e6) for x in sizes), *map(str, counts.values())]


def groups(group: Any, y: Any) -> None:
    scale = pp.sample("scale", dist.HalfNormal())
    effects = pp.sample("effects", dist.Normal(0, scale), sample_shape=100)
    pp.sample("y", dist.Normal(effects[group]), obs=y)


def wide() -> None:
    pp.sample("x", dist.Logistic(), sample_shape=1_000_000)


def cases() -> dict[str, Callable]:
    def sampler(kernel: Any, count: int = NUM_CHAINS, **options: Any) -> Callable:
        return lambda model: inference.mcmc(model, kernel, num_chains=count, **options)

    logistic = (functools.partial(models.logistic, pp), PROBLEMS["logistic"].source())
    grouped = (groups, np.arange(1000) % 100, np.zeros(1000))
    flow = functools.partial(inference.vi, guide=inference.flow())
    smc = functools.partial(inference.smc, num_particles=NUM_CHAINS)
    return {
        "NumPyro": lambda: numpyros("logistic"),
        "nuts": lambda: ours("advance", sampler(inference.nuts()), *logistic),
        "chees": lambda: ours("advance", sampler(inference.chees()), *logistic),
        "mams": lambda: ours("advance", sampler(inference.mams()), *logistic),
        "vi": lambda: ours("_block_on_target", inference.vi, *logistic),
        "flow": lambda: ours("_block_on_target", flow, *logistic),
        "smc": lambda: ours("_advance", smc, *logistic),
        "hierarchy": lambda: ours("advance", sampler(None, reparameterize="always"), *grouped),
        "million": lambda: ours("advance", sampler(None, 4, num_samples=100), wide),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases(), default=list(cases()))
    header = ["", "Launches in a pass of each loop", "Arguments, MB", "Results", "Temporary"]
    rows = (row(name, cases()[name]()) for name in parser.parse_args().only)
    print_table([*header, "TF32 products", "Atomic scatters"], rows)


if __name__ == "__main__":
    main()
