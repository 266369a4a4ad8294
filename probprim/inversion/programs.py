"""Solves a program for the latents that some of its results fix, and makes its sites again.

By the change of variables, the density of the results is that of the solved latents times the
determinant of the inverse map. If the results do not fix all the latents that they read, then some
are left *free*, and the others are solved for given those.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval
from numpyro.distributions import constraints

from .._util import compat
from .._util.errors import ModelError, listed
from .._util.stack import user_source
from ..analysis.influence import causes
from ..core.site import Key, Named, Site
from ..core.staging import Program
from ..core.walker import run_program
from ..distributions import parts, supports
from ..distributions.supports import Constraint
from ..flat.expressions import Value, upstream
from ..jaxpr.layout import PyTree
from .functions import INF
from .graphs import Intervals, WholeFunctions
from .solver import Solver

# A function from a program's output and its deterministic values to the arrays that are to be
# given.
Results = Callable[[PyTree, Named], list]


class Solution(NamedTuple):
    """A latent's value, and flags for where it is fixed if some branches do not fix it."""

    value: PyTree
    is_fixed: jax.Array | None = None


class Inverse:
    """The map from some `results` of a program to the latents that they fix.

    Attributes:
        solved: The names of the latents that the results fix.
        free: The latents that the map needs besides.
        has_matrix: Whether the map inverts a matrix. A singular one makes the log determinant NaN.
        supports: A constraint that holds for each result.
    """

    def __init__(self, program: Program, results: Results, what: str):
        """Plans the map, or raises if there is none. `what` names the results in an error."""
        program.sites.require_fixed_size()
        self._program, self._what = program, what
        self._data = {Value(jax.typeof(x)): x for x in program.data}
        sites = program.sites
        self._inputs = {
            name: [
                Value(jax.typeof(x))
                for x in jax.tree.leaves(sites[name].stacked(jax.ShapeDtypeStruct))
            ]
            for name in sites.names("latent")
        }
        self._owners = {x: name for name, some in self._inputs.items() for x in some}
        self._supports: dict[str, list[Constraint]] = {}
        self._outputs, self._intervals = self._graph(results)
        self.free: list[str] = []
        self.solved: list[str] = []
        jax.eval_shape(self._plan)
        self.supports = list(map(self._support_of, self._outputs))

    def solve(self, free: Named, arrays: list) -> tuple[dict[str, Solution], list[jax.Array]]:
        """Returns the solved latents, and arrays that add up to the log determinant.

        `free` holds the values of the free latents, and `arrays` those of the results.
        """
        solver = self._solver(free, arrays).run()

        def solution(name: str) -> Solution:
            tree, inputs = self._program.sites[name].spec.tree, self._inputs[name]
            if inputs[0] in solver.optional:
                return Solution(*solver.optional[inputs[0]])
            return Solution(tree.unflatten([solver.known[x] for x in inputs]))

        return {name: solution(name) for name in self.solved}, solver.log_dets

    def _graph(self, results: Results) -> tuple[list[Value], Intervals]:
        """Returns the results as values of a flat graph, and that graph's `Intervals`.

        It also records each latent's supports in `_supports`. Their bounds seed the intervals, and
        a bound that the program computes is itself a value of the graph.
        """
        sites, ends = self._program.sites, {}

        def visit(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            if value is None:
                return site.obs, site.obs if site.kind == "deterministic" else None
            own = parts.all_supports(site.dist)
            is_shared = len(sites.specs[site.name]) > 1
            self._supports[site.name] = [constraints.real] * len(own) if is_shared else own
            ends[site.name] = [_ends_of(x) for x in self._supports[site.name]]
            return value, [
                [x if isinstance(x, jax.Array) else None for x in y] for y in ends[site.name]
            ]

        def run(data: list, leaves: list) -> tuple[list, Named]:
            latents = sites.unflatten(self._inputs, leaves)
            output, by_site = run_program(Program(data, self._program.code), visit, None, latents)
            arrays = list(map(jnp.asarray, results(output, by_site)))
            return arrays, {x: by_site[x] for x in latents}

        graph, inputs = WholeFunctions(), [*self._data, *self._owners]
        types = [[x.aval for x in some] for some in (self._data, self._owners)]
        closed, shapes = jax.make_jaxpr(run, return_shape=True)(*types)
        outputs, bounds = jax.tree.unflatten(
            jax.tree.structure(shapes), graph.inline(closed, inputs, rewrite=True)
        )
        limits = {
            value: tuple(x if isinstance(x, Value) else y for x, y in zip(traced, static))
            for name, some in self._inputs.items()
            for value, traced, static in zip(some, bounds[name], ends[name])
        }
        # A scan must not seem to need the latents that only the bounds or the densities read.
        jaxpr, consts = compat.open_jaxpr(closed)
        is_used = [i < len(outputs) for i in range(len(jaxpr.outvars))]
        lean = partial_eval.dce_jaxpr(jaxpr, is_used, instantiate=True)[0]
        outputs = graph.call(
            lambda *xs: jax.core.eval_jaxpr(lean, consts, *xs), *inputs, rewrite=True
        )
        return outputs, Intervals(self._data, limits)

    def _solver(self, free: Named, arrays: list) -> Solver:
        given = (zip(self._inputs[name], jax.tree.leaves(free[name])) for name in self.free)
        known = self._data | {value: x for pairs in given for value, x in pairs}
        goals = list(zip(self._outputs, arrays))
        return Solver(known, goals, lambda x: self._intervals.of(x)[0] >= 0)

    def _plan(self) -> None:
        """Frees one latent after another until the results fix the rest.

        Discrete latents are freed first, then the smallest, then the earliest.
        """
        sites = self._program.sites

        def order(name: str) -> tuple:
            is_real = all(x.aval.dtype.kind == "f" for x in self._inputs[name])
            return is_real, sum(x.size for x in self._inputs[name]), list(sites).index(name)

        arrays = [jnp.zeros(x.shape, x.aval.dtype) for x in self._outputs]
        while True:
            solver = self._solver({x: sites[x].stacked(jnp.zeros) for x in self.free}, arrays).run()
            unknown = [self._owners[x] for x in solver.unknown_inputs()]
            if solver.is_complete or not unknown:
                break
            self.free.append(min(unknown, key=order))
        fixed = {*solver.solved, *solver.optional}
        self.solved = [name for name, some in self._inputs.items() if not fixed.isdisjoint(some)]
        is_whole = all(
            set(some) <= {*solver.solved} or (len(some) == 1 and some[0] in solver.optional)
            for some in map(self._inputs.get, self.solved)
            if some
        )
        if not (solver.is_complete and is_whole):
            raise self._unsolvable(solver)
        self._require_densities(solver)
        self.has_matrix = solver.has_matrix

    def _unsolvable(self, solver: Solver) -> ModelError:
        leaves = upstream(self._outputs, lambda _: False)[1]
        names = list(dict.fromkeys(self._owners[x] for x in leaves if x in self._owners))
        if not names:
            problem = f"{self._what} is not random, so it has no density."
            return ModelError(problem, user_source(), "Make it depend on a latent.")
        steps = [x.step for x in solver.pending if x.step]
        reason = (
            f"no inverse of {steps[0].eqn.primitive.name} is known there, or of what leads to it"
            if steps
            else "its entries do not correspond one to one with those of whole latents"
        )
        return ModelError(
            f"{self._what} cannot be solved for {listed(names)}: {reason}.",
            self._program.sites[names[-1]].spec.source,
            "Compute each entry from one entry of a latent, by functions that are one to one and "
            "read it once. Do not scale a discrete latent. Or draw the value from a "
            "distribution of its own.",
        )

    def _require_densities(self, solver: Solver) -> None:
        """Raises if the results have no density, or if the latents cannot be solved in order.

        A solved latent must have volume or be returned as it is, and must have no point mass. It
        must be fixed in every branch if another latent reads it, and no free latent may depend on
        it.
        """
        sites, parents = self._program.sites, causes(self._program.code.jaxpr)
        for name in self.solved:
            for value, support in zip(self._inputs[name], self._supports[name]):
                if value not in self._outputs and not _has_volume(support, value.shape):
                    raise sites[name].spec.error(
                        f"has entries that are tied together, so {self._what} has no density.",
                        "Return it as it is.",
                    )
            is_read = any(name in parents[x] for x in (*self.solved, *self.free))
            if is_read and self._inputs[name][0] in solver.optional:
                raise sites[name].spec.error(
                    f"is fixed by {self._what} in only some branches, but others depend on it.",
                    "Draw it inside the branch that returns it.",
                )
            if any(map(parts.has_point_mass, parts.split(sites[name].spec.outline)[0])):
                raise sites[name].spec.error(
                    f"has a point mass, so {self._what} has no density.",
                    "Use another distribution.",
                )
        for name in self.free:
            if not self.ancestors([name]).isdisjoint(self.solved):
                raise sites[name].spec.error(
                    f"is needed to solve {self._what} for {listed(self.solved)}, "
                    "but depends on that.",
                    "Write it as a function of noise of its own, as pp.noncenter does.",
                )

    def ancestors(self, names: Collection[str]) -> set[str]:
        """Returns the sites on which the named sites' distributions depend, however indirectly."""
        parents = causes(self._program.code.jaxpr)
        found = set().union(*(parents[name] for name in names))
        while more := set().union(*(parents[name] for name in found)) - found:
            found |= more
        return found

    def _support_of(self, value: Value) -> Constraint:
        """Returns a constraint on a result, from its latent's support or else its interval."""
        if value in self._owners:
            name = self._owners[value]
            own = supports.elementwise(self._supports[name][self._inputs[name].index(value)])
            if supports.is_static(own):
                return own
        low, high = self._intervals.of(value)
        if value.aval.dtype.kind != "f":
            if low > -INF and high < INF:
                return constraints.integer_interval(int(low), int(high))
            return constraints.integer_greater_than(int(max(low, -(2**31))))
        if low > -INF:
            return constraints.interval(low, high) if high < INF else constraints.greater_than(low)
        return constraints.less_than(high) if high < INF else constraints.real

    def remake(
        self, arrays: list, make: Callable[[Site, PyTree], Any], kept: Collection[str]
    ) -> tuple:
        """Makes the `kept` sites again, given the results in `arrays`.

        `make(site, solution)` is called for each solved latent. The latents that do not depend on
        the solved ones are made first, since the solution may need them. Returns the program's
        output, and arrays that add up to the log determinant.
        """
        sites = self._program.sites
        early = {x for x in kept if x in self._inputs and x not in self.solved}
        early = {x for x in early if self.ancestors([x]).isdisjoint(self.solved)}

        def first(site: Site, key: Key, _: PyTree) -> tuple[PyTree, PyTree]:
            if site.name in early:
                value = site.emit()
                return value, value
            return sites[site.name].zeros() if site.name in self._inputs else site.obs, None

        def second(site: Site, key: Key, given: PyTree) -> tuple[PyTree, None]:
            if site.name in self.solved:
                make(site, given)
                return given.value, None
            if site.name in kept and site.name not in early:
                return site.emit(), None
            return first(site, key, None)[0] if given is None else given, None

        values = {x: y for x, y in run_program(self._program, first)[1].items() if x in early}
        solutions, log_dets = self.solve(values, arrays)
        return run_program(self._program, second, None, values | solutions)[0], log_dets


def log_prob_of(site: Site, solution: Solution) -> jax.Array:
    """Returns a solved latent's log density, or 0 where it is not fixed and so integrates to 1."""
    log_prob = site.log_prob(solution.value)
    if (flags := solution.is_fixed) is None:
        return log_prob
    return jnp.where(flags.all(range(log_prob.ndim, flags.ndim)), log_prob, 0.0)


def _ends_of(support: Constraint) -> tuple:
    """Returns the lower and the upper bound of a support's entries, which may be infinite."""
    plain = supports.elementwise(support)
    ends = getattr(plain, "lower_bound", -INF), getattr(plain, "upper_bound", INF)
    return supports.integer_bounds(support) or ends


def _has_volume(support: Constraint, shape: tuple[int, ...]) -> bool:
    """Returns whether a support is discrete, or has as many dimensions as a value has entries."""
    if support.is_discrete or not supports.elementwise(support).event_dim:
        return True
    onto = supports.bijection(support)
    return onto is not None and tuple(onto.inverse_shape(shape)) == tuple(shape)
