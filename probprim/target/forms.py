"""Defines `Form`, which is one member of the family of transports as it applies to one model."""

import dataclasses
import math

import jax
import numpy as np

from .._util import compat
from .._util.cache import cached
from ..core.staging import Code
from ..flat.graph import compute
from ..gaussian import choice, exchanges, families, sitewise
from ..gaussian.plan import Plan, plan_for
from ..gaussian.sites import classes_of
from ..jaxpr import costs
from ..native import dispatch
from ..rewrites.normal import why_not_integrable
from .model import ModelDensity

# A round estimate of the operations in the log density of one entry of a site, most of them in a
# log or an exponential. Too high a value makes transports look cheap beside the model's own
# density, and too low a value makes them look dear.
_OPERATIONS_OF_A_TERM = 30
# Latents are collapsed only if none of their coefficients is zero at this many random values of the
# other latents. It is a round choice: fewer could miss a zero, and more cost time.
_NUM_PROBES = 16


@dataclasses.dataclass(frozen=True)
class Form:
    """One way to transport a model's latents.

    Attributes:
        name: How much of the likelihood's curvature is kept, as in `Target.reparameterize`.
        plan: The latents that the Gaussian algebra takes, and how it eliminates them.
        sitewise: The latents that are moved site by site, before those of the plan.
        plain_cost: The number of operations in the model's own density, roughly.
    """

    name: str
    plan: Plan | None
    sitewise: tuple[str, ...]
    plain_cost: int

    @property
    def planned(self) -> tuple[str, ...]:
        """The names of the latents that the Gaussian algebra takes."""
        return self.plan.system.names if self.plan else ()

    @property
    def cost(self) -> int:
        """The number of operations in the transported density, roughly.

        Moving latents site by site runs the model a second time, without its densities.
        """
        again = self.plain_cost // 2 * bool(self.sitewise)
        return self.plain_cost + again + (self.plan.cost if self.plan else 0)

    @property
    def sparse(self) -> exchanges.Sparse | None:
        """The coefficients that can be exchanged between columns, if any.

        Only the diagonal form has them, since a richer form has too few to need exchanges.
        """
        is_plain = self.name == "diagonal" and not self.sitewise
        return _sparse_part(self.plan) if self.plan and is_plain else None

    @property
    def has_sitewise_stand_in(self) -> bool:
        return bool(self.sitewise) and self.name != "noncentred"

    def text(self) -> str:
        """Describes in words how the latents are moved."""
        by_site = "site by site" if self.has_sitewise_stand_in else "non-centred"
        phrases = [by_site] * bool(self.sitewise) + ([self.plan.text()] if self.plan else [])
        return ", then ".join(phrases)


def form_of(density: ModelDensity, name: str, among: tuple[str, ...] | None) -> Form | None:
    """Returns the form of this name, or None if the model has none.

    `among` is None, except when a run that was saved in format 2 is loaded, and its coordinates
    must keep their meaning. The Gaussian algebra is then given only the latents in `among`, and
    nothing is moved site by site.
    """
    program, plan = density.program, None
    if density.discrete or density.needs_forward_mode:
        return None
    if name not in ("sitewise", "noncentred"):
        names = tuple(x for x in _candidates(program.code) if among is None or x in among)
        if name == "collapsed":
            names = tuple(x for x in names if classes_of(program.sites[x]) <= {*families.GAUSSIAN})
        kind = "full" if name == "collapsed" else name
        if not names:
            return None
        plan = plan_for(program, density.shapes, names, kind, among is not None)
        if plan is None:
            return None
    rest = _in_funnels(program.code, plan.system.names if plan else ()) if among is None else ()
    form = Form(name, plan, rest, _plain_cost(program.code))
    if name == "collapsed" and not _can_collapse(density, form):
        return None
    return form if plan or rest else None


_in_funnels = cached(sitewise.in_funnels)
_sparse_part = cached(exchanges.sparse_part)


@cached
def _candidates(code: Code) -> tuple[str, ...]:
    return tuple(choice.candidates(code))


@cached
def _plain_cost(code: Code) -> int:
    """Estimates the number of operations in the model's own density."""
    scored = code.sites.names("latent", "observed")
    num_terms = sum(math.prod(shape) for name in scored for shape in code.sites[name].shapes)
    return costs.total(code.jaxpr, costs.operations) + _OPERATIONS_OF_A_TERM * num_terms


def _can_collapse(density: ModelDensity, form: Form) -> bool:
    """Returns whether the form's latents can be integrated out.

    The transport must make those latents exactly standard normal, and some other latent must
    remain.
    """
    assert form.plan is not None
    program, system = density.program, form.plan.system
    if form.plan.totals or form.sitewise or system.size - system.num_states == density.size:
        return False
    if not _is_integrable(program.code, system.names):
        return False
    # The algebra sees a large field only roughly, which suits a transport but not an integral.
    if any(map(families.is_large_field, choice.distributions_of_latents(program.code))):
        return False
    if not system.has_pivots:
        return True
    if not all(map(compat.is_readable, program.data)):
        return False
    rng, dtype = np.random.default_rng(0), system.unknown.aval.dtype
    others = system.inputs[len(program.data) :]
    probes = [rng.uniform(-3, 3, (_NUM_PROBES, *x.shape)).astype(dtype) for x in others]
    with jax.core.eval_context():
        return bool(_regularity(form.plan)(program.data, probes))


@cached
def _is_integrable(code: Code, names: tuple[str, ...]) -> bool:
    return why_not_integrable(code, names) is None


@cached
def _regularity(plan: Plan) -> dispatch.Jitted:
    """Returns a compiled test that the plan's system is regular at every one of some probes."""

    def is_regular(data: list, probes: list) -> jax.Array:
        def at(others: list) -> jax.Array:
            given = dict(zip(plan.system.inputs, [*data, *others]))
            return compute(given, [plan.system.is_regular])[0]

        return jax.vmap(at)(probes).all()

    return dispatch.quickly_compiled(is_regular)
