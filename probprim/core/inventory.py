"""Lists the sites of a jaxpr without running it, and checks names and values against that list."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import cond_p, scan_p, while_p

from .._util import compat
from .._util.compat import Equation, Jaxpr
from .._util.errors import ModelError, describe_first, listed, nearest, usage_error
from .._util.stack import user_source
from ..data.boundary import as_arrays
from ..data.masked import is_masked, unmasked
from ..distributions import shapes
from ..jaxpr.layout import PyTree
from .plates import plate_name
from .primitives import SITE_PRIMITIVES, SiteSpec, refuse_derivative, site_effect, vmapped_p
from .records import record_type

# The roles of the sites that have a log density.
SCORED = ("latent", "observed", "factor")


class Frame(NamedTuple):
    """A "plate", "vmap" or "scan" around a site, which gives the site an axis of this `size`.

    A scan goes by the name of its first site.
    """

    kind: str
    name: str
    size: int
    is_reversed: bool = False


@dataclasses.dataclass(frozen=True)
class Entry:
    """A site and its place: the axes that it gains, and what else encloses it."""

    spec: SiteSpec
    # The outermost `cond` around it, if any, which goes by the name of its first site.
    cond: str | None = None
    in_while: bool = False
    frames: tuple[Frame, ...] = ()

    @property
    def in_branch(self) -> bool:
        return self.cond is not None

    @property
    def axes(self) -> tuple[int, ...]:
        """The lengths of the leading axes that the frames give to the site, outermost first."""
        return tuple(frame.size for frame in self.frames)

    @property
    def plates(self) -> list[tuple[str, int]]:
        """The name and size of each plate around the site."""
        return [(frame.name, frame.size) for frame in self.frames if frame.kind == "plate"]

    @property
    def is_scaled(self) -> bool:
        """Whether the site has a `scale`, which is the last of its fields."""
        return self.spec.fields.tree.children()[-1].num_leaves > 0

    @property
    def role(self) -> str:
        """The site's role, which is one of the keys of `ROLES`."""
        if self.spec.kind != "sample":
            return "hidden" if record_type(self.spec.tree) else self.spec.kind
        return "observed" if self.spec.observed else "latent"

    @property
    def in_minibatch(self) -> bool:
        return self.is_scaled and bool(self.plates)

    def zeros(self) -> PyTree:
        """Returns a value of zeros, without the axes of the frames."""
        return self.spec.tree.unflatten([jnp.zeros_like(leaf) for leaf in self.spec.leaves])

    @property
    def may_be_inactive(self) -> bool:
        return self.in_branch or self.spec.is_partial

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each leaf of the site's value, with the axes of the frames."""
        return [self.axes + leaf.shape for leaf in self.spec.leaves]

    def arrays(self, value: PyTree) -> list[Any]:
        """Returns the leaves of a value that was given for the site, as arrays."""
        return shapes.as_value(value, self.spec.tree, self.spec.name, self.spec.source)

    def stacked(self, make: Callable) -> PyTree:
        """Returns a value for all lanes and steps, whose leaves are `make(shape, dtype)`."""
        pairs = zip(self.shapes, self.spec.leaves)
        return self.spec.tree.unflatten([make(shape, like.dtype) for shape, like in pairs])

    def cast(self, value: PyTree) -> PyTree:
        """Returns the value without its mask, in the site's own types."""
        pairs = zip(jax.tree.leaves(unmasked(value)), self.spec.leaves)
        leaves = [x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in pairs]
        return self.spec.tree.unflatten(leaves)

    def conform(self, value: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
        """Returns the value as arrays, which must have exactly the site's structure and shapes.

        `leading` is the shape of any further axes before the site's own.
        """
        name, source = self.spec.name, self.spec.source
        value = self.spec.tree.unflatten(self.arrays(value))
        leaves = jax.tree.leaves_with_path(value, is_leaf=is_masked)
        for (path, leaf), shape in zip(leaves, self.shapes):
            if is_masked(leaf):
                raise ModelError(
                    f"the value given for site {name!r} is a masked array.",
                    source,
                    "Only an observation can have missing entries: use obs= or pp.condition.",
                )
            if leaf.shape != leading + shape:
                where = jax.tree_util.keystr(path)
                raise shapes.shape_error(name, source, leaf.shape, leading + shape, where)
        return value

    def sliceable(self, value: PyTree) -> PyTree:
        """Returns a handler's value, which must have an axis for each enclosing vmap and scan."""
        name = self.spec.name
        if jax.tree_util.treedef_is_leaf(self.spec.tree):
            value = as_arrays(value, f"the value of site {name!r}")
        for leaf in jax.tree.leaves(value, is_leaf=is_masked):
            if np.shape(leaf)[: len(self.axes)] != self.axes:
                raise ModelError(
                    f"the value given for site {name!r} has shape {np.shape(leaf)}, but must start "
                    f"with {self.axes}.",
                    self.spec.source,
                    "Give it one leading axis for each enclosing vmap or scan, outermost first.",
                )
        return value

    def refuse_in_while(self) -> None:
        if self.in_while:
            raise self.spec.error(
                "is inside a while_loop, so it has no fixed number of values. It can be simulated, "
                "but not scored, recorded or given a value.",
                "Use lax.scan up to a bound, with a lax.cond that skips the steps after the end. "
                "(A fori_loop is a while_loop unless its bounds are Python integers.)",
            )


class Inventory(dict[str, Entry]):
    """The `Entry` of each site in a jaxpr, by name and in program order."""

    def __init__(self, jaxpr: Jaxpr):
        self._inside: dict[int, dict[str, Entry]] = {}
        # Each branch that shares a name has a spec of its own.
        self.specs: dict[str, list[SiteSpec]] = {}
        super().__init__(self._of_jaxpr(jaxpr))

    def inside(self, eqn: Equation) -> dict[str, Entry]:
        """Returns the entries of the sites in an equation, without the frames outside it."""
        return self._inside.get(id(eqn), {})

    def names(self, *roles: str) -> list[str]:
        return [name for name, entry in self.items() if entry.role in roles]

    def unflatten(self, names: Iterable[str], leaves: Iterable[jax.Array]) -> dict[str, PyTree]:
        """Returns the values of these sites, from the leaves of all of them in order."""
        remaining = iter(leaves)
        specs = (self[name].spec for name in names)
        return {
            spec.name: spec.tree.unflatten([next(remaining).astype(x.dtype) for x in spec.leaves])
            for spec in specs
        }

    def plates(self) -> dict[str, int]:
        """Returns the number of rows of each plate."""
        sizes: dict[str, int] = {}
        for entry in self.values():
            for name, size in entry.plates:
                if sizes.setdefault(name, size) != size:
                    raise ModelError(
                        f"plate {name!r} has {sizes[name]:,} rows, and here {size:,}.",
                        entry.spec.source,
                        "Plates of one name share their rows. Give this one another name.",
                    )
        return sizes

    def require_fixed_size(self) -> None:
        """Raises an error if any site is inside a `while_loop`."""
        for entry in self.values():
            entry.refuse_in_while()

    def require_numbers(self, draws: Mapping[str, PyTree]) -> None:
        """Refuses a draw that is NaN, or a count that overflowed to the largest integer."""
        for name in (x for x in self if x in draws and self[x].role in ("latent", "observed")):
            for x in map(np.asarray, filter(compat.is_readable, jax.tree.leaves(draws[name]))):
                is_whole = jnp.issubdtype(x.dtype, jnp.signedinteger) and x.dtype.itemsize >= 4
                if is_whole and x.max(initial=0) == np.iinfo(x.dtype).max:
                    raise self[name].spec.error(
                        f"drew a count that {x.dtype} cannot hold.",
                        "Use priors that keep its rate smaller, or turn on jax_enable_x64.",
                    )
                if jnp.issubdtype(x.dtype, jnp.floating) and np.isnan(x.max(initial=0)):
                    raise self[name].spec.error(
                        f"drew {describe_first(np.isnan(x), x)}, so a parameter of its "
                        "distribution is not valid there.",
                        "Keep each parameter in its range for all values of the latents. Add more "
                        "to the diagonal of a covariance that is not positive definite.",
                    )

    def check_names(self, values: object, caller: str, roles: Iterable[str]) -> None:
        """Raises an error unless each name in `values` is that of a site in one of these roles.

        `caller` is the name of the public function, for the message.
        """
        if not isinstance(values, Mapping):
            raise usage_error(
                f"{caller} takes a dict of values by site name, not {values!r:.80}.",
                "Pass {name: value}, before the model's own arguments.",
            )
        for name in values:
            if name not in self:
                match = nearest(name, self)
                raise ModelError(
                    f"{caller} was given {name!r}, but the model has no such site.",
                    self[match].spec.source if match else user_source(),
                    (f"Did you mean {match!r}? " if match else "")
                    + f"The sites are: {listed(self) or 'none'}.",
                )
            if self[name].role not in roles:
                raise ModelError(
                    f"{caller} was given {name!r}, but that site is {ROLES[self[name].role]}.",
                    self[name].spec.source,
                    f"Leave it out. {caller} takes: {listed(self.names(*roles)) or 'nothing'}.",
                )
            self[name].refuse_in_while()

    def latent_values(
        self, values: Mapping, caller: str, *, complete: bool = True
    ) -> dict[str, PyTree]:
        """Returns the latents' values as arrays, and drops any deterministic values.

        If `complete`, a latent that has no value is an error.
        """
        self.check_names(values, caller, ("latent", "deterministic"))
        latents = self.names("latent")
        absent = [name for name in latents if name not in values]
        if complete and absent:
            raise ModelError(
                f"{caller} was given no value for {listed(absent)}.",
                self[absent[0]].spec.source,
                "Give a value for every latent, or observe the site with obs= or pp.condition.",
            )
        return {name: self[name].conform(values[name]) for name in latents if name in values}

    def _of_jaxpr(self, jaxpr: Jaxpr) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for eqn in jaxpr.eqns:
            if site_effect not in eqn.effects:
                continue
            if compat.is_differentiated(eqn):
                refuse_derivative(**eqn.params)
            self._inside[id(eqn)] = self._of_equation(eqn)
            for name, entry in self._inside[id(eqn)].items():
                if name in entries:
                    raise ModelError(
                        f"the name {name!r} is used twice: first at {entries[name].spec.source}",
                        entry.spec.source,
                        "Give each site its own name: in a Python loop add the index, or use "
                        "jax.vmap or lax.scan; around a sub-model, use pp.scope.",
                    )
                entries[name] = entry
        return entries

    def _of_equation(self, eqn: Equation) -> dict[str, Entry]:
        if eqn.primitive in SITE_PRIMITIVES.values():
            spec = eqn.params["site"]
            self.specs.setdefault(spec.name, []).append(spec)
            return {spec.name: Entry(spec)}
        entries: dict[str, Entry] = {}
        for jaxpr in compat.inner_jaxprs(eqn):
            for name, entry in self._of_jaxpr(jaxpr).items():
                _require_alike(entries.setdefault(name, entry), entry)
        return {name: _enclosed(entry, eqn, next(iter(entries))) for name, entry in entries.items()}


# Each role that a site can have, with the words that an error uses for it.
ROLES = {
    "latent": "a latent",
    "observed": "observed",
    "factor": "a factor",
    "deterministic": "a deterministic value",
    "hidden": "a hidden record of pp.marginalize",
}


def _enclosed(entry: Entry, eqn: Equation, first: str) -> Entry:
    """Returns the entry as it is seen from outside `eqn`, whose first site is named `first`."""
    if eqn.primitive is cond_p:
        return dataclasses.replace(entry, cond=first)
    if eqn.primitive is while_p:
        return dataclasses.replace(entry, in_while=True)
    if eqn.primitive is scan_p:
        frame = Frame("scan", first, eqn.params["length"], eqn.params["reverse"])
    elif eqn.primitive is vmapped_p:
        name = plate_name(eqn)
        frame = Frame("plate" if name else "vmap", name or "", eqn.params["size"])
    else:
        return entry
    return dataclasses.replace(entry, frames=(frame, *entry.frames))


def _require_alike(first: Entry, second: Entry) -> None:
    """Raises an error if two branches have sites of one name that differ in role or type."""

    def outline(entry: Entry) -> tuple:
        dtypes = [str(leaf.dtype) for leaf in entry.spec.leaves]
        return entry.role, entry.shapes, dtypes, entry.spec.tree, entry.in_while

    if first is not second and outline(first) != outline(second):
        one, other = ("{}, shapes {}, types {}".format(*outline(e)) for e in (first, second))
        raise ModelError(
            f"branches share the name {first.spec.name!r}, but its sites differ: ({one}) at "
            f"{first.spec.source}, against ({other})",
            second.spec.source,
            "Make them alike in structure, shape and type, or give each its own name.",
        )
