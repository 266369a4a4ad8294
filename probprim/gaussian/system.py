"""Writes some latents' conditional density, given the others, as a least-squares problem.

A Gaussian site contributes minus half the sum of its squared residuals. A residual that is affine
in the variables is one sparse row, whose weights may depend on the data and on the other latents. A
`System` holds those residuals in a graph whose variables are those of the centred model.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..flat.expressions import Value, upstream
from ..flat.graph import FlatGraph, compute
from ..jaxpr.dataflow import Marks
from ..native import dispatch
from . import centring
from .blocks import SparseRows
from .centring import Carries
from .dependence import DATA, INDEXED, OTHER, SCALED, Dependence
from .ordering import Pattern
from .sites import SiteGraph, Whitened
from .terms import Terms, count_terms, linearize

# The data are tried with random values until the largest pattern has shown this many places, or
# this many times. Both are round choices. More trials take longer, and fewer make it likelier that
# a coincidence hides a link between variables.
_ENOUGH_NUMBERS, _MOST_TRIALS = 2**16, 32


class LinearResidual(NamedTuple):
    """The residuals `difference / scale`, where the scale is one number, or None for 1."""

    difference: Value
    scale: Value | None


@dataclass(frozen=True, eq=False)
class System:
    """The sites of a program as a graph of `variables`, one for each array of the latents `names`.

    Any further variables are states, which the `constraints` determine. See `Carries`.

    Attributes:
        inputs: The data, and then the arrays of the other latents.
        unknown: One more variable, which stands for what a scan's carry has not yet forgotten.
        latents: The arrays of `names`, with the `log_det` of their Jacobian by the variables.
        is_regular: Whether the variables are what they were meant to be. See `Pivot`.
        counts: The number of terms in each entry of an affine value.
    """

    sites: SiteGraph
    names: tuple[str, ...]
    marks: Dependence
    counts: dict[Value, int]
    inputs: list[Value]
    variables: list[Value]
    unknown: Value
    latents: list[Value]
    log_det: Value
    is_regular: Value
    equations: dict[str, list[LinearResidual]]
    log_probs: dict[str, Value]
    constraints: list[LinearResidual]  # There is one for all the states, or none.
    has_pivots: bool
    has_carries: bool
    _pivots: list[Value]  # The variables, in the graph of the sites.

    @property
    def size(self) -> int:
        return sum(one.size for one in self.variables)

    @property
    def num_states(self) -> int:
        return sum(one.difference.size for one in self.constraints)

    def with_states(self, white: list[jax.Array]) -> jax.Array:
        """Returns the latents' noise as one vector, with zeros for the states, which have none."""
        return jnp.concatenate([*white, *[jnp.zeros(self.num_states)] * bool(self.num_states)])

    @property
    def priors(self) -> list[LinearResidual]:
        """The equations of the priors of the latents `names`."""
        return [one for name in self.names for one in self.equations[name]]

    def given(self, data: list, latents: dict[str, list]) -> dict[Value, Any]:
        """Returns the array of each input. Any of `names` among the `latents` are ignored."""
        others = [x for name in self.sites.latents if name not in self.names for x in latents[name]]
        return dict(zip(self.inputs, [*data, *others], strict=True))

    def linearize(self, given: dict[Value, Any], results: Sequence[Value], **options: bool) -> Any:
        """Returns each result where the variables are zero, and its `Terms` if it is affine."""
        return linearize(self.marks, given, [*self.variables, self.unknown], results, **options)

    def rows(
        self, given: dict[Value, Any], equations: Sequence[LinearResidual]
    ) -> list[SparseRows]:
        """Returns a set of sparse rows for each equation."""
        offsets, terms = self.linearize(given, [one.difference for one in equations])
        scales = [x.scale and 1 / compute(given, [x.scale])[0].reshape(()) for x in equations]
        return [rows_of(*flat(one), x.ravel(), s) for one, x, s in zip(terms, offsets, scales)]

    def at(self, given: dict[Value, Any], v: jax.Array) -> dict[Value, Any]:
        """Returns `given` with the variables added, from their vector `v`."""
        pieces = jax.lax.split(v, [one.size for one in self.variables])
        arrays = {one: x.reshape(one.shape) for one, x in zip(self.variables, pieces)}
        return given | arrays | {self.unknown: jnp.zeros((), v.dtype)}

    def to_latents(self, given: dict[Value, Any], v: jax.Array) -> tuple[dict[str, list], Any, Any]:
        """Returns the latents' arrays by name at the variables `v`, `log_det` and `is_regular`."""
        log_det, is_regular, *arrays = compute(
            self.at(given, v), [self.log_det, self.is_regular, *self.latents]
        )
        each = iter(arrays)
        by_name = {name: [next(each) for _ in self.sites.latents[name]] for name in self.names}
        return by_name, log_det, is_regular

    def to_variables(self, data: list, latents: dict[str, list]) -> jax.Array:
        """Returns the vector of variables at which the latents have these arrays."""
        given = dict(zip(self.sites.data, data))
        for name, some in self.sites.latents.items():
            given |= {value: x for one, x in zip(some, latents[name]) for value in one}
        return jnp.concatenate([x.ravel() for x in compute(given, self._pivots)])

    def patterns(self, values: Sequence[Value], data: list | None = None) -> list[Pattern] | None:
        """Returns the pattern of each affine value, for `data`, or for any if that is None.

        The result is None if some value reads `unknown`.

        Indices are followed by trying random ones. A coincidence could hide a link between two
        variables, which `Factor.fits` would then report.
        """

        def places(*inputs: jax.Array) -> list[jax.Array]:
            terms = self.linearize(dict(zip(self.inputs, inputs)), values, wraps_indices=True)[1]
            return [flat(one).places.T for one in terms]

        largest = max([1, *(x.size * self.counts.get(x, 1) for x in values)])
        is_static = data is not None or all(INDEXED not in self.marks[x] for x in values)
        count = 1 if is_static else min(-(-_ENOUGH_NUMBERS // largest), _MOST_TRIALS)
        rng = np.random.default_rng(0)
        run = dispatch.quickly_compiled(places)
        with jax.core.eval_context():
            trials = [
                run(*(data or []), *(_random(rng, x) for x in self.inputs[len(data or []) :]))
                for _ in range(count)
            ]
        stacks = list(map(np.stack, zip(*trials)))
        if any(x.max(initial=0) > self.size for x in stacks):
            return None
        constraints = [one.difference for one in self.constraints]
        return [
            Pattern(
                stack,
                self._arrays_in(self.marks[x]),
                is_static=INDEXED not in self.marks[x],
                is_fixed=OTHER not in self.marks[x],
                is_constraint=x in constraints,
            )
            for stack, x in zip(stacks, values)
        ]

    def _arrays_in(self, marks: Marks) -> frozenset[int]:
        return frozenset(range(len(self.variables))) & marks

    def too_wide(
        self, results: Sequence[Value], most_numbers: int, most_serial: int
    ) -> list[Value]:
        """Returns the affine values behind `results` whose terms are too many to write out.

        A running sum, or a scan whose carry never forgets, may have `most_serial` in an entry.
        """

        def is_too_wide(x: Value) -> bool:
            most = most_serial if x.operation in ("cumsum", "scan") else math.isqrt(most_numbers)
            return self.counts[x] > most or x.size * self.counts[x] > most_numbers

        steps = upstream(results, lambda _: False)[0]
        read = {*results, *(x for step in steps for x in step.operands)}
        return [x for x in self.counts if x in read and is_too_wide(x)]

    def is_scaled(self, equation: LinearResidual) -> bool:
        """Returns whether an equation's coefficients depend on the other latents."""
        scale = self.marks[equation.scale] if equation.scale else ()
        return SCALED in self.marks[equation.difference] or OTHER in scale


def flat(terms: Terms) -> Terms:
    """Returns the places and the weights, shaped (term, entry)."""
    return Terms(*(x.reshape(len(x), -1) for x in terms))


def rows_of(
    places: jax.Array, weights: jax.Array, offsets: jax.Array, scale: Any = None
) -> SparseRows:
    """Returns a row for each entry of flat terms."""
    return SparseRows(places, weights[:, None], offsets[None], scale)


def _random(rng: np.random.Generator, like: Value) -> np.ndarray:
    """Returns a random array of a value's type, to stand for unknown data or latents."""
    dtype = like.aval.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), like.shape)  # type: ignore[return-value]
    if dtype.kind in "biu":
        return rng.integers(2 if dtype.kind == "b" else 2**20, size=like.shape).astype(dtype)
    return rng.standard_normal(like.shape).astype(dtype)


def system_of(
    sites: SiteGraph, names: Collection[str], *, centres: bool, carries: Carries
) -> System:
    """Builds the system whose variables stand for the latents `names`.

    Args:
        centres: Whether a non-centred latent, as `z` in `tau * z`, gives way to that product.
    """
    marks, latents = sites.dependence(names), sites.arrays(names)
    pairs = {name: [_equation(x, marks) for x in some] for name, some in sites.residuals.items()}
    ends, tree = jax.tree.flatten((pairs, sites.log_probs))
    pivots = centring.find_pivots(sites.graph, marks, latents, ends) if centres else {}
    pivots, states, has_carries, run = centring.centred(
        sites.graph, marks, latents, pivots, ends, carries
    )
    others = sites.arrays([name for name in sites.latents if name not in names])
    held = [pivots[one].variable if one in pivots else one.used for one in latents] + list(states)
    inputs = [Value(x.aval) for x in (*sites.data, *(one.used for one in others))]
    variables = [Value(x.aval) for x in held]
    unknown = Value(jax.core.ShapedArray((), held[0].aval.dtype))

    def whole(unknown: jax.Array, *arrays: jax.Array) -> list:
        data, rest = arrays[: len(sites.data)], arrays[len(sites.data) :]
        given = dict(zip(sites.data, data)) | {x: a for one, a in zip(others, rest) for x in one}
        extras = [x for one in pivots.values() for x in (one.log_det, one.is_regular)]
        wanted = ([*(x.used for x in latents), *ends], extras, list(states.items()))
        flat, tree = jax.tree.flatten(wanted)
        outs, extras, pairs = jax.tree.unflatten(
            tree, run(given, rest[len(others) :], unknown, flat)
        )
        gaps = [jnp.concatenate([(x - source).ravel() for x, source in pairs])] if pairs else []
        log_det, is_regular = sum(extras[::2], jnp.zeros(())), jnp.array([True, *extras[1::2]])
        return [log_det, is_regular.all(), *outs, *gaps]

    graph = FlatGraph()
    log_det, is_regular, *outs = graph.call(whole, unknown, *inputs, *variables)
    kinds = [DATA] * len(sites.data) + [OTHER] * len(others) + list(range(len(variables) + 1))
    marks = Dependence(
        {x: Marks({kind}) for x, kind in zip([*inputs, *variables, unknown], kinds)}, graph.steps
    )
    counts = count_terms(graph.steps, marks, sum(x.size for x in variables) + 1)
    constraints = [LinearResidual(outs.pop(), None)] if states else []
    equations, log_probs = jax.tree.unflatten(tree, outs[len(latents) :])
    return System(
        sites=sites,
        names=tuple(names),
        marks=marks,
        counts=counts,
        inputs=inputs,
        variables=variables,
        unknown=unknown,
        latents=outs[: len(latents)],
        log_det=log_det,
        is_regular=is_regular,
        equations=equations,
        log_probs=log_probs,
        constraints=constraints,
        has_pivots=bool(pivots),
        has_carries=has_carries,
        _pivots=held,
    )


def _equation(one: Whitened, marks: Dependence) -> LinearResidual:
    """Returns the equation of a residual.

    A scale that all the rows share is kept apart, so that the rows can be compressed without it.
    """
    scale = one.scale
    while scale.size > 1 and scale.operation in ("broadcast_in_dim", "convert_element_type"):
        (scale,) = scale.operands
    is_shared = scale.size == 1 and not marks.variables(scale) and scale.operation != "select_n"
    return LinearResidual(one.difference, scale) if is_shared else LinearResidual(one.white, None)
