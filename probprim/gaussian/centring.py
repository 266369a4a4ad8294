"""Makes the variables of a graph those of the centred model, and cuts the loops of its scans.

In `x = mu + tau * z`, with nothing else reading `z`, the product can be the variable and `z` can
be computed from it. The same goes for `L @ z`, `cumsum(z)` and the innovations of a scan. Then the
coefficients in the likelihood are fixed, and a chain's density reads only neighbouring steps.

Such a new variable is called a pivot. Every step from the latent to its pivot is invertible and
affine, so the change of variables is exact, and its log determinant is a sum over the steps.
"""

import collections
import enum
import functools
import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._util import compat
from ..flat.affinity import RESHAPES
from ..flat.carries import CarryKind
from ..flat.expressions import Step, Value, upstream
from ..flat.graph import FlatGraph, compute
from ..jaxpr.dataflow import Marks
from .dependence import NONLINEAR, OTHER, Dependence

# A window is written out once for each of its entries, so the graph grows with its length, and a
# longer one becomes a state. A lower limit would give short lags needless states. This is a round
# choice.
_LONGEST_WINDOW = 32


class Latent(NamedTuple):
    """One array of a latent, as two inputs of the graph: to its `own` density, and to all else."""

    own: Value
    used: Value


class Pivot(NamedTuple):
    """A value that can be a variable, and the latent as a function of it.

    `log_det` is the log determinant of that function's Jacobian. `is_regular` is false where a
    coefficient is zero, so that 1 has had to stand in for it.
    """

    variable: Value
    latent: Value
    log_det: Value
    is_regular: Value


def find_pivots(
    graph: FlatGraph, marks: Dependence, latents: Sequence[Latent], outputs: Sequence[Value]
) -> dict[Latent, Pivot]:
    """Returns a pivot for each latent that has one.

    The path from a latent goes on while each value has a single reader that can be inverted. The
    pivot is the result of the last step on that path that is worth undoing.
    """
    ends = [*outputs, *graph.histories.values()]
    readers: dict[Value, list[Step | None]] = collections.defaultdict(list)
    for step in upstream(ends, graph.histories.__contains__)[0]:
        for operand in step.operands:
            readers[operand].append(step)
    for value in ends:
        readers[value].append(None)
    pivots: dict[Latent, Pivot] = {}
    taken: set[Step] = set()
    for latent in latents:
        path: list[tuple[Step, int]] = []
        value, length = latent.used, 0
        while len(readers[value]) == 1:
            (reader,) = readers[value]
            if reader is None or reader in taken:
                break
            position = reader.operands.index(value)
            if not _is_invertible(reader, position, marks):
                break
            path.append((reader, position))
            if _is_worth_undoing(reader, position, marks, graph):
                length = len(path)
            value = reader.results[0]
        if length:
            taken.update(step for step, _ in path[:length])
            pivots[latent] = _pivot(graph, path[:length])
    return pivots


def _is_invertible(step: Step, position: int, marks: Dependence) -> bool:
    """Returns whether the operand at `position` can be recovered from the step's result."""
    name, value = step.eqn.primitive.name, step.operands[position]
    if NONLINEAR in marks[step.results[0]] or step.results[0].size != value.size:
        return False
    if name == "dot_general":
        (left, _), (batch, _) = step.eqn.params["dimension_numbers"]
        return len(step.operands[1 - position].shape) == 2 and len(left) == 1 and not batch
    return name in (*RESHAPES, "broadcast_in_dim", "neg", "add", "sub", "mul", "div", "cumsum")


def _is_worth_undoing(step: Step, position: int, marks: Dependence, graph: FlatGraph) -> bool:
    """Returns whether the step's result would be a better variable than its operand.

    That holds for a running sum, for a sum with a carry that depends on the variables, and for a
    product or quotient with something that depends on another latent.
    """
    name, other = step.eqn.primitive.name, step.operands[position - 1]
    if name in ("add", "sub"):
        sources = upstream([other], graph.histories.__contains__)[1]
        return any(x in graph.histories and marks.variables(x) for x in sources)
    return name == "cumsum" or (len(step.operands) == 2 and OTHER in marks[other])


def _pivot(graph: FlatGraph, path: list[tuple[Step, int]]) -> Pivot:
    """Returns the pivot at the end of a path of steps, each with the position of its operand."""
    others = [[x for i, x in enumerate(step.operands) if i != at] for step, at in path]

    def undo(value: jax.Array, *arrays: jax.Array) -> tuple:
        log_det, is_regular = jnp.zeros((), value.dtype), jnp.array(True)
        remaining = list(arrays)
        for (step, position), some in zip(reversed(path), reversed(others)):
            value, change, is_fine = _undone(
                step, position, value, *(remaining.pop() for _ in some)
            )
            log_det, is_regular = log_det + change, is_regular & is_fine
        return value, log_det, is_regular

    variable = path[-1][0].results[0]
    return Pivot(variable, *graph.call(undo, variable, *(x for some in others for x in some)))


def _undone(step: Step, position: int, result: jax.Array, other: Any = None) -> tuple:
    """Inverts one step for the operand at `position`, given its result and its `other` operand.

    Returns that operand, the log determinant of the inverse, and whether the inverse is regular.
    """
    name, operand = step.eqn.primitive.name, step.operands[position]
    if name == "add":
        return result - other, 0.0, True
    if name == "sub":
        return other - result if position else result + other, 0.0, True
    if name == "cumsum":
        return _running_sum(-result, result, **step.eqn.params), 0.0, True
    if name in ("mul", "div"):
        factor = jnp.where(other == 0, 1, other)
        log_size = jnp.log(jnp.abs(factor)).sum() * (result.size // factor.size)
        if name == "div":
            return result * factor, log_size, (other != 0).all()
        return result / factor, -log_size, (other != 0).all()
    # The inverse of a linear map is the transpose of that with the inverse transposed matrix.
    log_det: Any = 0.0
    is_regular: Any = True
    if name == "dot_general":
        is_regular = jnp.linalg.slogdet(other)[0] != 0
        other = jnp.where(is_regular, other, jnp.eye(len(other)))
        log_det = -jnp.linalg.slogdet(other)[1] * (result.size // len(other))
        other = jnp.linalg.inv(other).T

    def linear(x: jax.Array) -> jax.Array:
        operands = [x if i == position else other for i in range(len(step.operands))]
        return compat.rebind(step.eqn, operands)[0]

    like = jax.ShapeDtypeStruct(operand.shape, operand.aval.dtype)
    return jax.linear_transpose(linear, like)(result)[0], log_det, is_regular


class Carries(enum.Enum):
    """How to write the carries of scans that do not forget, and running sums that have no pivot.

    A short window of past values can be written out as those values. Any affine carry can become a
    variable of its own, called a state, which a constraint ties to the step before. Otherwise the
    carry stays a sum over all earlier steps.
    """

    WINDOWS = (True, False)
    SUMS = (False, False)
    WINDOWS_AND_STATES = (True, True)
    STATES = (False, True)


class Centred(NamedTuple):
    """A graph with other variables, as `centred` makes it.

    Attributes:
        pivots: The pivots that could be kept, because they make no cycle.
        states: For each state, the value that it must equal.
        has_carries: Whether another choice of `Carries` could give another graph.
        run: Computes results of the graph, as `run(given, variables, unknown, results)`. There is a
            variable for each latent and then for each state. A carry that forgets needs no
            scan. A window forgets after some iterations, and holds `unknown` until then. No result
            should depend on `unknown`.
    """

    pivots: dict[Latent, Pivot]
    states: dict[Value, Value]
    has_carries: bool
    run: Callable


def centred(
    graph: FlatGraph,
    marks: Dependence,
    latents: Sequence[Latent],
    pivots: Mapping[Latent, Pivot],
    outputs: Sequence[Value],
    carries: Carries,
) -> Centred:
    """Returns the graph in terms of the pivots, with its scans cut as `carries` says.

    A history is a carry's value before every iteration of its scan. A link computes a history from
    the body's results, which cuts the scan, or computes a latent from its pivot. The links must run
    in some order, so each cycle among them is broken by giving up a history's link, or else a
    pivot. A history without a link becomes a state if it is affine and `carries` allows states.
    Otherwise its scan still computes it.

    `outputs` are the values that the caller will need. They serve to find the running sums that may
    become states.
    """
    has_windows, has_states = carries.value
    pivots = dict(pivots)
    histories = {x: source for x, source in graph.histories.items() if marks.variables(x)}
    lasting: dict[Value, Value] = {}  # The histories that cannot be cut, with their sources.
    while True:
        links = histories | {x: one.latent for latent, one in pivots.items() for x in latent}
        ends = {*links, *(one.variable for one in pivots.values())}
        ends |= {x for x in lasting if has_states and marks.is_affine(x)}
        needs = {x: set(upstream([links[x]], ends.__contains__)[1]) & links.keys() for x in links}
        windows = {x for x in histories if x in needs[x]}
        stuck = [
            x
            for x in histories
            if x in windows and not (has_windows and _is_window(x, links[x], ends))
        ]
        if stuck:
            lasting[stuck[0]] = histories.pop(stuck[0])
            continue
        try:
            sorter = graphlib.TopologicalSorter({x: needs[x] - (windows & {x}) for x in links})
            order = list(sorter.static_order())
            break
        except graphlib.CycleError as error:
            if stuck := [x for x in error.args[1] if x in histories]:
                lasting[stuck[0]] = histories.pop(stuck[0])
            else:
                del pivots[next(x for x in pivots if not set(x).isdisjoint(error.args[1]))]
    steps = upstream([*outputs, *links.values(), *lasting.values()], ends.__contains__)[0]
    sums = [
        x for x in steps if x.results[0].operation == "cumsum" and marks.is_affine(x.results[0])
    ]
    states = {x: source for x, source in lasting.items() if x in ends}
    for step in sums if has_states else ():
        again = functools.partial(_running_sum, **step.eqn.params)
        (states[step.results[0]],) = graph.call(again, *step.results, *step.operands)

    def run(given: Mapping, variables: Sequence, unknown: jax.Array, results: Sequence) -> list:
        known = dict(given) | dict(zip(states, variables[len(latents) :]))
        for latent, x in zip(latents, variables):
            known |= dict.fromkeys([pivots[latent].variable] if latent in pivots else latent, x)
        for link in order:
            known[link] = jnp.broadcast_to(unknown, link.shape)
            for _ in range(1 + max(link.shape[1:], default=1) * (link in windows)):
                (known[link],) = compute(known, [links[link]])
        return compute(known, results)

    return Centred(pivots, states, bool(lasting or windows or sums), run)


def _running_sum(sums: jax.Array, terms: jax.Array, axis: int, reverse: bool) -> jax.Array:
    """Returns each running sum, computed from the one before it."""
    padding = [(0, 0, 0)] * sums.ndim
    padding[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return terms + lax.pad(sums, jnp.zeros((), sums.dtype), padding)


def _is_window(history: Value, source: Value, ends: set[Value]) -> bool:
    """Returns whether the carry is a short window, given the values at the `ends`."""
    marks = Dependence({history: Marks({0})}, upstream([source], ends.__contains__)[0])
    is_short = max(history.shape[1:], default=1) <= _LONGEST_WINDOW
    return is_short and CarryKind.of(marks[source]) is CarryKind.WINDOW
