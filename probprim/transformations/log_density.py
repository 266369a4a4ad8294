"""`log_density`: score given values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..analysis.missing import stage_whole
from ..core.site import Key, Site
from ..core.staging import Model, Program, compiled, require_model
from ..core.trace import sum_tallies, tally
from ..core.walker import run_program
from ..jaxpr.layout import PyTree


def log_density(model: Model) -> Callable[..., jax.Array]:
    """The joint log density, as a function `(values, *args)`.

    `values` holds every latent by name. Deterministic values among them are ignored. A site in a
    branch that is not taken adds nothing.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> float(jax.grad(pp.log_density(model))({"m": 0.0}, 3.0)["m"])
    3.0
    """
    require_model(model)

    def scored(values: Mapping[str, PyTree], /, *args: Any, **kwargs: Any) -> jax.Array:
        program = stage_whole(model, args, kwargs)
        program.sites.require_fixed_size()
        return _log_density(program, program.sites.latent_values(values, "log_density"))

    return scored


@compiled
def _log_density(program: Program, latents: dict[str, PyTree]) -> jax.Array:
    def score(site: Site, key: Key, value: PyTree) -> tuple[PyTree, PyTree]:
        value = site.obs if value is None else value
        return value, tally(site.log_prob(value))

    _, tallies = run_program(program, score, None, latents, summed=True)
    return sum_tallies(tallies.values())
