"""Variable elimination, with plates and chains (Obermeyer et al. 2019), and joint draws.

A sum over one variable distributes over the terms that do not read it. So the terms that do read it
are added up, the variable is summed out of their total, and the result takes their place. All the
entries along a plate are summed out at once. A variable that is read at shifted positions forms a
chain, and is summed out by the forward algorithm. The cheapest variable goes first. If none can go,
an axis is made joint, and the work starts again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..._util.compat import Jaxpr
from ..._util.surrogates import with_value
from ...distributions.special import log_with_finite_slope
from ...optimize import prefixes
from . import alignment
from .alignment import Group
from .loops import LoopTabulator
from .tables import Axes, Tabulated, Variable, is_too_large, num_values

T = TypeVar("T")
# A function from labels, one array for each variable, to arrays whose entries add up to a log
# density.
Terms = Callable[[list[jax.Array]], list[jax.Array]]
# A sum along an axis of at most this length is written out, since XLA is quicker over a few slices
# than over a short axis. The length is a judgement: a longer one makes the program larger.
_MOST_UNROLLED = 4


class TooLarge(Exception):
    """Raised when a sum would run over too many joint values, `size`, of some variables."""

    def __init__(self, variables: Sequence[Variable], size: int):
        self.names, self.size = list(dict.fromkeys(one.name for one in variables)), size


class Mixed(Exception):
    """Raised when some `axes` of the variables cannot be taken one entry at a time."""

    def __init__(self, axes: Axes):
        self.axes = axes


def with_joint_axes(attempt: Callable[[list[Variable]], T], variables: list[Variable]) -> T:
    """Returns `attempt(variables)`. If that raises `Mixed`, makes those axes joint and retries."""
    while True:
        try:
            return attempt(variables)
        except Mixed as error:
            variables = [
                dataclasses.replace(one, joint=one.joint | {i for x, i in error.axes if x is one})
                for one in variables
            ]


def tabulate(jaxpr: Jaxpr, arguments: list[Tabulated]) -> list[Tabulated]:
    """Returns the tables of a jaxpr's outputs, split into their parts, or raises `Mixed`."""
    terms = [y for x in LoopTabulator().run(jaxpr, arguments) for y in x.parts or (x,)]
    if mixed := frozenset().union(*(term.mixed for term in terms)):
        raise Mixed(mixed)
    return terms


def log_sum(terms: Terms, variables: list[Variable]) -> jax.Array:
    """Returns the log of the sum of the density over all labels."""
    return _solve(functools.partial(_eliminate, key=None), terms, variables)


def draw(key: jax.Array, terms: Terms, variables: list[Variable]) -> list[jax.Array]:
    """Draws the labels of all variables jointly, in proportion to the density.

    Each sum passes its gradient to one of its terms, drawn at random. So the gradient for a zero
    weight on each label marks the ones that a backward pass would draw.
    """

    def drawn(tables: list[Tabulated], variables: list[Variable]) -> list[jax.Array]:
        def weighted(weights: list) -> jax.Array:
            more = (_summed(Tabulated.of(*pair)) for pair in zip(variables, weights))
            return _eliminate([*tables, *more], variables, key)

        zeros = [
            jnp.zeros((one.size, *(n if i in one.plates else 1 for i, n in enumerate(one.shape))))
            for one in variables
        ]
        marks = jax.grad(weighted)(zeros)
        return [_as_labels(one, x.argmax(0)) for one, x in zip(variables, marks)]

    return _solve(drawn, terms, variables)


def independent_logits(terms: Terms, variable: Variable) -> jax.Array | None:
    """Returns each entry's log weights along a last axis, or None if a term ties two entries."""

    def logits(tables: list[Tabulated], variables: list[Variable]) -> jax.Array | None:
        group = alignment.group_around(variables[0], tables)
        if variables[0].block > 1 or group is None or group.time is not None:
            return None
        total = alignment.total(group)
        if math.prod(total.shape) != math.prod(variable.shape):
            return None
        return jnp.moveaxis(total.filled(total.names), 0, -1).reshape(*variable.shape, -1)

    return _solve(logits, terms, [variable])


def _solve(use: Callable[..., T], terms: Terms, variables: list[Variable]) -> T:
    """Tabulates the terms, and returns `use(tables, variables)`, with joint axes where needed."""
    jaxpr = jax.make_jaxpr(terms)([jnp.zeros(one.shape, int) for one in variables])

    def attempt(variables: list[Variable]) -> T:
        for one in variables:
            if is_too_large(Tabulated.of(one).names):
                raise TooLarge([one], one.size)
        tables = tabulate(jaxpr, [Tabulated.of(one, _all_labels(one)) for one in variables])
        if table := next((table for table in tables if table.array is None), None):
            raise TooLarge([read.variable for read in table.reads], num_values(table.names))
        return use(list(map(_summed, tables)), variables)

    return with_joint_axes(attempt, variables)


def _all_labels(variable: Variable) -> jax.Array:
    """Returns every joint value of the variable's block, along a new first axis."""
    shape = [n if i in variable.joint else 1 for i, n in enumerate(variable.shape)]
    return variable.labels(jnp.arange(variable.size)).reshape(variable.size, *shape)


def _as_labels(variable: Variable, numbers: jax.Array) -> jax.Array:
    """Returns the variable's labels, given the number of the joint value of each block."""
    joint = sorted(variable.joint)
    blocks = variable.labels(numbers.squeeze(joint))
    blocks = blocks.reshape(*blocks.shape[:-1], *(variable.shape[i] for i in joint))
    return jnp.moveaxis(blocks, range(-len(joint), 0), joint)


def _summed(term: Tabulated) -> Tabulated:
    """Sums the term over the axes along which it reads no variable."""
    kept = sorted({at.axis for read in term.reads for at in read.indices} - {None})
    gone = [axis for axis in range(len(term.shape)) if axis not in kept]
    repeats = math.prod(term.shape[axis] for axis in gone if term.is_constant(axis))
    array = jnp.sum(term.array, [len(term.names) + axis for axis in gone]) * repeats
    table = Tabulated(tuple(term.shape[axis] for axis in kept), array, term.names)
    return table.moved(lambda at: at if at.axis is None else at._replace(axis=kept.index(at.axis)))


def _eliminate(
    terms: list[Tabulated], variables: list[Variable], key: jax.Array | None
) -> jax.Array:
    """Sums all the variables out of the terms, and returns the log sum. For `key`, see `draw`."""
    left = list(variables)
    while left:
        group = _cheapest(left, terms)
        left = [one for one in left if one not in group.variables]
        used = {one.term for one in group.placements}
        own_key = None if key is None else jax.random.fold_in(key, len(left))
        terms = [*(term for term in terms if term not in used), _summed(_sum_out(group, own_key))]
    return sum((term.array for term in terms), jnp.zeros(()))


def _cheapest(variables: list[Variable], terms: list[Tabulated]) -> Group:
    """Returns the group to sum out next.

    If no group is small enough, it raises `Mixed` for the plate with the fewest joint values, or
    `TooLarge` if no plate is left.
    """
    groups = [group for one in variables if (group := alignment.group_around(one, terms))]
    if small := [group for group in groups if not is_too_large(group.names)]:
        return min(small, key=lambda group: group.cost)
    if axes := [(one, i) for one in variables for i in one.plates]:
        raise Mixed(frozenset([min(axes, key=lambda x: x[0].size ** x[0].shape[x[1]])]))
    names = min(groups, key=lambda group: group.cost).names
    raise TooLarge([read.variable for read in names], num_values(names))


def _sum_out(group: Group, key: jax.Array | None) -> Tabulated:
    """Returns the total of the group's terms, with the group's variables summed out."""
    total, scale = alignment.total(group), group.variables[0].scale
    # A minibatch's weight goes on each row's sum, not on the terms inside it.
    array = total.filled(total.names) if scale is None else total.filled(total.names) / scale
    count = len(total.names) - len(group.others)
    if group.time is None:
        summed = Tabulated(total.shape, _reduce(array, key), total.names[count:])
    else:
        lengths = [len(group.window(one)) for one in group.variables]
        array = _forward(jnp.moveaxis(array, len(total.names) + group.time, 0), lengths, key)
        shape = tuple(1 if i == group.time else n for i, n in enumerate(total.shape))
        array = jnp.expand_dims(array, len(group.others) + group.time)
        summed = Tabulated(shape, array, total.names[count:])
    return summed if scale is None else dataclasses.replace(summed, array=summed.array * scale)


def _forward(steps: jax.Array, lengths: list[int], key: jax.Array | None) -> jax.Array:
    """Returns the log sum over a chain, by the forward algorithm.

    The first axis of `steps` is time. Then come the axes of each variable's window, from the oldest
    label to the newest, and `lengths` has their number for each variable.
    """
    ends = [sum(lengths[: i + 1]) for i in range(len(lengths))]
    oldest = [end - length for end, length in zip(ends, lengths)]
    newest = [end - 1 for end in ends]

    def over(table: jax.Array, axes: Sequence[int], key: jax.Array | None) -> jax.Array:
        table = jnp.moveaxis(table, axes, range(len(axes)))
        return _reduce(table.reshape(-1, *table.shape[len(axes) :]), key)

    def advance(message: jax.Array, inputs: tuple) -> tuple[jax.Array, None]:
        return over(jnp.expand_dims(message, newest) + inputs[0], oldest, inputs[1]), None

    key, keys = (None, None) if key is None else (key, jax.random.split(key, len(steps)))
    shape = [n for i, n in enumerate(steps.shape[1:]) if i not in oldest]
    first, num_axes = jnp.zeros(shape, steps.dtype), ends[-1] - len(lengths)
    if key is None and prefixes.pays(len(steps), math.prod(shape[:num_axes])):
        last = _at_once(
            lambda message, step: advance(message, (step, None))[0], first, steps, num_axes
        )
    else:
        last, _ = lax.scan(advance, first, (steps, keys))
    final_key = None if key is None else jax.random.fold_in(key, len(steps))
    return over(last, range(num_axes), final_key)


def _at_once(advance: Callable, first: jax.Array, steps: jax.Array, num_axes: int) -> jax.Array:
    """Returns the forward algorithm's last message, by a parallel product of the steps' matrices.

    The first `num_axes` axes of a message hold the chain's state.
    """
    count = math.prod(first.shape[:num_axes])
    certain = jnp.log(jnp.eye(count, dtype=first.dtype)).reshape(
        count, *first.shape[:num_axes], *[1] * (first.ndim - num_axes)
    )

    def matrix(step: jax.Array) -> jax.Array:
        rows = jax.vmap(advance, (0, None))(certain + first, step)
        return rows.reshape(count, count, *first.shape[num_axes:])

    def join(earlier: jax.Array, later: jax.Array) -> jax.Array:
        return _reduce(earlier.swapaxes(0, 1)[:, :, None] + later[:, None], None)

    whole = prefixes.prefixes(join, jax.vmap(matrix)(steps))[-1]
    return _reduce(whole, None).reshape(first.shape)


def _reduce(table: jax.Array, key: jax.Array | None) -> jax.Array:
    """Returns the log of the sum of exponentials along the first axis.

    With a key, the whole gradient goes to one term, which is drawn in proportion to its weight.
    """
    if key is not None:
        fixed = lax.stop_gradient(table)
        chosen = jax.random.categorical(key, jnp.where(jnp.isnan(fixed), -jnp.inf, fixed), axis=0)
        return with_value(jnp.take_along_axis(table, chosen[None], 0)[0], log_sum_exp(fixed))
    return log_sum_exp(table)


def log_sum_exp(table: jax.Array) -> jax.Array:
    """Returns the log of the sum of exponentials along the first axis, with a finite gradient."""
    is_short = len(table) <= _MOST_UNROLLED
    top = functools.reduce(jnp.maximum, table) if is_short else table.max(0)
    top = lax.stop_gradient(jnp.where(jnp.isfinite(top), top, 0))
    terms = jnp.exp(table - top)
    total = functools.reduce(jnp.add, terms) if is_short else terms.sum(0)
    return top + log_with_finite_slope(total)
