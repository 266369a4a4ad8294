"""`graph`: a model's sites, and which depend on which."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from numpyro.distributions import constraints

from .._util import tables
from ..analysis.dependence import site_supports
from ..analysis.influence import Parent, influences
from ..analysis.missing import stage_whole
from ..core.inventory import Entry, Frame
from ..core.staging import Model, require_model
from ..distributions import supports
from ..distributions.supports import Constraint
from ..jaxpr.layout import PyTree
from .drawing import digraph


@dataclasses.dataclass(frozen=True)
class Node:
    """One site. `shape` and `support` have the structure of its value.

    Attributes:
        kind: "sample", "factor" or "deterministic".
        shape: With the axes of the maps and loops around it. None for a factor.
        support: A NumPyro constraint: `dependent` if it has parameters. None unless it is random.
    """

    kind: str
    shape: PyTree
    support: PyTree
    observed: bool
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    """A model's sites, and which of them depend on which.

    It prints as a table, and draws itself in a notebook if Graphviz is installed.

    Attributes:
        sites: A `Node` for each name, in program order.
        parents: By name, the sites whose values reach it, or decide whether it is made. A site in
            a `scan` is its own parent if it depends on an earlier step.
        plates: The number of rows of each `plate`.

    >>> pp.graph(lambda: pp.sample("x", dist.Normal(), sample_shape=3))().sites["x"].shape
    (3,)
    """

    sites: dict[str, Node]
    parents: dict[str, set[str]]
    plates: dict[str, int]
    _frames: dict[str, tuple[Frame, ...]] = dataclasses.field(default_factory=dict)

    def draw(self) -> Any:
        """Returns a `graphviz.Digraph`, with a box around the sites of each loop and map.

        Observed sites are shaded, deterministic ones dashed, and factors square.
        """
        return digraph(self.sites, self.parents, self._frames)

    def _repr_svg_(self) -> str | None:
        try:
            return self.draw().pipe(format="svg", encoding="utf-8")
        except (ImportError, RuntimeError):  # Without Graphviz, a notebook shows the table.
            return None

    def __repr__(self) -> str:
        table = [["site", "role", "shape", "support", "parents", "source"]]
        for name, node in self.sites.items():
            role = node.kind if node.kind != "sample" else "observed" if node.observed else "latent"
            parents = ", ".join(other for other in self.sites if other in self.parents[name])
            shape = "" if node.shape is None else f"{node.shape!s:.40}"
            line = node.source.partition(" in ")[0]
            table.append([name, role, shape, _describe(node.support), parents, line])
        return tables.as_text(table, "left")


def _describe(support: PyTree) -> str:
    leaves = jax.tree.leaves(support, is_leaf=lambda x: isinstance(x, constraints.Constraint))
    return ", ".join(dict.fromkeys(supports.name_of(supports.elementwise(x)) for x in leaves))


def graph(model: Model) -> Callable[..., Graph]:
    """Returns a function that gives the model's `Graph`, and computes or draws no value.

    That function takes the model's arguments.

    >>> def model():
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=1.0)
    >>> pp.graph(model)().parents
    {'m': set(), 'y': {'m'}}
    """
    require_model(model)

    def graphed(*args: Any, **kwargs: Any) -> Graph:
        program = stage_whole(model, args, kwargs)
        by_branch = site_supports(program, program.sites.names("latent", "observed"))
        marks = influences(program.code.jaxpr)
        sites = {name: one for name, one in program.sites.items() if one.role != "hidden"}
        nodes = {name: _node(entry, by_branch.get(name)) for name, entry in sites.items()}
        named = {name: {x.name for x in marks[name] if isinstance(x, Parent)} for name in sites}
        parents = {name: some & sites.keys() for name, some in named.items()}
        frames = {name: entry.frames for name, entry in sites.items()}
        return Graph(nodes, parents, program.sites.plates(), frames)

    return graphed


def _node(entry: Entry, by_branch: list[list[Constraint]] | None) -> Node:
    """Returns a site's `Node`. `by_branch` has its supports in each branch, if it is random."""
    spec = entry.spec
    support = by_branch and spec.tree.unflatten(map(_without_arrays, by_branch[-1]))
    return Node(spec.kind, spec.tree.unflatten(entry.shapes), support, spec.observed, spec.source)


def _without_arrays(support: Constraint) -> Constraint:
    """Returns a static support as it is, and `dependent` in place of one that has parameters."""
    if supports.is_static(support):
        return support
    return constraints.dependent(is_discrete=support.is_discrete, event_dim=support.event_dim)
