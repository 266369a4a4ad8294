"""`Coordinates`: the form of transport in which an algorithm works, and the points that anchor it.

A form is first proposed from the model alone, by the cost of its gradient and the roughness that it
is presumed to leave. Draws then anchor it anew, and show its true roughness. If another form
promises to halve the work, it is measured at the same draws, and is taken up if it does.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from probprim import Target
from probprim._util import forms
from probprim._util.errors import listed, usage_error

from ..runtime.arrays import read
from ..runtime.executors import Executor
from ..storage import coordinates as saved
from ..storage.archive import require, texts
from .anchors import GRADIENTS_OF_A_FIT, NUM_ANCHORS, first_anchors

# The number of draws at which roughness is measured, which is about all the distinct ones that
# pilots leave. With fewer, the fourth moments that it rests on are noisier.
NUM_PROBES = 128
# Another form must divide the work by this, since the measure of roughness is itself uncertain by
# about this factor. A lower one changes form on noise, and a higher one forgoes real gains.
_LEAST_GAIN = 2
# A form may turn out this many times less rough than is presumed. It is a judgement: a higher one
# compiles and measures more forms in vain, and a lower one overlooks some that would win.
_LUCK = 4
# With less `forms.work` than about this, a whole run takes less time than compiling another form,
# so none is tried.
_LEAST_WORK = 100_000
# On fewer coordinates, trajectories are so short that a default run often lacks effective draws.
_FEWEST_COLLAPSED = 3

# True leaves the form to the library, "always" rules out the model's own, and False keeps to that.
Choice = bool | str
# Returns a target precomputed, once it has been given these anchors.
ReadyAt = Callable[[Target, Any], Target]


def require_choice(choice: Any) -> None:
    if choice not in (True, False, "always", *forms.ROUGHNESS):
        remedy = f'Give True, False, "always", or one of the forms {listed(forms.ROUGHNESS)}.'
        raise usage_error(f"reparameterize is {choice!r:.80}.", remedy)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coordinates:
    """A record of a transport, from which the transported target can be rebuilt from the model.

    Attributes:
        anchors: Rows of the model's own `x`, or None if the form needs none.
        form: The name of the form, or None for the model's own coordinates.
        line: What the form does to this model, in words.
        latents: The names of the latents that are transported.
        is_refined: Whether the transport factors twice, to keep the digits of latents far from 0.
        version: The version of the model's own coordinates. See `storage/coordinates.py`.
    """

    anchors: Any = None
    form: str | None = dataclasses.field(default=None, metadata={"static": True})
    line: str | None = dataclasses.field(default=None, metadata={"static": True})
    latents: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    is_refined: bool = dataclasses.field(default=False, metadata={"static": True})
    version: int = dataclasses.field(default=saved.PRESENT, metadata={"static": True})

    @staticmethod
    def of(target: Target) -> "Coordinates":
        """Returns a target's coordinates, with zeros for anchors so that programs can compile."""
        if (done := target.reparameterization) is None:
            return Coordinates()
        blank = np.zeros((NUM_ANCHORS, target.size), jax.dtypes.canonicalize_dtype(float))
        anchors = blank if done.needs_anchors else None
        line = saved.description(target)
        return Coordinates(anchors, done.form, line, done.latents, done.is_refined)

    def unanchored(self, plain: Target) -> Target:
        """Returns the model's own target, `plain`, in this form but without the anchors.

        If `plain` is of another model, the result may lack the form.
        """
        if self.form == saved.UNNAMED_FORM:
            return saved.transported_as(self.line, self.anchors, plain, self.is_refined)
        return plain.reparameterize(form=self.form, refine=self.is_refined) if self.form else plain

    def anchored(self, target: Target) -> Target:
        return target if self.anchors is None else target.reparameterize(self.anchors)

    def at_mode(
        self, executor: Executor, target: Target, ready_at: ReadyAt, given: dict
    ) -> tuple["Coordinates", Any]:
        """Returns the coordinates anchored at a conditional mode, and the gradients spent."""
        if self.anchors is None:
            return self, 0
        anchors, spent = first_anchors(executor, target, lambda x: ready_at(target, x), given)
        return dataclasses.replace(self, anchors=anchors), spent

    def at_draws(self, points: Any) -> "Coordinates":
        """Returns the coordinates anchored at the first `points`, rows of the model's own `x`."""
        anchors = None if self.anchors is None else points[:NUM_ANCHORS]
        return dataclasses.replace(self, anchors=anchors)

    @property
    def gradients_of_a_fit(self) -> int:
        return 0 if self.anchors is None else GRADIENTS_OF_A_FIT

    def fields(self) -> dict[str, Any]:
        """Returns the fields under which a file holds the coordinates."""
        own: dict[str, Any] = {"kind": self.form or saved.NO_FORM, "version": self.version}
        own |= {"latents": list(self.latents)} if self.latents else {}
        fields = {"coordinates": own, "reparameterization": self.line, "anchors": self.anchors}
        return fields | ({"is_refined": True} if self.is_refined else {})

    @staticmethod
    def from_fields(fields: dict[str, Any], runs: tuple, size: int | None) -> "Coordinates":
        """Returns the coordinates that a file's fields hold, after checking them.

        `runs` is the shape of the axes that `vmap` added, and `size` is the length of a point, if
        known.
        """
        line, anchors, own = fields["reparameterization"], fields["anchors"], fields["coordinates"]
        version = saved.version_from(fields)
        require(line is None or texts([line]), "the reparameterization is no text")
        if anchors is not None:
            is_sound = anchors.shape[:-2] == runs and size in (None, anchors.shape[-1])
            is_sound &= bool(line) and anchors.shape[-2] > 0 and anchors.dtype.kind == "f"
            require(is_sound, "the anchors fit no latents")
        form = own["kind"] if line else None
        is_known = form in (None, saved.UNNAMED_FORM, *forms.ROUGHNESS)
        require(is_known or version > saved.PRESENT, "the coordinates are of no known kind")
        return Coordinates(
            anchors,
            form,
            line,
            texts(own.get("latents", [])),
            fields.get("is_refined") is True,
            version,
        )


def proposed(plain: Target, choice: Choice, may_collapse: bool, **options: Any) -> Target:
    """Returns the target in the form that a sampler should begin with."""
    names = tuple(forms.ROUGHNESS) if may_collapse else forms.BIJECTIVE
    if choice not in names:
        offered = functools.partial(_offered, plain, **options)
        return (forms.presumed(offered, names) if choice else None) or plain
    if (target := plain.reparameterize(form=str(choice), **options)) is plain:
        own = listed([x for x in names if plain.reparameterize(form=x) is not plain])
        remedy = "Leave reparameterize out" + (f", or name one that it has: {own}." if own else ".")
        raise usage_error(f"this model has no form {choice!r}.", remedy)
    return target


def _offered(plain: Target, form: str, **options: Any) -> Target | None:
    """Returns the target in a form, if the model has it and the library may choose it."""
    target = plain.reparameterize(form=form, **options)
    is_too_small = form == "collapsed" and target.size < _FEWEST_COLLAPSED
    return None if target is plain or is_too_small else target


class Probes(NamedTuple):
    """Some draws in a target's coordinates, and the gradients there."""

    positions: Any
    gradients: Any


def roughness(target: Target, probes: Probes, transported: tuple[str, ...]) -> float:
    """Returns about how many times more gradients a draw takes than for a standard normal.

    A coordinate's spread times that of its slope is at least 1, and is 1 only for an independent
    normal. The slope's spread is from its fourth moment, which the neck of a funnel raises. The
    step size answers to the mean of those products, and the slowest mixing to the largest among the
    latents that are not `transported`, which set the others' scales.
    """
    positions, slopes = (np.asarray(x, float) for x in probes)
    with np.errstate(all="ignore"):
        products = positions.std(0) * (((slopes - slopes.mean(0)) ** 4).mean(0) / 3) ** 0.25
    products = np.maximum(np.nan_to_num(products, nan=np.inf, posinf=np.inf), 1)
    others = (products[part] for name, part in target.slices.items() if name not in transported)
    return products.mean() * max((x.max(initial=1) for x in others), default=1)


def rivals(target: Target, choice: Choice, probes: Probes) -> Iterator[Target]:
    """Yields the other forms that could halve the work, given draws in the present one."""
    own, plain = target.reparameterization, target.untransported
    if own is None or choice not in (True, "always"):
        return
    measured = roughness(target, probes, own.latents)
    amount = forms.work(own.cost, target.size, measured)
    if not amount > _LEAST_WORK:
        return
    others: dict[Any, float] = {**forms.ROUGHNESS, None: forms.AS_WRITTEN}
    for form, usual in others.items():
        # The draws tell nothing about the choice between the two forms that keep all the curvature.
        is_alike = form == own.form or {form, own.form} == {"collapsed", "full"}
        if is_alike or (form is None and choice == "always"):
            continue
        ratio = usual / forms.ROUGHNESS[own.form]
        # A poorer form keeps whatever roughness the present one has.
        hope = measured * max(1, ratio / _LUCK) if ratio > 1 else max(1, usual / _LUCK)
        if _LEAST_GAIN * forms.work(own.plain_cost, 1, hope) < amount:
            rival = _offered(plain, form) if form else plain
            if rival and _LEAST_GAIN * forms.work(_cost(rival, own), rival.size, hope) < amount:
                yield rival


def best_at(
    executor: Executor, targets: list[Target], points: Any, ready_at: ReadyAt
) -> tuple[Target, int]:
    """Returns the first target unless another halves its work, and the gradients that this took.

    `points` are draws of the model's own `x`.
    """
    own, amounts, spent = targets[0].reparameterization, [], 0
    assert own is not None
    for target in targets:
        coordinates = Coordinates.of(target).at_draws(points)
        probes = read(executor.call(_probes, (), ready_at(target, coordinates.anchors), points))
        measured = roughness(target, probes, own.latents)
        amounts.append(forms.work(_cost(target, own), target.size, measured))
        spent += len(points) + coordinates.gradients_of_a_fit
    best = int(np.argmin(amounts))
    return targets[best if _LEAST_GAIN * amounts[best] < amounts[0] else 0], spent


def _cost(target: Target, present: Any) -> int:
    """Returns the cost of a target's gradient. The `present` transport knows the plain one's."""
    return target.reparameterization.cost if target.reparameterization else present.plain_cost


def _probes(target: Target, points: jax.Array) -> Probes:
    """Returns `points` of the model's own `x` in the target's coordinates, with their gradients."""

    def at(x: jax.Array) -> Any:
        z = target.locate(x)
        return Probes(z, jax.grad(target.log_density)(z))

    return lax.map(at, points)
