"""Describes a processor, and has llvmlite compile assembly for it."""

import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ..errors import Unsupported

# XLA takes numbers below the least normal float for zero. For each architecture, the first text
# sets a thread's flags to do the same, and the second puts them back. 32832 is bits 6 and 15 of
# MXCSR, for operands and results, and 16777216 is bit 24 of FPCR.
_DENORMALS = {
    "x86_64": (
        "%flags = alloca i32\n"
        "call void @llvm.x86.sse.stmxcsr(ptr %flags)\n"
        "%usual = load i32, ptr %flags\n"
        "%flushing = or i32 %usual, 32832\n"
        "store i32 %flushing, ptr %flags\n"
        "call void @llvm.x86.sse.ldmxcsr(ptr %flags)",
        "store i32 %usual, ptr %flags\ncall void @llvm.x86.sse.ldmxcsr(ptr %flags)",
    ),
    "aarch64": (
        "%usual = call i64 @llvm.aarch64.get.fpcr()\n"
        "%flushing = or i64 %usual, 16777216\n"
        "call void @llvm.aarch64.set.fpcr(i64 %flushing)",
        "call void @llvm.aarch64.set.fpcr(i64 %usual)",
    ),
}


class Machine(NamedTuple):
    """A processor, by LLVM's names, such as "x86_64-unknown-linux-gnu", "znver3" and "+avx2"."""

    triple: str
    cpu: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def flush_denormals(self) -> str:
        return _DENORMALS[self.architecture][0]

    @property
    def restore_denormals(self) -> str:
        return _DENORMALS[self.architecture][1]

    def code_generator(self, is_hot: bool = True) -> Any:
        """Returns LLVM's code generator for this processor.

        No optimising pass is run: the graph has merged, hoisted and vectorised already.

        Code that is not hot is made in half the time, and keeps fewer of its values in registers.
        """
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=int(is_hot), jit=True)


@functools.cache
def host() -> Machine:
    """Returns this machine's processor, or raises `Unsupported` if it is of an unknown kind."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if machine.architecture not in _DENORMALS or "windows" in machine.triple:
        raise Unsupported(f"the machine is {machine.triple}")
    return machine


def load(text: str, is_hot: bool) -> tuple[Any, int]:
    """Compiles assembly for this machine. Returns the owner of the code, and `run`'s address."""
    module = llvm.parse_assembly(f'target triple = "{host().triple}"\n{text}')
    engine = llvm.create_mcjit_compiler(module, host().code_generator(is_hot))
    engine.finalize_object()
    return engine, engine.get_function_address("run")
