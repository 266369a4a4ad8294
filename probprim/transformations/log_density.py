"""`log_density`: score given values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from .._util.shards import on_each_shard
from ..analysis.derivatives import needs_forward_mode
from ..analysis.missing import may_mask_nan
from ..core.site import Key, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.trace import sum_tallies, tally
from ..core.walker import run_program
from ..jaxpr.forward_mode import by_forward_mode
from ..jaxpr.layout import PyTree
from ..jaxpr.unused_nan import ignoring_unused_nan
from ..rewrites.pointwise import pointwise as by_point
from .given_values import stage_matched


def log_density(model: Model, *, pointwise: bool = False) -> Callable[..., Any]:
    """Returns the joint log density, as a function `(values, *args)`.

    `values` holds every latent by name. Deterministic values among them are ignored. A site in a
    branch that is not taken adds nothing.

    Args:
        pointwise: Return each site's terms by name, one for each independent draw. An observation's
            term is its density given the others that share its finite discrete latents, with those
            summed out. A latent that all the observations read keeps its value.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> float(jax.grad(pp.log_density(model))({"m": 0.0}, 3.0)["m"])
    3.0
    """
    require_model(model)

    @on_each_shard
    def scored(values: Mapping[str, PyTree], /, *args: Any, **kwargs: Any) -> Any:
        program, values = stage_matched(model, args, kwargs, values)
        program.sites.require_fixed_size()
        latents = program.sites.latent_values(values, "log_density")
        if pointwise:
            return by_point(program, latents, pointwise)
        if needs_forward_mode(program.code, program.data_types):
            return _forwards(program, latents)
        return (_despite_nan if may_mask_nan(program) else _log_density)(program, latents)

    return scored


@compiled
def _log_density(program: Program, latents: dict[str, PyTree]) -> jax.Array:
    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        value = site.obs if value is None else value
        return value, tally(site.log_prob(value))

    _, tallies = run_program(program, score, None, latents, summed=True)
    return sum_tallies(tallies.values())


@compiled
def _forwards(program: Program, latents: dict[str, PyTree]) -> jax.Array:
    """Returns the log density, whose derivatives are taken in forward mode."""
    return by_forward_mode(_log_density, program, latents)


@compiled
def _despite_nan(program: Program, latents: dict[str, PyTree]) -> jax.Array:
    """Returns the log density, with a gradient that ignores NaN in unused values."""
    return ignoring_unused_nan(_log_density, program, latents)
