"""The oracle's sums and integrals over latents: by enumeration, quadrature and dense algebra.

None of them knows a conjugate pair. Each tests numerically what it assumes of the density, and
raises `NoClosedForm` if that is false.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from . import oracle


class NoClosedForm(AssertionError):
    """The density is not of a form that probprim could have integrated exactly."""


class Integral(NamedTuple):
    """The log of an integral, and the latents' conditional moments, as `in_order` has them."""

    log_value: float
    mean: np.ndarray
    covariance: np.ndarray


def flatten(values, names):
    """Returns the entries of these sites side by side along the last axis."""
    return np.concatenate([values[x].reshape(*values[x].shape[:-2], -1) for x in names], -1)


def _unflatten(values, names, points):
    ends = np.cumsum([values[name].size for name in names])
    pieces = zip(names, np.split(points, ends[:-1], -1))
    return values | {x: y.reshape(*points.shape[:-1], *values[x].shape) for x, y in pieces}


def every_value(model, values, names):
    """Returns the values with a leading axis over all joint values of these discrete latents."""
    counts = [oracle.number_of_classes(model, model.site(name)) for name in names]
    ranges = [range(n) for name, n in zip(names, counts) for _ in range(values[name].size)]
    return _unflatten(values, names, np.array(list(itertools.product(*ranges)), float))


def in_order(model, names):
    """Returns the names in the order in which an `Integral` holds their entries."""
    return [name for group in _by_method(model, names) for name in group]


def _by_method(model, names):
    sites = [model.site(name) for name in names]
    discrete = [site.name for site in sites if site.is_discrete]
    bounded = [site.name for site in sites if site.kind in ("positive", "probability")]
    return discrete, bounded, [name for name in names if name not in discrete + bounded]


def integrate(model, values, names):
    """Returns the `Integral` over the named latents. Their `values` must be typical draws."""
    discrete, bounded, normal = _by_method(model, names)
    if not discrete:
        return _continuous(model, values, bounded, normal)
    every = every_value(model, values, discrete)
    means = flatten(every, discrete)
    if bounded or normal:
        each = [_continuous(model, _unflatten(values, discrete, x), bounded, normal) for x in means]
        logs = np.array([one.log_value for one in each])
        means = np.concatenate([means, [one.mean for one in each]], -1)
    else:
        each, logs = [], oracle.log_density(model, every)
    weights = special.softmax(logs)
    mean = weights @ means
    covariance = (means - mean).T * weights @ (means - mean)
    for weight, one in zip(weights, each):
        covariance[-len(one.mean) :, -len(one.mean) :] += weight * one.covariance
    return Integral(special.logsumexp(logs), mean, covariance)


def _continuous(model, values, bounded, normal):
    """Integrates over each bounded entry by itself, and over all the Normal entries together."""
    here = float(oracle.log_density(model, values))
    blocks = [_quadrature(model, values, name) for name in bounded]
    if normal:
        blocks.append(_gaussian(model, values, normal))
    if not blocks:
        return Integral(here, np.zeros(0), np.zeros((0, 0)))
    mean = np.concatenate([block.mean for block in blocks])
    covariance = linalg.block_diag(*(block.covariance for block in blocks))
    if here == -np.inf:
        return Integral(here, mean, covariance)
    # The blocks are independent only if moving them all changes the density by the sum of moves.
    start = flatten(values, bounded + normal)
    sizes = [1] * sum(values[name].size for name in bounded) + [len(blocks[-1].mean)] * bool(normal)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    moves = np.where(owners == np.arange(len(sizes))[:, None], mean, start)
    points = _unflatten(values, bounded + normal, np.vstack([moves, mean]))
    *single, joint = oracle.log_density(model, points) - here
    _require(sum(single), joint, here, f"{bounded + normal} are not independent given the rest")
    return Integral(here + sum(block.log_value - here for block in blocks), mean, covariance)


def _require(actual, expected, size, problem):
    if not abs(actual - expected) <= 1e-5 * (1 + abs(expected) + abs(size)):
        raise NoClosedForm(f"{problem}: {actual} is not {expected}.")


def _quadrature(model, values, name):
    """Uses the trapezoid rule in the log or logit of each entry, on a grid that it narrows."""
    start, here = values[name].ravel(), oracle.log_density(model, values)
    if here == -np.inf:
        return Integral(here, start, np.zeros((len(start), len(start))))
    is_positive = model.site(name).kind == "positive"
    centre = np.log(start) if is_positive else np.zeros(len(start))
    low, high = centre - 30, centre + 30
    for size in (61, 61, 61, 241):
        grid = np.linspace(low, high, size)
        x = np.exp(grid) if is_positive else special.expit(grid)
        points = np.where(np.eye(len(start), dtype=bool), x[..., None], start)
        logs = oracle.log_density(model, _unflatten(values, [name], points)) - here
        logs += grid if is_positive else special.log_expit(grid) + special.log_expit(-grid)
        matters, step = logs > logs.max(0) - 36, grid[1] - grid[0]
        low = np.where(matters, grid, np.inf).min(0) - step
        high = np.where(matters, grid, -np.inf).max(0) + step
    weights = special.softmax(logs, 0)
    mean = (weights * x).sum(0)
    log_value = here + (special.logsumexp(logs, 0) + np.log(step)).sum()
    return Integral(log_value, mean, np.diag((weights * (x - mean) ** 2).sum(0)))


def _gaussian(model, values, names):
    """Reads a quadratic log density's slope and curvature from differences, which are exact."""
    mean = flatten(values, names)
    size = len(mean)

    def at(points):
        return oracle.log_density(model, _unflatten(values, names, points))

    if at(mean) == -np.inf:
        return Integral(-np.inf, mean, np.zeros((size, size)))
    # The first pass has rough steps. The second starts at the peak, with steps of one deviation.
    steps = np.diag(np.abs(mean) + np.abs(mean).mean())
    for _ in range(2):
        here, ahead, behind = at(mean), at(mean + steps), at(mean - steps)
        precision = ahead[:, None] + ahead - here - at(mean + steps[:, None] + steps)
        try:
            root = np.linalg.inv(np.linalg.cholesky(precision)) @ steps
        except np.linalg.LinAlgError:
            raise NoClosedForm(f"the density of {names} is not Gaussian.") from None
        mean, steps = mean + np.linalg.solve(precision, (ahead - behind) / 2) @ steps, root
    peak, probe = float(at(mean)), np.cos(np.arange(size))
    _require(at(mean + probe @ root) - peak, -probe @ probe / 2, peak, f"{names} are not Gaussian")
    log_volume = size / 2 * np.log(2 * np.pi) + np.linalg.slogdet(root)[1]
    return Integral(peak + log_volume, mean, root.T @ root)
