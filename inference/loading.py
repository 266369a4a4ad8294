"""`load`: from a file to what `.save` wrote there."""

import os
from typing import Any

from .results import particles
from .results.fit import Fit
from .results.particles import Particles
from .results.posterior import Posterior
from .runtime import arguments
from .sampling import loading as posteriors
from .storage import archive
from .variational import loading as fits

_KINDS: dict[str, Any] = {"posterior": posteriors, "fit": fits, "particles": particles}


def load(path: str | os.PathLike, like: Any = None) -> Posterior | Fit | Particles:
    """The result that `.save` or a checkpoint wrote. Nothing in the file is run.

    Draws, parameters, diagnostics and `resume` need only the file. Without `like`, a pytree class
    of your own comes back as a dict of its fields, a `Fit` cannot draw, and `to_arviz` has no data.

    Args:
        like: The model with its data, as in `functools.partial(model, y)`, which must be those of
            the run; a pair of that and a `custom_guide`; or a result of the same kind. For classes
            alone, a dict of example values by site, or under "params" and "model_params".

    >>> import tempfile
    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     inference.mcmc(model)(jax.random.key(0)).save(f"{folder}/run.npz")
    ...     inference.load(f"{folder}/run.npz")
    Posterior(4 x 1000 draws of x)
    """
    with archive.reading(arguments.path("path", path)) as (kind, fields):
        result = _KINDS[kind].from_fields(fields)
    return result if like is None else _KINDS[kind].attached(result, like)
