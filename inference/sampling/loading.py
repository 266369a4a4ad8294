"""Makes a `Posterior` from the fields of a file, and makes its state ready to run again."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import probprim as pp
from probprim import ModelError, Target
from probprim._util.errors import usage_error, warn
from probprim._util.labels import Labels, labelled, labels_of
from probprim._util.tables import is_concrete

from ..adaptation.ensemble import CHAINS
from ..adaptation.quick import Window
from ..initialization.coordinates import Coordinates
from ..initialization.other_modes import other_mode_from
from ..kernels.kernel import BUILT_IN, Kernel, recipe_of
from ..results.posterior import Posterior
from ..runtime import machine, noise
from ..runtime.arrays import types_of
from ..storage import archive, coordinates, records, templates
from ..storage.archive import count, require, require_arrays, require_draws, texts
from ..storage.identity import digests_from, terms_from
from ..storage.labels import with_saved_labels
from ..storage.trees import restore
from .chain import AXES, AdaptiveKernel, Chain
from .options import RunOptions
from .restart import review
from .state import Pilots, State, Stored


def from_fields(fields: dict[str, Any]) -> Posterior:
    """Returns the posterior that a file's fields hold, after checking that they agree."""
    samples, stats, active = (dict(fields[name]) for name in ("samples", "stats", "active"))
    shape, num_gradients = stats["step_size"].shape, fields["num_gradients"]
    state = _state(fields, shape[:-2])
    require_arrays(stats, shape, "the statistics")
    is_sound = shape[-2] == state.options.num_chains and num_gradients.shape == shape[:-2]
    require(is_sound and set(state.site_order) >= samples.keys(), "the draws are of another run")
    require_draws(samples, active, shape)
    samples = with_saved_labels(fields)
    return Posterior(*archive.on_device((samples, stats, active, num_gradients)), state)  # type: ignore[call-arg]


def _state(fields: dict[str, Any], runs: tuple[int, ...]) -> State:
    """Returns the `State` in a file's fields. `runs` is the shape of the axes that `vmap` added."""
    mesh = _mesh(fields["devices"])
    choice = fields["reparameterize"]
    options = RunOptions(
        kernel=_kernel(fields["kernel"], fields["target_acceptance"]),
        num_chains=count(fields["num_chains"], 1),
        num_samples=count(fields["num_samples"], 1),
        thin=count(fields["thin"], 1),
        keep=None if fields["keep"] is None else texts(fields["keep"]),
        sufficient_statistics=bool(fields["sufficient_statistics"]),
        vectorised=bool(fields["vectorised"]),
        mesh=mesh,
        has_sharded_data=bool(fields["sharded_data"]) and mesh is not None,
        num_superchains=count(fields["num_superchains"]),
        reparameterize=choice if isinstance(choice, str) else bool(choice),
    )
    latents = tuple((texts([name])[0], count(size)) for name, size in fields["latents"])
    own = Stored(fields["position"], fields["kernel_state"])
    chains = records.built(fields["chains"], "chains")._replace(state=own)
    options = options._replace(is_quick=isinstance(chains.warmup.own, Window))
    pilots = _pilots(fields["pilots"], options.num_chains) if fields["pilots"] else None
    leading = (*runs, len(chains.iteration) if pilots else options.num_chains)
    require_arrays(chains.sharing(None), leading, "the chains")
    shape = (*leading, sum(size for _, size in latents))
    is_sound = own.position.shape == chains.warmup.metric.scales.shape == shape
    require(is_sound and options.num_superchains <= options.num_chains, "the sizes disagree")
    values, probe = fields["values"], fields["probe"]
    if values is not None:
        require_arrays(dict(values), leading, "the chains' values")
        require(probe["log_density"].dtype.kind == "f", "the probe is not of floats")
        terms_from(probe["terms"])
    return State(
        chains,
        options,
        latents,
        site_order=texts(fields["sites"]),
        rewrites=texts(fields["rewrites"]),
        digests=digests_from(fields["data"]),
        terms=terms_from(fields["terms"]),
        values=values,
        probe=probe,
        num_owed=count(fields["num_owed"]),
        pilots=pilots,
        coordinates=Coordinates.from_fields(fields, runs, shape[-1]),
        angles=texts(fields["angles"]),
        other_mode=other_mode_from(fields),
    )


def _pilots(saved: dict[str, Any], num_chains: int) -> Pilots:
    require_arrays(dict(saved["init"]), (num_chains,), "init")
    return Pilots(noise.key_of(saved["seed"]), np.int32(count(saved["round"])), saved["init"])


def _mesh(ids: list[int] | None) -> Mesh | None:
    """Returns the mesh of these devices, or None if any is absent. The chains then use one."""
    here = {} if ids is None else {device.id: device for device in jax.devices()}
    return machine.mesh_of(here[i] for i in ids) if ids and here.keys() >= set(ids) else None


def _absent(*_: Any) -> NoReturn:
    """Stands for the `init` and `step` of a kernel that a file could not hold."""
    raise AssertionError("`revived` replaces this kernel before it can run.")


def _kernel(recipe: dict[str, Any] | None, target_acceptance: float | None) -> Kernel:
    """Returns the built-in kernel that a `recipe` names, or else one without its functions."""
    if recipe is not None and recipe["name"] in BUILT_IN:
        return BUILT_IN[recipe["name"]](**recipe["options"])
    return Kernel(_absent, _absent, target_acceptance)


def attached(posterior: Posterior, like: Any) -> Posterior:
    """Returns a loaded posterior with the classes of `like`, and its model if the run used it.

    `like` is a dict of example values, another `Posterior`, or the model with its data.
    """
    state, stats = state_of(posterior), posterior.stats
    if isinstance(like, Mapping):
        templates.require_names(like, state.site_order)
        examples = like
    elif isinstance(like, Posterior):
        examples = like.samples
        stats = templates.by_name(like.stats, stats)
        other = state_of(like)
        own, kernel = state.options.kernel, other.options.kernel
        if own.step is _absent and _could_be(kernel, own):
            state = replace(state, options=state.options._replace(kernel=kernel))
        # One that is only a template, such as a short run on other data, gives just its classes.
        is_one_run = is_concrete(like.num_gradients) and other.is_one_run
        if other.model and is_one_run and _ran_on(posterior, other.model):
            state = replace(state, model=other.model)
    elif callable(like):
        model, labels = pp.freeze(like)(), labels_of(posterior.samples)
        if not _ran_on(posterior, model) or _disagree(labels, model.labels):
            raise templates.another_model()
        examples = templates.of_model(model)
        state = replace(state, model=model)
        if not set(model.labels.axes) <= set(labels.axes):
            named = labelled(posterior.samples, Labels(model.labels.axes) | labels)
            posterior = replace(posterior, samples=named)
    else:
        raise templates.unusable(like, "a Posterior; or a dict of example values by site")
    samples = templates.by_name(examples, posterior.samples)
    return replace(posterior, samples=samples, stats=stats, state=state)


def _disagree(saved: Labels, own: Labels) -> bool:
    """Returns whether an axis has other labels than were saved. Older files label fewer axes."""
    rows = {one[:2]: one.labels for one in own.axes}
    return any(rows.get(one[:2], one.labels) != one.labels for one in saved.axes)


def state_of(result: Any) -> State:
    state = result.state if isinstance(result, Posterior) else result
    if not isinstance(state, State):
        remedy = "Only MCMC can be resumed: pass a Posterior, or its .state."
        raise usage_error(f"resume was given a {type(state).__name__}.", remedy)
    return state


def _ran_on(posterior: Posterior, model: Callable) -> bool:
    """Returns whether this is the run's model, and warns if it shows that the draws are wrong."""
    state = state_of(posterior)
    with machine.settings():
        found = review(state, posterior, model) if state.is_one_run else None
    if found and found.wrong:
        warn(f"{coordinates.about_wrong_sites(found.wrong)} Run the model again.")
    return found is not None


def options_with(state: State, kernel: Kernel | None) -> RunOptions:
    """Returns the run's options, with the kernel that the user has supplied if it is the run's."""
    return state.options._replace(kernel=_chosen(state.options.kernel, kernel))


def revived(state: State, target: Target, kernel: Kernel | None) -> State:
    """Returns the state with its kernel, and with the classes that a file leaves out."""
    options = options_with(state, kernel)
    chains, pilots = state.chains, state.pilots
    if not state.is_loaded and options.kernel is state.options.kernel:
        return state
    adaptive = AdaptiveKernel(options.kernel, options.adaptation)

    def begin(x: jax.Array) -> Chain:
        return adaptive.begin(target, jnp.zeros(2, np.uint32), x, 0)

    positions = types_of(chains.state.position)
    like = jax.eval_shape(jax.vmap(begin, out_axes=AXES, axis_name=CHAINS), positions)
    # A ring serves whatever its length, which is longer in some files than it would be now.
    shape = (positions.shape[0], chains.warmup.memory, target.size)
    ring = jax.ShapeDtypeStruct(shape, positions.dtype)
    if chains.warmup.memory == options.adaptation.memory:
        like = like._replace(warmup=like.warmup._replace(draws=ring, gradients=ring))
    own = chains.state.fields if state.is_loaded else chains.state
    chains = chains._replace(state=restore(like.state, own, "the kernel's state"))
    with contextlib.suppress(ModelError):  # Another structure is refused next.
        chains = chains._replace(warmup=restore(like.warmup, chains.warmup, "the warm-up"))
    if _types(chains) != _types(like):
        raise _another_kernel()
    if pilots:
        latents = jax.eval_shape(jax.vmap(target.constrain), positions)
        given = {name: restore(latents.get(name), x, "init") for name, x in pilots.given.items()}
        pilots = pilots._replace(given=given)
    return replace(state, chains=chains, options=options, pilots=pilots)


def _types(tree: Any) -> list[tuple]:
    return [(path, x.shape, x.dtype) for path, x in jax.tree.leaves_with_path(tree)]


def _chosen(own: Kernel, given: Kernel | None) -> Kernel:
    """Returns the `given` kernel, checked against the run's `own`, or else the run's own."""
    if given is None and own.step is _absent:
        raise usage_error(
            "the run's kernel has functions of its own, which a file does not hold.",
            "Pass the same kernel again: inference.resume(model, num_samples=n, kernel=kernel).",
        )
    if given is None or given == own:
        return own
    if not _could_be(given, own):
        raise _another_kernel()
    return given


def _could_be(kernel: Kernel, own: Kernel) -> bool:
    """Returns whether `kernel` could be the run's `own`, as far as a file can tell.

    A file holds no functions, so of a user's kernel only the target acceptance is compared.
    """
    return recipe_of(kernel) == recipe_of(own) and kernel.target_acceptance == own.target_acceptance


def _another_kernel() -> ModelError:
    return usage_error(
        "the saved chains are not those of this kernel.",
        "Pass the kernel of the earlier run, with the same options, or start a new run.",
    )
