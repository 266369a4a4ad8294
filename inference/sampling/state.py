"""`State`: where a run stopped, and whether a model and its data are the ones that it ran on."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from probprim import Target

from ..initialization.coordinates import Coordinates
from ..initialization.other_modes import OtherMode
from ..kernels.advice import Advice
from ..kernels.kernel import recipe_of
from ..results.diagnostics import Ends, Settings
from ..results.fitted import Draws, latents_of, of_model_at
from ..runtime import executors, machine, noise
from ..runtime.arrays import read, take
from ..storage import records
from ..storage.coordinates import PRESENT, description, target_in
from ..storage.identity import Digests, digests_of, has_data, has_same_terms, is_rounding, terms_of
from .chain import Chain
from .options import RunOptions

# Single terms of the density are saved at the ends of this many chains, the default number. More
# would enlarge the file, and fewer miss more changes to the model.
_PROBED_CHAINS = 4


class Pilots(NamedTuple):
    """What it takes to start more pilots, for a run that stopped before its chains were chosen."""

    key: jax.Array
    round: Any
    given: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stored:
    """A kernel's state from a file. It lacks its classes, which only the kernel can supply."""

    position: jax.Array
    fields: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """All that `resume` needs, besides the model and its data."""

    chains: Chain
    options: RunOptions = field(metadata={"static": True})
    latents: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    site_order: tuple[str, ...] = field(metadata={"static": True})
    rewrites: tuple[str, ...] = field(metadata={"static": True})
    # The user's model, frozen. A state from a file has `digests`, `terms` and a `probe` instead.
    model: Any = None
    digests: Digests = field(default=(), metadata={"static": True})
    terms: dict[str, jax.Array] | None = None
    # The latents where each chain stopped, and the model's densities at the first chain's.
    # Unlike the chains' positions, these mean the same in any coordinates.
    values: dict[str, Any] | None = None
    probe: dict[str, Any] | None = None
    # The draws that an unfinished run has yet to make.
    num_owed: int = field(default=0, metadata={"static": True})
    pilots: Pilots | None = None
    coordinates: Coordinates = field(default_factory=Coordinates)
    angles: tuple[str, ...] = field(default=(), metadata={"static": True})
    other_mode: OtherMode | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A jaxpr cannot be pickled, as a pool of processes would need.
        return vars(self) | {"model": None, "digests": self._digests()} | self._last_point()

    @property
    def reparameterization(self) -> str | None:
        return self.coordinates.line

    @property
    def is_loaded(self) -> bool:
        """Returns whether the kernel's state came from a file, and still lacks its classes."""
        return isinstance(self.chains.state, Stored)

    @property
    def is_one_run(self) -> bool:
        """Returns whether this is a single run, and not several that `vmap` stacked."""
        return np.ndim(self.chains.iteration) == 1

    @property
    def ends(self) -> Ends:
        chains = self.chains
        where = (chains.state.position, chains.log_density, chains.warmup.metric.scales)
        return Ends(chains.is_started, *where, self.options.num_superchains)

    @property
    def settings(self) -> Settings:
        options, is_transported = self.options, bool(self.reparameterization)
        advice = Advice(options.kernel, not (is_transported or options.reparameterize))
        latents = dict(self.latents) | dict.fromkeys(self.coordinates.latents)
        return Settings(tuple(latents), is_transported, advice.warnings)

    def target_of(self, model: Callable, version: int = PRESENT) -> Target:
        """Returns the run's target in a version of the coordinates, without its anchors."""
        discrete = "sum" if "sum" in self.rewrites else "keep"
        size = self.chains.state.position.shape[-1]
        plain = target_in(version, model, size, discrete=discrete, angles=self.angles)
        return self.coordinates.unanchored(plain)

    def has_same_layout(self, target: Target) -> bool:
        """Returns whether a target has the run's numbers of coordinates, and its transport."""
        sizes, line = latent_sizes(target), description(target)
        return self.latents == sizes and self.reparameterization == line

    def has_same_data(self, model: Callable, target: Target) -> bool:
        """Returns whether a model has the run's latents and its arrays of data.

        `has_same_densities` compares the rest. Under a trace, only the latents can be compared.
        """
        if not self.has_same_layout(target):
            return False
        return not executors.current().is_host or has_data(model, self._digests())

    def has_same_densities(self, target: Target, ready: Target) -> Any:
        """Returns whether a target has the run's densities at the points where the chains stopped.

        `ready` is `target` precomputed as the run did it, since that changes the rounding.
        """
        is_started, positions, old, *_ = read(self.ends)
        new = read(self.options.executor().call(densities, (), ready, positions))
        with np.errstate(invalid="ignore"):
            is_same = (is_rounding(new, old, target.size) | ~is_started).all()
        return is_same & self.has_same_terms(target)

    def has_same_terms(self, target: Target) -> Any:
        """Returns whether single terms of the density are unchanged where the chains stopped."""
        positions = read(self.chains.state.position)[:_PROBED_CHAINS]
        return has_same_terms(self._terms(), functools.partial(self._terms_at, target), positions)

    def values_in(self, target: Target, model: Callable) -> dict[str, Any]:
        """Returns the model's latents at the chains' positions, with those that were summed out."""
        positions, executor = read(self.chains.state.position), self.options.executor()
        with machine.settings():
            values = read(executor.call(_values, (), target, self.coordinates, positions))
        return latents_of(model, values)

    def fields(self) -> dict[str, Any]:
        """Returns the fields under which a file holds the state. `loading.py` reads them back."""
        options, own, pilots = self.options, self.chains.state, self.pilots
        return {
            "sites": list(self.site_order),
            "latents": [list(pair) for pair in self.latents],
            "rewrites": list(self.rewrites),
            "reparameterize": options.reparameterize,
            "is_refined": False,
            **self.coordinates.fields(),
            "angles": list(self.angles),
            "other_mode": records.described(self.other_mode),
            "data": [list(pair) for pair in self._digests()],
            **self._last_point(),
            "num_chains": options.num_chains,
            "num_samples": options.num_samples,
            "num_owed": self.num_owed,
            "num_superchains": options.num_superchains,
            "thin": options.thin,
            "keep": None if options.keep is None else list(options.keep),
            "sufficient_statistics": options.sufficient_statistics,
            "vectorised": options.vectorised,
            "devices": None if options.mesh is None else [x.id for x in options.mesh.devices.flat],
            "sharded_data": options.has_sharded_data,
            "kernel": jax.tree.map(_plain_number, recipe_of(options.kernel)),
            "target_acceptance": _plain_number(options.kernel.target_acceptance),
            "position": own.position,
            "kernel_state": own.fields if self.is_loaded else own,
            "chains": records.described(self.chains._replace(state=None)),
            "pilots": pilots
            and {
                "seed": noise.seed_of(pilots.key),
                "round": int(pilots.round),
                "init": pilots.given,
            },
        }

    def _digests(self) -> Digests:
        return digests_of(self.model) if self.model and self.is_one_run else self.digests

    @property
    def _can_be_probed(self) -> bool:
        # One process saves alone, so it can compute nothing that needs the others.
        is_whole = bool(self.model) and self.is_one_run and jax.process_count() == 1
        return is_whole and not self.is_loaded

    def _last_point(self) -> dict[str, Any]:
        """Returns the `terms`, `values` and `probe` that a file gave, or else computes them."""
        if not self._can_be_probed:
            return {"terms": self.terms, "values": self.values, "probe": self.probe}
        values = self.values_in(self.target_of(self.model), self.model)
        probe = read(of_model_at(self.model, take(values, 0)))
        return {"terms": self._terms(), "values": values, "probe": probe}

    def _terms(self) -> dict[str, jax.Array] | None:
        """Returns single terms of the density at the first chains' ends, computed or as saved."""
        if not self._can_be_probed:
            return self.terms
        positions = read(self.chains.state.position)[:_PROBED_CHAINS]
        return self._terms_at(self.target_of(self.model), positions)

    def _terms_at(self, target: Target, positions: jax.Array) -> dict[str, jax.Array]:
        with machine.settings():
            arguments = (target, self.coordinates, positions)
            return read(self.options.executor().call(_terms, (), *arguments))


def densities(target: Target, positions: jax.Array) -> jax.Array:
    return lax.map(target.log_density, positions)


def _terms(target: Target, coordinates: Coordinates, positions: jax.Array) -> dict[str, jax.Array]:
    target = coordinates.anchored(target)
    return lax.map(lambda x: terms_of(target.trace(x)), positions)


def _values(target: Target, coordinates: Coordinates, positions: jax.Array) -> dict[str, Any]:
    target = coordinates.anchored(target)
    return lax.map(lambda x: Draws.of(target.trace(x)).samples, positions)


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def latent_sizes(target: Target) -> tuple[tuple[str, int], ...]:
    """Returns each latent's name and size in `x`. Coordinates of no latent have the empty name."""
    sizes = {name: part.stop - part.start for name, part in target.slices.items()}
    spare = target.size - sum(sizes.values())
    return (*sizes.items(), ("", spare)) if spare else tuple(sizes.items())
