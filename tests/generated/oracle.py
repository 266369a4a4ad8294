"""A model's densities, draws and supports, in NumPy and SciPy, with nothing of JAX or probprim.

Every array here ends in two dimensions, for the rows and the columns, which have length 1 where the
site lacks that axis. Any dimensions before them hold several points at once.
"""

import numpy as np
from scipy import special, stats

from .language import (
    CORRELATION,
    DEGREES_OF_FREEDOM,
    MULTINOMIAL_TRIALS,
    Const,
    Previous,
    Read,
)


def grid_shape(model, axes):
    return (model.rows if "r" in axes else 1, model.columns if "c" in axes else 1)


def _total(x):
    return x.sum(-1, keepdims=True)


def _take(source, index):
    columns = range(source.shape[-1])
    return sum(np.where(index == j, source[..., j : j + 1], 0.0) for j in columns)


_FUNCTIONS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "softmax": lambda x: special.softmax(x, -1),
    "dot": lambda a, b: _total(a * b),
    "take": _take,
}


def evaluate(model, expression, values):
    if isinstance(expression, Const):
        return np.reshape(np.array(expression.value, float), grid_shape(model, expression.axes))
    if isinstance(expression, Read):
        return values[expression.name]
    if isinstance(expression, Previous):
        shifted = np.roll(values[expression.name], 1, -2)
        shifted[..., 0, :] = expression.start
        return shifted
    operands = [evaluate(model, operand, values) for operand in expression.operands]
    return _FUNCTIONS[expression.function](*operands)


# For each family that SciPy has: its distribution there, and the arguments that it takes.
_SCIPY = {
    "Normal": lambda loc, scale: (stats.norm, loc, scale),
    "StudentT": lambda loc, scale: (stats.t, DEGREES_OF_FREEDOM, loc, scale),
    "Logistic": lambda loc, scale: (stats.logistic, loc, scale),
    "Gumbel": lambda loc, scale: (stats.gumbel_r, loc, scale),
    "LogNormal": lambda loc, scale: (stats.lognorm, scale, 0.0, np.exp(loc)),
    "HalfNormal": lambda scale: (stats.halfnorm, 0.0, scale),
    "Gamma": lambda shape, rate: (stats.gamma, shape, 0.0, 1 / rate),
    "Exponential": lambda rate: (stats.expon, 0.0, 1 / rate),
    "Beta": lambda a, b: (stats.beta, a, b),
    "Poisson": lambda mean: (stats.poisson, mean),
    "NegativeBinomial": lambda mean, shape: (stats.nbinom, shape, shape / (shape + mean)),
    "Binomial": lambda p, trials: (stats.binom, trials.astype(int), p),
    "Bernoulli": lambda p: (stats.bernoulli, p),
    "BernoulliLogits": lambda logit: (stats.bernoulli, special.expit(logit)),
}


def _correlation_factor(size):
    return np.linalg.cholesky(CORRELATION + (1 - CORRELATION) * np.eye(size))


def _log_mixture(x, weights, locs, scale):
    return special.logsumexp(np.log(weights) + stats.norm.logpdf(x, locs, scale), -1, keepdims=True)


def _log_dirichlet(x, shapes):
    each = special.xlogy(shapes - 1, x) - special.gammaln(shapes)
    return _total(each) + special.gammaln(_total(shapes))


def _log_multinomial(x, p):
    each = special.xlogy(x, p) - special.gammaln(x + 1)
    return _total(each) + special.gammaln(MULTINOMIAL_TRIALS + 1)


def _log_ordered(x, locs):
    log_gaps = np.log(np.diff(x))
    free = np.concatenate([x[..., :1], log_gaps], -1)
    return _total(stats.norm.logpdf(free, locs, 0.5)) - _total(log_gaps)


def _log_multivariate(x, locs, scale):
    factor = _correlation_factor(x.shape[-1])
    white = (x - locs) @ np.linalg.inv(factor).T
    return _total(stats.norm.logpdf(white, 0.0, scale)) - np.log(np.diag(factor)).sum()


_LOG_DENSITIES = {
    "NormalMixture": _log_mixture,
    "Categorical": lambda x, p: np.log(_take(p, x)),
    "Dirichlet": _log_dirichlet,
    "Multinomial": _log_multinomial,
    "ZeroSumNormal": lambda x, s: _total(stats.norm.logpdf(x, 0, s)) - stats.norm.logpdf(0, 0, s),
    "OrderedNormal": _log_ordered,
    "MultivariateNormal": _log_multivariate,
    "GaussianRandomWalk": lambda x, s: _total(stats.norm.logpdf(np.diff(x, prepend=0.0), 0, s)),
}


def _draw_class(rng, shape, p):
    return _total(rng.random(shape) > np.cumsum(p, -1)[..., :-1]).astype(float)


def _draw_dirichlet(rng, shape, shapes):
    gammas = rng.gamma(shapes, size=shape)
    return gammas / _total(gammas)


def _draw_zero_sum(rng, shape, scale):
    x = rng.normal(0.0, scale, shape)
    return x - x.mean(-1, keepdims=True)


def _draw_ordered(rng, shape, locs):
    free = rng.normal(locs, 0.5, shape)
    return np.cumsum(np.concatenate([free[..., :1], np.exp(free[..., 1:])], -1), -1)


_DRAWS = {
    "NormalMixture": lambda rng, shape, weights, locs, scale: rng.normal(
        _take(locs, _draw_class(rng, shape, weights)), scale, shape
    ),
    "Categorical": _draw_class,
    "Dirichlet": _draw_dirichlet,
    "Multinomial": lambda rng, shape, p: rng.multinomial(MULTINOMIAL_TRIALS, p, shape[:-1]),
    "ZeroSumNormal": _draw_zero_sum,
    "OrderedNormal": _draw_ordered,
    "MultivariateNormal": lambda rng, shape, locs, scale: (
        locs + rng.normal(0.0, scale, shape) @ _correlation_factor(shape[-1]).T
    ),
    "GaussianRandomWalk": lambda rng, shape, scale: np.cumsum(rng.normal(0.0, scale, shape), -1),
}


def _affine(model, site, values):
    if site.affine is None:
        return np.zeros((1, 1)), np.ones((1, 1))
    return [evaluate(model, expression, values) for expression in site.affine]


def _site_terms(model, site, values):
    parameters = [evaluate(model, expression, values) for expression in site.parameters]
    shift, factor = _affine(model, site, values)
    x = (values[site.name] - shift) / factor
    if site.family in _SCIPY:
        family, *arguments = _SCIPY[site.family](*parameters)
        terms = (family.logpmf if site.is_discrete else family.logpdf)(x, *arguments)
    else:
        terms = _LOG_DENSITIES[site.family](x, *parameters)
    dimensions = model.columns - (site.kind in ("simplex[]", "zero sum[]")) if site.is_vector else 1
    terms = terms - dimensions * np.log(np.abs(factor))
    return terms if site.mask is None else np.where(evaluate(model, site.mask, {}), terms, 0.0)


def has_quantiles(site):
    return site.family in _SCIPY


def step_of(model, site, values):
    """Returns the chance that the site is below its value, and that it is not above it."""
    parameters = [evaluate(model, expression, values) for expression in site.parameters]
    shift, factor = _affine(model, site, values)
    family, *arguments = _SCIPY[site.family](*parameters)
    x = (values[site.name] - shift) / factor
    ends = np.array([family.cdf(x - site.is_discrete, *arguments), family.cdf(x, *arguments)])
    return np.where(factor > 0, ends, 1 - ends[::-1])


def terms(model, values):
    """Returns the log density of each independent draw, by site."""
    with np.errstate(all="ignore"):
        return {site.name: _site_terms(model, site, values) for site in model.sites}


def log_density(model, values):
    return sum((x.sum((-2, -1)) for x in terms(model, values).values()), np.zeros(()))


def _draw_site(model, site, values, rng, shape):
    parameters = [evaluate(model, expression, values) for expression in site.parameters]
    if site.family in _SCIPY:
        family, *arguments = _SCIPY[site.family](*parameters)
        x = family.rvs(*arguments, size=shape, random_state=rng)
    else:
        x = _DRAWS[site.family](rng, shape, *parameters)
    shift, factor = _affine(model, site, values)
    return shift + factor * np.reshape(x, shape)


def draw(model, rng, leading=(), given=None):
    """Returns a draw of every site from the prior. `given` has the sites that were taken out."""
    values = dict(given or {})
    for site in model.sites:
        shape = (*leading, *grid_shape(model, site.axes))
        if not site.is_chain:
            values[site.name] = _draw_site(model, site, values, rng, shape)
            continue
        start = next(leaf.start for leaf in site.leaves if isinstance(leaf, Previous))
        chain = values[site.name] = np.full(shape, float(start))
        for row in range(model.rows):
            chain[..., row, :] = _draw_site(model, site, values, rng, shape)[..., row, :]
    return values


def number_of_classes(model, site):
    """Returns how many values an entry of a finite discrete site can take."""
    if site.family == "Binomial":
        return int(np.max(site.parameters[1].value)) + 1
    return model.columns if site.family == "Categorical" else 2


def is_in_support(model, site, values, rounding):
    """Whether all of a site's value lies in its support, up to a relative error of `rounding`."""
    value = values[site.name]
    shift, factor = _affine(model, site, values)
    x = (value - shift) / factor
    slack = rounding * (np.abs(value) + np.abs(shift)) / np.abs(factor)
    tests = [np.isfinite(x)]
    if site.kind in ("positive", "probability", "simplex[]") or site.is_discrete:
        tests.append(x >= -slack)
    if site.is_discrete:
        tests.append(x == np.round(x))
    if site.kind == "class":
        tests.append(x < number_of_classes(model, site))
    if site.kind == "probability":
        tests.append(x <= 1 + slack)
    if site.kind == "ordered[]":
        tests.append(np.diff(x) >= -_total(slack))
    totals = {"simplex[]": 1, "zero sum[]": 0, "count[]": MULTINOMIAL_TRIALS}
    if site.kind in totals:
        tests.append(np.abs(_total(x) - totals[site.kind]) <= _total(slack))
    return all(np.all(test) for test in tests)


def free_coordinates(model, site):
    """Returns the matrix that takes a site's flat value to the coordinates of its density."""
    rows, columns = grid_shape(model, site.axes)
    within_a_row = np.eye(columns)
    if site.kind == "simplex[]":
        within_a_row = within_a_row[:-1]
    if site.kind == "zero sum[]":
        within_a_row = np.linalg.svd(np.ones((1, columns)))[2][1:]
    return np.kron(np.eye(rows), within_a_row)
