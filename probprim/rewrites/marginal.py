"""Makes the sites of a marginal model: those that stay, then one factor, then the redraws.

The factor holds the whole density of the sites that depended on the latents that were taken out. A
latent among those sites still has to be drawn by an algorithm, so it stays with a flat prior, and
its density is counted only in the factor. The latents that were taken out are then drawn from their
conditional, and recorded as deterministic sites.
"""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from numpyro import distributions as dist

from ..analysis.latent_indices import audit_latent_indices
from ..core.coordinates import SiteMap, refuse_point_mass
from ..core.language import deterministic
from ..core.records import Absorbed, Noise
from ..core.site import Key, Named, Site, scaled
from ..core.staging import Program, compiled
from ..core.walker import EveryBranch, run_program, unchanged
from ..distributions import parts, supports
from ..jaxpr import layout
from ..jaxpr.layout import PyTree
from .protocol import Match, log_marginal
from .selection import choose


def without(program: Program, names: Sequence[str] | None, may_approximate: bool = False) -> PyTree:
    """Makes the sites of the model without the named latents, and returns the model's output."""
    sites = program.sites
    sites.require_fixed_size()
    sites.check_names(dict.fromkeys(names or ()), "marginalize", ("latent",))
    matches = choose(program, names, may_approximate)
    if not matches:
        return run_program(program, unchanged)[0]
    audit_latent_indices(program)  # The marginal model no longer shows them.
    values, pseudo = _make_staying_sites(program, matches)
    # One match's latents reach no site of another, so any value can stand in for them there.
    values |= {name: sites[name].stacked(jnp.ones) for match in matches for name in match.names}
    factor = sum(log_marginal(program, one, *_inputs(one, values, pseudo)) for one in matches)
    first = sites[matches[0].names[0]].spec
    Site(f"{first.name}/marginal", "factor", first.source, obs=factor).emit()
    noise = deterministic(f"{first.name}/noise", Noise(jnp.zeros(2, jnp.uint32)))
    draws = _redraw(noise.words, program, matches, values, pseudo)
    return _record(program, matches, values | draws)


def _inputs(match: Match, values: Named, pseudo: Named) -> tuple[Named, Named]:
    """Returns the `values` and `pseudo` arguments for one match's `apply`."""
    others = {name: x for name, x in values.items() if name not in match.names}
    return others, {name: pseudo[name] for name in match.opened}


def _make_staying_sites(program: Program, matches: Sequence[Match]) -> tuple[Named, Named]:
    """Makes the `sample` and `factor` sites that stay in the model.

    Returns the values of the latents that stay, and the log pseudo-priors of those whose branch is
    unknown.
    """
    names = {name for match in matches for name in match.names}
    absorbed = {name for match in matches for name in match.sites}
    opened = {name for match in matches for name in match.opened}

    def make(site: Site, key: Key, earlier: PyTree) -> tuple[PyTree, PyTree]:
        entry = program.sites[site.name]
        if earlier is not None:  # Another branch has made this site already.
            return earlier[0], earlier
        if site.name in names:  # No site that is made here depends on it.
            return entry.zeros(), None
        if entry.role != "latent":
            is_made = site.kind != "deterministic" and site.name not in absorbed
            return site.emit() if is_made else site.obs, None
        if site.name not in absorbed:
            value = site.emit()
            return value, (value, None)
        refuse_point_mass(site)
        value = site.emit(dist=parts.map_parts(_flat_prior, site.dist))
        return value, (value, _pseudo_prior(site, value) if site.name in opened else None)

    _, pairs = EveryBranch(program, make, opened).run()
    values = {name: pair[0] for name, pair in pairs.items() if pair is not None}
    return values, {name: pairs[name][1].astype(float) for name in opened}


def _flat_prior(part: parts.Part) -> PyTree:
    """Returns an improper uniform distribution with the part's support and shape."""
    if isinstance(part, dist.Distribution):
        return dist.ImproperUniform(supports.support_of(part), part.batch_shape, part.event_shape)
    leaves, tree = parts.value_leaves(part)
    return tree.unflatten([dist.ImproperUniform(support, (), x.shape) for x, support in leaves])


def _pseudo_prior(site: Site, value: PyTree) -> jax.Array:
    """Returns the log density that a latent has while it is inactive.

    That is a point mass for a discrete latent, and otherwise a standard normal in the latent's
    unconstrained coordinates.
    """
    if all(one.is_discrete for one in parts.all_supports(site.dist)):
        pairs = zip(parts.all_supports(site.dist), jax.tree.leaves(value))
        is_there = jnp.array([(x == one.feasible_like(x)).all() for one, x in pairs]).all()
        return jnp.where(is_there, 0.0, -jnp.inf)
    coordinates = SiteMap(site)
    xs = coordinates.unconstrain(value)
    return scaled(site, sum(norm.logpdf(x).sum() for x in xs) - coordinates.constrain(xs)[1])


@compiled
def _redraw(
    words: jax.Array, program: Program, matches: Sequence[Match], values: Named, pseudo: Named
) -> Named:
    """Draws the matches' latents from their conditional, differentiably. `words` is the key."""
    keys = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"), len(matches))
    draws: Named = {}
    for match, key in zip(matches, keys):
        leaves = (x for name in match.names for x in program.sites[name].spec.leaves)
        source, inputs = program, _inputs(match, values, pseudo)
        if not any(jnp.issubdtype(x.dtype, jnp.floating) for x in leaves):
            # Integers have no derivative, so JAX is spared tracing one for their whole sum.
            source, inputs = jax.lax.stop_gradient((source, inputs))
        draws |= match.rewrite.apply(source, match, *inputs).draw(key)
    return draws


def _record(program: Program, matches: Sequence[Match], values: Named) -> PyTree:
    """Makes the deterministic sites: the model's own, the redraws, and the hidden records."""
    names = {name for match in matches for name in match.names}
    absorbed = {name for match in matches for name in match.sites}
    counts = collections.Counter[str]()

    def record(site: Site, key: Key, value: PyTree) -> tuple[PyTree, None]:
        if site.name in absorbed:
            counts[site.name] += 1
            label = Absorbed.name(site.name, counts[site.name])
            fields = layout.pack((site.dist, site.obs))
            Site(label, "deterministic", site.source, obs=Absorbed(fields)).emit()
        value = site.obs if value is None else value
        is_recorded = site.kind == "deterministic" or site.name in names
        return site.emit(kind="deterministic", obs=value) if is_recorded else value, None

    return run_program(program, record, None, values)[0]
