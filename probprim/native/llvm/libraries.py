"""Calls outside code: the C library's mathematics, and SciPy's routines, which XLA uses too."""

import ctypes
import functools
import importlib
from collections.abc import Callable

import numpy as np

from ..errors import Unsupported
from .assembly import Register

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def scipy_function(module: str, name: str, returns: str) -> str:
    """Returns a pointer to a function of SciPy's Cython API, as a constant of LLVM's.

    Cython numbers the versions of a function for several types, so the result's type picks one.
    """
    for label, capsule in vars(importlib.import_module(f"scipy.{module}"))["__pyx_capi__"].items():
        if label.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name:
            signature = _capsule_name(capsule)
            if signature.startswith(f"{returns} (".encode()):
                return f"inttoptr (i64 {_capsule_pointer(capsule, signature)} to ptr)"
    raise Unsupported(f"this SciPy has no {name}")


def linear_algebra(routine: str) -> str:
    """Returns a pointer to a routine of BLAS or LAPACK, such as "dgemm", as LLVM's constant."""
    library = "blas" if routine[1:] in ("gemm", "trsm") else "lapack"
    return scipy_function(f"linalg.cython_{library}", routine, "void")


def special(name: str) -> Callable[..., Register]:
    """Returns a function of scalars from `scipy.special`, which computes in float64."""

    def call(*operands: Register) -> Register:
        arguments = ", ".join(str(x.astype(np.float64)) for x in operands)
        callee = scipy_function("special.cython_special", name, "double")
        # Cython's last argument says whether to skip a Python override, of which there is none.
        instruction = f"call double {callee}({arguments}, i32 1)"
        x = operands[0]
        return x.function.value(instruction, np.dtype(np.float64)).astype(x.dtype)

    return call


def libm(name: str) -> Callable[..., Register]:
    """Returns a function of scalars from the C library."""

    def call(*operands: Register) -> Register:
        x = operands[0]
        callee = f"@{name}{'f' * (x.dtype == np.float32)}"
        types = ", ".join([x.type] * len(operands))
        x.function.definitions[callee] = f"declare {x.type} {callee}({types}) nounwind memory(none)"
        return x.function.value(f"call {x.type} {callee}({', '.join(map(str, operands))})", x.dtype)

    return call
