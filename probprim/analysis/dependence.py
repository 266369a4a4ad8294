"""Applies the dataflow analysis to programs with sites, and to what handlers compute there."""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax.extend import core

from .._util.compat import Equation
from ..core.primitives import SITE_PRIMITIVES, site_effect
from ..core.site import Key, Named, Site
from ..core.staging import Program
from ..core.walker import EveryBranch, run_program
from ..distributions import parts
from ..distributions.supports import Constraint
from ..jaxpr.dataflow import Flow, Marks
from ..jaxpr.layout import PyTree


class SiteFlow(Flow):
    """A `Flow` that enters every equation that holds a site, and asks `visit` about the site."""

    def visit(self, eqn: Equation, ins: list[Marks], control: Marks) -> list[Marks]:
        """Returns the marks of a site's value, given those of each array in its fields."""
        raise NotImplementedError

    def enters(self, eqn: Equation) -> bool:
        return site_effect in eqn.effects or super().enters(eqn)

    def through(self, control: Marks, eqn: Equation, ins: list[Marks]) -> list[Marks]:
        if eqn.primitive not in SITE_PRIMITIVES.values():
            return super().through(control, eqn, ins)
        outs = self.visit(eqn, eqn.params["site"].fields.spread(ins), control)
        # A recorded NumPyro distribution may have more arrays than its pytree has leaves.
        return outs if len(outs) == len(eqn.outvars) else super().apply(eqn, outs)


def independent_of(fun: Callable[[jax.Array], dict]) -> dict:
    """Returns the entries of `fun(probe)` that do not depend on its scalar argument at all."""
    probe = jnp.zeros(())
    jaxpr, types = jax.make_jaxpr(fun, return_shape=True)(probe)
    tree = jax.tree.structure(types)
    marks = jax.tree.unflatten(tree, Flow().run(jaxpr, [Marks({"probe"})]))
    values = jax.tree.unflatten(tree, core.jaxpr_as_fun(jaxpr)(probe))
    return {name: x for name, x in values.items() if not any(jax.tree.leaves(marks[name]))}


def tied_to(probe: jax.Array, tree: PyTree) -> PyTree:
    """Returns the same values, computed in a way that depends on `probe`."""
    return jax.tree.map(lambda x: jnp.where(probe == probe, x, x), tree)


def read_constants(
    program: Program,
    read: Callable[[Site, PyTree], PyTree],
    varying: Collection[str | int],
    opened: Collection[str] = (),
) -> Named:
    """Returns `read(site, earlier)` by name, if it is not None and depends on nothing `varying`.

    `varying` holds names of latents, and positions in `program.data`.
    `opened` and `earlier` are for sites that branches share, as in `EveryBranch`.
    """

    def run(probe: jax.Array) -> Named:
        def note(site: Site, key: Key, earlier: PyTree) -> tuple[PyTree, PyTree]:
            entry = program.sites[site.name]
            value = entry.zeros() if entry.role == "latent" else site.obs
            return tied_to(probe, value) if site.name in varying else value, read(site, earlier)

        data = [tied_to(probe, x) if i in varying else x for i, x in enumerate(program.data)]
        _, results = EveryBranch(Program(data, program.code), note, opened).run()
        return {name: x for name, x in results.items() if x is not None}

    return independent_of(run)


def site_supports(program: Program, names: Collection[str]) -> dict[str, list[list[Constraint]]]:
    """Returns the supports of each named site's leaves, in a list for each branch that has it.

    Nothing is computed, so a support's bounds can be read only if `supports.is_static` holds.
    """
    by_name: dict[str, list] = {name: [] for name in names}

    def note(site: Site, key: Key, _: PyTree) -> tuple[PyTree, None]:
        if site.name in names:
            by_name[site.name].append(parts.all_supports(site.dist))
        return program.sites[site.name].zeros(), None

    jax.eval_shape(lambda program: run_program(program, note)[1], program)
    return by_name
