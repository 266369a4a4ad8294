"""`freeze`: a model together with its data, as they are now."""

from collections.abc import Callable
from typing import Any

from ..analysis.missing import stage_whole
from ..analysis.row_data import with_row_digests
from ..core.sealing import sealed
from ..core.staging import Model, require_model
from ..core.walker import Frozen
from ..data import notes


def freeze(model: Model) -> Callable[..., Frozen]:
    """Returns a function from the model's arguments to the same model with no arguments.

    That model is a pytree whose leaves are all the data that it touched, so it can cross `jit`,
    and a global that is rebound later does not change it. Its `.labels` are those that
    the data give to its sites' axes.

    >>> frozen = pp.freeze(lambda y: pp.sample("y", dist.Normal(), obs=y))([0.0, 0.0])
    >>> round(float(pp.log_density(frozen)({})), 3)
    -1.838
    """
    require_model(model)

    def frozen(*args: Any, **kwargs: Any) -> Frozen:
        with notes.taking(frames={}) as noted:
            program = sealed(stage_whole(model, args, kwargs))
        facts = with_row_digests(program.facts) | notes.Facts(frames=tuple(noted.frames.values()))
        if "marginal" not in program.facts.tags:
            return Frozen(program, facts)
        if isinstance(model, Frozen):
            return model
        # A marginal model also keeps its program as written, with no latent taken away.
        with notes.taking(kept=notes.EVERY_NAME):
            return Frozen(program, facts, sealed(stage_whole(model, args, kwargs)))

    return frozen
