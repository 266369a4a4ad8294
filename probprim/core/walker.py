"""The one walker over a model's jaxpr."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.errors import ModelError
from ..data.masked import unmasked
from ..jaxpr import calls
from ..jaxpr.layout import PyTree
from . import control_flow, site, structure
from .control_flow import Key, Named
from .inventory import Entry
from .primitives import SITE_PRIMITIVES, SiteSpec, first_site
from .records import Noise, record_type
from .site import Site
from .staging import Program

Handler = Callable[[Site, Key, PyTree], tuple[PyTree, PyTree]]


def unchanged(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
    """The handler that makes each site again as it is."""
    return site.emit(), None


def site_key(key: jax.Array, name: str) -> jax.Array:
    """Depends on the name alone. With 32 bits, two of 10,000 names could well share their noise."""
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    for word in np.frombuffer(digest, "<u4"):
        key = jax.random.fold_in(key, word)
    return key


class Walker:
    """Evaluates jaxprs: sites go to the handler, and what encloses them to `control_flow`."""

    # Whether equations other than sites have results too.
    has_own_results = False

    def __init__(
        self, program: Program, handler: Handler, summed: bool, rules: Mapping | None = None
    ):
        self.rules = rules or {}
        self.sites = program.sites
        self.handler = handler
        self.summed = summed
        self._data = dict(zip(program.code.slots, program.data))
        self._enlarged: dict[Any, SiteSpec] = {}

    def walk(self, closed: Jaxpr, args: Sequence, key: Key, values: Named) -> tuple[list, Named]:
        jaxpr, _ = compat.open_jaxpr(closed)
        env = {var: self._data[id(var)] for var in jaxpr.constvars}
        env.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Any:
            return self._data.get(id(atom), atom.val) if type(atom) is core.Literal else env[atom]

        results: Named = {}
        for eqn in jaxpr.eqns:
            self.require_own_size(eqn.invars)
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive in SITE_PRIMITIVES.values():
                outs = self.visit(eqn, operands, key, values, results)
            elif structure.may_hold_data(eqn):
                outs, inner_results = self.enter(eqn, operands, key, values)
                results.update(inner_results)
            else:
                outs = self.apply(eqn, operands, results)
            env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars], results

    def apply(self, eqn: Equation, operands: list, results: Named) -> list:
        """Evaluates an equation that is not entered."""
        self._require_no_hidden_call(eqn)
        return compat.rebind(eqn, operands)

    def _require_no_hidden_call(self, eqn: Equation) -> None:
        for primitive in self.rules:
            if calls.hides_call(eqn, primitive):
                raise ModelError(
                    f"the rule for {primitive!r} cannot be applied: the model differentiates it, "
                    f"or calls it inside {eqn.primitive.name}.",
                    compat.equation_source(eqn),
                    "Call the primitive outside grad and functions with custom derivatives.",
                )

    def require_own_size(self, atoms: Sequence[Any]) -> None:
        """A value larger than the one that the model was staged with may only be returned."""
        for atom in atoms if self._enlarged else ():
            if spec := self._enlarged.get(id(atom)):
                raise ModelError(
                    f"site {spec.name!r} was given a value larger than its distribution, whose "
                    f"shape is {', '.join(str(leaf.shape) for leaf in spec.leaves)}, and the "
                    "model goes on to compute with it.",
                    spec.source,
                    "Give the site its full shape with sample_shape=, or pass the value as obs=.",
                )

    def enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        inside = self.sites.inside(eqn)
        if (rule := control_flow.find_rule(eqn.primitive)) is None:
            spec = first_site(eqn.params)
            assert spec is not None
            raise ModelError(
                f"site {spec.name!r} is inside {eqn.primitive.name}, which cannot hold a site.",
                spec.source,
                "Make the site outside it and pass the value in. Sites work inside vmap, scan, "
                "map, fori_loop, cond, switch, jit and checkpoint.",
            )
        own_values = {name: values[name] for name in inside if name in values}
        outs, results = rule(self, eqn, operands, key if inside else None, own_values)
        for i, (var, out) in enumerate(zip(eqn.outvars, outs)):
            if self._enlarged and jnp.shape(out) != var.aval.shape:
                body, _ = compat.open_jaxpr(compat.inner_jaxprs(eqn)[0])
                self._enlarged[id(var)] = self._enlarged[id(body.outvars[i])]
        return outs, results

    def visit(self, eqn: Equation, operands: list, key: Key, values: Named, results: Named) -> list:
        spec: SiteSpec = eqn.params["site"]
        key = None if key is None else site_key(key, spec.name)
        if key is not None and record_type(spec.tree) is Noise:
            operands = [jax.random.bits(key, (2,), jnp.uint32)]
        with compat.at_source(eqn):
            answer = self.handler(site.rebuild(spec, operands), key, values.get(spec.name))
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise ModelError(
                f"the handler returned {answer!r:.80} for site {spec.name!r}.",
                spec.source,
                "Return a pair: the site's value, and any pytree or None.",
            )
        value, result = answer
        if self.summed:  # Flags are counted.
            result = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, int)), result)
        results[spec.name] = result
        if spec.kind == "factor":
            return []
        outs = []
        for var, leaf in zip(eqn.outvars, Entry(spec).arrays(value)):
            leaf = unmasked(leaf)
            if leaf.shape != var.aval.shape:
                self._enlarged[id(var)] = spec
            outs.append(leaf if leaf.dtype == var.aval.dtype else leaf.astype(var.aval.dtype))
        return outs
