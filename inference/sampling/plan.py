"""`Plan`: all that is fixed about a run, and how its chains are laid out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from probprim import Target
from probprim._util.errors import usage_error

from ..adaptation.ensemble import CrowdStep
from ..kernels.gibbs import GibbsStep
from ..kernels.kernel import Kernel
from ..kernels.langevin import LangevinStep
from ..runtime import driver

_SMALLEST_CROWD = 64
CHAINS = "chains"


class Plan(NamedTuple):
    """A run keeps `num_samples` draws, one in every `thin`, of the sites in `keep`."""

    kernel: Kernel
    num_chains: int
    num_samples: int
    thin: int
    keep: tuple[str, ...] | None
    sufficient_statistics: bool
    # Chains are either vectorised together, or apart, each with a core to itself.
    together: bool = False
    mesh: Mesh | None = None
    has_sharded_data: bool = False
    # Chain i starts where chain i % num_superchains does. Zero if all start apart.
    num_superchains: int = 0

    @property
    def tunes_itself(self) -> bool:
        """Scouts and a fitted metric would cost a minibatch kernel passes over all the rows."""
        return isinstance(self.kernel.step, LangevinStep)

    @property
    def is_crowd(self) -> bool:
        """Whether the chains fit one metric between them."""
        is_many = self.together and self.num_chains >= _SMALLEST_CROWD
        is_many &= not isinstance(self.kernel.step, GibbsStep | LangevinStep)
        return is_many or isinstance(self.kernel.step, CrowdStep)


def laid_out(plan: Plan, target: Target, devices: Sequence[Any] | None, is_given: bool) -> Plan:
    """A CPU is fastest with chains apart, and all else with chains together."""
    of_data = devices_of_data(target)
    if devices is not None and of_data is not None:
        raise usage_error(
            "devices= was given, but the data are sharded already.",
            "Divide either the chains or the rows between devices: leave devices= out.",
        )
    found = of_data if devices is None else devices
    mesh = None if found is None else Mesh(np.array(found), (CHAINS,))
    together = mesh is not None or not driver.is_cpu() or isinstance(plan.kernel.step, CrowdStep)
    plan = plan._replace(together=together, mesh=mesh, has_sharded_data=of_data is not None)
    if plan.is_crowd and plan.num_chains >= 32 and not is_given:
        plan = plan._replace(num_superchains=8 if plan.num_chains < 128 else 16)
    return plan


def devices_of_data(target: Target) -> list | None:
    for leaf in jax.tree.leaves(target):
        is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if is_placed and len(leaf.sharding.device_set) > 1:
            return list(leaf.sharding.mesh.devices.flat)  # type: ignore[attr-defined]
    return None
