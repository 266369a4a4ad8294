"""`steps`: a model cut open at its `scan`, so that it can be run one step at a time."""

import dataclasses
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import remat_p, scan_p

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.errors import ModelError, usage_error
from ..analysis.missing import stage_whole
from ..core.primitives import SiteSpec, site_effect
from ..core.site import Key, Named
from ..core.staging import Model, Program, compiled, require_model, restage
from ..core.walker import Walker, unchanged
from ..jaxpr.evaluation import Atom
from ..jaxpr.layout import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Steps:
    """A model as three models, `before`, `step` and `after`, which pass tuples of arrays on.

    It is a pytree whose leaves are the data. The tuples hold only the scan's own state and what
    depends on a site, so many runs can be vectorised without copying the data.

    >>> step = lambda x, _: (pp.sample("x", dist.Normal(x)), None)
    >>> pp.steps(lambda: jax.lax.scan(step, 0.0, length=50))()
    Steps(length=50, reverse=False)
    """

    _program: Program
    _known: tuple  # The values of `_Cut.known`, which depend only on the data.

    def __repr__(self) -> str:
        return f"Steps(length={self.length}, reverse={self.reverse})"

    @property
    def length(self) -> int:
        """The number of steps."""
        return _Cut(self._program).scan.params["length"]

    @property
    def reverse(self) -> bool:
        """Whether `t` runs down from `length - 1`, and not up from 0."""
        return _Cut(self._program).scan.params["reverse"]

    def before(self) -> tuple[tuple, tuple, tuple]:
        """Makes the sites before the scan, and returns `(carry, inputs, later)`.

        The first carry is a pair: the scan's own, and what every step reads unchanged. Each array
        in `inputs` has a row for each step, and `later` is for `after`.
        """
        cut = _Cut(self._program)
        wanted = (cut.init, cut.shared, cut.scanned, cut.later)
        arrays = iter(cut.run(cut.random, cut.known, self._known, list(itertools.chain(*wanted))))
        state, shared, inputs, later = (tuple(next(arrays) for _ in atoms) for atoms in wanted)
        return (state, shared), inputs, later

    def step(self, carry: tuple, row: tuple, t: int | jax.Array) -> tuple[tuple, tuple]:
        """Makes the sites of step `t`, given that row of `inputs`. Returns `(carry, output)`."""
        cut, (state, shared) = _Cut(self._program), carry
        consts = cut.run([], cut.known + cut.shared, (*self._known, *shared), cut.consts)
        drawn = dict(zip(map(id, cut.scanned), row))

        def at_t(atom: Atom) -> jax.Array:
            (data,) = cut.run([], cut.known, self._known, [atom])
            return jax.lax.dynamic_index_in_dim(data, t, keepdims=False)

        xs = [drawn[id(atom)] if id(atom) in drawn else at_t(atom) for atom in cut.xs]
        body, _ = compat.open_jaxpr(cut.scan.params["jaxpr"])
        outs = _run(self._program, body, body.eqns, body.invars, [*consts, *state, *xs])
        return (outs[: len(state)], shared), outs[len(state) :]

    def after(self, carry: tuple, later: tuple, outputs: tuple) -> PyTree:
        """Makes the sites after the scan, given the steps' outputs stacked by `t`.

        Returns the whole model's output.
        """
        cut = _Cut(self._program)
        names = [*cut.known, *cut.later, *cut.scan.outvars]
        outs = cut.run(cut.rest, names, (*self._known, *later, *carry[0], *outputs))
        return self._program.code.output.build(outs)


def steps(model: Model) -> Callable[..., Steps]:
    """Returns a function from the model's arguments to `Steps`: the model cut at its `lax.scan`.

    Of several scans it takes the one that holds both latents and observations. Each of the three
    parts is a model, for `trace` or any other transformation.

    >>> def walk():
    ...     step = lambda x, _: (pp.sample("x", dist.Normal(x)), None)
    ...     jax.lax.scan(step, 0.0, length=50)
    >>> steps, key = pp.steps(walk)(), jax.random.key(0)
    >>> carry, _, _ = pp.trace(steps.before)(key).output
    >>> steps.length, pp.trace(steps.step)(key, carry, (), 0).values["x"].shape
    (50, ())
    """
    require_model(model)

    def cut(*args: Any, **kwargs: Any) -> Steps:
        whole = stage_whole(model, args, kwargs)
        for name in whole.sites.names("observed", "factor"):
            whole.sites[name].refuse_in_while()
        jaxpr, output = whole.code.jaxpr, whole.code.output
        program = restage(lambda: output.build(_run(whole, jaxpr, jaxpr.eqns, [], [])))
        return Steps(program, _known_values(program) if _Cut(program).known else ())

    return cut


class _Emitter(Walker):
    """Makes each site again, and opens the `jit` and `checkpoint` that might hide a scan."""

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        if eqn.primitive is remat_p:
            return self.walk(eqn.params["jaxpr"], operands, key, values)
        return super().enter(eqn, operands, key, values)


def _run(
    program: Program,
    jaxpr: Jaxpr,
    eqns: list,
    names: list,
    values: Sequence,
    wanted: list | None = None,
) -> tuple:
    """Runs some of a jaxpr's equations, given the `values` of the variables in `names`.

    Returns the values of the variables in `wanted`, which by default are the jaxpr's outputs.
    """
    wanted = jaxpr.outvars if wanted is None else wanted
    part = types.SimpleNamespace(constvars=jaxpr.constvars, invars=names, eqns=eqns, outvars=wanted)
    outs, _ = _Emitter(program, unchanged).walk(part, values, None, {})
    return tuple(
        x if isinstance(x, jax.Array) else jnp.asarray(x, atom.aval.dtype)
        for x, atom in zip(outs, wanted)
    )


class _Cut:
    """The equations on each side of the scan, and the variables that cross between them.

    Attributes:
        random: The equations before the scan that hold a site, or depend on one.
        certain: The other equations before the scan, which depend only on the data.
        rest: The equations after the scan.
        known: The results of `certain` that are read outside it.
        shared: The scan's constants that depend on a site.
        scanned: The scan's rows of inputs that depend on a site.
        later: The results of `random` that are read after the scan.
    """

    def __init__(self, program: Program):
        self._program, jaxpr = program, program.code.jaxpr
        place = _find_scan(program)
        self.scan, self.rest = jaxpr.eqns[place], jaxpr.eqns[place + 1 :]
        self.consts, self.init, self.xs = compat.split_scan_operands(self.scan, self.scan.invars)
        self.random: list[Equation] = []
        self.certain: list[Equation] = []
        varying: set[Atom] = set()
        for eqn in jaxpr.eqns[:place]:
            if site_effect in eqn.effects or _among(eqn.invars, varying):
                self.random.append(eqn)
                varying.update(eqn.outvars)
            else:
                self.certain.append(eqn)
        afterwards = [*(x for eqn in self.rest for x in eqn.invars), *jaxpr.outvars]
        read = [*(x for eqn in (*self.random, self.scan) for x in eqn.invars), *afterwards]
        self.known = _among(read, {x for eqn in self.certain for x in eqn.outvars})
        self.shared, self.scanned = _among(self.consts, varying), _among(self.xs, varying)
        self.later = _among(afterwards, varying)

    def run(self, eqns: list, names: list, values: Sequence, wanted: list | None = None) -> tuple:
        return _run(self._program, self._program.code.jaxpr, eqns, names, values, wanted)


def _among(atoms: Iterable[Atom], variables: set) -> list:
    """Returns the atoms that are in `variables`, in order and without repeats."""
    return list({x: None for x in atoms if not isinstance(x, core.Literal) and x in variables})


@compiled
def _known_values(program: Program) -> tuple:
    """Computes the values that depend only on the data, so that no step has to repeat that work."""
    cut = _Cut(program)
    return cut.run(cut.certain, [], [], cut.known)


def _find_scan(program: Program) -> int:
    """Returns the position of the main scan. Scans rank by having observations, then latents."""
    eqns, inside = program.code.jaxpr.eqns, program.sites.inside

    def rank(eqn: Equation) -> tuple[bool, bool]:
        roles = {entry.role for entry in inside(eqn).values()}
        return not roles.isdisjoint({"observed", "factor"}), "latent" in roles

    def holds_scan(eqn: Equation) -> bool:
        return any(x.kind == "scan" for entry in inside(eqn).values() for x in entry.frames)

    def first_site(place: int) -> SiteSpec:
        return next(iter(inside(eqns[place]).values())).spec

    ranks = {i: rank(eqn) for i, eqn in enumerate(eqns) if holds_scan(eqn)}
    if not ranks:
        raise usage_error(
            "the model has no lax.scan with a site inside.",
            "Write its steps with jax.lax.scan, in place of a Python loop or a while_loop. For a "
            "model that has no steps, use inference.smc.",
        )
    best, *others = (i for i in ranks if ranks[i] == max(ranks.values()))
    if eqns[best].primitive is not scan_p:
        raise ModelError(
            f"the scan that holds site {first_site(best).name!r} is inside a vmap, a branch or a "
            "while_loop, so its steps are not those of the whole model.",
            first_site(best).source,
            "Put that inside the scan's step. For independent series, write the model of one, and "
            "apply jax.vmap to the filter.",
        )
    if others:
        raise ModelError(
            f"sites {first_site(best).name!r} and {first_site(others[0]).name!r} are in two scans, "
            "and either could be the model's steps.",
            first_site(others[0]).source,
            "Join them into one scan, or make a model of each.",
        )
    if not eqns[best].params["length"]:
        raise first_site(best).error("is in a scan of no steps.", "Pass data.")
    return best
