"""Integrals over a Beta latent with Binomial children, or a Gamma one with Poisson children.

Bernoulli and Exponential children are conjugate in the same way. The latent's conditional is in the
family of its prior, with the children's counts added to its parameters. By Bayes' rule, the
integral is the joint density over that conditional density, at any value of the latent.
"""

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from ..core.site import Key, Named, Site, activity
from ..core.staging import Program
from ..core.walker import run_program
from ..data.masked import is_masked, unmasked
from ..distributions import parts, scoring
from ..flat.affinity import Degree
from ..gaussian.sites import innermost
from ..jaxpr.layout import PyTree
from ..jaxpr.unused_nan import without_nan
from .conjugacy import why_not_conjugate
from .protocol import OTHER_KIND, Latents, Marginal, Match, Reason, Rewrite, dependents, verified
from .terms import all_terms, score_sites

# For each prior, the conjugate parameter of each class of child, and the form that it must have.
_CHILDREN = {
    dist.Beta: ({dist.BinomialProbs: "probs", dist.BernoulliProbs: "probs"}, Degree.COPY),
    dist.Gamma: ({dist.Poisson: "rate", dist.Exponential: "rate"}, Degree.MULTIPLE),
}
# The parameters of each prior, in the order of its constructor's arguments.
_PARAMETERS = {
    dist.Beta: ("concentration1", "concentration0"),
    dist.Gamma: ("concentration", "rate"),
}


class Counts(Rewrite):
    """The integral over one Beta or Gamma latent. A match's `details` is the prior's class."""

    def match(self, program: Program, name: str, latents: Latents) -> Match | Reason:
        spec = program.sites[name].spec
        family = jax.tree_util.treedef_is_leaf(spec.tree) and type(innermost(spec)[0])
        if family not in _CHILDREN:
            return OTHER_KIND
        if any(issubclass(cls, dist.MaskedDistribution) for cls in spec.fields.classes()):
            problem = f"site {name!r} cannot be integrated out: its prior is masked."
            return Reason(problem, spec.source, "Remove the mask.")
        if reason := why_not_conjugate(program.code, [name], *_CHILDREN[family]):
            return reason
        return verified(program, Match(self, (name,), dependents(program, [name]), family))

    def apply(self, program: Program, match: Match, values: Named, pseudo: Named) -> Marginal:
        (name,) = match.names
        given_all = conditional(program, match, values)

        def log_density() -> jax.Array:
            # Any point gives the same ratio. At the mean, neither density is tiny.
            point = central_point(given_all)
            terms = all_terms(score_sites(program, values | {name: point}, match.sites))
            return sum(x.sum() for x in terms) - scoring.score(given_all, point).sum()

        return Marginal(log_density, lambda key: {name: given_all.sample(key)})


def central_point(d: dist.Distribution) -> jax.Array:
    """Returns the mean of a Beta or a Gamma as a constant, and never rounded to a Beta's 1."""
    point = jax.lax.stop_gradient(d.mean)
    return jnp.minimum(point, 1 - jnp.finfo(point.dtype).eps) if type(d) is dist.Beta else point


def conditional(program: Program, match: Match, values: Named) -> dist.Distribution:
    """Returns the Beta or Gamma distribution of the match's latent, given the match's sites.

    Each parameter is the slope, at a latent of 1, of a sum over the sites. The derivative sends
    each child's counts back to the entry of the latent that the child reads.
    """
    (name,) = match.names
    family = match.details

    def statistics(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        value = site.obs if value is None else value
        if site.name == name:
            d = parts.unwrapped(site.dist)
            return value, jnp.stack([jnp.sum(getattr(d, x) * value) for x in _PARAMETERS[family]])
        if site.name not in match.sites:
            return value, None
        each = (_of_child(*pair, activity(site)) for pair in parts.paired(site.dist, value))
        return value, sum(each, jnp.zeros(2))

    def sums(latent: jax.Array) -> jax.Array:
        _, by_site = run_program(program, statistics, None, values | {name: latent}, summed=True)
        return sum((by_site[site] for site in match.sites), jnp.zeros(2))

    totals, pull_back = jax.vjp(sums, jnp.ones(program.sites[name].shapes[0]))
    # A predictor may be NaN in a hidden row. One in a row that counts makes the totals NaN.
    seeds = jnp.where(jnp.isnan(totals), jnp.nan, jnp.ones_like(totals))
    ((first, second),) = jax.vmap(without_nan(pull_back))(jnp.diag(seeds))
    return family(first, second, validate_args=False)


def _of_child(part: parts.Part, value: PyTree, needed: jax.Array) -> jax.Array:
    """Returns the child's share of the two sums, with one term for each entry of its value."""
    if not isinstance(part, dist.Distribution):
        return jnp.zeros(2)
    d, value = scoring.without_masks(part, value)
    counts = needed & value.present if is_masked(value) else needed
    y = jnp.where(counts, unmasked(value), 0)
    if type(d) in (dist.BinomialProbs, dist.BernoulliProbs):
        pair = (y * d.probs, (getattr(d, "total_count", 1) - y) * d.probs)
    elif type(d) in (dist.Poisson, dist.Exponential):
        events, exposure = (y, 1) if type(d) is dist.Poisson else (1, y)
        pair = (events * jnp.log(jnp.where(d.rate > 0, d.rate, 1.0)), exposure * d.rate)
    else:
        return jnp.zeros(2)
    # A parameter may have fewer entries than the value, and still counts once for each of those.
    return jnp.stack([jnp.where(counts, jnp.broadcast_to(x, y.shape), 0.0).sum() for x in pair])
