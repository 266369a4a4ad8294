"""All that reads the call stack, or the stack that JAX records with each equation.

An error names the user's line, and a few analyses must tell the user's code from a library's. JAX
offers no public way to ask which of its functions made an equation, so this file matches some of
their names as text. `tests/_util/test_stack.py` fails if a release of JAX changes one.
"""

import linecache
import os
import pathlib
import sys
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpyro

Equation = Any  # As in `compat.py`, which imports this file.

_LIBRARY_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(jax.__file__) + os.sep,
    os.path.dirname(numpyro.__file__) + os.sep,
)
_INDEXING_FILES = (os.path.join("numpy", "indexing.py"), os.path.join("ops", "scatter.py"))
OWN_FOLDER = f"{pathlib.Path(__file__).parents[1]}{os.sep}"
_JAX_FOLDER = f"{pathlib.Path(jax.__file__).parent}{os.sep}"
_JIT_WRAPPERS = ("cache_miss", "reraise_with_filtered_traceback")
_METHOD_WRAPPERS = ("meth", "op", "deferring_binary_op", "__call__")


def is_library(filename: str) -> bool:
    """Whether a file is part of probprim, JAX or NumPyro, and so not the user's."""
    return filename.startswith(_LIBRARY_FOLDERS)


def format_source(filename: str, line: int, function: str) -> str:
    code = linecache.getline(filename, line).strip()
    place = f"{os.path.basename(filename)}:{line} in {function}"
    return f"{place}: {code}" if code else place


def calling_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    # A generated `__init__` has no file, and a decorator's frame may be the standard library's.
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_plumbing = package in ("probprim", "contextlib", "dataclasses", "functools")
    return not (is_plumbing or is_library(frame.f_code.co_filename))


def user_source() -> str:
    """The innermost line of the user's code that is now running."""
    for frame in filter(_is_users, calling_frames()):
        return format_source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return "an unknown line"


def caller() -> FrameType:
    """Returns the frame that called the function which calls this one."""
    return sys._getframe(2)


def depth_of_users_frame() -> int:
    """Returns the `stacklevel` at which a warning of this function's caller names the user's line."""
    frames = list(calling_frames())[1:]
    return next((level for level, x in enumerate(frames, 1) if _is_users(x)), len(frames) + 1)


def equation_source(eqn: Equation) -> str | None:
    """The line of the user's code that made an equation."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not is_library(frame.file_name):
            return format_source(frame.file_name, frame.line_num, frame.function_name)
    return None


class LibraryCall(NamedTuple):
    """A call that the user's code made to a function of JAX's, at an instruction of that code."""

    name: str
    caller: types.CodeType
    instruction: int


def library_call(eqn: Equation) -> LibraryCall | None:
    """The call that made an equation, or None if it was made for another library."""
    traceback, name = eqn.source_info.traceback, None
    for code, instruction in zip(*traceback.raw_frames()) if traceback else ():
        if not is_library(code.co_filename):
            if name in _JIT_WRAPPERS:  # A jitted function has no frame, and may have been inlined.
                name = eqn.params.get("name", eqn.primitive.name)
            return LibraryCall(name.strip("_"), code, instruction) if name else None
        if code.co_filename.startswith(_JAX_FOLDER) and code.co_name not in _METHOD_WRAPPERS:
            name = code.co_name
        elif not code.co_filename.startswith((_JAX_FOLDER, OWN_FOLDER)):
            break
    return None


def is_part_of_indexing(eqn: Equation) -> bool:
    """Whether plain `x[i]` made the equation, or one that `vmap` turned into it."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.function_name == "_getitem":
            return True
        if not is_library(frame.file_name):
            break
    return False


def is_normalising_an_index(eqn: Equation) -> bool:
    """Whether it is one of the steps by which JAX turns `x[i]` and its kin into a gather."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.endswith(_INDEXING_FILES):
            return True
        if not is_library(frame.file_name):
            break
    return False


def is_parsing_an_index(frame: types.FrameType) -> bool:
    """Whether this is where JAX asks if an index is an array. It flattens the index afterwards."""
    return frame.f_code.co_name == "from_index" and frame.f_code.co_filename.endswith(
        _INDEXING_FILES
    )


def is_finding_a_type(frame: types.FrameType) -> bool:
    """Whether this is where JAX refuses any object that has `__jax_array__`, an index too."""
    return frame.f_code.co_name in ("typeof", "get_aval") and is_library(frame.f_code.co_filename)


def is_users_own_operation(eqn: Equation) -> bool:
    """Whether the user wrote it, and did not call a density or an activation that did."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not is_library(frame.file_name):
            return True
        if not {"numpyro", "scipy", "nn", "ops"}.isdisjoint(
            pathlib.Path(frame.file_name).parts[-3:]
        ):
            break
    return False


def is_in_scipy_stats(eqn: Equation, distributions: set[str]) -> bool:
    """Returns whether one of these distributions of `jax.scipy.stats` made the equation."""
    traceback = eqn.source_info.traceback
    paths = (pathlib.Path(frame.file_name) for frame in (traceback.frames if traceback else ()))
    return any(x.parts[-3:-1] == ("scipy", "stats") and x.stem in distributions for x in paths)
