"""Sums over finite discrete latents."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._util.errors import ModelError, listed
from ..core.control_flow import Key, Named
from ..core.interpret import interpret
from ..core.site import Site
from ..core.staging import Program
from ..distributions import parts
from ..jaxpr.layout import PyTree
from .ranges import bounds
from .sums import elimination
from .sums.tables import MOST_VALUES, Variable
from .terms import site_terms, where_idle


@dataclasses.dataclass(frozen=True)
class Discrete:
    """`names` are the latents, and `sites` all those whose densities are summed with them."""

    names: tuple[str, ...]
    sites: tuple[str, ...]
    ranges: tuple[tuple[range, ...], ...]

    def log_marginal(self, program: Program, values: Named, idle: Named) -> jax.Array:
        return self._solve(elimination.log_sum, program, values, idle)

    def draw(self, key: jax.Array, program: Program, values: Named, idle: Named) -> Named:
        labels = self._solve(lambda *args: elimination.draw(key, *args), program, values, idle)
        return self._values(program, labels)

    def _values(self, program: Program, labels: list) -> Named:
        remaining, found = iter(labels), {}
        for name, ranges in zip(self.names, self.ranges):
            spec = program.sites[name].spec
            leaves = [
                (next(remaining) + x.start).astype(like.dtype)
                for x, like in zip(ranges, spec.leaves)
            ]
            found[name] = spec.tree.unflatten(leaves)
        return found

    def _solve(self, solve: Callable, program: Program, values: Named, idle: Named) -> Any:
        sites = program.sites

        def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            value = site.obs if value is None else value
            found = site_terms(sites[site.name], site, value) if site.name in self.sites else None
            return within_support(site, value) if site.name in self.names else value, found

        def terms(labels: list[jax.Array]) -> list[jax.Array]:
            scored = interpret(program, score)(None, values | self._values(program, labels))[1]
            found = [term for name in self.sites for term in scored[name].terms]
            found += [where_idle(scored[name].active, idle[name]) for name in idle]
            for one, x in zip(variables, labels):
                if sites[one.name].may_be_idle:
                    found.append(
                        where_idle(scored[one.name].active, jnp.where(x == 0, 0.0, -jnp.inf))
                    )
            return found

        scales = self._scales(program, values)
        variables = [
            Variable(name, shape, len(one), scale=scales.get(name))
            for name, ranges in zip(self.names, self.ranges)
            for shape, one in zip(sites[name].shapes, ranges)
        ]
        try:
            return solve(terms, variables)
        except elimination.TooLarge as error:
            size = (
                f"{error.size:,}"
                if error.size < 10**12
                else f"about 10^{math.log10(error.size):.0f}"
            )
            raise ModelError(
                f"summing out {listed(error.names)} would take {size} terms, since the model "
                f"uses that many of their values together. The limit is {MOST_VALUES:,}.",
                sites[error.names[0]].spec.source,
                "Let each row depend only on its own values, and each step of a scan on the last "
                "few. Or draw them with inference.mcmc(model, inference.gibbs()).",
            ) from None

    def _scales(self, program: Program, values: Named) -> Named:
        """The weights of the latents that are in a minibatch."""
        if not (names := [name for name in self.names if program.sites[name].in_minibatch]):
            return {}

        def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            return site.obs if value is None else value, site.scale

        shapes = (shape for name in self.names for shape in program.sites[name].shapes)
        first = self._values(program, [jnp.zeros(shape, int) for shape in shapes])
        found = interpret(program, note)(None, values | first)[1]
        return {name: found[name].max() for name in names}


def within_support(site: Site, value: PyTree) -> PyTree:
    """A value that is impossible for this row must make no NaN further on."""
    leaves, tree = jax.tree.flatten(value)
    for i, support in enumerate(parts.all_supports(site.dist)):
        ends = bounds(support) or (getattr(support, "lower_bound", None), None)
        if any(isinstance(end, jax.Array) for end in ends):
            leaves[i] = jnp.clip(leaves[i], *ends).astype(leaves[i].dtype)
    return jax.tree.unflatten(tree, leaves)
