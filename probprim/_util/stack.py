"""All that reads the call stack, or the stack that JAX records with each equation.

An error names the user's line, and a few analyses must tell the user's code from a library's. JAX
offers no public way to ask which of its functions made an equation, so this file matches some of
their names as text. `tests/_util/test_stack.py` fails if a release of JAX changes one.
"""

import inspect
import linecache
import os
import pathlib
import re
import sys
import types
from collections.abc import Iterable, Iterator
from traceback import walk_tb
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
# The frames that stand between a jitted function of JAX's and its caller.
_JIT_WRAPPERS = ("cache_miss", "reraise_with_filtered_traceback")
# The frames that stand between an array's method or operator and the function that does its work.
_METHOD_WRAPPERS = ("meth", "op", "deferring_binary_op", "__call__")
_LAX_MAP = inspect.unwrap(jax.lax.map).__code__
_ODE_FILE = str(pathlib.Path(jax.__file__).parent / "experimental" / "ode.py")
# The files of JAX's whose functions take only arrays, and so call nothing of the user's.
_FIRST_ORDER = re.compile(
    r"jax._src.(numpy.(?!ufunc_api|vectorize)|nn|ops|random|scipy.(special|stats|linalg))"
)


def is_library(filename: str) -> bool:
    """Returns whether a file is part of probprim, JAX or NumPyro, and so not the user's."""
    return filename.startswith(_LIBRARY_FOLDERS)


def format_source(filename: str, line: int, function: str) -> str:
    """Returns a place as errors name it, such as "model.py:14 in regression: y = f(x)"."""
    code = linecache.getline(filename, line).strip()
    place = f"{os.path.basename(filename)}:{line} in {function}"
    return f"{place}: {code}" if code else place


def calling_frames() -> Iterator[FrameType]:
    """Yields the frames on the call stack, outwards from the one that asks for the first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    """Returns the top-level package of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    # A generated `__init__` has no file, and a decorator's frame may be the standard library's.
    is_plumbing = package_of(frame) in ("probprim", "contextlib", "dataclasses", "functools")
    return not (is_plumbing or is_library(frame.f_code.co_filename))


def user_source() -> str:
    """Returns the innermost line of the user's code that is now running."""
    for frame in filter(_is_users, calling_frames()):
        return format_source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return "an unknown line"


class EntryCall(NamedTuple):
    """A call into some packages: the name of the function, its variables, and the caller's line."""

    name: str
    variables: Any
    source: str


def entry_call(frame: FrameType, packages: set[str]) -> EntryCall | None:
    """Returns the call by which the stack entered these packages, on its way to `frame`.

    Wrappers are passed over. The result is None if the packages' frames fill the whole stack.
    """
    outer: FrameType | None = frame
    while outer and package_of(outer) in packages:
        if "wrap" not in outer.f_code.co_name:
            frame = outer
        outer = outer.f_back
    if outer is None:
        return None
    name = frame.f_code.co_qualname.removesuffix(".__init__").rpartition(".")[2]
    source = format_source(outer.f_code.co_filename, outer.f_lineno, outer.f_code.co_name)
    return EntryCall(name, frame.f_locals, source)


class FailedCall(NamedTuple):
    """A function that an error passed through, with its line and the values of its variables."""

    module: str
    filename: str
    source: str
    values: list


def failed_calls(error: Exception) -> list[FailedCall]:
    """Returns the calls that were running when an error was raised, the outermost first."""
    return [
        FailedCall(
            str(frame.f_globals.get("__name__")),
            frame.f_code.co_filename,
            format_source(frame.f_code.co_filename, line, frame.f_code.co_name),
            list(frame.f_locals.values()),
        )
        for frame, line in walk_tb(error.__traceback__)
    ]


def caller() -> FrameType:
    """Returns the frame that called the function which calls this one."""
    return sys._getframe(2)


def depth_of_users_frame() -> int:
    """Returns the `stacklevel` with which the caller's warning names the user's line."""
    frames = list(calling_frames())[1:]
    return next((level for level, x in enumerate(frames, 1) if _is_users(x)), len(frames) + 1)


def is_under_probprim(besides: str) -> bool:
    """Returns whether a module of probprim's, other than `besides`, is on the call stack."""
    ignored = (besides, __name__)  # This function's own frame is on the stack too.
    modules = (str(frame.f_globals.get("__name__")) for frame in calling_frames())
    return any(name.startswith("probprim.") and name not in ignored for name in modules)


def is_under_batched_map(boundary: str) -> bool:
    """Returns whether `lax.map(..., batch_size=n)` is running.

    The search goes outwards, and stops at the first frame whose function is named `boundary`.
    """
    for frame in calling_frames():
        if frame.f_code.co_name == boundary:
            break
        if frame.f_code is _LAX_MAP and frame.f_locals.get("batch_size") is not None:
            return True
    return False


def is_mapping_trees() -> bool:
    """Returns whether the running comparison is one by which `jax.tree.map` pairs up its trees.

    Call it directly from `__eq__` or `__ne__`, since it reads the frame that called that method.
    """
    return sys._getframe(2).f_code.co_qualname.startswith("tree_map")


def is_in_odeint(source: str) -> bool:
    """Returns whether a function, given by its file and line, is part of JAX's `odeint`."""
    return source.startswith(_ODE_FILE)


def is_first_order(source: str) -> bool:
    """Returns whether a function, given by its file and line, is JAX's and takes no function."""
    return _FIRST_ORDER.search(source) is not None


def is_piecewise(eqn: Equation) -> bool:
    """Returns whether a `jit` equation is the one that `jnp.piecewise` makes."""
    return eqn.params["name"] == "_piecewise"


def files_behind(eqns: Iterable[Equation]) -> set[str]:
    """Returns the file of each frame in the equations' tracebacks."""
    tracebacks = filter(None, (eqn.source_info.traceback for eqn in eqns))
    return {code.co_filename for one in tracebacks for code in one.raw_frames()[0]}


def equation_source(eqn: Equation) -> str | None:
    """Returns the line of the user's code that made an equation, or None if none did."""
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
    """Returns the user's call that made an equation, or None if another library called JAX."""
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
    """Returns whether plain `x[i]` made the equation, or one that `vmap` turned into it."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.function_name == "_getitem":
            return True
        if not is_library(frame.file_name):
            break
    return False


def is_normalising_an_index(eqn: Equation) -> bool:
    """Returns whether the equation is a step by which JAX turns `x[i]` or its kin into a gather."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.endswith(_INDEXING_FILES):
            return True
        if not is_library(frame.file_name):
            break
    return False


def is_parsing_an_index(frame: types.FrameType) -> bool:
    """Returns whether JAX asks in this frame if an index is an array, before flattening it."""
    return frame.f_code.co_name == "from_index" and frame.f_code.co_filename.endswith(
        _INDEXING_FILES
    )


def is_finding_a_type(frame: types.FrameType) -> bool:
    """Returns whether JAX refuses in this frame any object with `__jax_array__`, an index too."""
    return frame.f_code.co_name in ("typeof", "get_aval") and is_library(frame.f_code.co_filename)


def is_users_own_operation(eqn: Equation) -> bool:
    """Returns whether the user wrote the operation, and not a library's density or activation."""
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
