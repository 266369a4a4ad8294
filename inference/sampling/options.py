"""`RunOptions`: all that is fixed about a run, and how its chains are laid out."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from probprim import Target
from probprim._util.errors import nearest, usage_error

from ..adaptation.duration import DurationAdaptation
from ..adaptation.ensemble import EnsembleAdaptation
from ..adaptation.quick import NUM_SUPERCHAINS, quickened
from ..adaptation.windows import Adaptation
from ..initialization.coordinates import proposed
from ..kernels.kernel import BUILT_IN, Kernel, recipe_of
from ..kernels.nuts import NutsStep
from ..runtime import executors, machine
from ..runtime.executors import Executor
from ..runtime.precompute import precomputed

# This many vectorised chains learn one metric together, whatever their kernel. It is a round
# choice. Fewer supply too few draws for a shared fit, and with a higher one more chains each pay
# for a fit of their own.
_SMALLEST_ENSEMBLE = 64
# A quick warm-up needs this many chains, and at most this many transitions to come. Both are
# judgements. With fewer chains, the tests that end it would miss too much. With more transitions,
# the finer tuning of the usual warm-up repays its cost.
_FEWEST_QUICK, _LONGEST_QUICK = 256, 200
# What NumPyro, PyMC and Stan call the options of a kernel.
_SYNONYMS = dict.fromkeys(
    ("target_accept_prob", "target_accept", "adapt_delta"), "target_acceptance"
)
_SYNONYMS |= {"max_treedepth": "max_tree_depth"}


class RunOptions(NamedTuple):
    """A run keeps `num_samples` draws, one in every `thin`, of the sites in `keep`."""

    kernel: Kernel
    num_chains: int
    num_samples: int
    thin: int
    keep: tuple[str, ...] | None
    sufficient_statistics: bool
    # Chains that are not vectorised each have a core to themselves.
    vectorised: bool = False
    mesh: Mesh | None = None
    has_sharded_data: bool = False
    # Chain i starts where chain i % num_superchains does. Zero if each has its own start.
    num_superchains: int = 0
    reparameterize: bool | str = True
    # Whether the warm-up ends as soon as the ensemble shows that it is done.
    is_quick: bool = False

    @property
    def adaptation(self) -> Adaptation:
        """Returns the kernel's own adaptation or the default one, made quick if the run is."""
        is_many = self.vectorised and self.num_chains >= _SMALLEST_ENSEMBLE
        usual = self.kernel.adaptation or (EnsembleAdaptation() if is_many else Adaptation())
        return quickened(usual) if self.is_quick else usual

    @property
    def may_be_quick(self) -> bool:
        """Returns whether the run has many short chains, and a kernel fit for a quick warm-up."""
        own, is_nuts = self.kernel.adaptation, isinstance(self.kernel.step, NutsStep)
        is_ours = type(own) is DurationAdaptation or (is_nuts and own is None)
        is_short = self.num_samples * self.thin <= _LONGEST_QUICK
        has_many = self.num_chains >= _FEWEST_QUICK and self.num_superchains == NUM_SUPERCHAINS
        is_tuned = self.kernel.target_acceptance is not None
        # Only the host can start again if the ensemble gives up.
        return is_ours and is_short and has_many and is_tuned and self.executor().is_host

    def moved(self, plain: Target) -> Target:
        """Returns the target in its first form, if the user and the kernel allow a transport."""
        return proposed(plain, self.kernel.any_coordinates and self.reparameterize, True)

    def executor(self) -> Executor:
        return executors.current(vectorised=self.vectorised, mesh=self.mesh)

    def precomputed(self, target: Target, anchors: Any) -> tuple[Target, Callable[[], Target]]:
        """Returns an example of the precomputed target, and a function that waits for it."""
        # Sufficient statistics would bring all the rows to one device.
        is_allowed = self.sufficient_statistics and not self.has_sharded_data
        return precomputed(target, is_allowed, vectorised=self.vectorised, anchors=anchors)

    def ready_at(self, target: Target, anchors: Any) -> Target:
        """Returns the target precomputed at these anchors, and waits for that work."""
        return self.precomputed(target, anchors)[1]()

    def laid_out(self, target: Target, has_given_start: bool) -> "RunOptions":
        """Returns the options with the chains' layout chosen: their devices and their superchains.

        A CPU is fastest with a chain on each core, and all else with vectorised chains.
        """
        of_data = machine.mesh_of_data(target)
        if self.mesh and of_data:
            raise usage_error(
                "devices= was given, but the data are sharded already.",
                "Divide either the chains or the rows between devices: leave devices= out.",
            )
        mesh = self.mesh or of_data
        vectorised = bool(mesh) or not machine.is_cpu() or self.adaptation.is_ensemble
        laid = self._replace(vectorised=vectorised, mesh=mesh, has_sharded_data=bool(of_data))
        if laid.adaptation.is_ensemble and self.num_chains >= 32 and not has_given_start:
            return laid._replace(num_superchains=8 if self.num_chains < 128 else NUM_SUPERCHAINS)
        return laid


def refuse_keywords(unknown: Mapping[str, Any], function: Callable, kernel: Any) -> None:
    """Refuses keywords that `function` lacks. For those of a kernel, the error shows the call."""
    if not unknown:
        return
    first, options = next(iter(unknown)), {_SYNONYMS.get(x, x): y for x, y in unknown.items()}
    recipe = recipe_of(kernel) if isinstance(kernel, Kernel) else None
    problem = f"{function.__name__} has no option {first!r}."
    for name in (recipe["name"] if recipe else "nuts", "nuts", *BUILT_IN):
        accepted = inspect.signature(BUILT_IN[name]).parameters
        if next(iter(options)) in accepted:
            given = ", ".join(f"{x}={y!r:.40}" for x, y in options.items() if x in accepted)
            call = f"inference.{function.__name__}(model, inference.{name}({given}))"
            raise usage_error(problem, f"It belongs to the kernel: {call}.")
    match = nearest(first, list(inspect.signature(function).parameters)[:-1])
    hint = f"Did you mean {match!r}? " if match else ""
    raise usage_error(problem, f"{hint}The model's own arguments go in the second call.")
