"""`Target`: a density over one flat real vector, which is all that a kernel sees of a model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpyro import distributions as dist

from .._util import forms
from .._util.errors import ModelError, listed, usage_error
from .._util.keys import as_key
from .._util.shards import on_each_shard
from ..analysis.audit import audit
from ..analysis.by_label import in_order
from ..analysis.missing import stage_whole
from ..core.language import deterministic, factor, sample
from ..core.site import Named
from ..core.staging import Model, require_model
from ..core.trace import Trace
from ..core.walker import Frozen
from ..data.arrays import as_array
from ..jaxpr.layout import PyTree
from ..rewrites.angles import angle_names
from ..rewrites.bounds import bounded_names
from ..rewrites.ranges import has_mixture
from . import views
from .building import DiscreteOption, density_of
from .model import ModelDensity, Part
from .transport import Collapsed, Reparameterization, Transported, transported


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A model and its data as a density over a real vector `x`, the latents in program order.

    It is a pytree whose leaves are the data, so a function compiled for one target serves any
    other of the same structure. A latent in a branch that is not taken has a standard normal
    density on its part of `x`.

    `temper`, `given` and `warp` return views, which are targets too. Each member of a view is
    true of that view, or raises a `ModelError`.

    >>> target = pp.unconstrain(lambda: pp.sample("s", dist.Exponential()))()
    >>> float(target.constrain([0.0])["s"]), float(target.log_density([0.0]))
    (1.0, -1.0)
    """

    _density: Any  # A `views.Density`, a `Transported` or a `Collapsed`.

    def __repr__(self) -> str:
        return repr(self._density)

    def __call__(self) -> None:
        """Makes the target a model of no arguments, so that any algorithm can run on a view.

        Its one latent, "target/x", is `x`. The latents of its own model are recorded.
        """
        if self.discrete:
            raise ModelError(
                f"site {self.discrete[0]!r} is discrete, so its target is no model.",
                self.sources[self.discrete[0]],
                'Sum it out with discrete="sum", or hold it with Target.given.',
            )
        x = sample("target/x", dist.ImproperUniform(dist.constraints.real, (), (self.size,)))
        factor("target/log_density", self.log_density(x))
        run = self.trace(x)
        values = run.values | run.deterministic
        for name in self.sources:
            if name in values:
                deterministic(name, values[name])

    @property
    def size(self) -> int:
        """The length of `x`."""
        return self._density.size

    @property
    def slices(self) -> dict[str, slice]:
        """Each latent's part of `x`."""
        return self._density.slices

    @property
    def model(self) -> Frozen:
        """The model with its data, as from `freeze`. After `given`, held latents are observed."""
        return self._density.model

    @property
    def discrete(self) -> list[str]:
        """The latents whose parts of `x` hold whole numbers."""
        return self._density.discrete

    @property
    def sources(self) -> dict[str, str]:
        """The source line of every site, in program order."""
        entries = self._density.root.program.sites.items()
        return {name: entry.spec.source for name, entry in entries if entry.role != "hidden"}

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The kinds of rewrite that made this target: "sum" if discrete latents were summed out."""
        return () if self._density.root.unsummed is None else ("sum",)

    @property
    def angles(self) -> tuple[str, ...]:
        """The latents of which each entry is the direction of a point in the plane."""
        return angle_names(self._density.root.program.code)

    @property
    def bounded(self) -> tuple[str, ...]:
        """The latents whose coordinates end where the observations make the likelihood zero."""
        return bounded_names(self._density.root.program.code)

    @property
    def has_mixture(self) -> bool:
        """Whether rows of data come from a mixture, so that some modes may be relabellings."""
        return has_mixture((self._density.root.unsummed or self._density.root.program).code)

    @on_each_shard
    def log_density(self, x: ArrayLike) -> jax.Array:
        """Returns `log_prior(x) + log_likelihood(x)`."""
        return self._density.score(self._vector(x), Part.DENSITY)

    @on_each_shard
    def log_prior(self, x: ArrayLike) -> jax.Array:
        """Returns the log density of the latents, with the Jacobian of the map from `x`."""
        return self._density.score(self._vector(x), Part.PRIOR)

    @on_each_shard
    def log_likelihood(self, x: ArrayLike) -> jax.Array:
        """Returns the log density of the observations, plus the factors."""
        return self._density.score(self._vector(x), Part.LIKELIHOOD)

    @on_each_shard
    def constrain(self, x: ArrayLike) -> Named:
        """Returns the values of the latents at `x`, by name."""
        return self._density.constrain(self._vector(x))

    def trace(self, x: ArrayLike) -> Trace:
        """Returns the whole run of the model at `x`, whose densities leave out the Jacobian.

        Marginalised latents are drawn with noise that is a hash of `x`.
        """
        return self._density.trace(self._vector(x))

    def unconstrain(
        self, values: Mapping[str, PyTree], *, fill: ArrayLike | None = None
    ) -> jax.Array:
        """Returns the `x` at which the latents have these values.

        With `fill`, latents may be left out, and keep the coordinates that they have there. So do
        continuous ones in a branch that is not taken. Labelled values are matched by label.
        """
        root = self._density.root
        values = in_order(root.program.sites, root.model.labels, values)
        return self._density.unconstrain(values, None if fill is None else self._vector(fill))

    def sample_prior(self, key: jax.Array, fill: ArrayLike) -> jax.Array:
        """Draws an `x` from the prior. Improper and inactive latents keep their part of `fill`."""
        return self._density.sample_prior(as_key(key), self._vector(fill))

    def redraw(
        self, key: jax.Array, x: ArrayLike, names: Sequence[str], *, step: ArrayLike = 1.0
    ) -> jax.Array:
        """Returns `x`, with the named latents moved in a way that leaves the density invariant.

        Finite latents are drawn from their exact conditional: jointly, or one entry at a time if
        that sum is too large. Other discrete ones take a Metropolis step of about `step`, which is
        a number or has the shape of `x`. A continuous latent is drawn from its
        `complete_conditional`.
        """
        if isinstance(names, str) or not names or not set(names) <= set(self.slices):
            raise usage_error(
                f"redraw was given {names!r:.80}.",
                f"Give a list of some of the latents: {listed(self.slices)}.",
            )
        return self._density.redraw(as_key(key), self._vector(x), names, step, None)

    def check(self) -> None:
        """Does what `pp.check` does, for this target's model and data."""
        audit(self._density.root.program)

    def precompute(self, *, sufficient_statistics: bool = True) -> "Target":
        """Returns the same target, with the work that depends only on the data done now.

        Call it inside the compiled function, before the loop that evaluates the density.

        Args:
            sufficient_statistics: Where a Normal likelihood has an affine mean and a shared
                scale, and it is cheaper, put a small factorisation in place of its rows. On a
                CPU, sum other rows that outgrow the cache a block at a time.
        """
        return Target(self._density.precompute(sufficient_statistics))

    def temper(
        self, power: ArrayLike, reference: Callable[[jax.Array], ArrayLike] | None = None
    ) -> "Target":
        """Returns the target with its likelihood raised to `power`, or at 0 ignored.

        With `reference`, a log density function of `x`, it is the geometric path from there. The
        log prior is `reference(x)`, and the log likelihood is `power` times the difference
        `log_density(x) - reference(x)`. Then `trace`, `sample_prior` and `redraw` refuse.

        >>> target = pp.unconstrain(lambda: pp.factor("f", pp.sample("x", dist.Normal())))()
        >>> float(target.temper(0.25).log_likelihood([2.0]))
        0.5
        """
        return Target(views.temper(self._density, power, reference))

    def given(
        self, x: ArrayLike, names: Sequence[str], *, up_to_constant: bool = False
    ) -> "Target":
        """Returns the target over the named latents, with the other coordinates held as in `x`.

        The free latents stay in program order. The densities are those of the whole target, and are
        not normalised again. `constrain` and `trace` give all latents, `unconstrain` ignores the
        held ones, and `sample_prior` refuses.
        The name "" stands for the coordinates at the end of `x` that belong to no latent.

        A density costs only the Markov blanket of these latents. The other sites are scored once,
        in this call, or with `up_to_constant` never.

        >>> def model():
        ...     pp.sample("b", dist.Normal(pp.sample("a", dist.Normal())))
        >>> block = pp.unconstrain(model)().given([3.0, 0.0], ["b"])
        >>> block.size, jax.grad(block.log_density)(jnp.ones(1)).tolist()
        (1, [2.0])
        """
        return Target(views.given(self._density, self._vector(x), names, up_to_constant))

    def warp(self, fun: Callable[[jax.Array], tuple[ArrayLike, ArrayLike]]) -> "Target":
        """Returns the target over `z`, where the bijection `fun(z)` returns `(x, log_det)`.

        `z` has the size of `x`, and `log_det`, of the Jacobian, joins the log prior. No part of `z`
        is one latent's, so `slices`, `unconstrain`, `sample_prior`, `redraw` and `given` refuse.

        >>> target = pp.unconstrain(lambda: pp.sample("x", dist.Normal(0.0, 4.0)))()
        >>> white = target.warp(lambda z: (4 * z, jnp.log(4.0)))
        >>> float(white.constrain([0.5])["x"]), round(float(white.log_density([0.0])), 3)
        (2.0, -0.919)
        """
        return Target(views.warp(self._density, fun))

    def reparameterize(
        self,
        anchors: ArrayLike | None = None,
        *,
        refine: bool | None = None,
        form: str | None = None,
        _as_in_format_2: Sequence[str] | None = None,
    ) -> "Target":
        """Returns the target with its conditionally Gaussian latents made standard normal.

        That removes the funnels of hierarchies, chains and Gaussian processes, and is exact. If the
        model has none, or lacks the `form`, the result is this target itself. A view is also
        returned as it is, unless `temper` made it without a reference.

        Args:
            anchors: Rows of the model's own `x`, typical of the posterior. A likelihood that is not
                Gaussian is approximated around them, and is otherwise ignored. They replace any
                earlier ones.
            refine: Whether to factor twice, which keeps the digits of latents that are far from
                zero. By default the data decide.
            form: How much of the likelihood's curvature to keep: "full", "tied", "diagonal",
                "sitewise" or "noncentred". By default it is the richest that is affordable. With
                "collapsed", the latents are integrated out, and the result has fewer coordinates.

        A target that is transported already keeps all but its anchors.

        >>> def funnel():
        ...     pp.sample("x", dist.Normal(0, pp.sample("scale", dist.LogNormal())))
        >>> target = pp.unconstrain(funnel)().reparameterize()
        >>> target.reparameterization.latents
        ('x',)
        >>> round(float(jax.grad(target.log_density)(jnp.array([-3.0, 0.5]))[1]), 3)
        -0.5
        """
        if form is not None and form not in forms.ROUGHNESS:
            raise usage_error(f"there is no form {form!r:.80}.", f"Use {listed(forms.ROUGHNESS)}.")
        view: Any = self._density
        if isinstance(view, ModelDensity | views.Tempered):
            among = None if _as_in_format_2 is None else tuple(_as_in_format_2)
            view = transported(view, form, refine, among)
        if not isinstance(view, Transported | Collapsed):
            return self
        if anchors is None:
            return Target(view)
        rows, size = as_array(anchors, "anchors"), view.root.size
        if rows.shape[1:] != (size,) or not len(rows):
            raise usage_error(
                f"anchors has the shape {rows.shape}.", f"Give rows of length {size}."
            )
        return Target(view.anchored(rows.astype(jnp.result_type(float))))

    @property
    def reparameterization(self) -> Reparameterization | None:
        """A record of what `reparameterize` did: `.latents`, `.form`, `.structure` and more."""
        is_moved = isinstance(self._density, Transported | Collapsed)
        return self._density.reparameterization if is_moved else None

    @property
    def untransported(self) -> "Target":
        """The target before `reparameterize`, over the `x` that `transport` returns."""
        return Target(self._density.untransported) if self.reparameterization else self

    def transport(self, z: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """Returns `(x, log_det)`, where `x` is the untransported point that `z` stands for.

        This method is the kind of bijection that `warp` takes.
        """
        if self.reparameterization:
            return self._density.transport(self._vector(z))
        return self._vector(z), jnp.zeros(())

    def locate(self, x: ArrayLike) -> jax.Array:
        """Returns the `z` that `transport` takes to `x`."""
        if self.reparameterization:
            return self._density.locate(self.untransported._vector(x))
        return self._vector(x)

    def exchange(self, key: jax.Array, z: ArrayLike) -> jax.Array:
        """Moves sparse coefficients between columns in a way that leaves the density invariant.

        Returns the new point, which is `z` itself unless `reparameterization.has_exchanges`.
        """
        if isinstance(self._density, Transported):
            return self._density.exchange(as_key(key), self._vector(z))
        return self._vector(z)

    def _vector(self, x: ArrayLike) -> jax.Array:
        """Returns `x` as an array of floats, and refuses any shape but `(size,)`."""
        if isinstance(x, Mapping):
            raise usage_error("x is a dict, and not a vector.", "Pass target.unconstrain(values).")
        vector = as_array(x, "x")
        if vector.shape != (self.size,):
            raise usage_error(
                f"this target takes a vector of shape ({self.size},), not {vector.shape}.",
                "For several points, use jax.vmap. In a kernel, a Metric's scales need that shape.",
            )
        return vector.astype(jnp.result_type(float))


def unconstrain(
    model: Model,
    *,
    discrete: DiscreteOption = "refuse",
    angles: Sequence[str] | None = None,
    bounds: bool = True,
) -> Callable[..., Target]:
    """Returns a function from the model's arguments to the model's `Target`.

    Args:
        discrete: What to do with discrete latents: "refuse" them, "sum" out the finite ones as
            `marginalize` does, or "keep" them in `x` as whole numbers, for `Target.redraw` to move.
        angles: The latents that get two coordinates for each entry, a point in the plane, so that
            they can pass from one end of their interval to the other. By default, those with a
            circular prior, and uniform ones in which the density is periodic.
        bounds: Whether to look for latents that the observations bound, and end their coordinates
            there. Otherwise those coordinates cover the prior's whole support.

    >>> target = pp.unconstrain(lambda: pp.sample("p", dist.Dirichlet(jnp.ones(4))))()
    >>> target.size, target.constrain(jnp.zeros(3))["p"].shape
    (3, (4,))
    """
    require_model(model)

    if discrete not in ("refuse", "sum", "keep"):
        raise usage_error(f"discrete is {discrete!r:.80}.", 'Give "refuse", "sum" or "keep".')

    names = [angles] if isinstance(angles, str) else angles

    def targeted(*args: Any, **kwargs: Any) -> Target:
        program = stage_whole(model, args, kwargs)
        program.sites.check_names(dict.fromkeys(names or ()), "angles", ["latent"])
        return Target(density_of(program, discrete, names, bounds))

    return targeted
