"""`graph`: a model's sites, and which depend on which."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from numpyro.distributions import constraints

from ..analysis.influence import Parent, influences
from ..analysis.missing import stage_whole
from ..core import trace_table as tables
from ..core.control_flow import Key
from ..core.interpret import interpret
from ..core.inventory import Entry, Frame
from ..core.site import Site
from ..core.staging import Model, Program, require_model
from ..distributions import parts, supports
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
    """It prints as a table, and draws itself in a notebook if Graphviz is installed.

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
        """A `graphviz.Digraph`, with a box around the sites of each loop and map.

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
        return tables.as_text(table)


def _describe(support: PyTree) -> str:
    found = jax.tree.leaves(support, is_leaf=lambda x: isinstance(x, constraints.Constraint))
    names = (type(supports.elementwise(one)).__name__.lstrip("_") for one in found)
    return ", ".join(dict.fromkeys(names))


def graph(model: Model) -> Callable[..., Graph]:
    """The model's `Graph`, as a function of its arguments. Nothing is computed or drawn.

    >>> def model():
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=1.0)
    >>> pp.graph(model)().parents
    {'m': set(), 'y': {'m'}}
    """
    require_model(model)

    def graphed(*args: Any, **kwargs: Any) -> Graph:
        program = stage_whole(model, args, kwargs)
        found, marks = _supports(program), influences(program.code.jaxpr)
        sites = {name: one for name, one in program.sites.items() if one.role != "hidden"}
        return Graph(
            {name: _node(entry, found.get(name)) for name, entry in sites.items()},
            {
                name: {x.name for x in marks[name] if isinstance(x, Parent) and x.name in sites}
                for name in sites
            },
            program.sites.plates(),
            {name: entry.frames for name, entry in sites.items()},
        )

    return graphed


def _node(entry: Entry, support: PyTree) -> Node:
    spec = entry.spec
    return Node(spec.kind, spec.tree.unflatten(entry.shapes), support, spec.observed, spec.source)


def _supports(program: Program) -> dict[str, PyTree]:
    found = {}

    def fixed(support: supports.Constraint) -> supports.Constraint:
        if not any(isinstance(x, jax.Array) for x in jax.tree.leaves(support)):
            return support
        return constraints.dependent(is_discrete=support.is_discrete, event_dim=support.event_dim)

    def note(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        spec = program.sites[site.name].spec
        if site.kind == "sample":
            found[site.name] = spec.tree.unflatten(map(fixed, parts.all_supports(site.dist)))
        return program.sites[site.name].zeros(), None

    jax.eval_shape(lambda program: interpret(program, note)(None, {})[1], program)
    return found
