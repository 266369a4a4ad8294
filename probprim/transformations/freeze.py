"""`freeze`: a model together with its data, as they are now."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..analysis.missing import stage_whole
from ..core.staging import Model, Program, require_model
from ..core.walker import Frozen


def freeze(model: Model) -> Callable[..., Model]:
    """A function of the model's arguments that returns the same model with no arguments.

    That model is a pytree whose leaves are all the data that it touched, so it can cross `jit`,
    and a global that is rebound later does not change it.

    >>> frozen = pp.freeze(lambda y: pp.sample("y", dist.Normal(), obs=y))([0.0, 0.0])
    >>> round(float(pp.log_density(frozen)({})), 3)
    -1.838
    """
    require_model(model)

    def frozen(*args: Any, **kwargs: Any) -> Model:
        program = stage_whole(model, args, kwargs)
        # NumPy's arrays can be written to later.
        data = [x if isinstance(x, jax.Array) or not x.shape else np.array(x) for x in program.data]
        return Frozen(Program(data, program.code))

    return frozen
