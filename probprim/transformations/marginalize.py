"""`marginalize`: sum or integrate latents out."""

from collections.abc import Sequence
from typing import Any

from .._util.errors import usage_error
from ..analysis.missing import stage_whole
from ..core.staging import Model, require_model
from ..data import notes
from ..jaxpr.layout import PyTree
from ..rewrites.laplace import random_effects
from ..rewrites.marginal import without
from ..rewrites.ranges import finite_ranges


def marginalize(
    model: Model, names: str | Sequence[str] | None = None, *, method: str = "exact"
) -> Model:
    """Returns the model with the named latents summed or integrated out.

    By default they are the finite discrete latents. A continuous one must be conjugate: Normal with
    Normal children whose means are affine in it, Beta with Binomial children, or Gamma with Poisson
    children (Lai et al. 2023). The sites that depend on these latents become one factor. The
    latents stay as deterministic values, drawn jointly from their exact conditional, so traces,
    predictions and posteriors still hold them.

    Args:
        method: With "laplace", Normal latents may have any smooth likelihood. The integral and the
            draws are then approximate, by the Gaussian at their conditional mode. The default
            latents then include the random effects: Normal ones whose spread other latents set.

    >>> def model(y):
    ...     z = pp.sample("z", dist.Bernoulli(0.5), sample_shape=len(y))
    ...     pp.sample("y", dist.Normal(10.0 * z), obs=y)
    >>> run = pp.trace(pp.marginalize(model))(jax.random.key(0), [0.0, 10.0])
    >>> run.deterministic["z"].tolist(), round(float(run.log_density), 3)
    ([0, 1], -3.224)
    """
    require_model(model)
    if method not in ("exact", "laplace"):
        raise usage_error(f"there is no method {method!r:.80}.", 'Give "exact" or "laplace".')
    is_laplace = method == "laplace"
    chosen = None if names is None else [names] if isinstance(names, str) else list(names)

    def marginalized(*args: Any, **kwargs: Any) -> PyTree:
        program, kept = stage_whole(model, args, kwargs), notes.current().kept
        if kept == notes.EVERY_NAME:
            return without(program, [])
        notes.tag("marginal")
        wanted = chosen
        if chosen is None:
            wanted = [*finite_ranges(program), *(random_effects(program) if is_laplace else ())]
        if is_laplace and not wanted and chosen is None:
            raise usage_error(
                "the model has no Normal latent whose spread another latent sets.",
                "Name the latents that Laplace's approximation is to integrate out.",
            )
        return without(program, [name for name in wanted or () if name not in kept], is_laplace)

    return marginalized
