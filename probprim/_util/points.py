"""How the tools that compare models ask `log_density` for the terms of the observations."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Points:
    """A value for the `pointwise` of `log_density`. A point is one independent draw of a site.

    Attributes:
        groups: By site, the number of each point's group. Such a site gets a term for each group.
        held_out: By site, flags for the points that the fit did not see. No term is conditioned
            on those points.
        is_for_loo: Whether to warn of latents whose draws may bias leave-one-out estimates.
    """

    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_for_loo: bool = False
