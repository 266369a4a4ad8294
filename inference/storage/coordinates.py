"""The versions of a target's coordinates `x`, and the reader of those that earlier files are in.

Raise `PRESENT` whenever some model's `x` comes to mean another point. A saved run then needs no
more than that, since it holds its chains' values. A saved `Fit` is a distribution over `x`, so
`target_in` must go on making each version that has been released.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

import probprim as pp
from probprim._util.errors import listed, usage_error
from probprim._util.tables import abridged

from ..runtime import executors
from ..runtime.arrays import read
from .archive import count, require
from .identity import is_rounding
from .migration import COORDINATES_OF_FORMAT_2 as EARLIER
from .migration import NO_FORM as NO_FORM
from .migration import UNNAMED_FORM as UNNAMED_FORM

# The version of the coordinates that this release makes.
PRESENT = 3

# These are the transforms that format 2 knew to be monotone, whatever later releases add.
_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
_INTERVALS = (
    type(constraints.real),
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
)
# These take their support from the distributions inside them.
_CONTAINERS = (
    dist.ExpandedDistribution,
    dist.Independent,
    dist.MaskedDistribution,
    dist.MixtureGeneral,
    dist.MixtureSameFamily,
)


def version_from(fields: dict[str, Any]) -> int:
    """Returns the version of a file's coordinates, which a later release may have raised."""
    saved = fields["coordinates"]
    require(type(saved["kind"]) is str, "the kind of the coordinates is no text")
    return count(saved["version"], EARLIER)


def target_in(version: int, model: Callable, size: int, **options: Any) -> pp.Target:
    """Returns the target whose `x` is that of a version, with the options of `unconstrain`.

    A result of `size` coordinates may have one for each entry of the latent of NumPyro's
    `obs_mask`, even for entries that are unused. It keeps those in every version.
    """
    if version not in (EARLIER, PRESENT):
        raise usage_error(
            f"the file is in version {version} of the coordinates, which this release cannot read.",
            "Install a newer probprim.",
        )
    model = meaning_in(version, model).model
    options["bounds"] = version != EARLIER
    target = pp.unconstrain(model, **options)()
    names = [name for name in target.slices if name.endswith("_unobserved")]

    def whole(site: pp.Site) -> Any:
        return site.emit(_needed=None) if site.name in names else site.emit()

    if names and target.size < size:
        return pp.unconstrain(_remade(model, whole), **options)()
    return target


def description(target: pp.Target) -> str | None:
    """Returns what a transport has done to the target, in a line, by which a file is matched."""
    if (done := target.reparameterization) is None:
        return None
    verb = "integrated out" if done.form == "collapsed" else "transported"
    return f"{verb} {abridged(list(done.latents))} ({done.structure})"


def transported_as(line: Any, anchors: Any, plain: pp.Target, is_refined: bool) -> pp.Target:
    """Returns the transport that format 2 described by this line, or else the target itself.

    That format took the full form if it could, and else the diagonal one, of all latents or some.
    """
    named = [x for x in plain.slices if f" {x}," in line or f" {x} (" in line]
    for form, among in (("full", plain.slices), ("diagonal", plain.slices), ("diagonal", named)):
        target = plain.reparameterize(form=form, refine=is_refined, _as_in_format_2=list(among))
        done = target.reparameterization
        if done and description(target) == line and done.needs_anchors == (anchors is not None):
            return target
    return plain


def are_alike(old: pp.Target, new: pp.Target) -> bool:
    """Returns whether two targets of one model take `x` to the same values."""
    if old.size != new.size or old.bounded != new.bounded:
        return False
    x = np.cos(np.arange(old.size))
    first, second = (jax.tree.leaves(read(target.constrain(x))) for target in (old, new))
    return all(np.allclose(a, b, 1e-4, 0, equal_nan=True) for a, b in zip(first, second))


class Meaning(NamedTuple):
    """A frozen model as some release understood it, and the sites that may differ from today's."""

    model: Callable
    changed: Collection[str]


def meaning_in(version: int, model: Callable) -> Meaning:
    """Returns a frozen model with the supports and densities that it had in a version."""
    if version != EARLIER:
        return Meaning(model, ())
    changed: dict[str, None] = {}

    def is_whole(node: Any) -> bool:
        return hasattr(node, "log_prob") and not isinstance(node, _CONTAINERS)

    def make(site: pp.Site) -> Any:
        if not any(map(_had_declared_support, jax.tree.leaves(site.dist, is_whole))):
            return site.emit()
        changed[site.name] = None
        return site.emit(dist=jax.tree.map(_as_declared, site.dist, is_leaf=is_whole))

    remade = _remade(model, make)
    return Meaning(remade if changed else model, tuple(changed))


def wrong_sites(model: Callable, earlier: Meaning, rows: dict[str, Any]) -> list[str]:
    """Returns the sites that an earlier release scored wrongly at some of these rows of latents.

    A density that was off by a constant led to the right posterior. Rows to which the release gave
    no density had no part in its result.
    """
    if not earlier.changed:
        return []
    executor, names = executors.current(vectorised=True), tuple(earlier.changed)
    old, new = (read(executor.call(_scores, (names,), x, rows)) for x in (earlier.model, model))

    def is_right(old: np.ndarray, new: np.ndarray) -> bool:
        old, new = old[np.isfinite(old)], new[np.isfinite(old)]
        with np.errstate(invalid="ignore"):
            return is_rounding(new - new[:1] + old[:1], old, 100).all()

    return [name for name in names if not is_right(old[name], new[name])]


def about_wrong_sites(names: Collection[str]) -> str:
    """Returns the sentence with which a warning about `wrong_sites` begins."""
    return (
        f"The release that saved this result mistook the support of {listed(list(names))}, so its "
        "draws cannot be trusted."
    )


def _scores(names: tuple[str, ...], model: Callable, rows: dict[str, Any]) -> dict[str, jax.Array]:
    """Returns the log density of each site in `names`, at each of the `rows` of latents."""

    def at(values: dict[str, Any]) -> dict[str, jax.Array]:
        log_probs = pp.trace(pp.substitute(model, values))(jax.random.key(0)).log_probs
        return {name: log_probs[name].sum() for name in names}

    return jax.lax.map(at, rows)


def _remade(model: Callable, make: Callable[[pp.Site], Any]) -> Callable:
    """Returns the frozen model in which `make` has emitted each site."""
    interpreted = pp.interpret(model, lambda site, key, value: (make(site), None))
    return pp.freeze(lambda: interpreted(None, {})[0])()


def _own_class(d: dist.Distribution) -> Any:
    """Returns the class that the user wrote, for which `freeze` puts a subclass of its name."""
    return [cls for cls in type(d).__mro__ if cls.__name__ == type(d).__name__][-1]


def _had_declared_support(d: Any) -> bool:
    """Returns whether format 2 took the last transform's codomain for a distribution's support.

    That format found the true image only of an interval under monotone transforms, and never for a
    subclass.
    """
    if getattr(type(d), "support", None) is not dist.TransformedDistribution.support:
        return False
    base = d.base_dist.support
    is_interval = isinstance(getattr(base, "base_constraint", base), _INTERVALS)
    is_monotone = all(isinstance(one, _MONOTONE) for one in d.transforms)
    return not (is_interval and is_monotone and _own_class(d) is dist.TransformedDistribution)


def _as_declared(d: Any) -> Any:
    return _Declared(d) if _had_declared_support(d) else d


class _Declared(dist.Distribution):
    """A transformed distribution with the support and the density that NumPyro gives it."""

    pytree_data_fields = ("transformed",)

    def __init__(self, transformed: dist.TransformedDistribution):
        self.transformed = transformed
        super().__init__(transformed.batch_shape, transformed.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return self.transformed.support

    def log_prob(self, value: jax.Array) -> jax.Array:
        return _own_class(self.transformed).log_prob(self.transformed, value)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.transformed.sample(key, sample_shape)
