"""Integrals over a Beta latent with Binomial children, or a Gamma one with Poisson children."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from .._util.errors import ModelError
from ..analysis.affinity import COPY, MULTIPLE
from ..core.control_flow import Key, Named
from ..core.interpret import interpret
from ..core.site import Site, activity
from ..core.staging import Program
from ..data.masked import is_masked, unmasked
from ..distributions import parts, scoring
from ..jaxpr.layout import PyTree
from . import terms
from .conjugacy import innermost, require_conjugate

_CHILDREN = {
    dist.Beta: ({dist.BinomialProbs: "probs", dist.BernoulliProbs: "probs"}, COPY),
    dist.Gamma: ({dist.Poisson: "rate", dist.Exponential: "rate"}, MULTIPLE),
}
PRIORS = tuple(_CHILDREN)


@dataclasses.dataclass(frozen=True)
class Counts:
    names: tuple[str]
    sites: tuple[str, ...]

    def require_exact(self, program: Program) -> None:
        spec = program.sites[self.names[0]].spec
        if any(issubclass(cls, dist.MaskedDistribution) for cls in spec.fields.classes()):
            raise ModelError(
                f"site {spec.name!r} cannot be integrated out: its prior is masked.",
                spec.source,
                "Remove the mask.",
            )
        require_conjugate(program, self.names, *_CHILDREN[self._family(program)])

    def log_marginal(self, program: Program, values: Named, idle: Named) -> jax.Array:
        """The joint density over the conditional one, at a point where both are large."""
        conditional = self._conditional(program, values)
        point = jax.lax.stop_gradient(conditional.mean)
        joint = terms.total(program, values | {self.names[0]: point}, self.sites)
        return joint - scoring.score(conditional, point).sum()

    def draw(self, key: jax.Array, program: Program, values: Named, idle: Named) -> Named:
        return {self.names[0]: self._conditional(program, values).sample(key)}

    def _family(self, program: Program) -> Any:
        return type(innermost(program.sites[self.names[0]].spec)[0])

    def _conditional(self, program: Program, values: Named) -> dist.Distribution:
        """Each parameter is the slope, at a latent of 1, of a sum over its sites."""
        (name,), family = self.names, self._family(program)

        def statistics(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
            value = site.obs if value is None else value
            if site.name == name:
                d = scoring.without_masks(site.dist, value)[0]
                pair = (
                    (d.concentration1, d.concentration0)
                    if family is dist.Beta
                    else (d.concentration, d.rate)
                )
                return value, jnp.stack([jnp.sum(x * value) for x in pair])
            if site.name not in self.sites:
                return value, None
            found, tree = parts.split(site.dist)
            each = (
                _of_child(*pair, activity(site)) for pair in zip(found, tree.flatten_up_to(value))
            )
            return value, sum(each, jnp.zeros(2))

        def sums(latent: jax.Array) -> jax.Array:
            found = interpret(program, statistics, summed=True)(None, values | {name: latent})[1]
            return sum((found[site] for site in self.sites), jnp.zeros(2))

        first, second = jax.jacrev(sums)(jnp.ones(program.sites[name].shapes[0]))
        return family(first, second, validate_args=False)


def _of_child(part: parts.Part, value: Any, needed: jax.Array) -> jax.Array:
    if not isinstance(part, dist.Distribution):
        return jnp.zeros(2)
    d, value = scoring.without_masks(part, value)
    counts = needed & value.present if is_masked(value) else needed
    y = jnp.where(counts, unmasked(value), 0)
    if type(d) in (dist.BinomialProbs, dist.BernoulliProbs):
        pair = (y * d.probs, (getattr(d, "total_count", 1) - y) * d.probs)
    elif type(d) in (dist.Poisson, dist.Exponential):
        events, exposure = (
            (y, jnp.ones_like(y)) if type(d) is dist.Poisson else (jnp.ones_like(y), y)
        )
        pair = (events * jnp.log(jnp.where(d.rate > 0, d.rate, 1.0)), exposure * d.rate)
    else:
        return jnp.zeros(2)
    return jnp.stack([jnp.where(counts, x, 0.0).sum() for x in pair])
