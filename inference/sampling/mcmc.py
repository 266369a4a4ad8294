"""`mcmc` and `resume`: from a model to a `Posterior`.

A run is two loops. `PilotLoop` runs the early part of warm-up and chooses the chains that go on,
and `SamplingLoop` ends warm-up and makes the draws. `resume` enters the loop in which a run
stopped, or starts a new warm-up if the coordinates have changed since.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key
from probprim._util.shards import on_each_shard

from ..initialization.coordinates import Coordinates, require_choice
from ..initialization.other_modes import OtherMode
from ..kernels.kernel import Kernel, require_kernel
from ..kernels.nuts import nuts
from ..results.fit import Fit
from ..results.posterior import Posterior, brief_summary, warnings_of
from ..runtime import arguments, executors, machine
from ..runtime.arrays import namespace, read, take
from ..runtime.derivatives import refuse_derivative
from ..runtime.runner import Runner
from .chain import AdaptiveKernel
from .loading import attached, options_with, revived, state_of
from .options import RunOptions, refuse_keywords
from .pilots import PilotLoop, Round
from .prolonging import may_prolong, prolonged
from .restart import Restart, restart_of, usable_starts
from .runs import Run, SamplingLoop
from .sampler import GaveUp, Sampler
from .starts import Starts, given_values
from .state import State


def mcmc(
    model: Callable,
    kernel: Kernel | None = None,
    *,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    init: Mapping | Sequence[Mapping] | Fit | None = None,
    progress: bool | None = None,
    thin: int | None = None,
    keep: Sequence[str] | None = None,
    check: bool = True,
    sufficient_statistics: bool = True,
    devices: Sequence[Any] | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    reparameterize: bool | str = True,
    **unknown: NoReturn,
) -> Callable[..., Posterior]:
    """Returns Markov chain Monte Carlo as a pure function from `(key, *args)` to a `Posterior`.

    Each reason not to trust the draws is an `InferenceWarning`. Under `jit` or `vmap` they wait
    for `Posterior.summary()`. An interrupt returns the draws so far, with a warning.

    Finite discrete latents are summed out and drawn again, unless the kernel is `gibbs()`.

    Args:
        kernel: `nuts()` by default.
        num_warmup: By default it depends on the kernel and the number of latents. Many short
            chains end theirs when they show that it is done.
        init: Values at which some or all latents start; a list of such dicts, one a chain; or
            a `Fit`, from which each chain draws its start.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        thin: Each of the `num_samples` draws is the last of this many transitions. By default that
            is 1, and up to 4 if chains of NUTS turn out to need that to mix.
        keep: The latents and deterministic values to store. By default, all.
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        sufficient_statistics: Whether `Target.precompute` may rewrite the sums over rows.
        devices: Vectorise the chains, and divide them between these JAX devices.
        checkpoint: A file to which the run so far is saved as it goes, for `load` and `resume`.
        checkpoint_every: The iterations between checkpoints. By default, those of 30 seconds.
        reparameterize: Whether to sample hierarchies, chains and Gaussian processes in the
            coordinates of `Target.reparameterize`, where that pays. With "always", wherever it can,
            and with the name of a form, in that form. The draws are of your own latents either way.
        unknown: Any other keyword is an error. For an option of the kernel, it shows the call.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, 10)), 1), obs=y)
    >>> posterior = inference.mcmc(model)(jax.random.key(0), [2.5, 3.0, 3.5])
    >>> round(posterior.summary()["m"]["mean"])
    3
    """
    freeze = pp.freeze(model)
    refuse_keywords(unknown, mcmc, kernel)
    require_choice(reparameterize)
    asked = RunOptions(
        nuts() if kernel is None else require_kernel(kernel),
        arguments.count("num_chains", num_chains),
        arguments.count("num_samples", num_samples),
        1 if thin is None else arguments.count("thin", thin),
        None if keep is None else arguments.names(keep),
        bool(sufficient_statistics),
        mesh=arguments.mesh(devices),
        reparameterize=reparameterize,
    )
    if num_warmup is not None:
        num_warmup = arguments.count("num_warmup", num_warmup, least=0)

    @on_each_shard
    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Posterior:
        key, runner = as_key(key), Runner(progress, checkpoint, checkpoint_every)
        with machine.settings(asked.num_chains):
            frozen = freeze(*args, **kwargs)
            refuse_derivative(frozen, "mcmc")
            plain = pp.unconstrain(frozen, discrete=asked.kernel.discrete)()
            arguments.require_latents(plain)
            given = given_values(plain, init, num_chains, key)
            _require_known(asked.keep, plain)
            options = asked.laid_out(plain, given.keys() >= plain.slices.keys())
            options = options._replace(is_quick=num_warmup is None and options.may_be_quick)
            if check:
                plain.check()
            can_prolong = thin is None and may_prolong(options)
            rest = (frozen, plain, key, given, num_warmup)
            try:
                return _start(runner, options, *rest, can_prolong=can_prolong)
            except GaveUp as failure:
                (spent,) = failure.args
            return _start(runner, options._replace(is_quick=False), *rest, num_spent=spent)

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
    """Returns a function `(state, *args)` that makes more draws from an earlier `Posterior.state`.

    These are the draws that would have come next, after what is left of warm-up. Given the whole
    `Posterior` in place of its state, it returns the old draws and the new together. The model
    and data must be the same. The options that are not listed are those of `mcmc`.

    If another release saved the run in other coordinates, the chains warm up again from the values
    at which they stopped.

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
        runner = Runner(progress, checkpoint, checkpoint_every)
        earlier = state if isinstance(state, Posterior) else None
        state = state_of(state)
        _require_resumable(state, count, earlier)
        if earlier is None and state.is_loaded and checkpoint and os.path.exists(checkpoint):
            raise usage_error(
                f"the new draws alone would replace those in {os.fspath(checkpoint)!r}.",
                "Pass the loaded Posterior itself, not its state, or name another checkpoint.",
            )
        with machine.settings(state.options.num_chains):
            frozen = freeze(*args, **kwargs)
            refuse_derivative((frozen, state), "resume")
            if earlier and not (count or state.num_owed):
                return attached(earlier, frozen)  # It has nothing to add, but checks the model.
            target = state.target_of(frozen)
            restart = restart_of(state, earlier, frozen, target)
            if restart is not None:
                options = options_with(state, kernel)._replace(
                    num_samples=count or restart.num_owed
                )
                return _start_again(runner, options, frozen, state, restart)
            if not state.has_same_data(frozen, target):
                raise _another_run()
            state = revived(state, target, kernel)
            options = state.options._replace(num_samples=count or state.num_owed)
            like, ready = options.precomputed(target, state.coordinates.anchors)
            adaptive = _adaptive(options, target)
            sampler = Sampler(options, adaptive, like, state.chains)
            is_same = state.has_same_densities(target, ready())
            is_started, spent = read((state.chains.is_started, state.chains.num_gradients))
            sampler.executor.require(is_same & (is_started | bool(state.pilots)), _another_run)
            chains = state.chains._replace(is_started=is_started & is_same, num_gradients=0 * spent)
            done, length = read(chains.iteration).min(), read(chains.warmup.length)[0]
            present = dataclasses.replace(Coordinates.of(target), anchors=state.coordinates.anchors)
            whole = Run(options, frozen, target, ready, sampler, present, earlier, state.other_mode)
            start = sampler.executor.place(chains)
            if state.pilots is None:
                loops: list[Any] = [SamplingLoop(whole, lambda x: (whole, x))]
                given: dict[str, Any] = {}
            else:
                key, number, given = state.pilots
                pilots = PilotLoop(whole, Starts(options, adaptive, like, key, length, given))
                loops = [pilots, SamplingLoop(whole, pilots.chosen)]
                start = Round(np.int32(number), start)
            with contextlib.suppress(GaveUp):
                return _finish(runner, whole, loops, start, done, length)
            # A quick warm-up has given up, so the run starts again with the usual one.
            afresh = Restart(given, options.num_samples, earlier)
            return _start_again(runner, options, frozen, state, afresh)

    return run


def _start(
    runner: Runner,
    options: RunOptions,
    model: Callable,
    plain: pp.Target,
    key: jax.Array,
    given: dict[str, Any],
    length: int | None,
    *,
    earlier: Posterior | None = None,
    other_mode: OtherMode | None = None,
    can_prolong: bool = False,
    num_spent: Any = 0,
) -> Posterior:
    """Runs new chains from the `given` values, through a warm-up of this `length`, to the end.

    `plain` is the frozen model's target before any transport. The draws follow those of `earlier`.
    A run that `can_prolong` goes on for longer if its chains have nearly mixed. `num_spent` counts
    the gradients of a quick warm-up that gave up.
    """
    target = options.moved(plain)
    length = _warmup_length(options, target) if length is None else length
    coordinates, adaptive = Coordinates.of(target), _adaptive(options, target)
    like, ready = options.precomputed(target, coordinates.anchors)
    starts = Starts(options, adaptive, like, key, length, given, plain)
    sampler = Sampler(options, adaptive, like, starts.example)
    found = coordinates.at_mode(sampler.executor, target, options.ready_at, take(given, 0))
    coordinates, spent = found
    if coordinates.anchors is not None:
        ready = options.precomputed(target, coordinates.anchors)[1]
    whole = Run(
        options, model, target, ready, sampler, coordinates, earlier, other_mode, num_spent + spent
    )
    pilots = PilotLoop(whole, starts)
    loops = [pilots, SamplingLoop(whole, pilots.chosen)]
    return _finish(runner, whole, loops, None, 0, length, can_prolong)


def _start_again(
    runner: Runner, options: RunOptions, model: Callable, state: State, restart: Restart
) -> Posterior:
    """Goes on with a run whose coordinates have changed, after a new warm-up."""
    plain = pp.unconstrain(model, discrete=options.kernel.discrete)()
    first = take(read(state.chains.sharing(None)._replace(state=None)), 0)
    length = max(int(first.warmup.length), _warmup_length(options, plain))
    given = usable_starts(plain, restart.values)
    options = options._replace(is_quick=False)
    kept: dict[str, Any] = {"earlier": restart.earlier, "other_mode": restart.other_mode}
    return _start(runner, options, model, plain, first.key, given, length, **kept)


def _adaptive(options: RunOptions, target: pp.Target) -> AdaptiveKernel:
    return AdaptiveKernel(options.kernel, options.adaptation).as_of_now(target)


def _warmup_length(options: RunOptions, target: pp.Target) -> int:
    """Returns the default length of warm-up: the kernel's own, or more if the metric needs more."""
    for_metric = min(500, 350 + 2 * target.size) if options.adaptation.uses_gradients else 0
    return max(options.kernel.num_warmup, for_metric)


def _finish(
    runner: Runner,
    run: Run,
    loops: Sequence[Any],
    start: Any,
    done: Any,
    num_warmup: Any,
    can_prolong: bool = False,
) -> Posterior:
    """Runs the loops and checks their draws. `done` iterations were made before this call."""
    num_samples = run.options.num_samples
    total = namespace(done).maximum(done, num_warmup) + num_samples * run.options.thin
    posterior = runner.run(loops, start, (done, total), program=run.sampler.program)
    if runner.executor.is_host and not runner.was_interrupted:
        with runner.interruptible():
            runner.checkpoints.write(posterior)
            summary = brief_summary(posterior)
            if can_prolong:
                posterior, summary = prolonged(runner, loops[-1].run, posterior, summary)
            if not runner.was_interrupted:
                warn(*warnings_of(posterior, summary))
    if runner.was_interrupted:
        runner.checkpoints.write(posterior)
        warn(
            f"The run was interrupted after {num_samples - posterior.state.num_owed} of "
            f"{num_samples} draws, which have not been checked: call .summary(). To go on, call "
            "inference.resume(model, num_samples=None)(posterior, *args)."
        )
    on_device = runner.executor.publish(dataclasses.replace(posterior, state=None))
    return dataclasses.replace(on_device, state=posterior.state)


def _require_resumable(state: State, count: int | None, earlier: Posterior | None) -> None:
    if not (count or state.num_owed or earlier):
        raise usage_error("the run lacks no draws.", "Say how many more in num_samples.")
    if not state.is_one_run:
        raise usage_error(
            "resume was given several runs.", "Put it under jax.vmap, as they were made."
        )
    if state.pilots:
        problem = "the run stopped before its pilot chains had ended."
        executors.require_host(problem, "Resume it outside jit and vmap.")
    if (dtype := state.chains.state.position.dtype) != jax.dtypes.canonicalize_dtype(float):
        raise usage_error(
            f"the run was made in {dtype}.",
            f'Call jax.config.update("jax_enable_x64", {dtype == np.float64}) first.',
        )


def _require_known(keep: tuple[str, ...] | None, target: pp.Target) -> None:
    """Raises an error if `keep` names anything but a latent or a deterministic value."""
    if keep is None:
        return

    def values_at(x: jax.Array) -> dict[str, Any]:
        trace = target.trace(x)
        return trace.values | trace.deterministic

    known = jax.eval_shape(values_at, np.zeros(target.size))
    for name in keep:
        arguments.require_among("keep", name, known, "latent or deterministic value")


def _another_run() -> pp.ModelError:
    return usage_error(
        "resume was given another model or other data than those of the earlier run.",
        "Pass the same arguments as before, or start a new run with inference.mcmc.",
    )
