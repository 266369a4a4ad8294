"""Draws cases: a model, a spelling that can express it, and steps that suit it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from . import checks, mathematics, oracle, spellings
from .language import FAMILIES, Case, Const, Spelling, Step, leaves
from .models import CONJUGATE, FINITE, models

_LOCATION_SCALE = ("Normal", "StudentT", "Logistic", "Gumbel", "LogNormal", "MultivariateNormal")
_GAUSSIAN = ("Normal", "MultivariateNormal", "GaussianRandomWalk", "ZeroSumNormal", "LogNormal")
_REWRITTEN = ("Gamma", "Normal", "Normal", *CONJUGATE, *FINITE)
_VECTORS = ("Dirichlet", "ZeroSumNormal", "OrderedNormal")
_LATENT = tuple(name for name, family in FAMILIES.items() if not family.value.startswith("count"))
_SCALARS = ("Normal", "Gamma", "Beta", "LogNormal", "StudentT")
# The oracle integrates once for each joint value of the discrete latents.
_MOST_INTEGRALS = 9


@st.composite
def spellings_of(draw, model, unwanted=()):
    def choose(options):
        return draw(st.sampled_from([x for x in options if x not in unwanted]))

    library = choose(["probprim", "probprim", "numpyro"])
    rows = spellings.ROWS[library]
    if any(site.is_chain for site in model.sites):
        rows = ("scan", "loop")
    rows = [x for x in rows if x != "loop" or model.rows <= 4]
    options = (spellings.SHAPINGS[library], spellings.LOOKUPS, spellings.MASKINGS[library])
    options += (spellings.DATA, spellings.HIDDEN_PREDICTORS)
    spelling = Spelling(library, choose(rows), *map(choose, options))
    # JAX itself refuses a masked array that is not among the model's arguments.
    return spelling._replace(data="argument") if spelling.masking == "masked array" else spelling


class _Plan:
    """Draws steps one at a time, and keeps track of the latents that they leave."""

    def __init__(self, draw, model):
        self.draw, self.model, self.steps = draw, model, []
        self.latents = [site for site in model.sites if not site.is_observed]
        self.integrated, self.raw = [], []

    def choose(self, options):
        return self.draw(st.sampled_from(options))

    def some(self, sites):
        assume(sites)
        first = self.choose(sites[::-1])
        return [x for x in sites if x is first or self.choose([False, True])]

    def add(self, kind, sites=(), number=0.0):
        self.steps.append(Step(kind, tuple(site.name for site in sites), number))

    def fix(self, kinds=("condition", "intervene")):
        chosen = self.some(self.latents)
        self.add(self.choose(kinds), chosen)
        self.latents = [site for site in self.latents if site not in chosen]

    def maybe_fix(self):
        if len(self.latents) > 1 and self.choose([False, False, False, True]):
            self.fix()

    def is_conjugate(self, site):
        if site.family not in CONJUGATE or site.affine:
            return site.family in FINITE
        children = [x for x in self.model.sites if site.name in x.parents]
        is_linear = not (site.is_chain and site.family == "Gamma")
        for child in children:
            later = child._replace(parameters=child.parameters[1:])
            is_linear &= site.name not in later.parents and not child.affine
        return is_linear and all(child.family in CONJUGATE[site.family] for child in children)

    def marginalize(self):
        """Mostly chooses latents whose children are of the right families."""
        sites = [site for site in self.latents if self.is_conjugate(site)]
        if self.choose([False] * 7 + [True]):
            sites = [site for site in self.latents if site.family in (*CONJUGATE, *FINITE)]
        chosen = self.some(sites)
        discrete = [site for site in chosen if site.is_discrete]
        continuous = [site for site in chosen if not site.is_discrete]
        for group in self.choose([[chosen], [continuous, discrete]]):
            if group:
                self.add("marginalize", group)
        self.take_out(chosen)

    def take_out(self, sites):
        self.integrated += sites
        self.latents = [site for site in self.latents if site not in sites]
        discrete = [site for site in self.integrated if site.is_discrete]
        counts = [
            oracle.number_of_classes(self.model, x) ** np.prod(self.model.shape(x.axes))
            for x in discrete
        ]
        assume(len(discrete) == len(self.integrated) or np.prod(counts) <= _MOST_INTEGRALS)

    def noncenter(self):
        self.raw = self.some([site for site in self.latents if site.family in _LOCATION_SCALE])
        # Between the ends, a raw latent mixes the units of a location with those of its root.
        constants = [x for site in self.model.sites for x in site.leaves if isinstance(x, Const)]
        is_near_one = all(np.max(np.abs(x.value)) < 1000 for x in constants)
        degrees = [0.0, 0.0, 0.5, 1.0] if is_near_one else [0.0, 1.0]
        self.add("noncenter", self.raw, self.choose(degrees))

    def unconstrain(self):
        self.take_out([site for site in self.latents if site.is_discrete])
        # The oracle needs the latents that stay to be functions of the target's coordinates.
        gone = {site.name for site in self.integrated}
        assume(self.latents and not any(x.parents & gone for x in self.raw if x in self.latents))
        self.add("unconstrain")

    def can_hold(self):
        """Whether a latent whose coordinates are held keeps its value while the others move."""
        factors = [site.affine[1] for site in self.latents if site.affine]
        return not self.raw and all(isinstance(x, Const) for one in factors for x in leaves(one))

    def views(self, required=None):
        def is_taken(kind):
            return kind == required or self.choose([False, False, False, True])

        if is_taken("temper"):
            self.add("temper", number=self.choose([0.3, 0.0, 1.0]))
        if is_taken("reparameterize"):
            self.add("reparameterize", number=self.choose([0, 1, 0, 1, 3, 4, 5, 7, 8]))
        elif self.can_hold() and is_taken("given"):
            self.add("given", self.some(self.latents))
        if is_taken("warp"):
            self.add("warp")
        if is_taken("precompute"):
            self.add("precompute", number=self.choose([0, 0, 1]))
            first_view = 1 + self.steps.index(Step("unconstrain"))
            place = self.choose(range(len(self.steps) - 1, first_view - 1, -1))
            self.steps.insert(place, self.steps.pop())


def _marginal(plan):
    plan.maybe_fix()
    plan.marginalize()


def _all_marginal(plan):
    """Integrates out all the Gaussian latents at once, which takes several stages of algebra."""
    sites = [x for x in plan.latents if x.kind.startswith("location") and plan.is_conjugate(x)]
    assume(len(sites) > 1)
    plan.add("marginalize", sites)


def _marginal_target(plan):
    if any(x.family == "Normal" for x in plan.latents) and plan.choose([False, False, True]):
        plan.noncenter()
    plan.marginalize()
    plan.unconstrain()
    plan.views()


def _noncentred(plan):
    plan.maybe_fix()
    plan.noncenter()
    plan.unconstrain()
    plan.views()


def _viewed(required):
    def steps(plan):
        plan.maybe_fix()
        plan.unconstrain()
        plan.views(required)

    return steps


def _simulated(plan):
    if len(plan.model.sites) > 2 and plan.latents and plan.choose([False, True]):
        plan.fix(["intervene"])
    if any(x.family in _LOCATION_SCALE for x in plan.latents) and plan.choose([False, True]):
        plan.noncenter()


def _conjugate_latent(plan):
    plan.maybe_fix()
    sites = [site for site in plan.latents if plan.is_conjugate(site)]
    assume(sites)
    plan.add("conditional", [plan.choose(sites)])


def _set_latent(plan):
    sites = [site for site in plan.latents if not site.is_discrete]
    assume(sites and len(plan.model.sites) > 1)
    plan.add("intervene", [plan.choose(sites)])


class Property(NamedTuple):
    """A check, with the cases that it runs on.

    Attributes:
        steps: Draws the steps, given a `_Plan`.
        families: Those of the latent around which the model is built.
        examples: How many cases the seeded run tries. A long run keeps the same proportions.
        unwanted: The choices of spelling that the check cannot read.
    """

    check: Callable
    steps: Callable
    families: tuple[str, ...]
    examples: int
    unwanted: tuple[str, ...] = ()

    @property
    def cases(self):
        return _cases(self)


@st.composite
def _cases(draw, wanted):
    model = draw(models(wanted.families))
    spelling, plan = draw(spellings_of(model, wanted.unwanted)), _Plan(draw, model)
    wanted.steps(plan)
    bits, seed = draw(st.sampled_from([64, 32, 32])), draw(st.integers(0, 99))
    order = draw(st.sampled_from([0, 0, 1, 2, 2]))
    return Case(model, spelling, tuple(plan.steps), bits, order, seed)


PROPERTIES = {
    "density": Property(checks.density, lambda plan: None, _LATENT, 7),
    "condition and intervene": Property(checks.density, _Plan.fix, _LATENT, 5),
    "pointwise": Property(checks.pointwise, _Plan.maybe_fix, FINITE * 3 + _LATENT, 6, ("event",)),
    "prior": Property(checks.prior, _simulated, _VECTORS + _LATENT, 3, ("nan",)),
    "marginalize": Property(checks.density, _marginal, _REWRITTEN, 10),
    "Normal integrals": Property(checks.density, _all_marginal, ("Normal",), 5),
    "redraws": Property(checks.redraws, _marginal, _REWRITTEN, 4),
    "marginal target": Property(checks.target, _marginal_target, _REWRITTEN, 3),
    "noncenter": Property(checks.target, _noncentred, _LOCATION_SCALE, 3),
    "supports": Property(checks.target, _Plan.unconstrain, _VECTORS, 4),
    "views": Property(checks.target, _viewed(None), _VECTORS + _LATENT, 4),
    "precompute": Property(checks.target, _viewed("precompute"), _GAUSSIAN + _LATENT, 4),
    "reparameterize": Property(checks.target, _viewed("reparameterize"), _GAUSSIAN, 4),
    "conditional": Property(mathematics.conditional, _conjugate_latent, _REWRITTEN, 5, ("loop",)),
    "as_distribution": Property(mathematics.distribution, lambda plan: None, _LATENT, 4),
    "expectation": Property(mathematics.expectation, _set_latent, _SCALARS, 4),
    "counterfactual": Property(mathematics.counterfactual, _set_latent, _SCALARS, 5),
}
