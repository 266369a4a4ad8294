"""The density of a staged model over one flat real vector.

The vector `x` holds the unconstrained coordinates of each latent, in program order. A run of the
program maps each latent's coordinates onto its support, and adds the log determinant of that map to
the log prior. A latent in a branch that is not taken gets a normalised pseudo-prior, so `x` has one
size in every branch and the active latents keep their posterior (Carlin and Chib 1995).
"""

import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from .._util.errors import ModelError
from ..core import stacking
from ..core.inventory import SCORED
from ..core.site import Key, Named, Site, scaled, score
from ..core.staging import Program, compiled
from ..core.trace import Trace, record
from ..core.walker import Frozen, run_program
from ..distributions.bounded import Bounded
from ..jaxpr.forward_mode import by_forward_mode
from ..jaxpr.layout import PyTree
from ..jaxpr.unused_nan import ignoring_unused_nan
from ..optimize.hoisting import hoist
from ..optimize.like_rows import LikeRows
from ..optimize.sufficient import Shortcuts
from ..rewrites.bounds import bounded_names
from ..rewrites.conditionals import conditional, family_of
from ..rewrites.protocol import dependents, with_moving_support
from ..rewrites.terms import where_inactive
from .redraw import Power, coordinates_of, pseudo_priors, redraw, resting_points

Shapes = tuple[tuple[str, tuple[tuple[int, ...], ...]], ...]


@jax.tree_util.register_static
class Part(enum.Enum):
    """A choice of log density, whose value lists the entries of `(prior, likelihood)` to add."""

    PRIOR = (0,)
    LIKELIHOOD = (1,)
    DENSITY = (0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelDensity:
    """The density behind a `Target` that is not a view.

    `Target` documents the methods, and checks their arguments.
    """

    program: Program
    unsummed: Program | None  # The program as it was, if discrete latents have been summed out.
    shapes: Shapes = dataclasses.field(metadata={"static": True})
    # For a latent that stands for missing values, the places of the entries that are missing.
    _kept: dict[str, np.ndarray]
    # For each discrete latent that stays in `x`, the range of each leaf, or None if unbounded.
    _discrete: tuple[tuple[str, tuple[range, ...] | None], ...] = dataclasses.field(
        metadata={"static": True}
    )
    # The number of coordinates at the end of `x` that belong to no latent. They are the noise
    # from which marginalised latents are drawn.
    _padding: int = dataclasses.field(metadata={"static": True})
    may_mask_nan: bool = dataclasses.field(metadata={"static": True})
    needs_forward_mode: bool = dataclasses.field(metadata={"static": True})
    _like_rows: LikeRows | None
    # Set by `precompute`: a function from `x` and a `Part`'s indices to those terms.
    _precomputed: jax.tree_util.Partial | None = None
    # The sites whose densities count, if not all do.
    _scored: frozenset[str] | None = dataclasses.field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        return f"Target(size={self.size}, latents={list(self.slices)})"

    @property
    def root(self) -> "ModelDensity":
        return self

    @property
    def model(self) -> Frozen:
        program = self.unsummed or self.program
        return Frozen(program, program.facts)

    @property
    def size(self) -> int:
        return sum(self._sizes()) + self._padding

    @property
    def slices(self) -> dict[str, slice]:
        return consecutive(zip(dict(self.shapes), self._sizes()))

    @property
    def discrete(self) -> list[str]:
        return [name for name, _ in self._discrete]

    def score(self, x: jax.Array, part: Part) -> jax.Array:
        if self.may_mask_nan:
            plain = dataclasses.replace(self, may_mask_nan=False)
            return score_despite_nan(plain, x, part)
        if self.needs_forward_mode:
            plain = dataclasses.replace(self, needs_forward_mode=False)
            return by_forward_mode(lambda plain, x: plain.score(x, part), plain, x)
        if self._precomputed is not None:
            return functools.reduce(operator.add, self._precomputed(x, part.value))
        return _log_density(self, x) if part is Part.DENSITY else log_terms(self, x)[part.value[0]]

    def constrain(self, x: jax.Array) -> Named:
        return _constrain(self, x)

    def trace(self, x: jax.Array) -> Trace:
        return _trace(self, x)

    def unconstrain(self, values: Mapping[str, PyTree], fill: jax.Array | None) -> jax.Array:
        sites = self.program.sites
        latents = sites.latent_values(values, "unconstrain", complete=fill is None)
        x = _unconstrain(self, latents, jnp.zeros(self.size) if fill is None else fill)
        if isinstance(x, jax.core.Tracer):
            return x
        is_finite = np.isfinite(np.asarray(x))
        parts = self.slices.items()
        if outside := [name for name, at in parts if name in latents and not is_finite[at].all()]:
            raise ModelError(
                f"the value given for site {outside[0]!r} is not inside its support: "
                f"{values[outside[0]]!r:.200}.",
                sites[outside[0]].spec.source,
                "Give a value strictly inside it.",
            )
        return x

    def sample_prior(self, key: jax.Array, fill: jax.Array) -> jax.Array:
        return _sample_prior(self, key, fill)

    def redraw(
        self, key: jax.Array, x: jax.Array, names: Sequence[str], step: ArrayLike, power: Power
    ) -> jax.Array:
        return _redraw(self, key, x, dict.fromkeys(names), step, power)

    def precompute(self, sufficient: bool) -> "ModelDensity":
        terms = functools.partial(log_terms, self)
        hoisted = hoist(terms, vector_type(self.size), self.shortcuts(sufficient))
        return dataclasses.replace(self, _precomputed=hoisted)

    def around(self, names: Collection[str]) -> tuple["ModelDensity", "ModelDensity"] | None:
        """Returns the densities of the sites that the named latents move, and of the other sites.

        Returns None if the rest is the smaller part, or if the density is no plain sum over sites.
        """
        program, sites = self.program, self.program.sites
        has_branches = any(sites[name].in_branch for name, _ in self.shapes)
        if has_branches or sites.names("hidden") or bounded_names(program.code) or self._scored:
            return None
        moved, near = set(names), set(dependents(program, names))
        # A held latent keeps its coordinates, so its value moves if its support does.
        while more := with_moving_support(program, (near - moved) & {*self.slices}, moved):
            moved.update(more)
            near = set(dependents(program, moved))
        parts = (frozenset(near), frozenset(sites.names(*SCORED)) - near)
        sizes = [sum(math.prod(x) for name in some for x in sites[name].shapes) for some in parts]
        if sizes[1] <= sizes[0]:
            return None
        first, second = (dataclasses.replace(self, _precomputed=None, _scored=x) for x in parts)
        return first, second

    def shortcuts(self, sufficient: bool) -> Shortcuts:
        """Returns the shortcuts that `hoist` may take with this density's data."""
        # Where the model masks NaN, a block of rows would sum that NaN into its gradient.
        return Shortcuts(sufficient and not self.may_mask_nan, self.program.data, self._like_rows)

    def _sizes(self) -> list[int]:
        """Returns the number of coordinates of each latent, in program order."""
        return [
            self._kept[name].shape[-1] if name in self._kept else sum(map(math.prod, shapes))
            for name, shapes in self.shapes
        ]

    def split(self, x: jax.Array) -> dict[str, list[jax.Array]]:
        """Returns each latent's arrays of coordinates, with zeros where no value is missing."""
        if self._padding:
            x = x[: -self._padding]
        coordinates = {}
        for (name, shapes), part in zip(self.shapes, _pieces(x, self._sizes())):
            if name in self._kept:
                size = sum(map(math.prod, shapes))
                part = jnp.zeros(size).at[self._kept[name]].set(part, unique_indices=True)
            coordinates[name] = stacking.split(part, shapes)
        return coordinates

    def join(self, coordinates: Named, fill: jax.Array) -> jax.Array:
        """Returns the `x` that `split` takes to `coordinates`, with the padding from `fill`."""
        pieces = [
            piece.ravel()[self._kept[name]] if name in self._kept else piece.ravel()
            for name, _ in self.shapes
            for piece in coordinates[name]
        ]
        return jnp.concatenate([*pieces, fill[self.size - self._padding :]])


def consecutive(sizes: Iterable[tuple[str, int]]) -> dict[str, slice]:
    """Returns a slice of the given size for each name, laid end to end from 0."""
    slices, start = {}, 0
    for name, size in sizes:
        slices[name] = slice(start, start + size)
        start += size
    return slices


def vector_type(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), jnp.result_type(float))


def _pieces(x: jax.Array, sizes: list[int]) -> Sequence[jax.Array]:
    return jax.lax.split(x, sizes) if len(sizes) > 1 else [x] * len(sizes)


def _value(
    density: ModelDensity, site: Site, coordinates: list
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Returns a latent's value, its log density and the log determinant of its Jacobian."""
    discrete = dict(density._discrete)
    value, log_jacobian = coordinates_of(site, discrete).constrain(coordinates)
    return value, score(site, value, trusted=site.name not in discrete), jnp.asarray(log_jacobian)


def _terms(density: ModelDensity, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log prior and the log likelihood at `x`."""

    def term(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, jax.Array]:
        if coordinates is None:
            return site.obs, site.log_prob(site.obs).sum()
        value, log_prob, log_jacobian = _value(density, site, coordinates)
        return value, log_prob.sum() + scaled(site, log_jacobian)

    sites, coordinates = density.program.sites, density.split(x)
    _, terms = run_program(density.program, term, None, coordinates, summed=True)
    terms = {x: y for x, y in terms.items() if density._scored is None or x in density._scored}
    prior = [terms[name] for name in coordinates if name in terms]
    if branching := [
        name for name in coordinates if sites[name].may_be_inactive and name not in density._kept
    ]:
        active, discrete = _run(density, x).active, dict(density._discrete)
        for name in branching:
            if_inactive = pseudo_priors(name, coordinates[name], discrete)
            prior += [where_inactive(active[name], term).sum() for term in if_inactive]
    if density._padding:
        prior.append(norm.logpdf(x[-density._padding :]).sum())
    likelihood = [terms[name] for name in sites.names("observed", "factor") if name in terms]
    if bounded_names(density.program.code):
        # The prior of `x` stays normalised, and the likelihood gains the mass that it lost.
        log_mass = _log_mass_within_bounds(density, coordinates)
        prior, likelihood = [*prior, -log_mass], [*likelihood, log_mass]
    return sum(prior, jnp.zeros(())), sum(likelihood, jnp.zeros(()))


def _log_mass_within_bounds(density: ModelDensity, coordinates: Named) -> jax.Array:
    """Returns the log of the prior mass that lies within the bounds which the data set."""

    def mass(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, PyTree]:
        value = site.obs if coordinates is None else _value(density, site, coordinates)[0]
        return value, site.dist.log_mass() if isinstance(site.dist, Bounded) else None

    masses = run_program(density.program, mass, None, coordinates, summed=True)[1]
    return sum(jax.tree.leaves(masses), jnp.zeros(()))


def per_coordinate(flags: jax.Array | np.ndarray, shape: tuple[int, ...]) -> jax.Array | np.ndarray:
    """Broadcasts a flag for each draw to a flag for each coordinate."""
    flags = flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim))
    return (np if isinstance(flags, np.ndarray) else jnp).broadcast_to(flags, shape)


def _run(density: ModelDensity, x: jax.Array) -> Trace:
    """Returns the trace of the model at `x`."""

    def choose(site: Site, key: Key, coordinates: list) -> tuple[PyTree, jax.Array]:
        return _value(density, site, coordinates)[:2]

    key = hashed(x) if density.program.sites.names("hidden") else None
    return record(density.program, choose, key, density.split(x))


def hashed(x: jax.Array) -> jax.Array:
    """Returns a random key that is a hash of `x`."""
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32).ravel()
    odd = 2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1
    words = [
        (bits * odd).sum(dtype=jnp.uint32),
        ((bits ^ bits >> 15) * odd**3).sum(dtype=jnp.uint32),
    ]
    return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")


log_terms = compiled(_terms)
_trace = compiled(_run)


@compiled
def score_despite_nan(density: PyTree, x: jax.Array, part: Part) -> jax.Array:
    """Returns `density.score(x, part)`, with a gradient that ignores NaN in unused values.

    Compiling turns the data into arguments. As a literal, a scalar NaN would escape the guard.
    """
    return ignoring_unused_nan(lambda density, x: density.score(x, part), density, x)


@compiled
def _log_density(density: ModelDensity, x: jax.Array) -> jax.Array:
    prior, likelihood = _terms(density, x)
    return prior + likelihood


@compiled
def _constrain(density: ModelDensity, x: jax.Array) -> Named:
    return _run(density, x).values


def _locate(
    density: ModelDensity, choose: Callable, key: Key, values: Named, fill: jax.Array
) -> jax.Array:
    """Returns the `x` of the values that `choose(site, key, value)` gives to the latents.

    A latent for which `choose` returns None keeps its coordinates in `fill`.
    """

    def place(site: Site, key: Key, given: tuple | None) -> tuple[PyTree, PyTree]:
        if given is None:
            return site.obs, None
        coordinates = coordinates_of(site, dict(density._discrete))
        value = choose(site, key, given[0])
        if value is None:
            return coordinates.constrain(given[1])[0], (given[1], jnp.array(True))
        if site._needed is not None:  # The entries that are not missing may hold anything.
            needed = per_coordinate(site._needed, jnp.shape(value))
            value = jnp.where(needed, value, coordinates.constrain(given[1])[0])
        placed = coordinates.completed(coordinates.unconstrain(value), given[1], key)
        return value, (placed, jnp.array(True))

    def filled(name: str) -> list:
        """Returns a latent's coordinates, with a default wherever its branch is not taken.

        The default is the resting point if the latent is discrete, and otherwise is from `fill`.
        """
        placed, is_active = results[name]
        rest: list = given[name][1]
        if name in density.discrete:
            rest = resting_points(name, placed, dict(density._discrete))
        if not density.program.sites[name].in_branch:
            return placed
        return [
            jnp.where(per_coordinate(is_active, x.shape), x, other)
            for x, other in zip(placed, rest)
        ]

    given = {name: (values.get(name), part) for name, part in density.split(fill).items()}
    results = run_program(density.program, place, key, given)[1]
    return density.join({name: filled(name) for name in given}, fill)


@compiled
def _unconstrain(density: ModelDensity, latents: Named, fill: jax.Array) -> jax.Array:
    return _locate(density, lambda site, key, value: value, None, latents, fill)


@compiled
def _sample_prior(density: ModelDensity, key: jax.Array, fill: jax.Array) -> jax.Array:
    def draw(site: Site, key: Key, _: PyTree) -> PyTree:
        if isinstance(site.dist, Bounded):
            site = dataclasses.replace(site, dist=site.dist.confined())
        try:
            return site.sample(key)
        except ModelError:
            return None

    return _locate(density, draw, key, {}, fill)


def _drawn_from_conditional(
    density: ModelDensity, key: jax.Array, x: jax.Array, name: str, power: Power
) -> jax.Array:
    """Returns `x` with a new draw of a conjugate latent, unless that rounds to an edge."""
    program, values = density.program, _run(density, x).values
    value = conditional(program, family_of(program, name), values, power).sample(key)
    moved = _locate(density, lambda site, key, value: value, None, {name: value}, x)
    return jnp.where(jnp.isfinite(moved), moved, x)


@compiled
def _redraw(
    density: ModelDensity, key: jax.Array, x: jax.Array, names: dict, step: ArrayLike, power: Power
) -> jax.Array:
    """Moves each named continuous latent in turn, and then the named discrete ones together."""
    for name in (name for name in names if name not in density.discrete):
        key, own = jax.random.split(key)
        x = _drawn_from_conditional(density, own, x, name, power)
    names = {name: None for name in names if name in density.discrete}
    if not names:
        return x
    at, steps = density.split(x), density.split(jnp.broadcast_to(step, x.shape))
    moved = redraw(key, density.program, dict(density._discrete), at, names, steps, power)
    return density.join(moved, x)
