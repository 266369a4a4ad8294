"""Draws small random models.

Hypothesis chooses the structure, so that a failure shrinks. The numbers come from one seed, and are
scaled so that the model's draws stay of a sensible size in any units. Each list of choices begins
with its simplest, and repeats those that should be drawn more often.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from .language import FAMILIES, Apply, Const, Model, Previous, Read, Site, without_columns

# For each conjugate prior, the families of its children. It sets their first parameter.
CONJUGATE = {
    "Gamma": ("Poisson", "Exponential"),
    "Normal": ("Normal", "Normal", "MultivariateNormal"),
    "Beta": ("Binomial", "Bernoulli"),
    "MultivariateNormal": ("Normal", "MultivariateNormal"),
    "GaussianRandomWalk": ("Normal",),
}
FINITE = ("Bernoulli", "Categorical", "BernoulliLogits", "Binomial")
_OF_ANY_PARENT = ("Normal", "Poisson", "Bernoulli", *FAMILIES)
_CHILDREN = CONJUGATE | {"Dirichlet": ("Categorical", "Multinomial", "NormalMixture", "Poisson")}
_NEVER_LATENT = ("Poisson", "NegativeBinomial", "Multinomial")
# The oracle enumerates the joint values of all discrete latents.
_MOST_JOINT_VALUES = 1024


class _Size(NamedTuple):
    """Roughly where a site's values lie, and how far they spread."""

    centre: float
    spread: float


def _apply(function, *operands):
    return Apply(function, operands)


def _subsets(axes):
    return [one for one in ("", "r", "c", "rc") if set(one) <= set(axes)]


def _as_tuples(x):
    return tuple(map(_as_tuples, x)) if isinstance(x, list) else x


class _Builder:
    def __init__(self, draw, rows, columns):
        self.draw, self.model = draw, Model(rows, columns, ())
        self.rng = np.random.default_rng(draw(st.integers(0, 99)))
        self.unit = self.choose([1.0, 1.0, 1e3, 1e-6, 1e12])
        self.origin = self.unit * self.choose([0.0, 0.0, 30.0, -1e4])
        self.sizes, self.joint_values = {}, 1

    def choose(self, options):
        return self.draw(st.sampled_from(options))

    def happens(self, one_in):
        return self.choose(range(one_in)) == one_in - 1

    def constant(self, axes, low, high, factor=1.0, shift=0.0):
        """Returns random numbers with some of these axes. With "c!" they always have columns."""
        chosen = self.choose(_subsets(axes.removesuffix("c!"))) + "c" * axes.endswith("!")
        x = shift + factor * self.rng.uniform(low, high, self.model.shape(chosen)).round(2)
        return Const(_as_tuples(np.vectorize(lambda x: float(f"{x:.8g}"))(x).tolist()), chosen)

    def integers(self, axes, low, high, dtype=int):
        chosen = self.choose(_subsets(axes))
        x = self.rng.integers(low, high, self.model.shape(chosen)).astype(dtype)
        return Const(_as_tuples(x.tolist()), chosen)

    def readable(self, axes):
        return [
            x for x in self.model.sites if x.mask is None and ("r" in axes or "r" not in x.axes)
        ]

    def read(self, site, axes):
        """Returns a site's entries as an expression with at most these axes."""
        whole = Read(site.name, site.axes)
        if "c" not in site.axes or ("c" in axes and not self.happens(4)):
            return whole
        return _apply("take", whole, self.index(axes))

    def index(self, axes):
        """Returns an expression whose values are columns: data, or the value of a discrete site."""
        classes = [x for x in self.readable(axes) if x.family in FINITE[:3]]
        classes = [x for x in classes if set(x.axes) <= set(axes)]
        if classes and not self.happens(3):
            site = self.choose(classes)
            return Read(site.name, site.axes)
        return self.integers(axes, 0, self.model.columns)

    def affine_in(self, parent, axes, spread, centre=0.0):
        """Returns an affine function of the parent, whose values lie about this centre."""
        size = self.sizes[parent.name]
        ratio = float(f"{spread / size.spread:.3g}")
        way = self.choose(["plain", "plain", "weighted", "dot"])
        if isinstance(parent, Previous):
            x = parent
        elif parent.kind == "class" and parent.family != "Binomial" and self.happens(2):
            table = self.constant("c!", -1.5, 1.5, spread, centre)
            return _apply("take", table, self.read(parent, axes))
        elif way == "dot" and "c" in parent.axes:
            x = _apply("subtract", Read(parent.name, parent.axes), Const(size.centre))
            x = _apply("dot", self.constant(without_columns(axes) + "c!", -1, 1, ratio), x)
            return _apply("add", x, Const(centre)) if centre else x
        else:
            x = self.read(parent, axes)
        if way == "plain" and size == (centre, spread):
            return x
        x = _apply("subtract", x, Const(size.centre)) if size.centre else x
        x = _apply("multiply", self.constant(axes, 0.4, 1.0, ratio * self.choose([1, -1])), x)
        return _apply("add", self.constant(axes, -1, 1, spread, centre), x) if centre else x

    def location(self, parent, axes, spread, centre):
        if parent is None:
            return self.constant(axes, -1, 1, spread, centre)
        x = self.affine_in(parent, axes, spread, centre)
        if self.readable(axes) and self.happens(3):
            other = self.affine_in(self.choose(self.readable(axes)), axes, spread)
            if self.happens(4):
                other = _apply("multiply", other, self.affine_in(parent, axes, 1.0))
            x = _apply("add", x, other)
        return x

    def is_plain(self, parent, *kinds):
        return isinstance(parent, Site) and parent.kind in kinds and parent.affine is None

    def positive(self, parent, axes, size):
        if parent is None:
            return self.constant(axes, 0.5, 1.5, size)
        if not self.is_plain(parent, "positive", "probability", "simplex[]"):
            x = self.affine_in(parent, axes, 0.4)
            is_tame = isinstance(parent, Site) and parent.family == "Normal" and not parent.parents
            x = _apply("exp", x if is_tame else _apply("tanh", x))
            return x if size == 1 else _apply("multiply", Const(size), x)
        x, ratio = self.read(parent, axes), size / self.sizes[parent.name].centre
        way = self.choose(["plain", "plain", "times", "times", "over", "twice", "plus"])
        if way == "over":
            return _apply("divide", x, self.constant(axes, 0.5, 1.5, 1 / ratio))
        if way != "plain" or not 0.1 < ratio < 10:
            x = _apply("multiply", self.constant(axes, 0.5, 1.5, ratio), x)
        if way == "twice":
            return _apply("multiply", x, self.positive(self.choose(self.readable(axes)), axes, 1.0))
        return _apply("add", x, self.constant(axes, 0.2, 0.6, size)) if way == "plus" else x

    def probability(self, parent, axes):
        if parent is None:
            return self.constant(axes, 0.15, 0.85)
        if self.is_plain(parent, "class") and parent.family == "Bernoulli" and self.happens(2):
            return _apply("multiply", self.read(parent, axes), self.constant(axes, 0.3, 0.8))
        if not self.is_plain(parent, "probability", "simplex[]"):
            return _apply("sigmoid", self.affine_in(parent, axes, 0.7))
        x, way = self.read(parent, axes), self.choose(["plain"] * 4 + ["times", "complement"])
        if way == "times":
            return _apply("multiply", x, self.constant(axes, 0.5, 0.9))
        return _apply("subtract", Const(1.0), x) if way == "complement" else x

    def vector(self, kind, parent, axes, magnitude):
        """Returns a parameter that has the columns, and at most these other axes."""
        if kind == "simplex" and self.is_plain(parent, "simplex[]"):
            return Read(parent.name, parent.axes)
        if kind == "simplex":
            logits = self.constant(axes + "c!", -1, 1)
            if parent is not None:
                logits = _apply("multiply", logits, self.affine_in(parent, axes + "c", 0.7))
            return _apply("softmax", logits)
        x = self.parameter(kind, parent, axes + "c", magnitude)
        if "c" in x.axes:
            return x
        spread = self.unit if kind == "location" else 1.0
        return _apply("add", x, self.constant(axes + "c!", 0, 1, spread))

    def parameter(self, kind, parent, axes, magnitude):
        """Returns a parameter of this kind that reads the parent, for values of this magnitude."""
        if kind.endswith("[]"):
            return self.vector(kind.removesuffix("[]"), parent, axes, magnitude)
        if kind == "location":
            return self.location(parent, axes, self.unit, self.origin)
        if kind in ("logit", "log location"):
            centre = round(float(np.log(magnitude)), 2) if kind == "log location" else 0.0
            return self.location(parent, axes, 0.4, centre)
        if kind == "probability":
            return self.probability(parent, axes)
        if kind == "trials":
            return self.integers(axes, 1, round(magnitude) + 1)
        if kind == "shape" and parent is None:
            return self.constant(axes, 1.5, 5.0)
        if kind == "shape":
            return _apply("add", Const(1.5), self.positive(parent, axes, 1.0))
        if kind == "log scale":
            return self.constant(axes, 0.2, 0.6)
        return self.positive(parent, axes, 1 / magnitude if kind == "rate" else magnitude)

    def magnitude(self, family, is_observed):
        kind = FAMILIES[family].value
        if kind == "positive":
            return self.choose([1.0, self.unit])
        if kind == "count" or (family == "Binomial" and is_observed):
            return self.choose([4.0, 4.0, 300.0])
        return 2.0 if kind == "class" else 1.0 if kind == "simplex[]" else self.unit

    def size(self, family, magnitude):
        kind = FAMILIES[family].value.removesuffix("[]")
        if kind == "zero sum" or family == "GaussianRandomWalk":
            return _Size(0.0, self.unit)
        if kind == "location":
            return _Size(self.origin, self.unit)
        if kind in ("positive", "count") or family == "Binomial":
            typical = {"Gamma": 3 * magnitude, "Multinomial": 3.0}.get(family, magnitude)
            return _Size(typical, typical)
        return _Size(1.0, 1.0) if kind == "ordered" else _Size(0.5, 0.5)

    def site_axes(self, family, parent, is_observed):
        options = ["r", "", "rc", "c"] if is_observed or parent else ["", "c", "r", "rc"]
        if FAMILIES[family].value.endswith("[]"):
            options = [axes for axes in options if "c" in axes]
        elif any(kind.endswith("[]") for kind in FAMILIES[family].parameters):
            options = [axes for axes in options if "c" not in axes]
        if parent is not None and "r" in parent.axes:
            return self.choose([axes for axes in options if "r" in axes])
        if self.model.rows > 8 and not is_observed:
            options = [axes for axes in options if "r" not in axes]
        return self.choose(options)

    def add(self, family, parent=None, is_observed=False, is_chain=False, is_last=False):
        """Adds a site, whose first parameter reads the parent, and returns it."""
        name = "abcdefgh"[len(self.model.sites)]
        axes = self.site_axes(family, parent, is_observed)
        if is_chain:
            axes = "r" if self.model.rows > 8 else "r" + axes.removeprefix("r")
        is_observed |= family in _NEVER_LATENT
        if family in FINITE and not is_observed:
            count = max(3, self.model.columns) if family in FINITE[1::2] else 2
            joint = self.joint_values * count ** int(np.prod(self.model.shape(axes)))
            is_observed = joint > _MOST_JOINT_VALUES
            self.joint_values = self.joint_values if is_observed else joint
        site = Site(name, family, axes, (), is_observed)
        magnitude = self.magnitude(family, is_observed)
        self.sizes[name] = size = self.size(family, magnitude)
        # NumPyro's ZeroSumNormal takes only one scale.
        parameters, batch = [], "" if family == "ZeroSumNormal" else site.batch_axes
        for kind in FAMILIES[family].parameters:
            source = parent if not parameters and parent in self.readable(batch) else None
            if is_chain and not parameters:
                source = Previous(name, axes, 0 if site.is_discrete else size.centre)
            elif source is None and self.readable(batch) and self.happens(3):
                source = self.choose(self.readable(batch))
            parameters.append(self.parameter(kind, source, batch, magnitude))
        site = site._replace(parameters=tuple(parameters))
        if is_observed and is_last and not is_chain and self.happens(2):
            site = site._replace(mask=self.mask(site))
        is_constrained = site.kind in ("simplex[]", "zero sum[]", "ordered[]")
        if not (site.is_discrete or is_chain) and self.happens(2 if is_constrained else 8):
            site = self.transformed(site)
        self.model = self.model._replace(sites=(*self.model.sites, site))
        return site

    def mask(self, site):
        return self.integers(site.batch_axes, 0, 3, bool)

    def transformed(self, site):
        size, axes = self.sizes[site.name], "" if site.is_vector else site.batch_axes
        factor = self.choose([4.0, -2.0, 1e-3])
        shift = self.choose([0.0, 3 * factor * size.spread])
        self.sizes[site.name] = _Size(shift + factor * size.centre, abs(factor) * size.spread)
        if abs(size.centre) > 10 * size.spread:
            return site._replace(affine=(Const(shift), Const(factor)))
        # A latent may set the factor if that leaves the support as it is.
        is_cone = site.kind not in ("probability", "simplex[]") and not shift
        parent = self.choose([None, *(self.readable(axes) if is_cone else ())])
        factors = _apply("multiply", Const(factor), self.positive(parent, axes, 1.0))
        return site._replace(affine=(Const(shift), factors))


@st.composite
def models(draw, first):
    """Draws a model around a latent of one of the `first` families, which ends in observations."""
    rows = draw(st.sampled_from([2, 3, 4, 3, 1, 6, 40]))
    builder = _Builder(draw, rows, draw(st.sampled_from([2, 3])))
    if builder.happens(3):
        builder.add(builder.choose(["HalfNormal", "Normal", "Bernoulli", *FAMILIES]))
    family = builder.choose(first)
    can_be_chain = family == "Normal" or (rows <= 8 and family in ("Gamma", "StudentT", *FINITE))
    parent = builder.add(family, is_chain=can_be_chain and builder.happens(3))
    for _ in range(builder.choose([0, 0, 1, 2])):
        families = [*_CHILDREN.get(family, ()), family, "Normal", "Gamma", "Bernoulli"]
        child = builder.add(builder.choose(families), parent, is_observed=builder.happens(4))
        parent = builder.choose([child, parent])
    for _ in range(builder.choose([1, 1, 2])):
        is_conjugate = parent.family in _CHILDREN and not builder.happens(6)
        family = builder.choose(_CHILDREN[parent.family] if is_conjugate else _OF_ANY_PARENT)
        builder.add(family, parent, is_observed=True, is_last=True)
    return builder.model
