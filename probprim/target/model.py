"""`unconstrain`: a model as a density over one flat real vector."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from .._util.errors import ModelError, listed, usage_error
from ..analysis.audit import audit
from ..analysis.missing import known_gaps, stage_whole
from ..core import rows
from ..core.site import Key, Named, Site, scaled, score
from ..core.staging import Model, Program, compiled, require_model, restage
from ..core.trace import Trace, record
from ..core.walker import Frozen, run_program
from ..data.boundary import as_array, as_key
from ..jaxpr.layout import PyTree
from ..optimize.hoisting import hoist
from ..rewrites.marginal import without
from ..rewrites.ranges import discrete_names, finite_ranges
from ..rewrites.terms import where_inactive
from ..target.redraw import coordinates_of, pseudo_priors, redraw

Shapes = tuple[tuple[str, tuple[tuple[int, ...], ...]], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A model and its data as a density over a real vector `x`, the latents in program order.

    It is a pytree whose leaves are the data, so a function compiled for one target serves any
    other of the same structure. A latent in a branch that is not taken has a standard normal
    density on its part of `x`.

    >>> target = pp.unconstrain(lambda: pp.sample("s", dist.Exponential()))()
    >>> float(target.constrain([0.0])["s"]), float(target.log_density([0.0]))
    (1.0, -1.0)
    """

    _program: Program
    _shapes: Shapes = dataclasses.field(metadata={"static": True})
    # For a latent of missing values, the places of those that are really missing.
    _kept: dict[str, Any] = dataclasses.field(default_factory=dict)
    _precomputed: Callable | None = None
    _discrete: tuple[tuple[str, Any], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    # Coordinates of no latent, at the end. They are the noise for what was marginalised.
    _padding: int = dataclasses.field(default=0, metadata={"static": True})
    _unsummed: Program | None = None

    def __repr__(self) -> str:
        return f"Target(size={self.size}, latents={list(self.slices)})"

    @property
    def size(self) -> int:
        """The length of `x`."""
        return sum(self._sizes()) + self._padding

    @property
    def slices(self) -> dict[str, slice]:
        """Each latent's part of `x`."""
        bounds = itertools.pairwise(itertools.accumulate(self._sizes(), initial=0))
        return {name: slice(*ends) for (name, _), ends in zip(self._shapes, bounds)}

    @property
    def model(self) -> Model:
        """The model with its data, as `freeze` gives it. Minibatches are drawn from that."""
        return Frozen(self._unsummed or self._program)

    @property
    def discrete(self) -> list[str]:
        """The latents whose parts of `x` hold whole numbers."""
        return [name for name, _ in self._discrete]

    @property
    def sources(self) -> dict[str, str]:
        """The source line of every site, in program order."""
        entries = self._program.sites.items()
        return {name: entry.spec.source for name, entry in entries if entry.role != "hidden"}

    def log_density(self, x: ArrayLike) -> jax.Array:
        """`log_prior(x) + log_likelihood(x)`."""
        x = self._vector(x)
        return _log_density(self, x) if self._precomputed is None else self._precomputed(x)

    def log_prior(self, x: ArrayLike) -> jax.Array:
        """The log density of the latents, with the Jacobian of the map from `x`."""
        return _log_terms(self, self._vector(x))[0]

    def log_likelihood(self, x: ArrayLike) -> jax.Array:
        """The log density of the observations, and the factors."""
        return _log_terms(self, self._vector(x))[1]

    def constrain(self, x: ArrayLike) -> Named:
        """The latents at `x`, by name."""
        return _constrain(self, self._vector(x))

    def trace(self, x: ArrayLike) -> Trace:
        """The whole run of the model at `x`. Its densities leave out the Jacobian.

        What was marginalised is drawn with noise that is a hash of `x`.
        """
        return _trace(self, self._vector(x))

    def unconstrain(
        self, values: Mapping[str, PyTree], *, fill: ArrayLike | None = None
    ) -> jax.Array:
        """The `x` at which the latents have these values.

        With `fill`, latents may be left out, and keep the coordinates that they have there.
        """
        sites = self._program.sites
        latents = sites.latent_values(values, "unconstrain", complete=fill is None)
        x = _unconstrain(self, latents, self._vector(np.zeros(self.size) if fill is None else fill))
        for name, part in self.slices.items() if not isinstance(x, jax.core.Tracer) else ():
            if name in latents and not np.isfinite(np.asarray(x)[part]).all():
                raise ModelError(
                    f"the value given for site {name!r} is not inside its support: "
                    f"{values[name]!r:.200}.",
                    sites[name].spec.source,
                    "Give a value strictly inside it.",
                )
        return x

    def sample_prior(self, key: jax.Array, fill: ArrayLike) -> jax.Array:
        """An `x` drawn from the prior. Latents that cannot be drawn keep their part of `fill`."""
        return _sample_prior(self, as_key(key), self._vector(fill))

    def redraw(
        self, key: jax.Array, x: ArrayLike, names: Sequence[str], *, step: ArrayLike = 1.0
    ) -> jax.Array:
        """`x`, with these discrete latents moved in a way that leaves the density invariant.

        Finite ones are drawn from their exact conditional: jointly, or one entry at a time if that
        sum is too large. Others take a Metropolis step of about `step`, which may be like `x`.
        """
        if isinstance(names, str) or not names or not set(names) <= set(self.discrete):
            raise usage_error(
                f"redraw was given {names!r:.80}.",
                f"Give a list of the discrete latents: {listed(self.discrete) or 'none'}.",
            )
        return _redraw(self, as_key(key), self._vector(x), dict.fromkeys(names), step)

    def check(self) -> None:
        """Does what `pp.check` does, for this target's model and data."""
        audit(self._program)

    def precompute(self, *, sufficient_statistics: bool = True) -> "Target":
        """The same target, with all of `log_density` that depends only on the data done now.

        Call it inside the compiled function, before the loop that evaluates the density.

        Args:
            sufficient_statistics: Where a Normal likelihood has an affine mean and a shared
                scale, and it is cheaper, put a small factorisation in place of its rows. On a
                CPU, sum other rows that outgrow the cache a block at a time.
        """
        example = jax.ShapeDtypeStruct((self.size,), jnp.result_type(float))
        density = hoist(lambda x: _log_density(self, x), example, sufficient=sufficient_statistics)
        return dataclasses.replace(self, _precomputed=density)

    def _vector(self, x: Any) -> jax.Array:
        x = as_array(x, "x")
        if x.shape != (self.size,):
            raise usage_error(
                f"this target takes a vector of shape ({self.size},), not {x.shape}.",
                "For several points, use jax.vmap.",
            )
        return x.astype(jnp.result_type(float))

    def _sizes(self) -> list[int]:
        return [
            self._kept[name].shape[-1] if name in self._kept else sum(map(math.prod, shapes))
            for name, shapes in self._shapes
        ]

    def _split(self, x: jax.Array) -> dict[str, list[jax.Array]]:
        coordinates, x = {}, x[: -self._padding] if self._padding else x
        for (name, shapes), part in zip(self._shapes, _pieces(x, self._sizes())):
            if name in self._kept:
                size = sum(map(math.prod, shapes))
                part = jnp.zeros(size).at[self._kept[name]].set(part, unique_indices=True)
            coordinates[name] = rows.split(part, shapes)
        return coordinates

    def _join(self, coordinates: Named, fill: jax.Array) -> jax.Array:
        pieces = [
            piece.ravel()[self._kept[name]] if name in self._kept else piece.ravel()
            for name, _ in self._shapes
            for piece in coordinates[name]
        ]
        return jnp.concatenate([*pieces, fill[self.size - self._padding :]])


def _pieces(x: jax.Array, sizes: list[int]) -> Sequence[jax.Array]:
    return jax.lax.split(x, sizes) if len(sizes) > 1 else [x] * len(sizes)


def unconstrain(
    model: Model, *, discrete: Literal["refuse", "sum", "keep"] = "refuse"
) -> Callable[..., Target]:
    """The model as a `Target`, from a function of the model's arguments.

    Args:
        discrete: What to do with discrete latents: "refuse" them, "sum" out the finite ones as
            `marginalize` does, or "keep" them in `x` as whole numbers, for `Target.redraw` to move.

    >>> target = pp.unconstrain(lambda: pp.sample("p", dist.Dirichlet(jnp.ones(4))))()
    >>> target.size, target.constrain(jnp.zeros(3))["p"].shape
    (3, (4,))
    """
    require_model(model)

    if discrete not in ("refuse", "sum", "keep"):
        raise usage_error(f"discrete is {discrete!r:.80}.", 'Give "refuse", "sum" or "keep".')

    def targeted(*args: Any, **kwargs: Any) -> Target:
        program = whole = stage_whole(model, args, kwargs)
        program.sites.require_fixed_size()
        ranges = {} if discrete == "refuse" else finite_ranges(program)
        if discrete == "sum" and ranges:
            program = restage(lambda: without(whole, list(ranges)))
        names = discrete_names(program) if discrete == "keep" else []
        labels = tuple((name, ranges.get(name)) for name in names)
        shapes = _coordinate_shapes(program.code, program.data_types, labels)
        kept = {
            name: np.flatnonzero(_along(flags, dict(shapes)[name][0])).astype(np.int32)
            for name, flags in known_gaps(program).items()
        }
        needs_noise = len(shapes) == len(labels) and bool(program.sites.names("hidden"))
        unsummed = None if program is whole else whole
        return Target(program, shapes, kept, None, labels, int(needs_noise), unsummed)

    return targeted


@functools.lru_cache(maxsize=16)
def _coordinate_shapes(code: Any, data_types: tuple, discrete: tuple) -> Shapes:
    def measure(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        if code.sites[site.name].role != "latent":
            return site.obs, None
        coordinates = coordinates_of(site, dict(discrete))
        zeros = coordinates.zeros()
        return coordinates.constrain(zeros)[0], zeros

    program = Program(list(data_types), code)
    found = jax.eval_shape(lambda program: run_program(program, measure)[1], program)
    return tuple((name, tuple(x.shape for x in found[name])) for name in code.sites.names("latent"))


def _value(target: Target, site: Site, coordinates: list) -> tuple[PyTree, jax.Array, Any]:
    """A latent, its log density and the log determinant of its Jacobian."""
    discrete = dict(target._discrete)
    value, log_jacobian = coordinates_of(site, discrete).constrain(coordinates)
    return value, score(site, value, trusted=site.name not in discrete), log_jacobian


def _terms(target: Target, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    def term(site: Site, key: Key, coordinates: list | None) -> tuple[PyTree, jax.Array]:
        if coordinates is None:
            return site.obs, site.log_prob(site.obs).sum()
        value, log_prob, log_jacobian = _value(target, site, coordinates)
        return value, log_prob.sum() + scaled(site, log_jacobian)

    sites, coordinates = target._program.sites, target._split(x)
    _, terms = run_program(target._program, term, None, coordinates, summed=True)
    prior = [terms[name] for name in coordinates]
    if branching := [
        name for name in coordinates if sites[name].may_be_inactive and name not in target._kept
    ]:
        active, discrete = _run(target, x).active, dict(target._discrete)
        for name in branching:
            idle = pseudo_priors(name, coordinates[name], discrete)
            prior += [where_inactive(active[name], term).sum() for term in idle]
    if target._padding:
        prior.append(norm.logpdf(x[-target._padding :]).sum())
    likelihood = [terms[name] for name in sites.names("observed", "factor")]
    return sum(prior, jnp.zeros(())), sum(likelihood, jnp.zeros(()))


def _along(flags: Any, shape: tuple[int, ...]) -> Any:
    """A flag for each draw, as one for each coordinate."""
    flags = flags.reshape(flags.shape + (1,) * (len(shape) - flags.ndim))
    return (np if isinstance(flags, np.ndarray) else jnp).broadcast_to(flags, shape)


def _run(target: Target, x: jax.Array) -> Trace:
    def choose(site: Site, key: Key, coordinates: list) -> tuple[PyTree, jax.Array]:
        return _value(target, site, coordinates)[:2]

    key = _hashed(x) if target._program.sites.names("hidden") else None
    return record(target._program, choose, key, target._split(x))


def _hashed(x: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32).ravel()
    odd = 2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1
    words = [
        (bits * odd).sum(dtype=jnp.uint32),
        ((bits ^ bits >> 15) * odd**3).sum(dtype=jnp.uint32),
    ]
    return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")


_log_terms = compiled(_terms)
_trace = compiled(_run)


@compiled
def _log_density(target: Target, x: jax.Array) -> jax.Array:
    prior, likelihood = _terms(target, x)
    return prior + likelihood


@compiled
def _constrain(target: Target, x: jax.Array) -> Named:
    return _run(target, x).values


def _locate(
    target: Target, choose: Callable, key: Key, values: Named, fill: jax.Array
) -> jax.Array:
    """The `x` of the values that `choose(site, key, value)` returns; `fill` where it has none."""

    def place(site: Site, key: Key, given: Any) -> tuple[PyTree, PyTree]:
        if given is None:
            return site.obs, None
        coordinates = coordinates_of(site, dict(target._discrete))
        value = choose(site, key, given[0])
        if value is None:
            return coordinates.constrain(given[1])[0], given[1]
        if site._needed is not None:  # The entries that are not missing may hold anything.
            needed = _along(site._needed, jnp.shape(value))
            value = jnp.where(needed, value, coordinates.constrain(given[1])[0])
        return value, coordinates.unconstrain(value)

    given = {name: (values.get(name), part) for name, part in target._split(fill).items()}
    return target._join(run_program(target._program, place, key, given)[1], fill)


@compiled
def _unconstrain(target: Target, latents: Named, fill: jax.Array) -> jax.Array:
    return _locate(target, lambda site, key, value: value, None, latents, fill)


@compiled
def _sample_prior(target: Target, key: jax.Array, fill: jax.Array) -> jax.Array:
    def draw(site: Site, key: Key, _: PyTree) -> PyTree:
        try:
            return site.sample(key)
        except ModelError:
            return None

    return _locate(target, draw, key, {}, fill)


@compiled
def _redraw(target: Target, key: jax.Array, x: jax.Array, names: dict, step: Any) -> jax.Array:
    at, steps = target._split(x), target._split(jnp.broadcast_to(step, x.shape))
    return target._join(redraw(key, target._program, dict(target._discrete), at, names, steps), x)
