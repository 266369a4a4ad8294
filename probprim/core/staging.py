"""`stage` turns a model and its arguments into a `Program`; `compiled` caches on its structure.

Staging traces the model to a jaxpr whose sites are primitives, and takes out each constant that is
data. What remains is the program's `Code`. Two stagings that differ only in their data have equal
`Code`, so they share what was compiled for it.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from .._util import compat, devices, meshes, nans
from .._util.cache import Fingerprint, cached
from .._util.compat import Jaxpr
from .._util.errors import ModelError, usage_error
from .._util.fingerprint import fingerprint
from .._util.garbage import uncollected
from ..data import notes
from ..data.arrays import Proxy, require_finite
from ..data.boundary import explain, with_arguments
from ..data.comparisons import comparing_labels
from ..data.notes import Facts
from ..distributions.constructors import with_any_base
from ..jaxpr import layout
from ..jaxpr.layout import PyTree
from ..native import dispatch
from . import stacking, structure
from .inventory import Inventory
from .primitives import STAGING_FRAME, recording_sites

Model = Callable[..., Any]
# XLA takes minutes over thousands of separate arrays. A model whose sites have more leaves than
# this round number runs one operation at a time, which starts at once but is slow at every call.
_MOST_LEAVES_COMPILED = 200
# Each transformation that is nested deeper than the first number raises Python's recursion limit by
# the third, to pay for the frames of probprim and JAX. At the second, the model is taken to call
# itself without end. All are round choices. Too few frames end in a `RecursionError`, and too low a
# limit refuses a deep but finite recursion.
_ORDINARY_NESTING, _DEEPEST_NESTING, _FRAMES_PER_LEVEL = 10, 120, 40
_depth = contextvars.ContextVar("depth", default=0)
_recursion_lock = threading.Lock()
# False while `_trace_current` traces a model again, so that stagings inside it do not do so too.
_tests_freshness = contextvars.ContextVar("tests_freshness", default=True)


class Code:
    """The static half of a program: its jaxpr, its sites and the layout of its output.

    The `Code`s of two programs are equal if the programs differ only in their data.
    """

    def __init__(self, jaxpr: Jaxpr, output: layout.Layout, slots: dict[int, int]):
        self.jaxpr = compat.without_constants(jaxpr)
        self.output = output
        self.slots = slots  # By the `id` of a constant or literal, its place among the data.
        self.sites = Inventory(jaxpr)
        self.num_leaves = sum(len(entry.spec.leaves) for entry in self.sites.values())

    @functools.cached_property
    def _key(self) -> Fingerprint:
        operations = fingerprint(self.jaxpr, self.slots, structure.may_hold_data)
        return Fingerprint(operations, self.output, structure.plain_indexing(self.jaxpr))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Code) and self._key == other._key)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["data"],
    meta_fields=["code"],
    drop_fields=["facts"],
)
@dataclass(frozen=True, eq=False)
class Program:
    """A staged model: a pytree whose leaves are all the data that the model touched."""

    data: list[Any]  # Arrays, or their types.
    code: Code
    facts: Facts = Facts()  # They do not enter `jit`, so new labels compile nothing.

    @property
    def sites(self) -> Inventory:
        return self.code.sites

    @property
    def data_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.data)


def require_model(model: object) -> None:
    if not (callable(model) or isinstance(model, Program)):
        raise usage_error(
            f"a model must be a function, not {model!r:.80}.",
            "Pass the function itself. Its arguments go in the second call.",
        )


def stage(model: Model, args: tuple = (), kwargs: dict | None = None) -> Program:
    """Traces the model on these arguments, and returns its `Program`.

    The model's Python code runs on every call, so that it sees the present values of its globals.
    """
    require_model(model)
    while type(model) is functools.partial:  # What it has bound are arguments too.
        bound: Any = model
        model, args, kwargs = bound.func, bound.args + args, bound.keywords | (kwargs or {})
    call = with_arguments(model, args, kwargs or {})
    try:
        if not _tests_freshness.get():
            return _trace(call)[0]
        with (
            compat.use_trace_caches(),
            compat.validating(_is_left_to_check),
            with_any_base(),
            comparing_labels(),
            meshes.outside_explicit(),
            devices.exact_products(),
        ):
            return _trace_current(call)
    except Exception as error:
        explain(error)
        raise


def _is_left_to_check(invalid: Any) -> bool:
    """Returns whether a distribution that NumPyro finds invalid has a parameter from the data.

    The bad value may then be in a row that is masked, which only `check` knows. The program is
    tagged as invalid.
    """
    is_from_data = any(isinstance(x, Proxy) for x in invalid.get_args().values())
    if is_from_data:
        notes.tag("invalid")
    return is_from_data


def _trace_current(call: Callable[[], PyTree]) -> Program:
    """Traces the model, again if JAX may have served it an outdated trace of some function.

    JAX remembers the jaxpr of a function that outlives the model, such as a scan's step defined at
    the top of a notebook, and with it the old values of any globals that it reads. A second run
    shows whether there is one, since it gets the very same trace. That test cannot see into a
    library's `jit` or a custom derivative, so the user's code in those is always traced again.
    """
    program, traces = _trace(call)
    token = _tests_freshness.set(False)
    try:
        if not structure.hides_users_code(program.code.jaxpr) and (
            not traces or set(map(id, traces)).isdisjoint(map(id, _trace(call)[1]))
        ):
            return program
        with compat.bypass_trace_caches():
            return _trace(call)[0]
    finally:
        _tests_freshness.reset(token)


def restage(walk: Callable[[], PyTree]) -> Program:
    """Stages a walk over a program. A walk reads no globals, so one trace is enough."""
    return _trace(walk)[0]


@uncollected()
def _trace(call: Callable[[], PyTree]) -> tuple[Program, list[object]]:
    """Traces `call` once, and returns its program and the identities of its inner traces.

    The identity of an inner function's trace is an object that is new whenever JAX traces that
    function.
    """
    layouts = []

    def run() -> list:
        output = call()
        require_finite(output, "the model's output")
        arrays, output_layout = layout.flatten(output)
        layouts.append(output_layout)
        return arrays

    run.__code__ = run.__code__.replace(co_name=STAGING_FRAME)
    with (
        _one_level_deeper(),
        recording_sites() as bound,
        notes.taking() as noted,
        jax.disable_jit(False),
        stacking.remembered(),
    ):
        jaxpr = jax.make_jaxpr(run)()
    data, slots = structure.in_slots(structure.find_data(jaxpr), noted.columns)
    program = Program(data, Code(jaxpr, layouts[0], slots), noted.facts)
    if lost := bound.keys() - program.sites.keys():
        name = min(lost)
        raise ModelError(
            f"site {name!r} was made, but is not in the model's jaxpr.",
            bound[name].source,
            "Move it out of the function that hid it, such as one under jax.eval_shape or with "
            "a custom derivative.",
        )
    return program, [compat.trace_identity(one) for one in structure.inner_functions(jaxpr)]


@contextlib.contextmanager
def _one_level_deeper() -> Iterator[None]:
    """Counts one more nested staging, and raises the recursion limit if the nesting is deep.

    A model can then call itself under a transformation, without our frames using up its stack.
    """
    depth = _depth.get()
    if depth >= _DEEPEST_NESTING:
        raise usage_error(
            f"transformations are nested {depth} deep: the model calls itself without end.",
            "End the recursion on a Python value, such as a depth or the shape of a tree.",
        )
    token = _depth.set(depth + 1)
    extra_frames = _FRAMES_PER_LEVEL if depth >= _ORDINARY_NESTING else 0
    _add_to_recursion_limit(extra_frames)
    try:
        yield
    finally:
        _add_to_recursion_limit(-extra_frames)
        _depth.reset(token)


def _add_to_recursion_limit(frames: int) -> None:
    with _recursion_lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)


def compiled(fun: Callable) -> Callable:
    """Wraps `fun` as `jax.jit` does, but with a bounded cache, and results of any kind."""

    @functools.wraps(fun)
    @uncollected()
    def call(*args: Any) -> Any:
        # Hashing takes each fingerprint now, before a global that it reads can be rebound.
        nodes = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Program))
        codes = tuple(node.code for node in nodes if isinstance(node, Program))
        if compat.is_eager() and any(code.num_leaves > _MOST_LEAVES_COMPILED for code in codes):
            with stacking.remembered():
                return fun(*args)
        if nans.is_watching() and compat.is_eager():
            with nans.unwatched_library(), jax.disable_jit(), stacking.remembered():
                return fun(*args)
        with compat.use_trace_caches(), meshes.outside_explicit():
            return _jitted(fun, codes, jax.tree.structure(args))(*args).unpack()

    return call


@cached
def _jitted(fun: Callable, *_structure: Hashable) -> Callable:
    """Returns the jitted form of `fun`. The other arguments serve only as the cache's key."""

    # JAX's own caches hold this closure weakly, so they forget it when this one does.
    def run(*args: Any) -> layout.Packed:
        with stacking.remembered():
            return layout.pack(fun(*args))

    run.__name__ = fun.__name__.lstrip("_")
    return dispatch.Jitted(run)
