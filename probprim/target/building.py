"""Builds the density of a staged model: applies its rewrites, and lays out its coordinates."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._util import compat, nans
from .._util.cache import cached
from ..analysis.derivatives import needs_forward_mode
from ..analysis.missing import known_gaps, may_mask_nan
from ..analysis.point_masses import require_one_measure
from ..core.sealing import sealed
from ..core.site import Key, Site
from ..core.staging import Code, Program, restage
from ..core.walker import run_program
from ..jaxpr.layout import PyTree
from ..optimize.like_rows import find_like_rows
from ..rewrites.angles import candidates, in_plane
from ..rewrites.bounds import with_bounds
from ..rewrites.marginal import without
from ..rewrites.ranges import discrete_names, finite_ranges
from .model import ModelDensity, Shapes, per_coordinate
from .redraw import coordinates_of

DiscreteOption = Literal["refuse", "sum", "keep"]
# While NaN is being watched for, a new density is tried at this many random points. It is a round
# choice: fewer would miss more NaN, and each point costs one run of the model.
_NUM_WATCHED = 8


def density_of(
    whole: Program, discrete: DiscreteOption, angles: Sequence[str] | None, bounds: bool = True
) -> ModelDensity:
    """Returns the density of a program, after the rewrites that `pp.unconstrain` describes.

    `angles` names the latents that get coordinates in the plane. With None, they are found here.
    """
    whole.sites.require_fixed_size()
    whole = sealed(whole)
    require_one_measure(whole.code)
    if angles is None:
        circular, uniform = candidates(whole.code)
        if uniform and all(map(compat.is_readable, whole.data)):
            on_intervals = density_of(whole, discrete, (), bounds)
            circular = circular + [name for name in uniform if _is_periodic(on_intervals, name)]
        angles = circular
    whole = in_plane(whole, angles)
    whole = with_bounds(whole) if bounds else whole
    ranges = {} if discrete == "refuse" else finite_ranges(whole)
    is_summed = discrete == "sum" and bool(ranges)
    program = restage(lambda: without(whole, list(ranges))) if is_summed else whole
    names = discrete_names(program) if discrete == "keep" else []
    kept_discrete = tuple((name, ranges.get(name)) for name in names)
    shapes = _coordinate_shapes(program.code, program.data_types, kept_discrete)
    kept = {
        name: np.flatnonzero(per_coordinate(flags, dict(shapes)[name][0])).astype(np.int32)
        for name, flags in known_gaps(program).items()
    }
    padding = int(len(shapes) == len(kept_discrete) and bool(program.sites.names("hidden")))
    unsummed = whole if is_summed else None
    needs = may_mask_nan(whole), needs_forward_mode(whole.code, whole.data_types)
    like_rows = find_like_rows(program.data)
    density = ModelDensity(
        program, unsummed, shapes, kept, kept_discrete, padding, *needs, like_rows
    )
    if nans.is_watching() and compat.is_eager() and not kept_discrete:
        # An algorithm's compiled code is not watched, so the model is tried at some points now.
        for x in np.random.default_rng(0).uniform(-2, 2, (_NUM_WATCHED, density.size)):
            density.trace(jnp.asarray(x, float))
    return density


def _is_periodic(density: ModelDensity, name: str) -> bool:
    """Returns whether each term of the density is the same at both ends of a latent's interval.

    The test is made at one arbitrary point of the other coordinates.
    """

    def heights(coordinate: float) -> np.ndarray:
        x = 0.37 * np.cos(np.arange(density.size, dtype=jnp.result_type(float)))
        x[density.slices[name]] = coordinate
        with jax.core.eval_context():
            log_probs = density.trace(jnp.asarray(x)).log_probs
        return np.concatenate([np.ravel(terms) for terms in log_probs.values()])

    # Coordinates of -15 and 15 lie within a millionth of the interval's ends. The ends must agree
    # to a thousandth of the change from an end to two arbitrary points inside.
    low, high, *inside = map(heights, (-15.0, 15.0, -1.0, 0.3))
    with np.errstate(invalid="ignore"):
        return bool(np.abs(high - low).max() < 1e-3 * np.abs(np.array(inside) - low).max())


@cached
def _coordinate_shapes(code: Code, data_types: tuple, discrete: tuple) -> Shapes:
    """Returns the shapes of each latent's arrays of coordinates, in program order."""

    def measure(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        if code.sites[site.name].role != "latent":
            return site.obs, None
        coordinates = coordinates_of(site, dict(discrete))
        zeros = coordinates.zeros()
        return coordinates.constrain(zeros)[0], zeros

    program = Program(list(data_types), code)
    types = jax.eval_shape(lambda program: run_program(program, measure)[1], program)
    return tuple((name, tuple(x.shape for x in types[name])) for name in code.sites.names("latent"))
