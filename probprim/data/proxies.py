"""Stand-ins for the user's data, so that an expression on data means what it means outside a model.

A proxy passes every operation to the real object, and puts a proxy around the result. Only where
an operand is a JAX array does it turn into one itself. So pandas, polars, Arrow, xarray, SciPy and
NumPy do their own work, at their own precision.

JAX and NumPyro expect plain arrays, and pandas expects its own objects. So what a proxy shows
depends on whose code is asking, which is the package of the calling frame.
"""

import datetime
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._util import stack
from .._util.errors import usage_error
from . import codes, columns, conversions, gaps, kinds, notes, reductions, rows
from .arrays import Proxy, note_frame, note_index
from .held import Held, Lineage, sparse_product
from .masked import Masked
from .precision import overflows

# Whose code is asking, and so what a proxy shows. The "user" gets the real object's behaviour, with
# a proxy around each result. Its "owner", such as pandas, gets the real object. "jax" gets a plain
# NumPy array where there is one, and "arrays" always gets the checked JAX array.
Reader = Literal["user", "jax", "arrays", "owner"]
_READERS: dict[str, Reader] = {"jax": "jax", "numpyro": "arrays", "probprim": "arrays"}
_READERS |= dict.fromkeys(("numpy", *columns.LIBRARIES), "owner")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", *_BITWISE)
_OTHER_OPERATORS = ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert", "getitem")
_CONVERSIONS: tuple[Callable, ...] = (
    len,
    bool,
    int,
    float,
    str,
    repr,
    hash,
    format,
    operator.index,
)
# The attribute in which an exception lists the data of the operation that raised it.
FAILED_ON = "probprim_failed_on"


def hold(
    value: Any,
    what: str,
    parent: Held | None = None,
    gap: str | None = None,
    lineage: Lineage | None = None,
) -> Any:
    """Returns a proxy if `value` holds data, and otherwise `value` itself.

    Args:
        parent: What the value was computed from, unless it is an argument of the model.
        gap: The description of a NaN or an infinity in the operands of that computation.
        lineage: How it was computed, unless it is an argument.
    """
    if type(value) is tuple:
        if lineage and parent and reductions.is_grouped(parent.source) and len(value) == 2:
            lineage = reductions.within(lineage, value[0])  # It is a group's label and its rows.
        return tuple(hold(x, what, parent, gap, lineage) for x in value)
    if isinstance(value, Iterator):
        return (hold(x, what, parent, gap, lineage) for x in value)
    if isinstance(value, np.generic):
        return _proxy(Opaque, Held(value, what)) if overflows(value) else value
    is_holder = isinstance(value, np.ndarray) or columns.library_of(value)
    if not is_holder or isinstance(value, Proxy | datetime.date | datetime.timedelta):
        return value
    if name := columns.name_of(value):
        what = f"column {name!r}"
    lineage = lineage or Lineage(kinds.num_rows(value))
    held = Held(kinds.widened(value), what, kinds.has_rows(value, parent), lineage=lineage)
    note_frame(held.source)
    numbers = None if held.has_rows else kinds.plain_numbers(held.source)
    if numbers is None:
        return _proxy(Opaque, held)
    note_index(held.source, what)
    if numbers.dtype == np.float64 and numbers.ndim > 1 and len(numbers) == numbers.shape[1]:
        notes.current().squares[id(numbers)] = numbers
    is_computed = parent is not None and columns.column_names(parent.source) is None
    label = f"a value computed from {what}" if is_computed else what
    # An array that is made from a whole table has that table's columns.
    named = parent.source if parent and isinstance(value, np.ndarray) else value
    held.gap = gaps.note(named, numbers, label, gap)
    return _proxy(Numbers, held, numbers)


def _proxy(cls: type, held: Held, numbers: np.ndarray | None = None) -> Any:
    """Returns a proxy of class `cls` for `held`, which is a view of `numbers` if they are given."""
    proxy = cls() if numbers is None else numbers.view(cls)
    object.__setattr__(proxy, "held", held)
    return proxy


def _reader(frame: FrameType) -> Reader:
    return _READERS.get(str(frame.f_globals.get("__name__")).partition(".")[0], "user")


def _seen_by(reader: Reader, proxy: Proxy) -> Any:
    """Returns the object that stands for a proxy in the code of this kind of reader."""
    if isinstance(proxy, Numbers) and reader == "jax":
        return np.asarray(proxy)
    return proxy.held.source if reader in ("user", "owner") else proxy.held.array


def _mapped(function: Callable, tree: Any) -> Any:
    """Maps a function through tuples, lists and dicts alone, and keeps the order of keys."""
    if type(tree) in (tuple, list):
        return type(tree)(_mapped(function, x) for x in tree)
    if type(tree) is dict:
        return {name: _mapped(function, x) for name, x in tree.items()}
    return function(tree)


def _apply(
    reader: Reader, on_data: Callable, on_arrays: Callable, args: tuple, kwargs: dict
) -> Any:
    """Calls `on_data` on the real objects, or `on_arrays` on their arrays if an operand is JAX's.

    If the reader is the user, a result of `on_data` is recorded as need be, and put in a proxy.
    """
    leaves: list[Any] = []
    _mapped(leaves.append, (args, kwargs))
    proxies = [x for x in leaves if isinstance(x, Proxy)]
    if any(isinstance(x, jax.Array | Masked) for x in leaves if not isinstance(x, Proxy)):
        reader = "arrays"
    if reader == "jax" and not all(isinstance(x, Numbers) for x in proxies):
        reader = "arrays"
    args, kwargs = _mapped(
        lambda x: _seen_by(reader, x) if isinstance(x, Proxy) else x, (args, kwargs)
    )
    if reader == "arrays":
        return on_arrays(*args, **kwargs)
    if reader != "user" or not proxies:
        return on_data(*args, **kwargs)
    parent = proxies[0].held
    if kwargs.get("inplace"):
        raise usage_error(
            f"the model changes {parent.what} in place.", "Assign the result instead."
        )
    name, operands = on_data.__name__, [x.held for x in proxies]
    lineage = reductions.lineage_of(name, operands, args)
    if reductions.lends_columns(name, parent.source, kwargs):
        args, kwargs = _mapped(lambda x: _given_proxies(x, parent, lineage), (args, kwargs))
    try:
        result = reductions.applied(name, on_data, operands, args, kwargs)
    except Exception as error:
        setattr(error, FAILED_ON, operands)
        raise
    if not parent.has_rows:
        notes.tag("derived")
    # A selection from a table may leave out the column that has the table's first gap.
    inherited = (x.held.gap for x in proxies if not columns.column_names(x.held.source))
    result = hold(result, parent.what, parent, next(filter(None, inherited), None), lineage)
    if isinstance(result, Proxy):
        sources = [x.source for x in operands]
        rows.note_result(name, sources, args, kwargs, result.held.source, result.held.what)
    return result


def _given_proxies(function: Any, parent: Held, lineage: Lineage) -> Any:
    """Wraps a function of the user's, so that the data that pandas gives it are in a proxy too."""
    if not inspect.isfunction(function):
        return function

    @functools.wraps(function)
    def call(data: Any, *args: Any, **kwargs: Any) -> Any:
        is_group = reductions.is_grouped(parent.source)
        own = reductions.within(lineage, data.name) if is_group else lineage
        result = function(hold(data, parent.what, parent, None, own), *args, **kwargs)
        return result.held.source if isinstance(result, Proxy) else result

    return call


def converted(convert: Callable, *args: Any, **kwargs: Any) -> Any:
    """Calls a function such as `np.asarray`, and keeps the proxy that the function would drop."""
    leaves: list[Any] = []
    _mapped(leaves.append, args)
    proxies = [x for x in leaves if isinstance(x, Proxy)]
    if not proxies or any(isinstance(x, jax.Array | Masked) for x in leaves):
        return convert(*args, **kwargs)
    if codes.note_free_function(proxies[0].held, stack.caller()):
        return _apply("owner", convert, convert, args, kwargs)
    result = _apply("user", convert, convert, args, kwargs)
    is_plain = isinstance(result, Opaque) and type(result.held.source) is np.ndarray
    return result.held.source if is_plain else result


def _call_numpy(
    reader: Reader, function: Callable, in_jax: Callable, args: tuple, kwargs: dict
) -> Any:
    """Calls a function of NumPy's, or its counterpart `in_jax` if an operand is JAX's.

    NumPyro calls NumPy to test the values of an argument, as `handlers.scale` does. It needs the
    answer at once, which `jax.numpy` would not give while the model is traced.
    """
    leaves: list[Any] = []
    _mapped(leaves.append, (args, kwargs))
    if reader == "arrays" and all(map(_has_known_numbers, leaves)):
        args, kwargs = _mapped(
            lambda x: np.asarray(x.held.array) if isinstance(x, Proxy) else x, (args, kwargs)
        )
        return function(*args, **kwargs)
    return _apply(reader, function, in_jax, args, kwargs)


def _has_known_numbers(operand: Any) -> bool:
    """Returns whether NumPy can compute with an operand now.

    It cannot with the codes of labels, which the labelling may yet change.
    """
    if isinstance(operand, Proxy):
        array = operand.held.array
        return isinstance(array, jax.Array) and id(array) not in notes.current().columns
    return not isinstance(operand, jax.Array | Masked)


def _attribute(proxy: Proxy, name: str) -> Any:
    """Returns an attribute of a proxy, as the user's code sees it.

    An attribute that the real object lacks, and that arrays have, is taken from the object's array.
    """
    held, source = proxy.held, proxy.held.source
    if name in ("to_numpy", "values", "array"):  # The model has chosen to go by position.
        notes.current().indexed.pop(id(source), None)
        notes.current().named.pop(id(source), None)
    is_table = columns.column_names(source) is not None
    if (name == "at" and not is_table) or not hasattr(source, name):
        if name == "to_numpy" and is_table:
            return lambda: held.array
        if hasattr(np.ndarray, name) and isinstance(proxy, Numbers):
            array = hold(np.asarray(proxy), held.what, held, held.gap, held.lineage)
            rows.note_result("asarray", [source], (source,), {}, array.held.source, held.what)
            return _attribute(array, name)
        if name in ("at", "block_until_ready") or (hasattr(np.ndarray, name) and not is_table):
            return getattr(held.array, name)
    value = _apply("user", getattr, getattr, (proxy, name), {})
    if not inspect.isroutine(value):
        return value

    def on_data(source: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(source, name)(*args, **kwargs)

    on_data.__name__ = name

    def method(*args: Any, **kwargs: Any) -> Any:
        if name == "dot" and _is_sparse_product(proxy, *args):
            return sparse_product(proxy, *args)
        return _apply("user", on_data, on_data, (proxy, *args), kwargs)

    return method


def _is_sparse_product(*operands: Any) -> bool:
    """Returns whether the operands include both a SciPy matrix and a JAX array with some axis."""
    has_array = any(
        isinstance(x, jax.Array) and x.ndim for x in operands if not isinstance(x, Proxy)
    )
    sources = (x.held.source for x in operands if isinstance(x, Proxy))
    return has_array and "scipy" in map(columns.library_of, sources)


def _operate(name: str, reader: Reader, operands: tuple) -> Any:
    """Applies the operator `name`, such as "add", to operands of which at least one is a proxy."""
    function = getattr(operator, f"__{name}__")
    first = next(x for x in operands if isinstance(x, Proxy)).held.source
    # For SciPy's older matrices, `*` is the product too.
    is_product = name == "matmul" or (name == "mul" and type(first).__name__.endswith("_matrix"))
    if is_product and _is_sparse_product(*operands):
        return sparse_product(*operands)
    # A column of labels is an index for an array, as it is for a latent.
    if name == "getitem" and isinstance(first, np.ndarray) and _has_labels(operands[1]):
        reader = "arrays"
    try:
        result = _apply(reader, function, function, operands, {})
    except Exception as error:
        if not (hasattr(error, FAILED_ON) and _only_an_array_can(name, first, operands[-1])):
            raise
        return _apply("arrays", function, function, operands, {})
    if name in _ARITHMETIC and _has_minus_one(result) and not any(map(_has_minus_one, operands)):
        notes.tag("wraps")
    return result


def _has_labels(index: Any) -> bool:
    """Returns whether some part of an index is a proxy of a column of labels."""
    parts = index if type(index) is tuple else (index,)
    sources = [x.held.source for x in parts if isinstance(x, Opaque)]
    return any(not np.ma.isMaskedArray(x) and not kinds.is_numeric(x) for x in sources)


def _only_an_array_can(name: str, source: Any, other: Any) -> bool:
    """Returns whether an operation that `source` has refused has just one meaning for its array."""
    if name != "getitem":
        has_categories = hasattr(getattr(source, "dtype", None), "categories")
        return name in _ARITHMETIC and (has_categories or columns.library_of(source) == "xarray")
    if columns.library_of(source) != "pandas" or getattr(source, "ndim", 0) != 1:
        return False
    index = getattr(source, "index", np.zeros(0))
    is_by_position = index.dtype.kind not in "iu" or (index == np.arange(len(index))).all()
    is_position = isinstance(other, int | np.integer) and -len(index) <= other < len(index)
    return type(other) is tuple or bool(is_position and is_by_position)


def _has_minus_one(value: Any) -> bool:
    numbers = np.asarray(value) if isinstance(value, Numbers) else np.zeros(0)
    return numbers.dtype.kind == "i" and bool((numbers == -1).any())


class _Forwarding(Proxy):
    """The behaviour that all proxies share: each operation is passed to the object that is held."""

    # pandas leaves an operation to the operand with the higher priority. A DataFrame's is 4,000.
    __pandas_priority__ = 10_000

    def __getattribute__(self, name: str) -> Any:
        if name == "held":
            return object.__getattribute__(self, "__dict__").get(name) or Held(
                np.asarray(self), "data"
            )
        frame = stack.caller()
        reader = _reader(frame)
        codes.note_free_function(self.held, frame)
        if name == "__class__":
            if stack.is_parsing_an_index(frame):
                return np.ndarray
            return type(self) if reader in ("jax", "arrays") else type(self.held.source)
        if name == "__jax_array__" and stack.is_finding_a_type(frame):
            raise AttributeError(name)
        if name.startswith(("__", "tree_")) and hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if reader in ("jax", "arrays"):
            if name.startswith("_") or not (hasattr(np.ndarray, name) or name == "at"):
                raise AttributeError(name)
            return getattr(_seen_by("arrays" if name == "at" else reader, self), name)
        if reader == "owner" or name.startswith("_"):
            return getattr(self.held.source, name)
        return _attribute(self, name)

    def __jax_array__(self) -> jax.Array:
        array = self.held.array
        return array.refuse() if isinstance(array, Masked) else array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            function = getattr(jnp, ufunc.__name__)
            return (function if method == "__call__" else getattr(function, method))(
                *args, **kwargs
            )

        reader = _reader(stack.caller())
        return _call_numpy(reader, getattr(ufunc, method), on_arrays, args, kwargs)

    def __array_function__(self, function: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            module = jnp.linalg if "linalg" in function.__module__ else jnp
            return getattr(module, function.__name__)(*args, **kwargs)

        return _call_numpy(_reader(stack.caller()), function, on_arrays, args, kwargs)

    def __iter__(self) -> Iterator:
        frame = stack.caller()
        codes.note_free_function(self.held, frame)
        reduced = reductions.for_builtin(conversions.builtin_called(frame), self.held)
        return iter(reduced) if reduced else _apply(_reader(frame), iter, iter, (self,), {})

    def __contains__(self, item: Any) -> bool:
        return _apply("user", operator.contains, operator.contains, (self, item), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        source = self.held.source
        is_own_array = isinstance(source, np.ndarray) and source.flags.writeable
        is_own_array &= isinstance(self, Opaque) or np.shares_memory(source, np.asarray(self))
        is_new_column = self.held.has_rows and isinstance(key, str)
        if not (is_own_array or is_new_column) or isinstance(value, jax.Array):
            raise usage_error(
                f"the model assigns to entries of {self.held.what}.",
                "Make a new value, with np.where or x.at[i].set(value).",
            )
        _apply("user", operator.setitem, operator.setitem, (self, key, value), {})
        self.held.has_changed()

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.held.source, name, value.held.source if isinstance(value, Proxy) else value)
        self.held.has_changed()

    def __round__(self, *digits: int) -> Any:
        return _apply("user", round, round, (self, *digits), {})

    def __copy__(self) -> Any:
        return _attribute(self, "copy")()


def _define_operators() -> None:
    """Gives `_Forwarding` its operators, and its conversions such as `__len__`."""

    def operation(name: str, is_reflected: bool) -> Callable:
        def method(self: Proxy, *others: Any) -> Any:
            operands = (*others, self) if is_reflected else (self, *others)
            return _operate(name, _reader(stack.caller()), operands)

        return method

    def conversion(function: Callable) -> Callable:
        return lambda self, *args: function(self.held.source, *args)

    for name in (*_ARITHMETIC, *_OTHER_OPERATORS):
        setattr(_Forwarding, f"__{name}__", operation(name, False))
    for name in _ARITHMETIC:
        setattr(_Forwarding, f"__r{name}__", operation(name, True))
        # The model runs several times, so `x -= 1` must leave the user's own array as it is.
        setattr(_Forwarding, f"__i{name}__", operation(name, False))
    for function in _CONVERSIONS:
        setattr(_Forwarding, f"__{function.__name__}__", conversion(function))


_define_operators()


class Numbers(_Forwarding, np.ndarray):  # type: ignore[misc]
    """A proxy for numbers that JAX's precision can hold. It is a NumPy array, so JAX accepts it."""


@jax.tree_util.register_pytree_node_class
class Opaque(_Forwarding):
    """A proxy for tables, labels, gaps and unchecked numbers, whose array JAX has to ask for."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        frame = stack.caller()
        codes.note_free_function(self.held, frame)
        return np.array(_seen_by(_reader(frame), self), dtype, copy=copy)

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [self.held.rows if self.held.has_rows else self.held.array], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Any]) -> Any:
        return children[0]
