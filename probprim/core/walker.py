"""The one walker over a model's jaxpr, on which every transformation is written.

The walker evaluates the equations in order, with the program's data in place of the constants. At a
site it calls the handler, which returns the site's value and any result. An equation that may hold
sites or data goes to its rule in `control_flow.py`. Any other is applied as it stands. A site's key
is folded from its name, so its draw does not depend on the order of the sites.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import cond_p

from .._util import compat, nans, stack
from .._util.compat import Equation, Jaxpr
from .._util.errors import ModelError
from .._util.labels import Labels
from ..data import notes
from ..data.masked import unmasked
from ..data.notes import Facts
from ..jaxpr import calls
from ..jaxpr.evaluation import Atom, evaluate_jaxpr
from ..jaxpr.layout import PyTree
from . import control_flow, site, structure
from .control_flow import Walked
from .inventory import Entry
from .primitives import SITE_PRIMITIVES, SiteSpec, sites_in
from .records import Noise, record_type
from .site import Handler, Key, Named, Site
from .staging import Program
from .whole_numbers import refuse_lost_derivative


def run_program(
    program: Program,
    handler: Handler,
    key: Key = None,
    values: Mapping[str, PyTree] | None = None,
    *,
    summed: bool = False,
    rules: Mapping[Callable, Callable] | None = None,
) -> tuple[PyTree, Named]:
    """Runs a program under a handler, and returns its output and the handler's results by site.

    It does what `pp.interpret` does, for a staged model and names that have been checked.
    """
    sites = program.sites
    given = {name: sites[name].sliceable(x) for name, x in (values or {}).items() if x is not None}
    output, results = Walker(program, handler, summed, rules).run(key, given)
    return output, {name: results.get(name) for name in sites}


def remake(program: Program, values: Named, make: Callable[[Site, PyTree], PyTree]) -> PyTree:
    """Makes the program's sites again in the surrounding model, and returns its output.

    For each name in `values`, `make(site, value)` is called in place of `site.emit()`.
    """

    def emit(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        return make(site, value) if site.name in values else site.emit(), None

    return run_program(program, emit, None, values)[0]


def unchanged(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
    """Makes the site again as it is. This is the handler that changes nothing."""
    return site.emit(), None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Frozen:
    """A program as a model of no arguments. It is a pytree whose leaves are the data."""

    _program: Program
    _facts: Facts = dataclasses.field(default=Facts(), metadata={"static": True})
    _written: Program | None = None

    @property
    def labels(self) -> Labels:
        """The labels that the model's data give to the axes of its sites."""
        return self._facts.labels

    @property
    def dims(self) -> dict[tuple[str, int], str]:
        """By site and axis, counted from the end, the name of the NumPyro plate that made it."""
        return {(site, axis): plate for site, axis, plate in sorted(self._facts.dims)}

    @property
    def frames(self) -> tuple:
        """The tables and columns of pandas and polars that the model touched, in that order."""
        return self._facts.frames

    @property
    def has_derived_data(self) -> bool:
        """Whether some of the model's arrays were computed from the user's, before they met JAX."""
        return "derived" in self._facts.tags

    @property
    def as_written(self) -> "Frozen":
        """The model with the latents and observations that `marginalize` has taken out."""
        return self if self._written is None else Frozen(self._written, self._facts)

    def __call__(self) -> PyTree:
        return run_program(thawed(self), unchanged)[0]


def thawed(model: Frozen) -> Program:
    """Returns the program of a frozen model, with the facts that were noted when it was staged."""
    return dataclasses.replace(model._program, facts=model._facts)


def site_key(key: jax.Array, name: str) -> jax.Array:
    """Returns the key of the site with this name.

    It folds in 64 bits of the name's hash. With 32, two of 10,000 names could well collide.
    """
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    for word in np.frombuffer(digest, "<u4"):
        key = jax.random.fold_in(key, word)
    return key


class Walker:
    """An evaluator of jaxprs, which gives sites to a handler and control flow to its rules.

    If `summed`, each site's results are added up over lanes and steps, and not stacked. `rules`
    maps a `pp.primitive` to the function that replaces it.
    """

    # Whether equations other than sites have results too.
    has_own_results = False

    def __init__(
        self, program: Program, handler: Handler, summed: bool = False, rules: Mapping | None = None
    ):
        notes.report(program.facts)  # Any sites that the handler makes again keep their labels.
        self.rules = rules or {}
        self.code = program.code
        self.sites = program.sites
        self.handler = handler
        self.summed = summed
        self._data = {atom: program.data[slot] for atom, slot in program.code.slots.items()}
        # By the `id` of a variable, the site that made it larger than it was when staged.
        self._enlarged: dict[int, SiteSpec] = {}

    def run(self, key: Key = None, values: Named | None = None) -> tuple[PyTree, Named]:
        """Returns the model's output, and the handler's results by name."""
        outs, results = self.walk(self.code.jaxpr, [], key, values or {})
        return self.code.output.build(outs), results

    def walk(self, closed: Jaxpr, args: Sequence, key: Key, values: Named) -> Walked:
        """Evaluates one jaxpr, and returns its outputs and the results of the sites inside it."""
        results: Named = {}

        def dispatch(eqn: Equation, operands: list) -> list:
            self.require_own_size(eqn.invars)
            if eqn.primitive in SITE_PRIMITIVES.values():
                return self.visit(eqn, operands, key, values, results)
            if not structure.may_hold_data(eqn):
                return self.apply(eqn, operands, results)
            outs, inner_results = self.enter(eqn, operands, key, values)
            results.update(inner_results)
            return outs

        outs = evaluate_jaxpr(closed, args, dispatch, lambda atom, x: self._data.get(id(atom), x))
        return outs, results

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        """Evaluates an equation that holds no site or data. A subclass may add to `results`."""
        for primitive in self.rules:
            if calls.hides_call(eqn, primitive):
                raise ModelError(
                    f"the rule for {primitive!r} cannot be applied: the model differentiates it, "
                    f"or calls it inside {eqn.primitive.name}.",
                    stack.equation_source(eqn),
                    "Call the primitive outside grad and functions with custom derivatives.",
                )
        return nans.watched(eqn, operands)

    def require_own_size(self, atoms: Sequence[Atom]) -> None:
        """Raises an error if a site has made one of these variables larger than it was staged.

        The model may return such a value, but not compute with it.
        """
        for atom in atoms if self._enlarged else ():
            if spec := self._enlarged.get(id(atom)):
                shapes = ", ".join(str(leaf.shape) for leaf in spec.leaves)
                raise spec.error(
                    f"was given a value larger than its distribution, whose shape is {shapes}, "
                    "and the model goes on to compute with it.",
                    "Give the site its full shape with sample_shape=, or pass the value as obs=.",
                )

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
        """Evaluates an equation whose inner jaxprs may hold sites or data."""
        inside = self.sites.inside(eqn)
        if (rule := control_flow.find_rule(eqn.primitive)) is None:
            raise next(sites_in(eqn.params)).error(
                f"is inside {eqn.primitive.name}, which cannot hold a site.",
                "Make the site outside it and pass the value in. Sites work inside vmap, scan, "
                "map, fori_loop, cond, switch, jit and checkpoint.",
            )
        own_values = {name: values[name] for name in inside if name in values}
        outs, results = rule(self, eqn, operands, key if inside else None, own_values)
        for i, (var, out) in enumerate(zip(eqn.outvars, outs)):
            if self._enlarged and jnp.shape(out) != var.aval.shape:
                body, _ = compat.open_jaxpr(calls.body_of(eqn))
                self._enlarged[id(var)] = self._enlarged[id(body.outvars[i])]
        return outs, results

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        """Evaluates a site by calling the handler, and puts the handler's result in `results`."""
        spec: SiteSpec = eqn.params["site"]
        key = None if key is None else site_key(key, spec.name)
        if key is not None and record_type(spec.tree) is Noise:
            operands = [jax.random.bits(key, (2,), jnp.uint32)]
        with compat.at_source(eqn):
            rebuilt = site.rebuild(spec, operands)
            answer = self.handler(rebuilt, key, values.get(spec.name))
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise ModelError(
                f"the handler returned {answer!r:.80} for site {spec.name!r}.",
                spec.source,
                "Return a pair: the site's value, and any pytree or None.",
            )
        value, result = answer
        if self.summed:  # Booleans become integers, so that their sum counts them.
            result = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, int)), result)
        results[spec.name] = result
        if spec.kind == "factor":
            return []
        outs = []
        for var, leaf in zip(eqn.outvars, Entry(spec).arrays(value)):
            leaf = unmasked(leaf)
            if leaf.shape != var.aval.shape:
                self._enlarged[id(var)] = spec
            if jnp.issubdtype(var.aval.dtype, jnp.integer):
                refuse_lost_derivative(self.code, rebuilt, leaf)
            outs.append(leaf if leaf.dtype == var.aval.dtype else leaf.astype(var.aval.dtype))
        return outs


def every_branch(
    index: jax.Array, operands: list, run: Callable[[int, list], list], count: int
) -> list:
    """Runs all `count` branches, and returns the outputs of the one numbered `index`.

    `run(number, operands)` evaluates a branch. Those not taken add nothing to the operands'
    gradient.
    """

    def guarded(number: int, x: jax.Array) -> jax.Array:
        is_real = jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        return jnp.where(index == number, x, lax.stop_gradient(x)) if is_real else x

    each = [run(number, [guarded(number, x) for x in operands]) for number in range(count)]
    return [lax.select_n(index, *column) for column in zip(*each)]


class EveryBranch(Walker):
    """A walker that runs all the branches of each `cond` that holds one of the named sites.

    Where branches share a site, the handler's third argument is its result in the branch before.
    """

    def __init__(self, program: Program, handler: Handler, names: Collection[str]):
        super().__init__(program, handler)
        self._names = set(names)

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> Walked:
        if eqn.primitive is not cond_p or self._names.isdisjoint(self.sites.inside(eqn)):
            return super().enter(eqn, operands, key, values)
        branches = eqn.params["branches"]
        results: Named = {}

        def run(number: int, args: list) -> list:
            outs, inner_results = self.walk(branches[number], args, key, values | results)
            results.update(inner_results)
            return outs

        return every_branch(operands[0], operands[1:], run, len(branches)), results
