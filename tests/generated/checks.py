"""The properties: each compares what probprim computes for a case with the oracle's answer.

Each check compiles one program, since compiling takes most of the time. A tolerance is the change
in the oracle's own answer when its inputs are rounded, so it is wide only where the model is badly
conditioned, as at a large offset in float32.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import probprim as pp
from probprim.native.dispatch import Jitted

from . import integrals, oracle
from .models import FINITE
from .steps import Subject

# The points of the line at which the oracle is evaluated, as offsets from its centre.
_STEP = 0.02
_OFFSETS = _STEP * np.arange(-3, 4)
# Differences that give the value and two derivatives from those points, at orders 6 and 4.
_SCALES = np.array([[1], [_STEP], [_STEP**2]])
_FINE = np.array(
    [[0, 0, 0, 180, 0, 0, 0], [-3, 27, -135, 0, 135, -27, 3], [2, -27, 270, -490, 270, -27, 2]]
) / (180 * _SCALES)
_COARSE = np.array(
    [[0, 0, 0, 12, 0, 0, 0], [0, 1, -8, 0, 8, -1, 0], [0, -1, 16, -30, 16, -1, 0]]
) / (12 * _SCALES)
# By precision: the relative error of one operation, with room for a few in a row.
ROUNDING = {32: 2e-6, 64: 1e-11}
_DRAWS = 2000
# A long run makes a million comparisons of draws, so it needs more than the usual 4.5.
MAX_Z = 6.5


def prepare(case, compute):
    """Applies the case's steps and calls `compute(subject, key)`, all in one compiled program."""
    subject = Subject(case)

    def program(key, zero):
        subject.apply(case.steps)
        return compute(subject, key, zero)

    result = Jitted(program)(jax.random.key(case.seed), 0.0)
    return subject, jax.tree.map(lambda x: np.asarray(x, float), result)


def assert_close(what, actual, expected, tolerance):
    with np.errstate(invalid="ignore"):
        is_close = (np.abs(actual - expected) <= tolerance) | (actual == expected)
    assert np.all(is_close), f"{what}: probprim has {actual}, the oracle {expected} ± {tolerance}."


def jittered(subject, values, leading=()):
    """Returns the values with errors of the size that rounding makes in the continuous ones."""
    moved = dict(values)
    for site in subject.case.model.sites:
        if not site.is_discrete:
            errors = subject.rng.normal(size=(*leading, *values[site.name].shape[-2:]))
            moved[site.name] = values[site.name] * (1 + ROUNDING[subject.case.bits] / 20 * errors)
    return moved


def _oracle_density(subject, values):
    """Returns the log density that the subject should have, at each of the points of a line."""
    model, integrated = subject.model, subject.integrated
    if integrated:
        points = [{x: y[i] if y.ndim > 2 else y for x, y in values.items()} for i in range(7)]
        whole = np.array([integrals.integrate(model, x, integrated).log_value for x in points])
    else:
        whole = oracle.log_density(model, values) + np.zeros(7)
    priors = [
        x for x in model.sites if not x.is_observed and not {x.name, *x.parents} & {*integrated}
    ]
    prior = oracle.log_density(model._replace(sites=tuple(priors)), values)
    return prior + subject.power * (whole - prior)


def _compare_along_line(subject, actual, values, log_dets=None):
    """Compares a value and two derivatives with the oracle's differences along a line.

    With `log_dets`, probprim computed the line's points, so each has a rounding error of its own.
    Returns the tolerance of the value.
    """
    is_rounded, rounding = log_dets is not None, ROUNDING[subject.case.bits]
    densities = _oracle_density(subject, values)
    line = densities + (log_dets if is_rounded else 0.0)
    expected = _FINE @ line
    size = sum(
        np.abs(x).sum((-2, -1)).max() + x[..., 0].size
        for x in oracle.terms(subject.model, values).values()
    )
    size = np.nan_to_num(size, posinf=0.0) + 1
    tolerance = 3 * np.abs(expected - _COARSE @ line) + 5 * rounding * (
        size + 20 * np.abs(expected) * [0, 1, 1]
    )
    tolerance += np.abs(_FINE).sum(1) * (1e-12 * size + is_rounded * rounding) + 1e-8
    for _ in range(2):
        change = _oracle_density(subject, jittered(subject, values, (7,) * is_rounded)) - densities
        tolerance += 10 * (
            np.abs(_FINE) @ np.abs(change) / 3 if is_rounded else np.abs(_FINE @ change)
        )
    assert np.isfinite(expected).all(), f"The oracle's density is {line} at probprim's points."
    for order, what in zip(range(len(actual)), ["The density", "Its slope", "Its curvature"]):
        if order or subject.is_normalised:
            assert_close(what, actual[order], expected[order], tolerance[order])
    return tolerance[0]


def _derivatives(function, point, direction, order):
    """Returns the value and the derivatives in a direction, as `grad` and `hessian` find them."""
    if order == 0:
        value, trees = function(point), []
    elif order == 1:
        value, *trees = jax.value_and_grad(function)(point)
    else:
        both = jax.jvp(jax.value_and_grad(function), (point,), (direction,))
        value, trees = both[0][0], [both[0][1], both[1][1]]
    products = [jax.tree.leaves(jax.tree.map(jnp.vdot, tree, direction)) for tree in trees]
    return [value, *map(sum, products)]


def density(case):
    """`log_density` has the oracle's value, and its first and second derivatives."""

    def line(subject):
        direction = {x: subject.others[x] - subject.values[x] for x in subject.continuous}
        centre = {x: subject.values[x] + 0.25 * y for x, y in direction.items()}
        return subject.values | subject.rounded(centre), subject.rounded(direction)

    def compute(subject, key, zero):
        centre, direction = (subject.spelt.spread(x, subject.continuous) for x in line(subject))
        fixed, score = (
            subject.spelt.spread(subject.values, subject.free),
            pp.log_density(subject.function),
        )
        centre = jax.tree.map(lambda x: x + zero, centre)
        return _derivatives(
            lambda x: score(fixed | x, *subject.args), centre, direction, case.order
        )

    subject, actual = prepare(case, compute)
    centre, direction = line(subject)
    moved = {x: centre[x] + _OFFSETS[:, None, None] * y for x, y in direction.items()}
    _compare_along_line(subject, actual, centre | moved)


def _latents_at(subject, x):
    """Returns the model's own latents at a point of the target, but for those integrated out."""
    if subject.raw:
        run = subject.target.trace(x)
        spread = run.values | run.deterministic
    else:
        spread = subject.target.constrain(x)
    return subject.spelt.gather(spread, subject.free)


def target(case):
    """A target's density is the oracle's at the constrained point, with the map's true Jacobian."""

    def compute(subject, key, zero):
        start, end = subject.ends
        direction, centre = end - start, start + 0.25 * (end - start) + zero
        points = centre + _OFFSETS[:, None] * direction
        twice = lambda x: (_latents_at(subject, x),) * 2  # noqa: E731
        jacobians, latents = jax.vmap(jax.jacfwd(twice, has_aux=True))(points)
        parts = subject.target.log_prior(centre) + subject.target.log_likelihood(centre)
        return (
            _derivatives(subject.target.log_density, centre, direction, case.order),
            parts,
            latents,
            jacobians,
        )

    subject, (actual, parts, latents, jacobians) = prepare(case, compute)
    values = subject.values | latents
    _assert_in_support(subject, values, subject.free, "A constrained point")
    blocks = [
        oracle.free_coordinates(subject.model, subject.model.site(name))
        @ x.reshape(7, -1, x.shape[-1])
        for name, x in jacobians.items()
    ]
    jacobian = np.concatenate(blocks, 1)
    assert_close("The number of coordinates", jacobian.shape[2], jacobian.shape[1], 0)
    log_dets = np.linalg.slogdet(jacobian)[1]
    tolerance = _compare_along_line(subject, actual, values, log_dets)
    assert_close("The prior plus the likelihood", parts, actual[0], 2 * tolerance)


def _assert_in_support(subject, values, names, what):
    for site in map(subject.model.site, names):
        is_inside = oracle.is_in_support(
            subject.model, site, values, 5 * ROUNDING[subject.case.bits]
        )
        assert is_inside, f"{what} of {site.name!r} is outside the support: {values[site.name][:3]}"


def prior(case):
    """Draws are finite, lie in the support, and have densities like those of the oracle's draws."""

    def compute(subject, key, zero):
        names = [site.name for site in subject.model.sites]
        draws = pp.predict(subject.function, num_samples=_DRAWS)(key, {}, *subject.args)
        return subject.spelt.gather(draws, names, (_DRAWS,))

    subject, draws = prepare(case, compute)
    model = subject.model._replace(sites=tuple(x._replace(mask=None) for x in subject.model.sites))
    _assert_in_support(subject, subject.values | draws, draws, "A draw")
    ours = oracle.terms(model, subject.values | draws)
    truth = oracle.draw(model, subject.rng, (_DRAWS,), subject.values)
    for name, theirs in oracle.terms(model, subject.rounded(truth)).items():
        # The arctangent bounds the terms, so that their mean is Normal whatever their tails are.
        pair = [np.arctan(x - np.median(theirs, 0)).mean((1, 2)) for x in (ours[name], theirs)]
        error = np.sqrt(sum(map(np.nanvar, pair)) / _DRAWS)
        assert_close(f"The draws of {name!r}", *map(np.nanmean, pair), MAX_Z * error + 0.01)


def redraws(case):
    """What was marginalised is drawn again with its conditional mean and covariance."""

    def compute(subject, key, zero):
        given = subject.spelt.spread(subject.values, subject.free)
        run = pp.trace(pp.substitute(subject.function, given))
        draws = jax.vmap(lambda key: run(key, *subject.args).deterministic)(
            jax.random.split(key, _DRAWS)
        )
        return subject.spelt.gather(draws, subject.integrated, (_DRAWS,))

    subject, draws = prepare(case, compute)
    _assert_in_support(subject, subject.values | draws, draws, "A draw")
    _, mean, covariance = integrals.integrate(subject.model, subject.values, subject.integrated)
    errors = integrals.flatten(draws, integrals.in_order(subject.model, subject.integrated)) - mean
    # A value that is too rare to be drawn still moves a moment, and so does rounding.
    slack = 20 * np.abs(errors).max(0) / _DRAWS + 5 * ROUNDING[case.bits] * np.abs(mean)
    deviation = np.sqrt(np.diag(covariance))
    assert_close(
        "The mean of the draws", errors.mean(0), 0.0, MAX_Z * deviation / _DRAWS**0.5 + slack
    )
    products = errors[:, :, None] * errors[:, None]
    spread = np.maximum(products.std(0), np.outer(deviation, deviation))
    reach = np.outer(slack, np.abs(errors).max(0) + deviation)
    tolerance = (
        MAX_Z * spread / _DRAWS**0.5
        + reach
        + reach.T
        + 0.01 * np.diag(deviation > 0) * _is_class(subject)
    )
    assert_close("Their covariance", products.mean(0), covariance, tolerance)


def _is_class(subject):
    names = integrals.in_order(subject.model, subject.integrated)
    return np.concatenate(
        [[subject.model.site(x).is_discrete] * subject.values[x].size for x in names]
    )


def _given_the_rest(subject, values, site, summed):
    """Returns each term of a site given all the others, with these discrete latents summed out."""
    if not summed:
        return oracle.terms(subject.model, values)[site.name]
    terms = oracle.terms(subject.model, integrals.every_value(subject.model, values, summed))
    own = terms.pop(site.name)
    rest = sum(x.sum((-2, -1)) for x in terms.values())[:, None, None]
    each = own.reshape(len(own), 1, -1)
    others = np.where(np.eye(each.shape[-1], dtype=bool), 0.0, each).sum(-1).reshape(own.shape)
    return special.logsumexp(rest + others + own, 0) - special.logsumexp(rest + others, 0)


def pointwise(case):
    """Each pointwise term is the oracle's, given all the other terms.

    A finite latent with a value for each row is summed out. Any other may keep its value, and so
    may that one if a mask can leave a single row.
    """

    def compute(subject, key, zero):
        values = subject.spelt.spread(subject.values, subject.free)
        terms = pp.log_density(subject.function, pointwise=True)(values, *subject.args)
        return subject.spelt.gather(terms, [x.name for x in subject.model.sites if x.is_observed])

    subject, actual = prepare(case, compute)
    finite = [name for name in subject.free if subject.model.site(name).family in FINITE]
    has_rows = subject.model.rows > 1 and all(x.mask is None for x in subject.model.sites)
    by_row = {name for name in finite if has_rows and subject.model.site(name).axes == "r"}
    subsets = (x for n in range(len(finite) + 1) for x in itertools.combinations(finite, n))
    choices = list(filter(by_row.issubset, subsets))
    for name, terms in actual.items():
        site = subject.model.site(name)
        answers = [_given_the_rest(subject, subject.values, site, x) for x in choices]
        best = np.argmin([np.abs(terms - x).max() for x in answers])
        jitters = [
            _given_the_rest(subject, jittered(subject, subject.values), site, choices[best])
            for _ in range(3)
        ]
        tolerance = 20 * np.abs(jitters - answers[best]).max() + 30 * ROUNDING[case.bits] * (
            10 + np.abs(terms)
        )
        assert_close(f"The terms of {name!r}", terms, answers[best], tolerance)


def run(check, case):
    """Runs a check in the case's precision. Returns the refusal's text if probprim refuses."""
    try:
        with jax.enable_x64(case.bits == 64):
            check(case)
    except pp.ModelError as error:
        return str(error)
    return None
