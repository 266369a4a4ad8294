"""A `State` as the fields of a file, and from those back to one that can run."""

import numbers
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh

from probprim import ModelError, Target
from probprim._util.errors import usage_error

from ..adaptation import ensemble
from ..kernels.kernel import BUILT_IN, Kernel, recipe_of
from ..results.saving import records
from ..results.saving.archive import count, require, require_arrays, texts
from ..results.saving.trees import restore
from ..runtime import noise
from . import chain
from .plan import CHAINS, Plan
from .state import Digests, Scouting, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stored:
    """A kernel's state without its classes, which only the kernel can supply."""

    position: Any
    fields: Any


def _absent(*_: Any) -> NoReturn:
    raise AssertionError("`revived` replaces this kernel before it can run.")


def is_loaded(state: State) -> bool:
    return isinstance(state.chains.state, _Stored)


def lacks_kernel(state: State) -> bool:
    return state.plan.kernel.step is _absent


def fields_of(state: State) -> dict[str, Any]:
    plan, own, scouting = state.plan, state.chains.state, state.scouting
    return {
        "sites": list(state.site_order),
        "latents": [list(pair) for pair in state.latents],
        "data": [list(pair) for pair in state.data_digests()],
        "num_chains": plan.num_chains,
        "num_samples": plan.num_samples,
        "num_owed": state.num_owed,
        "num_superchains": plan.num_superchains,
        "thin": plan.thin,
        "keep": None if plan.keep is None else list(plan.keep),
        "sufficient_statistics": plan.sufficient_statistics,
        "vectorised": plan.together,
        "devices": None if plan.mesh is None else [x.id for x in plan.mesh.devices.flat],
        "sharded_data": plan.has_sharded_data,
        "kernel": jax.tree.map(_plain_number, recipe_of(plan.kernel)),
        "target_acceptance": _plain_number(plan.kernel.target_acceptance),
        "position": own.position,
        "kernel_state": own.fields if is_loaded(state) else own,
        "chains": records.described(state.chains._replace(state=None)),
        "scouting": scouting
        and {
            "seed": noise.seed_of(scouting.key),
            "round": int(scouting.round),
            "init": scouting.given,
        },
    }


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def state_from(fields: dict[str, Any], runs: tuple[int, ...]) -> State:
    """`runs` is the shape of the axes that `vmap` added."""
    mesh = _mesh(fields["devices"])
    plan = Plan(
        kernel=_kernel(fields["kernel"], fields["target_acceptance"]),
        num_chains=count(fields["num_chains"], 1),
        num_samples=count(fields["num_samples"], 1),
        thin=count(fields["thin"], 1),
        keep=None if fields["keep"] is None else texts(fields["keep"]),
        sufficient_statistics=bool(fields["sufficient_statistics"]),
        together=bool(fields["vectorised"]),
        mesh=mesh,
        has_sharded_data=bool(fields["sharded_data"]) and mesh is not None,
        num_superchains=count(fields["num_superchains"]),
    )
    latents = tuple((texts([name])[0], count(size)) for name, size in fields["latents"])
    own = _Stored(fields["position"], fields["kernel_state"])
    chains = records.built(fields["chains"], "chains")._replace(state=own)
    scouting = fields["scouting"] and _scouting(fields["scouting"], plan)
    leading = (*runs, len(chains.iteration) if scouting else plan.num_chains)
    require_arrays(chains._replace(pool=None), leading, "the chains")
    shape = (*leading, sum(size for _, size in latents))
    is_sound = own.position.shape == chains.warmup.metric.scales.shape == shape
    require(is_sound and plan.num_superchains <= plan.num_chains, "the chains' sizes disagree")
    order, digests = texts(fields["sites"]), digests_from(fields["data"])
    owed = count(fields["num_owed"])
    return State(chains, plan, latents, order, None, digests, owed, scouting or None)


def digests_from(pairs: list) -> Digests:
    return tuple((kind, digest) for kind, digest in map(texts, pairs))


def _scouting(saved: dict, plan: Plan) -> Scouting:
    require_arrays(dict(saved["init"]), (plan.num_chains,), "init")
    return Scouting(noise.key_of(saved["seed"]), np.int32(count(saved["round"])), saved["init"])


def _mesh(ids: list | None) -> Mesh | None:
    """Without the same devices the chains run vectorised on one."""
    here = {} if ids is None else {device.id: device for device in jax.devices()}
    if not ids or not here.keys() >= set(ids):
        return None
    return Mesh(np.array([here[number] for number in ids]), (CHAINS,))


def _kernel(recipe: dict | None, target_acceptance: float | None) -> Kernel:
    if recipe is not None and recipe["name"] in BUILT_IN:
        return BUILT_IN[recipe["name"]](**recipe["options"])
    return Kernel(_absent, _absent, target_acceptance)


def revived(state: State, target: Target, kernel: Kernel | None) -> State:
    """The state with its kernel, and with the classes that a file leaves out."""
    plan = state.plan._replace(kernel=_chosen(state, kernel))
    chains, scouting = state.chains, state.scouting
    if not is_loaded(state) and plan.kernel is state.plan.kernel:
        return state
    x = jax.ShapeDtypeStruct((target.size,), chains.state.position.dtype)

    def begin(x: jax.Array) -> chain.Chain:
        seed = np.zeros(2, np.uint32)
        one = chain.begin(plan.kernel, target, seed, x, 0, plan.is_crowd)  # type: ignore[arg-type]
        stacked = jax.vmap(lambda: one, axis_size=len(chains.iteration))()
        return stacked._replace(pool=ensemble.begin(target.size) if plan.is_crowd else None)

    like = jax.eval_shape(begin, x)
    own = chains.state.fields if is_loaded(state) else chains.state
    chains = chains._replace(state=restore(like.state, own, "the kernel's state"))
    if _types(chains) != _types(like):
        raise _another_kernel()
    if scouting:
        latents = jax.eval_shape(target.constrain, x)
        given = {name: restore(latents.get(name), x, "init") for name, x in scouting.given.items()}
        scouting = scouting._replace(given=given)
    return replace(state, chains=chains, plan=plan, scouting=scouting)


def _types(tree: Any) -> list:
    return [(path, x.shape, x.dtype) for path, x in jax.tree.leaves_with_path(tree)]


def _chosen(state: State, kernel: Kernel | None) -> Kernel:
    own = state.plan.kernel
    if kernel is None and lacks_kernel(state):
        raise usage_error(
            "the run's kernel has functions of its own, which a file does not hold.",
            "Pass the same kernel again: inference.resume(model, num_samples=n, kernel=kernel).",
        )
    if kernel is None or kernel == own:
        return own
    if not could_be(kernel, own):
        raise _another_kernel()
    return kernel


def could_be(kernel: Kernel, own: Kernel) -> bool:
    """Functions cannot be compared, so for a user's kernel this goes by little."""
    return recipe_of(kernel) == recipe_of(own) and kernel.target_acceptance == own.target_acceptance


def _another_kernel() -> ModelError:
    return usage_error(
        "the saved chains are not those of this kernel.",
        "Pass the kernel of the earlier run, or start a new run with inference.mcmc.",
    )
