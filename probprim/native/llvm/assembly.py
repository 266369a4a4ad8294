"""Writes LLVM's assembly as text. A `Register` is a scalar or a vector, with Python's operators."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, BYTE, INDEX = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        name = "float" if dtype.itemsize == 4 else "double"
    else:
        name = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _suffix(dtype: np.dtype, lanes: int) -> str:
    """Returns the ending by which LLVM tells the versions of an intrinsic apart."""
    name = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return name if lanes == 1 else f"v{lanes}{name}"


def _literal(number: Any, dtype: np.dtype) -> str:
    """Returns a number as LLVM spells it. An integer is wrapped into the signed range."""
    if dtype.kind == "f":  # LLVM takes a float of either width as the bits of a double.
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


class Function:
    """A function under construction. `definitions` holds, by name, all else in its module."""

    def __init__(self, definitions: dict[str, str]):
        self.definitions = definitions
        self.lines = ["entry:"]
        self.block = "entry"
        self._numbers = itertools.count()

    def text(self, header: str) -> str:
        return "\n".join([f"define {header} nounwind {{", *self.lines, "}"])

    def new_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def assign(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its result."""
        name = self.new_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> "Register":
        """Appends an instruction, and returns its result as a register of this type."""
        return Register(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: Any, dtype: np.dtype, lanes: int = 1) -> "Register":
        text = _literal(number, dtype)
        splat = text if lanes == 1 else f"splat ({type_name(dtype)} {text})"
        return Register(self, splat, dtype, lanes)

    def vector(self, numbers: Sequence[int], dtype: np.dtype) -> "Register":
        entries = ", ".join(f"{type_name(dtype)} {number}" for number in numbers)
        return Register(self, f"<{entries}>", dtype, len(numbers))

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin(self, label: str) -> None:
        """Starts the block with this label, to which later instructions belong."""
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, flag: "Register", if_true: str, if_false: str) -> None:
        self.lines.append(f"br {flag}, label %{if_true}, label %{if_false}")

    def phi(self, incoming: Sequence[tuple["Register", str]]) -> "Register":
        """Returns the value that belongs to the block from which control came."""
        first = incoming[0][0]
        cases = ", ".join(f"[{value.name}, %{block}]" for value, block in incoming)
        return self.value(f"phi {first.type} {cases}", first.dtype, first.lanes)

    @contextlib.contextmanager
    def loop(self, *start: "Register") -> Iterator[list["Register"]]:
        """Begins a loop that carries these values, and yields a list of them as one pass sees them.

        The caller replaces each by its next value, and then branches back to the block it began in.
        """
        before, head = self.block, self.new_label()
        self.jump(head)
        self.begin(head)
        first_line = len(self.lines)
        carries = [self.phi([(value, before)]) for value in start]
        yield carries
        for line, value in enumerate(carries, first_line):
            self.lines[line] += f", [{value.name}, %{self.block}]"

    @contextlib.contextmanager
    def counting(self, stop: int, step: int, *start: "Register") -> Iterator[list["Register"]]:
        """Does what `loop` does, with a counter from 0 to `stop` as the first value in the list."""
        if stop <= step:
            yield [self.constant(0, INDEX), *start]
            return
        with self.loop(self.constant(0, INDEX), *start) as carries:
            head, counter = self.block, carries[0]
            yield carries
            # As a vector of one, the counter is hidden from LLVM's strength reduction of loops.
            # That pass would take a third of the time to compile, and gain nothing here.
            boxed = self.assign(f"bitcast {counter} to <1 x i64>")
            boxed = self.assign(f"add <1 x i64> {boxed}, <i64 {step}>")
            carries[0] = self.value(f"bitcast <1 x i64> {boxed} to i64", INDEX)
            goes_on = carries[0] < stop
            after = self.new_label()
            self.branch(goes_on, head, after)
        self.begin(after)

    def load(self, pointer: str, dtype: np.dtype, lanes: int = 1) -> "Register":
        if dtype == BOOL:
            byte = self.load(pointer, BYTE, lanes)
            return self.value(f"trunc {byte} to {type_name(BOOL, lanes)}", BOOL, lanes)
        return self.value(f"load {type_name(dtype, lanes)}, ptr {pointer}, align 1", dtype, lanes)

    def store(self, value: "Register", pointer: str) -> None:
        value = value.astype(BYTE) if value.dtype == BOOL else value
        self.lines.append(f"store {value}, ptr {pointer}, align 1")


def _operator(floats: str, signed: str, unsigned: str = "", flags: str = "") -> Any:
    """Returns the method for an operator, given its instruction for each kind of number."""
    names = {"f": floats, "i": signed, "u": unsigned or signed, "b": flags or unsigned or signed}

    def method(x: "Register", y: Any) -> "Register":
        name = names[x.dtype.kind]
        dtype = BOOL if "cmp" in name else x.dtype
        return x.function.value(f"{name} {x}, {x.like(y).name}", dtype, x.lanes)

    return method


def _reflected(method: Callable) -> Any:
    return lambda x, y: method(x.like(y), x)


class Register:
    """A scalar or a vector in a function, whose operators append instructions to that function.

    Each operator is one instruction, so an integer must not be divided by 0, or shifted by its
    width or more.
    """

    __slots__ = ("dtype", "function", "lanes", "name")

    def __init__(self, function: Function, name: str, dtype: np.dtype, lanes: int):
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def like(self, number: Any) -> "Register":
        """Returns a number as a constant of this type. A register is returned as it is."""
        if type(number) is Register:
            return number
        return self.function.constant(number, self.dtype, self.lanes)

    __add__ = __radd__ = _operator("fadd", "add", flags="or")
    __mul__ = __rmul__ = _operator("fmul", "mul", flags="and")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = _operator("fdiv", "sdiv", "udiv")
    __mod__ = _operator("frem", "srem", "urem")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__ = _operator("fcmp oeq", "icmp eq")
    __ne__ = _operator("fcmp une", "icmp ne")
    __rsub__ = _reflected(__sub__)
    __rtruediv__ = _reflected(__truediv__)

    def __neg__(self) -> "Register":
        if self.dtype.kind != "f":
            return 0 - self
        return self.function.value(f"fneg {self}", self.dtype, self.lanes)

    def __invert__(self) -> "Register":
        return self ^ -1

    def intrinsic(self, name: str, *others: Any, last: str = "") -> "Register":
        """Calls one of LLVM's own functions on this value and others of its type.

        `last` is the text of any further arguments, with its leading comma.
        """
        arguments = ", ".join(str(self.like(x)) for x in (self, *others)) + last
        callee = f"@llvm.{name}.{_suffix(self.dtype, self.lanes)}"
        return self.function.value(
            f"call {self.type} {callee}({arguments})", self.dtype, self.lanes
        )

    def astype(self, dtype: Any) -> "Register":
        """Converts as XLA does: a float beyond an integer's range saturates, and NaN gives 0."""
        dtype, old = np.dtype(dtype), self.dtype
        result = type_name(dtype, self.lanes)
        if result == self.type:
            return Register(self.function, self.name, dtype, self.lanes)
        if dtype == BOOL:
            return self != 0
        if old.kind == "f" and dtype.kind != "f":
            types = f"{_suffix(dtype, self.lanes)}.{_suffix(old, self.lanes)}"
            callee = f"@llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{types}"
            return self.function.value(f"call {result} {callee}({self})", dtype, self.lanes)
        if old.kind == "f":
            name = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif dtype.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return self.function.value(f"{name} {self} to {result}", dtype, self.lanes)

    def view(self, kind: str) -> "Register":
        """Returns the same bits as a float ("f"), or a signed ("i") or unsigned ("u") integer."""
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        if (kind == "f") == (self.dtype.kind == "f"):
            return self.astype(dtype)
        result = type_name(dtype, self.lanes)
        return self.function.value(f"bitcast {self} to {result}", dtype, self.lanes)

    def lane(self, place: int) -> "Register":
        if self.lanes == 1:
            return self
        return self.function.value(f"extractelement {self}, i32 {place}", self.dtype)

    def shuffled(self, places: Sequence[int]) -> "Register":
        """Returns a vector of the lanes at `places`, or a scalar if there is only one place."""
        if len(places) == 1:
            return self.lane(places[0])
        mask = self.function.vector(places, np.dtype(np.int32))
        instruction = f"shufflevector {self}, {self.type} poison, {mask}"
        return self.function.value(instruction, self.dtype, len(places))

    def repeated(self, lanes: int) -> "Register":
        """Returns a vector that has this scalar in each of its `lanes`."""
        if lanes == 1:
            return self
        if not self.name.startswith("%"):
            return Register(self.function, f"splat ({self})", self.dtype, lanes)
        return vector_of([self], lanes).shuffled([0] * lanes)


def vector_of(scalars: Sequence[Register], lanes: int) -> Register:
    """Returns a vector whose first lanes are `scalars`. Any other lanes are undefined."""
    first = scalars[0]
    vector = Register(first.function, "poison", first.dtype, lanes)
    for place, scalar in enumerate(scalars):
        instruction = f"insertelement {vector}, {scalar}, i32 {place}"
        vector = first.function.value(instruction, first.dtype, lanes)
    return vector


def where(flag: Register, if_true: Any, if_false: Any) -> Register:
    """Selects by `flag`, lane by lane. One of the two choices may be a plain number."""
    like = if_true if type(if_true) is Register else if_false
    instruction = f"select {flag}, {like.like(if_true)}, {like.like(if_false)}"
    return flag.function.value(instruction, like.dtype, like.lanes)


def subroutine(formula: Callable[..., Register]) -> Callable[..., Register]:
    """Wraps a long formula, so that each program compiles it once and calls it at each use.

    Its operands and its result all have one type.
    """

    @functools.wraps(formula)
    def call(*operands: Register) -> Register:
        x = operands[0]
        name = f"@{formula.__name__}.{_suffix(x.dtype, x.lanes)}"
        if name not in x.function.definitions:
            inner = Function(x.function.definitions)
            parameters = [Register(inner, inner.new_name(), x.dtype, x.lanes) for _ in operands]
            inner.lines.append(f"ret {formula(*parameters)}")
            header = f"internal {x.type} {name}({', '.join(map(str, parameters))})"
            x.function.definitions[name] = inner.text(header)
        arguments = ", ".join(map(str, operands))
        return x.function.value(f"call {x.type} {name}({arguments})", x.dtype, x.lanes)

    return call
