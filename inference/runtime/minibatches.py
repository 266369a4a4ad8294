"""Minibatches, as `vi` and the stochastic-gradient samplers draw them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

import probprim as pp
from probprim._util.errors import usage_error

from . import arguments, noise
from .point import Point

# For each plate, its name, its number of rows and the size of a batch.
Batches = tuple[tuple[str, int, int], ...]


def sizes(batch_size: Any) -> tuple[tuple[str, int], ...]:
    """Returns the user's `batch_size` as checked pairs of a plate's name and a number of rows."""
    if not isinstance(batch_size, Mapping):
        raise usage_error(f"batch_size is {batch_size!r:.80}.", _REMEDY)
    return tuple((x, arguments.count(f"batch_size[{x!r}]", n)) for x, n in batch_size.items())


def of_plates(wanted: tuple[tuple[str, int], ...], plates: dict[str, int]) -> Batches:
    """Returns the batches that are `wanted`, but for any that would hold its whole plate."""
    if not dict(wanted).keys() <= plates.keys():
        problem = f"batch_size is {dict(wanted)}, and the model's plates are {list(plates)}."
        raise usage_error(problem, _REMEDY)
    return tuple((name, plates[name], n) for name, n in wanted if n < plates[name])


def rows(batches: Batches, seed: jax.Array) -> dict[str, jax.Array]:
    """Returns the rows of one batch, by plate.

    They are drawn with replacement, which takes no time for the rows that are not drawn.
    """
    return {
        name: noise.below(noise.derive(seed, 2 + i), count, size)
        for i, (name, size, count) in enumerate(batches)
    }


def density(batch: Callable, whole: pp.Target, anchor: Point | None) -> Callable:
    """Returns a function that estimates `whole.log_density` without bias, from one batch.

    `batch` is a `pp.minibatch` of no arguments. What a batch gets wrong at the `anchor` it gets
    wrong nearby too, so its errors in the value and the gradient there are taken out.
    """
    target = pp.unconstrain(batch, discrete="sum", angles=whole.angles)()
    if local := [name for name in whole.slices if whole.slices[name] != target.slices[name]]:
        raise pp.ModelError(
            f"site {local[0]!r} is a latent inside a minibatched plate, so a step would have "
            "parameters for every row.",
            whole.sources[local[0]],
            "Use vi with a custom_guide that computes each row's parameters from its data.",
        )
    if unbounded := set(whole.bounded) - set(target.bounded):
        name = min(unbounded)
        raise pp.ModelError(
            f"site {name!r} is bounded by the observations, and a batch has only some of them.",
            whole.sources[name],
            "Fit all the rows, or end the site's prior at the most extreme observation.",
        )
    if anchor is None:
        return target.log_density
    at, height, slope = anchor
    value, gradient = jax.value_and_grad(target.log_density)(at)
    return lambda x: target.log_density(x) - value + height - (gradient - slope) @ (x - at)


_REMEDY = "Give {name: rows in a batch}, for plates made with pp.plate."
