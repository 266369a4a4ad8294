"""Finds the distribution of one latent given all else, if that is in the family of its prior.

The sites that depend on the latent are its Markov blanket. A proof on the program's structure shows
that each is conjugate. The natural parameters are then sums over those sites' rows. A gradient by
the latent gathers each row's part into the entry that the row reads, however it is indexed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

from .._util.errors import ModelError
from .._util.packaged import packaged
from ..analysis.powers import Power, powers
from ..core.site import Key, Named, Site
from ..core.staging import Program
from ..core.walker import run_program
from ..data.masked import is_masked
from ..distributions import parts, scoring
from ..flat.affinity import Degree
from ..gaussian.sites import classes_of, innermost
from ..jaxpr.layout import PyTree
from .conjugacy import first_misfit
from .discrete import Finite, too_large
from .normal import MEANS
from .protocol import dependents
from .ranges import finite_ranges
from .sums import elimination
from .terms import all_terms, score_sites

# A Normal conditional whose entries are correlated factors a dense matrix of at most this many
# rows. It is a round choice: a lower limit refuses more latents, and the cost grows as its cube.
_LARGEST_MATRIX = 4000
# A Categorical's classes begin at 0, so a range that begins higher is padded with impossible
# classes. Beyond this many, a round choice, the conditional is one joint event instead, which needs
# no padding but is not a named distribution.
_HIGHEST_START = 4000


def _squares(d: Any, x: jax.Array) -> tuple:
    """Returns the coefficients (a, b) of `_POSITIVE` for the scale of a Normal child."""
    return -1.0, 0.5 * (x - getattr(d, "loc", 0.0)) ** 2


# The children of a Gamma or InverseGamma latent. A child's log density is `a log(p) - b p**m` in a
# parameter p. Each row holds the name of p, then m, then a function that returns (a, b).
_POSITIVE: dict[type, tuple[str, int, Callable]] = {
    dist.Normal: ("scale", -2, _squares),
    dist.HalfNormal: ("scale", -2, _squares),
    dist.LogNormal: ("scale", -2, lambda d, x: _squares(d, jnp.log(x))),
    dist.Laplace: ("scale", -1, lambda d, x: (-1.0, jnp.abs(x - d.loc))),
    dist.Poisson: ("rate", 1, lambda d, x: (x, 1.0)),
    dist.Exponential: ("rate", 1, lambda d, x: (1.0, x)),
    dist.Gamma: ("rate", 1, lambda d, x: (d.concentration, x)),
    dist.InverseGamma: ("rate", 1, lambda d, x: (d.concentration, 1 / x)),
}
# The children of a Beta latent, with the successes and failures that a value stands for.
_TRIALS: dict[type, Callable] = {
    dist.BernoulliProbs: lambda d, x: (x, 1 - x),
    dist.BinomialProbs: lambda d, x: (x, d.total_count - x),
    dist.GeometricProbs: lambda d, x: (1, x),
}
# The children of a Dirichlet latent, with the sum of each class's probability times its count. The
# gradient of that sum by the probabilities is the counts.
_CLASSES: dict[type, Callable] = {
    dist.CategoricalProbs: lambda d, x: (jax.nn.one_hot(x, d.probs.shape[-1]) * d.probs).sum(-1),
    dist.MultinomialProbs: lambda d, x: (x * d.probs).sum(-1),
}
# The `Family.kind` of the conditional, for each class of prior.
_PRIORS = {dist.Normal: "normal", dist.MultivariateNormal: "normal", dist.Dirichlet: "dirichlet"}
_PRIORS |= {dist.Gamma: "gamma", dist.Exponential: "gamma", dist.Chi2: "gamma"}
_PRIORS |= {dist.InverseGamma: "inverse gamma", dist.Beta: "beta"}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Family:
    """What was proved of a latent's conditional.

    Attributes:
        name: The name of the latent.
        kind: "finite", or one of the values of `_PRIORS`.
        blanket: The latent and the sites that depend on it.
        is_diagonal: For a Normal, whether its entries are independent.
        ranges: For a finite latent, the values of each leaf.
    """

    name: str
    kind: str
    blanket: tuple[str, ...]
    is_diagonal: bool = False
    ranges: tuple[range, ...] = ()


def family_of(program: Program, name: str) -> Family:
    """Returns the family of a latent's conditional, or raises the reason that none is known."""
    entry, blanket = program.sites[name], dependents(program, [name])

    def refusal(problem: str, source: str = entry.spec.source) -> ModelError:
        return ModelError(
            f"the conditional of site {name!r} is not of a known family: {problem}.",
            source,
            "Use a conjugate prior, or move this latent with a kernel such as inference.nuts().",
        )

    if entry.in_branch:
        raise refusal("it is in a branch that may not be taken")
    if entry.spec.leaves[0].dtype.kind != "f" and (ranges := finite_ranges(program).get(name)):
        return Family(name, "finite", blanket, ranges=ranges)
    kinds = {_PRIORS.get(cls) for cls in classes_of(entry)}
    is_plain = isinstance(entry.spec.outline, dist.Distribution)
    if None in kinds or not is_plain or dist.MaskedDistribution in entry.spec.fields.classes():
        raise refusal("it is not Normal, Gamma, InverseGamma, Beta, Dirichlet or finite")
    kind: Any = kinds.pop()
    parameters = {
        "normal": MEANS,
        "beta": dict.fromkeys(_TRIALS, "probs"),
        "dirichlet": dict.fromkeys(_CLASSES, "probs"),
    }.get(kind, {cls: row[0] for cls, row in _POSITIVE.items()})
    degree = Degree.AFFINE if kind == "normal" else Degree.NONLINEAR
    if misfit := first_misfit(program.code, [name], parameters, degree):
        raise refusal(*misfit)
    is_diagonal = classes_of(entry) == {dist.Normal}
    for spec, forms in powers(program.code.jaxpr, name):
        fits = not forms or all(
            _fits(kind, type(d), form) for d in innermost(spec) for form in forms
        )
        if kind == "normal":
            is_diagonal &= fits and not (forms and spec.name == name)
        elif not fits or (forms and spec.name == name):
            problem = f"the parameter of site {spec.name!r} is no conjugate function of it"
            hint = ". A Normal's scale is sqrt(variance), or 1 / sqrt(precision)"
            has_hint = "gamma" in kind and any(type(d) is dist.Normal for d in innermost(spec))
            raise refusal(problem + hint * has_hint, spec.source)
    size = math.prod(entry.shapes[0])
    if kind == "normal" and not is_diagonal and size > _LARGEST_MATRIX:
        raise refusal(
            f"its {size:,} entries may be correlated, and the limit is {_LARGEST_MATRIX:,}"
        )
    return Family(name, kind, blanket, is_diagonal)


def _fits(kind: str, child: type, form: Power | None) -> bool:
    """Returns whether a child whose parameter has this form keeps the family, entry by entry."""
    if form is None:
        return False
    if kind == "normal":
        return form.exponent == 1 and child in (dist.Normal, dist.LogNormal)
    if kind in ("beta", "dirichlet"):
        return form == Power(1.0)
    sign = 1 if kind == "gamma" else -1
    return (
        child in _POSITIVE and not form.is_shifted and form.exponent * _POSITIVE[child][1] == sign
    )


def conditional(program: Program, family: Family, values: Named, power: Any = None) -> Any:
    """Returns the conditional at the other latents' `values`. `power` tempers the likelihood."""
    blanket = _Blanket(program, family, values, power)
    if family.kind == "finite":
        return _finite(blanket)
    if family.kind == "normal":
        return _normal(blanket)
    if family.kind == "dirichlet":
        counts = blanket.gathered(lambda d, x: _CLASSES[type(d)](d, x))
        return dist.Dirichlet(blanket.prior(lambda d: d.concentration) + counts)
    if family.kind == "beta":
        successes = blanket.gathered(lambda d, x: _TRIALS[type(d)](d, x)[0] * d.probs)
        failures = blanket.gathered(lambda d, x: _TRIALS[type(d)](d, x)[1] * d.probs)
        first = blanket.prior(lambda d: d.concentration1)
        second = blanket.prior(lambda d: d.concentration0)
        return dist.Beta(first + successes, second + failures)
    return _positive(blanket)


@dataclasses.dataclass(frozen=True)
class _Blanket:
    """A latent's Markov blanket at the other latents' `values`, tempered by `power` if given."""

    program: Program
    family: Family
    values: Named
    power: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.sites[self.family.name].shapes[0]

    def weight(self, name: str) -> Any:
        """Returns the power to which a site's density is raised. A latent's is never tempered."""
        return (
            1.0 if self.power is None or self.program.sites[name].role == "latent" else self.power
        )

    def terms(self, latent: Named) -> list[jax.Array]:
        """Returns the weighted terms of the blanket's log density, at a value of the latent."""
        scored = score_sites(self.program, self.values | latent, self.family.blanket, latent)
        return [self.weight(x) * term for x in scored for term in all_terms({x: scored[x]})]

    def prior(self, parameter: Callable) -> jax.Array:
        """Returns a parameter of the prior, for each entry of the latent."""

        def read(site: Site, _: PyTree) -> jax.Array | None:
            if site.name != self.family.name:
                return None
            return jnp.broadcast_to(parameter(parts.unwrapped(site.dist)), site.dist.shape())

        return self._each(read, jnp.full(self.shape, 0.5))[self.family.name]

    def gathered(self, statistic: Callable, at: float = 0.5) -> jax.Array:
        """Returns the gradient of `statistic(distribution, value)`, summed over the children.

        The gradient is by the latent, at the point where each of its entries equals `at`.
        """

        def read(site: Site, value: PyTree) -> jax.Array | None:
            if site.name == self.family.name:
                return None
            total = jnp.zeros(())
            for d, x in (scoring.without_masks(*pair) for pair in parts.paired(site.dist, value)):
                if type(d) not in (*_POSITIVE, *_TRIALS, *_CLASSES):
                    continue
                flags = x.present.all(range(-d.event_dim, 0)) if is_masked(x) else True
                x = jnp.where(x.present, x.data, 1) if is_masked(x) else jnp.asarray(x)
                rows = jnp.broadcast_to(statistic(d, x), x.shape[: x.ndim - d.event_dim])
                total += jnp.where(flags, rows, 0).sum()
            return self.weight(site.name) * total

        def total(latent: jax.Array) -> jax.Array:
            return sum((x.sum() for x in jax.tree.leaves(self._each(read, latent))), jnp.zeros(()))

        return jax.grad(total)(jnp.full(self.shape, at))

    def _each(self, read: Callable, latent: jax.Array) -> Named:
        """Returns `read(site, value)` for each site of the blanket, at this value of the latent."""

        def visit(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            value = site.obs if value is None else value
            return value, read(site, value) if site.name in self.family.blanket else None

        return run_program(self.program, visit, None, self.values | {self.family.name: latent})[1]


def _positive(blanket: _Blanket) -> dist.Distribution:
    """Returns the conditional of a Gamma or InverseGamma latent.

    Each child adds the slopes of `a log(p)` and `b p**m`, at a latent of 1, to the shape and the
    rate. For an InverseGamma it subtracts them.
    """
    sign = 1 if blanket.family.kind == "gamma" else -1

    def part(which: int) -> Callable:
        def statistic(d: Any, x: jax.Array) -> jax.Array:
            name, exponent, coefficients = _POSITIVE[type(d)]
            p, factor = getattr(d, name), coefficients(d, x)[which]
            return factor * (p**exponent if which else jnp.log(jnp.where(p > 0, p, 1)))

        return statistic

    shape = blanket.prior(lambda d: getattr(d, "concentration", 1.0))
    shape += sign * blanket.gathered(part(0), 1.0)
    rate = blanket.prior(lambda d: d.rate) + sign * blanket.gathered(part(1), 1.0)
    return dist.Gamma(shape, rate) if sign > 0 else dist.InverseGamma(shape, rate)


def _normal(blanket: _Blanket) -> dist.Distribution:
    """Returns the conditional of a Normal latent.

    The log density is quadratic, so one step of Newton's method finds the mean. A second step
    corrects its rounding.
    """
    shape, name = blanket.shape, blanket.family.name

    def log_density(x: jax.Array) -> jax.Array:
        return sum((term.sum() for term in blanket.terms({name: x.reshape(shape)})), jnp.zeros(()))

    slope, mean = jax.grad(log_density), jnp.zeros(math.prod(shape))
    if blanket.family.is_diagonal:
        precision = -jax.jvp(slope, (mean,), (jnp.ones_like(mean),))[1]
        for _ in range(2):
            mean += slope(mean) / precision
        return dist.Normal(mean.reshape(shape), precision.reshape(shape) ** -0.5)
    precision = -jax.jacfwd(slope)(mean)
    lower = jnp.linalg.cholesky(precision)
    for _ in range(2):
        mean += cho_solve((lower, True), slope(mean))
    if not shape:
        return dist.Normal(mean[0], 1 / lower[0, 0])
    joint = dist.MultivariateNormal(mean, precision_matrix=precision)
    if len(shape) == 1:
        return joint
    return dist.TransformedDistribution(joint, transforms.ReshapeTransform(shape, mean.shape))


def _finite(blanket: _Blanket) -> Any:
    """Returns the conditional of a finite latent.

    Independent entries make a Bernoulli or a Categorical, and any others make one joint event.
    """
    program, family = blanket.program, blanket.family
    finite = Finite(program, {family.name: family.ranges})
    entry = program.sites[family.name]

    def terms(latent: Named) -> list[jax.Array]:
        if not entry.may_be_inactive:
            return blanket.terms(latent)
        scored = score_sites(program, blanket.values | latent, [family.name])
        return blanket.terms(latent) + finite.resting_terms(latent, scored)

    try:
        are_classes = len(family.ranges) == 1 and 0 <= family.ranges[0].start <= _HIGHEST_START
        logits = finite.independent_logits(terms) if are_classes else None
    except elimination.TooLarge as error:
        raise too_large(program, error, "move them with inference.gibbs()") from None
    if logits is not None:
        logits = jax.nn.log_softmax(jnp.where(jnp.isnan(logits), -jnp.inf, logits))
        if classes_of(entry) <= {dist.BernoulliProbs, dist.BernoulliLogits}:
            return dist.Bernoulli(logits=logits[..., 1] - logits[..., 0])
        below = [(0, 0)] * (logits.ndim - 1) + [(family.ranges[0].start, 0)]
        return dist.Categorical(logits=jnp.pad(logits, below, constant_values=-jnp.inf))

    def score(value: PyTree) -> jax.Array:
        return sum(x.sum() for x in terms({family.name: value})) - finite.log_sum(terms)

    ends = [constraints.integer_interval(one.start, one.stop - 1) for one in family.ranges]
    return packaged(
        lambda key: finite.draw(key, terms)[family.name],
        score,
        entry.spec.tree.unflatten(ends),
        False,
    )
