"""`mcmc` and `resume`: from a model to a `Posterior`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error

from ..initialization.faults import explain_failure
from ..kernels.gibbs import target_for
from ..kernels.kernel import Kernel, require_kernel
from ..kernels.nuts import nuts
from ..results.fit import Fit
from ..results.posterior import Posterior
from ..runtime import arguments, driver
from ..runtime.checkpoints import Checkpoints
from .chain import Chain
from .pilots import Scout, Search, given_values
from .plan import Plan, laid_out
from .runs import Run
from .sampler import Sampler, precomputed
from .saving import attached
from .state import State
from .states import is_loaded, revived


def mcmc(
    model: Callable,
    kernel: Kernel | None = None,
    *,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    init: Mapping | Sequence[Mapping] | Fit | None = None,
    progress: bool | None = None,
    thin: int = 1,
    keep: Sequence[str] | None = None,
    check: bool = True,
    sufficient_statistics: bool = True,
    devices: Sequence[Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
) -> Callable[..., Posterior]:
    """Markov chain Monte Carlo, as a pure function `(key, *args)` that returns a `Posterior`.

    Doubts about the draws are raised as an `InferenceWarning`. Under `jit` or `vmap` they wait
    for `Posterior.summary()`. An interrupt returns the draws so far, with a warning.

    Finite discrete latents are summed out and drawn again, unless the kernel is `gibbs()`.

    Args:
        kernel: `nuts()` by default.
        num_warmup: By default it depends on the kernel and the number of latents.
        init: Values at which some or all latents start; a list of such dicts, one a chain; or
            a `Fit`, from which each chain draws its start.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        thin: Each of the `num_samples` draws is the last of this many transitions.
        keep: The latents and deterministic values to store. By default, all.
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        sufficient_statistics: Whether `Target.precompute` may rewrite the sums over rows.
        devices: Vectorise the chains, and divide them between these JAX devices.
        checkpoint: A file to which the run so far is saved as it goes, for `load` and `resume`.
        checkpoint_every: The iterations between checkpoints. By default, those of 30 seconds.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, 10)), 1), obs=y)
    >>> posterior = inference.mcmc(model)(jax.random.key(0), [2.5, 3.0, 3.5])
    >>> round(posterior.summary()["m"]["mean"])
    3
    """
    freeze = pp.freeze(model)
    chosen = nuts() if kernel is None else require_kernel(kernel)
    plan = Plan(
        chosen,
        arguments.count("num_chains", num_chains),
        arguments.count("num_samples", num_samples),
        arguments.count("thin", thin),
        None if keep is None else arguments.names(keep),
        bool(sufficient_statistics),
    )
    devices = None if devices is None else arguments.devices(devices)
    if num_warmup is not None:
        num_warmup = arguments.count("num_warmup", num_warmup, least=0)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Posterior:
        key, checkpoints = arguments.random_key(key), Checkpoints(checkpoint, checkpoint_every)
        with driver.full_precision():
            frozen = freeze(*args, **kwargs)
            target = target_for(chosen, frozen)()
            arguments.require_latents(target)
            length = num_warmup
            if length is None:
                to_adapt = 0 if plan.tunes_itself else min(500, 350 + 2 * target.size)
                length = max(chosen.num_warmup, to_adapt)
            given = given_values(target, init, num_chains, key)
            _require_known(plan.keep, target)
            laid = laid_out(plan, target, devices, given.keys() >= target.slices.keys())
            like, ready = precomputed(laid, target)
            search = Search(laid, like, key, length, given)
            sampler = Sampler(laid, like, ready, search.example)
            if check:  # By now the sampler is compiling in the background.
                target.check()

            def start(scout: Scout) -> Chain:
                return _started(search.start(ready(), scout), target, given)

            whole = Run(laid, frozen, target, sampler, search)
            return whole.finish(start, 0, length, progress, checkpoints)

    return run


def resume(
    model: Callable,
    *,
    num_samples: int | None,
    progress: bool | None = None,
    kernel: Kernel | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
) -> Callable[..., Posterior]:
    """More draws, as a function `(state, *args)` of an earlier `Posterior.state`.

    They are the draws that would have come next, after what is left of warm-up. Given the whole
    `Posterior` in place of its state, it returns the old draws and the new together. The model
    and data must be the same. The options that are not listed are those of `mcmc`.

    Args:
        num_samples: The number of new draws. None stands for those that an unfinished run lacks.
        kernel: The run's kernel, if it was loaded from a file that cannot make it again.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> first = inference.mcmc(model)(jax.random.key(0))
    >>> inference.resume(model, num_samples=2000)(first.state).samples["x"].shape
    (4, 2000)
    """
    freeze = pp.freeze(model)
    count = None if num_samples is None else arguments.count("num_samples", num_samples)
    kernel = None if kernel is None else require_kernel(kernel)

    def run(state: State | Posterior, /, *args: Any, **kwargs: Any) -> Posterior:
        earlier, checkpoints = None, Checkpoints(checkpoint, checkpoint_every)
        if isinstance(state, Posterior):
            earlier, state = state, state.state
        if not isinstance(state, State):
            raise usage_error(
                f"resume was given a {type(state).__name__}.", "Pass posterior.state."
            )
        _require_resumable(state, count, earlier)
        if earlier is None and is_loaded(state) and checkpoint and os.path.exists(checkpoint):
            raise usage_error(
                f"the new draws alone would replace those in {os.fspath(checkpoint)!r}.",
                "Pass the loaded Posterior itself, not its state, or name another checkpoint.",
            )
        with driver.full_precision():
            frozen = freeze(*args, **kwargs)
            target = state.target_of(frozen)
            if not state.is_of(frozen, target):
                raise _another_run()
            state = revived(state, target, kernel)
            plan = state.plan._replace(num_samples=count or state.num_owed)
            chains = driver.to_host(state.chains) if driver.on_host() else state.chains
            like, ready = precomputed(plan, target)
            # With nothing to add, the model is still checked.
            sampler = Sampler(plan, like, ready, chains) if plan.num_samples else None
            is_same = state.has_same_densities(ready())
            if driver.on_host() and not is_same:
                raise _another_run()
            if sampler is None:
                return attached(earlier, frozen)  # type: ignore[arg-type]
            chains = chains._replace(
                is_started=chains.is_started & is_same, num_gradients=0 * chains.num_gradients
            )
            length: Any = chains.warmup.length[0]
            scouting = state.scouting
            search = scouting and Search(plan, like, scouting.key, length, scouting.given)

            def start(scout: Scout) -> Chain:
                if scouting and search:
                    chosen = search.go_on(ready(), scout, chains, np.int32(scouting.round))
                    return _started(chosen, target, scouting.given)
                return _started(chains, target, None)

            rest = Run(plan, frozen, target, sampler, search, earlier)
            return rest.finish(start, chains.iteration.min(), length, progress, checkpoints)

    return run


def _require_resumable(state: State, count: int | None, earlier: Posterior | None) -> None:
    if not (count or state.num_owed or earlier):
        raise usage_error("the run lacks no draws.", "Say how many more in num_samples.")
    if np.ndim(state.chains.iteration) != 1:
        raise usage_error(
            "resume was given several runs.", "Put it under jax.vmap, as they were made."
        )
    if state.scouting and not driver.on_host():
        raise usage_error(
            "the run stopped while it was scouting.", "Resume it outside jit and vmap."
        )
    if (dtype := state.chains.state.position.dtype) != jax.dtypes.canonicalize_dtype(float):
        raise usage_error(
            f"the run was made in {dtype}.",
            f'Call jax.config.update("jax_enable_x64", {dtype == np.float64}) first.',
        )


def _require_known(keep: tuple[str, ...] | None, target: pp.Target) -> None:
    if keep is None:
        return
    run = jax.eval_shape(
        lambda x: (r := target.trace(x)).values | r.deterministic, np.zeros(target.size)
    )
    for name in keep:
        arguments.require_among("keep", name, run, "latent or deterministic value")


def _started(chains: Chain, target: pp.Target, given: dict | None) -> Chain:
    """`given` is None for a resumed run."""
    if not driver.on_host() or np.all(chains.is_started):
        return chains
    if given is None:
        raise _another_run()
    points = np.asarray(chains.state.position)[~np.asarray(chains.is_started)]
    raise explain_failure(target, points, given.keys() >= target.slices.keys())


def _another_run() -> pp.ModelError:
    return usage_error(
        "resume was given another model or other data than those of the earlier run.",
        "Pass the same arguments as before, or start a new run with inference.mcmc.",
    )
