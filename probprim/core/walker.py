"""`interpret`: the one walker over a model's jaxpr."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from . import compat, control_flow, site, structure
from .compat import Equation, Jaxpr
from .control_flow import Key, Named
from .data import as_arguments, as_key, is_masked, unmasked
from .errors import ModelError
from .inventory import Entry
from .layout import PyTree
from .primitives import SITE_PRIMITIVES, SiteSpec, first_site
from .site import Site
from .staging import Model, Program, require_model, stage

Handler = Callable[[Site, Key, PyTree], tuple[PyTree, PyTree]]


def interpret(
    model: Model | Program, handler: Handler, *, summed: bool = False
) -> Callable[..., tuple[PyTree, Named]]:
    """Runs a model, asking `handler` what happens at each site.

    Returns a function `(key, values, *args) -> (output, results)`.

    `handler(site, key, value)` sees one unbatched `Site`, that site's own key (None if the
    caller gave none), and this lane's and step's part of `values[site.name]` (None if absent).
    It returns the site's value and any pytree. Those pytrees come back in `results`, by name,
    with an axis for each enclosing `vmap` and `scan`, and zeros where a branch was not taken.

    Args:
        summed: Add the results up over those axes, which is faster than stacking them.

    >>> def model():
    ...     return jax.vmap(lambda m: pp.sample("x", dist.Normal(m)))(jnp.arange(3.0))
    >>> def means(site, key, value):
    ...     return site.dist.mean, 2 * site.dist.mean
    >>> pp.interpret(model, means)(None, {})[1]["x"].tolist()
    [0.0, 2.0, 4.0]
    """
    require_model(model)

    def interpreted(key: Key, values: Mapping | None, /, *args: Any, **kwargs: Any) -> Any:
        key = None if key is None else as_key(key)
        program = stage(model, args, kwargs)
        sites, values = program.sites, {} if values is None else values
        sites.check_names(values, "interpret", ("latent", "observed", "factor", "deterministic"))
        given = {name: _sliceable(sites[name], value) for name, value in values.items()}
        outs, results = Walker(program, handler, summed).walk(program.code.jaxpr, [], key, given)
        in_order = {name: results.get(name) for name in sites}
        return program.code.output.build(outs), in_order

    return interpreted


def _sliceable(entry: Entry, value: PyTree) -> PyTree:
    name = entry.spec.name
    if jax.tree_util.treedef_is_leaf(entry.spec.tree):
        value = as_arguments(value, f"the value of site {name!r}")
    for leaf in jax.tree.leaves(value, is_leaf=is_masked):
        if np.shape(leaf)[: len(entry.axes)] != entry.axes:
            raise ModelError(
                f"the value given for site {name!r} has shape {np.shape(leaf)}, but must start "
                f"with {entry.axes}.",
                entry.spec.source,
                "Give it one leading axis for each enclosing vmap or scan, outermost first.",
            )
    return value


def site_key(key: jax.Array, name: str) -> jax.Array:
    """Depends on the name alone. With 32 bits, two of 10,000 names could well share their noise."""
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    for word in np.frombuffer(digest, "<u4"):
        key = jax.random.fold_in(key, word)
    return key


class Walker:
    """Evaluates jaxprs: sites go to the handler, and what encloses them to `control_flow`."""

    def __init__(self, program: Program, handler: Handler, summed: bool):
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
                name = eqn.params["site"].name
                outs, results[name] = self._visit(eqn, operands, key, values.get(name))
            elif structure.may_hold_data(eqn):
                outs, inner_results = self._enter(eqn, operands, key, values)
                results.update(inner_results)
            else:
                outs = compat.rebind(eqn, operands)
            env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom) for atom in jaxpr.outvars], results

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

    def _enter(self, eqn: Equation, operands: list, key: Key, values: Named) -> tuple[list, Named]:
        inside = self.sites.inside(eqn)
        if eqn.primitive not in control_flow.RULES:
            spec = first_site(eqn.params)
            assert spec is not None
            raise ModelError(
                f"site {spec.name!r} is inside {eqn.primitive.name}, which cannot hold a site.",
                spec.source,
                "Make the site outside it and pass the value in. Sites work inside vmap, scan, "
                "map, fori_loop, cond, switch, jit and checkpoint.",
            )
        own_values = {name: values[name] for name in inside if name in values}
        rule = control_flow.RULES[eqn.primitive]
        outs, results = rule(self, eqn, operands, key if inside else None, own_values)
        for i, (var, out) in enumerate(zip(eqn.outvars, outs)):
            if self._enlarged and jnp.shape(out) != var.aval.shape:
                body, _ = compat.open_jaxpr(compat.inner_jaxprs(eqn)[0])
                self._enlarged[id(var)] = self._enlarged[id(body.outvars[i])]
        return outs, results

    def _visit(self, eqn: Equation, operands: list, key: Key, given: PyTree) -> tuple[list, PyTree]:
        spec: SiteSpec = eqn.params["site"]
        key = None if key is None else site_key(key, spec.name)
        with compat.at_source(eqn):
            answer = self.handler(site.rebuild(spec, operands), key, given)
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise ModelError(
                f"the handler returned {answer!r:.80} for site {spec.name!r}.",
                spec.source,
                "Return a pair: the site's value, and any pytree or None.",
            )
        value, result = answer
        if self.summed:  # Flags are counted.
            result = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, int)), result)
        if spec.kind == "factor":
            return [], result
        outs = []
        for var, leaf in zip(eqn.outvars, Entry(spec).arrays(value)):
            leaf = unmasked(leaf)
            if leaf.shape != var.aval.shape:
                self._enlarged[id(var)] = spec
            outs.append(leaf if leaf.dtype == var.aval.dtype else leaf.astype(var.aval.dtype))
        return outs, result
