"""The properties of the transformations that treat a program as mathematics."""

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp

from . import oracle
from .checks import MAX_Z, ROUNDING, assert_close, jittered, prepare

_DRAWS = 4000
# The oracle's derivative is a central difference over this share of the line, on common draws.
_STEP = 0.05


def _unobserved(case):
    sites = tuple(x._replace(is_observed=False, mask=None) for x in case.model.sites)
    return case._replace(model=case.model._replace(sites=sites))


def _returning_its_sites(subject, function):
    def emit(site, key, _):
        value = site.emit()
        return value, value

    made = pp.interpret(function, emit)(jax.random.key(0), {}, *subject.args)[1]
    return {str(name): x for name, x in made.items()}


def _assert_densities(what, subject, actual, density):
    """Compares with `density(values)`, within what rounding the values changes."""
    expected = density(subject.values)
    change = max(abs(density(jittered(subject, subject.values)) - expected) for _ in range(3))
    size = sum(
        np.abs(x).sum() + x.size for x in oracle.terms(subject.model, subject.values).values()
    )
    tolerance = 20 * change + 30 * ROUNDING[subject.case.bits] * (size + abs(expected))
    assert_close(what, actual, expected, tolerance)


def conditional(case):
    """A complete conditional has the joint density's ratio between two values of its latent."""
    (name,) = case.steps[-1].names

    def compute(subject, key, zero):
        given = subject.spelt.spread(subject.values, subject.free)
        d = pp.complete_conditional(subject.function, name)(given, *subject.args)
        other = subject.spelt.spread(subject.others, [name])[name]
        return d.log_prob(other).sum() - d.log_prob(given[name]).sum()

    def ratio(values):
        moved = values | {name: subject.others[name]}
        return oracle.log_density(subject.model, moved) - oracle.log_density(subject.model, values)

    subject, actual = prepare(case._replace(steps=case.steps[:-1]), compute)
    _assert_densities("The conditional's ratio", subject, actual, ratio)


def distribution(case):
    """A model that returns its sites, with the continuous scalars scaled, has their density."""
    case = _unobserved(case)
    scaled = [x.name for x in case.model.sites if not (x.is_discrete or x.is_vector)]

    def compute(subject, key, zero):
        def output(values):
            return values | {x: -4 * values[x] for x in subject.spelt.names(scaled)}

        d = pp.as_distribution(lambda: output(_returning_its_sites(subject, subject.function)))()
        return d.log_prob(output(subject.spelt.spread(subject.values, subject.free)))

    subject, actual = prepare(case, compute)
    log_det = np.log(4) * sum(subject.values[name].size for name in scaled)
    _assert_densities(
        "The density of the output",
        subject,
        actual,
        lambda values: oracle.log_density(subject.model, values) - log_det,
    )


def _moved(subject, names, share):
    ends = subject.values, subject.others
    return {x: ends[0][x] + share * (ends[1][x] - ends[0][x]) for x in names}


def _without(model, names):
    return model._replace(sites=tuple(x for x in model.sites if x.name not in names))


def expectation(case):
    """The mean of a bounded function of the sites has the oracle's slope, by a site that is set."""
    names, case = case.steps[-1].names, _unobserved(case)._replace(steps=())
    rest = _without(case.model, names)

    def bounded(subject, values, xp):
        """Two draws of each site give it a centre and a scale."""
        each = []
        for site in rest.sites:
            centre, other = subject.values[site.name], subject.others[site.name]
            scale = np.abs(other - centre).mean() + site.is_discrete
            each.append(xp.arctan((values[site.name] - centre) / scale).sum((-2, -1)))
        return sum(each)

    def compute(subject, key, zero):
        def program(share):
            ends = [subject.spelt.spread(x, names) for x in (subject.values, subject.others)]
            point = jax.tree.map(lambda a, b: a + share * (b - a), *ends)
            made = _returning_its_sites(subject, pp.intervene(subject.function, point))
            return bounded(subject, subject.spelt.gather(made, [x.name for x in rest.sites]), jnp)

        both = jax.value_and_grad(pp.expectation(program, num_samples=2), 1)
        return jax.vmap(both, (0, None))(jax.random.split(key, _DRAWS), 0.5 + zero)

    def truth(share):
        rng, given = np.random.default_rng(case.seed), _moved(subject, names, share)
        return bounded(subject, oracle.draw(rest, rng, (10 * _DRAWS,), given), np)

    subject, actual = prepare(case, compute)
    expected = truth(0.5), (truth(0.5 + _STEP) - truth(0.5 - _STEP)) / (2 * _STEP)
    for what, ours, theirs in zip(("The mean", "Its slope"), actual, expected):
        error = np.sqrt(ours.var() / len(ours) + theirs.var() / len(theirs))
        slack = 0.01 + 0.03 * abs(theirs.mean())
        assert_close(what, ours.mean(), theirs.mean(), MAX_Z * error + slack)


def counterfactual(case):
    """When some sites are set, each other one keeps its quantile, or a part of its step."""
    names = case.steps[-1].names

    def compute(subject, key, zero):
        changed = pp.intervene(subject.function, subject.spelt.spread(subject.others, names))
        samples = subject.spelt.spread(subject.values, subject.free)
        would = pp.counterfactual(subject.function, changed)(key, samples, *subject.args)
        return subject.spelt.gather(would, [x.name for x in subject.model.sites])

    subject, would = prepare(case._replace(steps=()), compute)
    for site in filter(oracle.has_quantiles, _without(subject.model, names).sites):
        before, after = (oracle.step_of(subject.model, site, x) for x in (subject.values, would))
        rough = (
            oracle.step_of(subject.model, site, jittered(subject, x))
            for x in (subject.values, would)
        )
        rounding = sum(np.nanmax(np.abs(x - y)) for x, y in zip(rough, (before, after)))
        gap = np.maximum(np.maximum(before[0] - after[1], after[0] - before[1]), 0)
        is_seen = True if site.mask is None else oracle.evaluate(subject.model, site.mask, {})
        tolerance = 30 * rounding + 1e-4
        assert_close(f"The quantiles of {site.name!r}", np.where(is_seen, gap, 0), 0.0, tolerance)
