"""What `mcmc` and `resume` share: from chains that are ready to start, to a `Posterior`."""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from probprim import InferenceWarning, Target

from ..results.posterior import Posterior, review
from ..results.saving.trees import restore
from ..runtime import driver
from ..runtime.checkpoints import Checkpoints
from ..runtime.progress import Progress
from .chain import Chain
from .collector import Collector, Reached
from .pilots import Scout, Search
from .plan import Plan
from .sampler import Sampler
from .state import State, latent_sizes


@dataclass(frozen=True)
class Run:
    """`model` is the user's, frozen. The new draws are added to those of `earlier`, if any."""

    plan: Plan
    model: Callable
    target: Target
    sampler: Sampler
    search: Search | None = None
    earlier: Posterior | None = None

    def finish(
        self,
        start: Callable[[Scout], Chain],
        done: Any,
        num_warmup: Any,
        shown: bool | None,
        checkpoints: Checkpoints,
    ) -> Posterior:
        """`start(scout)` gives the chains. `done` iterations were made before this call."""
        plan, sampler = self.plan, self.sampler
        if not driver.on_host():
            chains = start(lambda chains, stop, _: sampler.run(chains, stop)[0])
            chains, draws = sampler.sample(chains)
            return self._posterior(Reached(chains, plan.num_samples), draws)
        total = int(max(done, num_warmup)) + plan.num_samples * plan.thin
        progress = Progress(int(done), total, shown, sampler.rate)
        collector = Collector(plan, sampler, progress, checkpoints, self._posterior)
        try:
            with progress:
                collector.sample(start(collector.scout))
            posterior = collector.result()
            checkpoints.write(posterior)
            review(posterior, brief=True, stacklevel=4)
        except KeyboardInterrupt:
            if collector.reached is None:
                raise
            posterior = collector.result()
            checkpoints.write(posterior)
            warnings.warn(
                f"The run was interrupted after {collector.reached.num_draws} of "
                f"{plan.num_samples} draws, which have not been checked: call .summary(). To go "
                "on, call inference.resume(model, num_samples=None)(posterior, *args).",
                InferenceWarning,
                stacklevel=3,
            )
        on_device = jax.device_put(dataclasses.replace(posterior, state=None))  # type: ignore[arg-type]
        return dataclasses.replace(on_device, state=posterior.state)

    def _posterior(self, reached: Reached, draws: tuple) -> Posterior:
        chains, num_draws, number = reached
        state = State(
            chains,
            self.plan,
            latent_sizes(self.target),
            tuple(self.target.sources),
            self.model,
            num_owed=self.plan.num_samples - num_draws,
            scouting=None if number is None or not self.search else self.search.paused(number),
        )
        num_gradients = chains.num_gradients.sum()
        if earlier := self.earlier:
            before = (earlier.samples, earlier.active, earlier.stats)
            # Draws from a file have dicts in place of the user's classes.
            draws = jax.tree.map(_joined, draws, restore(draws, before, "the earlier draws"))
            num_gradients = num_gradients + driver.read(earlier.num_gradients)
        samples, active, stats = draws
        return Posterior(samples, stats, active, num_gradients, state)


def _joined(new: Any, old: Any) -> Any:
    return driver.namespace(new).concatenate([driver.read(old), new], axis=1)
