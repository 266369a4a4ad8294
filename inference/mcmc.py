"""`mcmc` and `resume`: from a model to a `Posterior`."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import probprim as pp

from . import arguments, driver
from .chain import Chain
from .faults import explain_failure
from .kernel import Kernel
from .nuts import nuts
from .plan import Plan, laid_out
from .posterior import Posterior, State, review
from .sampler import Sampler, precomputed
from .start import Search, given_values
from .variational.fit import Fit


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
) -> Callable[..., Posterior]:
    """Markov chain Monte Carlo, as a pure function `(key, *args)` that returns a `Posterior`.

    Doubts about the draws are raised as an `InferenceWarning`. Under `jit` or `vmap` they wait
    for `Posterior.summary()`.

    Args:
        kernel: `nuts()` by default.
        num_warmup: By default it depends on the kernel and the number of latents.
        init: Values at which some or all latents start; a list of such dicts, one a chain; or
            a `Fit`, from which each chain draws its start.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.
        thin: Each of the `num_samples` draws is the last of this many transitions.
        keep: The latents and deterministic values to store. By default, all.
        check: Whether to run `pp.check` first. It does nothing when the data are traced.
        sufficient_statistics: Whether to use them where `Target.precompute` finds that they pay.
        devices: Vectorise the chains, and divide them between these JAX devices.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal(0, 10)), 1), obs=y)
    >>> posterior = inference.mcmc(model)(jax.random.key(0), [2.5, 3.0, 3.5])
    >>> round(posterior.summary()["m"]["mean"])
    3
    """
    make_target = pp.unconstrain(model)
    chosen = nuts() if kernel is None else kernel
    if not isinstance(chosen, Kernel):
        raise pp.ModelError(
            f"the kernel is {kernel!r:.80}.",
            None,
            "Pass a Kernel, such as inference.nuts(). The key and data go in the second call.",
        )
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
        key = arguments.random_key(key)
        with driver.full_precision():
            target = make_target(*args, **kwargs)
            if not target.size:
                raise pp.ModelError(
                    "the model has no latent to sample.",
                    None,
                    "Leave at least one site unobserved.",
                )
            length = num_warmup
            if length is None:
                length = max(chosen.num_warmup, min(1000, 350 + 2 * target.size))
            given = given_values(target, init, num_chains, key)
            _require_known(plan.keep, target)
            laid = laid_out(plan, target, devices, given.keys() >= target.slices.keys())
            like, ready = precomputed(laid, target)
            search = Search(laid, like, key, length, given)
            sampler = Sampler(laid, like, ready, search.example)
            if check:  # By now the sampler is compiling in the background.
                target.check()
            chains = search.start(ready(), sampler)
            _require_started(chains, target, given)
            return _reviewed(_posterior(laid, target, *sampler.sample(chains, progress)))

    return run


def resume(
    model: Callable, *, num_samples: int, progress: bool | None = None
) -> Callable[..., Posterior]:
    """More draws, as a function `(state, *args)` of an earlier `Posterior.state`.

    They are the draws that would have come next. The model and data must be the same.

    >>> model = lambda: pp.sample("x", dist.Normal())
    >>> first = inference.mcmc(model)(jax.random.key(0))
    >>> inference.resume(model, num_samples=2000)(first.state).samples["x"].shape
    (4, 2000)
    """
    make_target = pp.unconstrain(model)
    num_samples = arguments.count("num_samples", num_samples)

    def run(state: State, /, *args: Any, **kwargs: Any) -> Posterior:
        if not isinstance(state, State):
            raise pp.ModelError(
                f"resume was given a {type(state).__name__}.", None, "Pass posterior.state."
            )
        with driver.full_precision():
            target = make_target(*args, **kwargs)
            if state.latents != _latent_sizes(target):
                raise _another_run()
            plan = state.plan._replace(num_samples=num_samples)
            return _reviewed(_continue(plan, progress, target, state.chains))

    return run


def _require_known(keep: tuple[str, ...] | None, target: pp.Target) -> None:
    if keep is None:
        return
    run = jax.eval_shape(
        lambda x: (r := target.trace(x)).values | r.deterministic, np.zeros(target.size)
    )
    for name in set(keep) - set(run):
        matches = difflib.get_close_matches(str(name), run, n=1, cutoff=0.4)
        raise pp.ModelError(
            f"keep has {name!r}, but the model has no such latent or deterministic value.",
            None,
            f"Did you mean {matches[0]!r}?" if matches else f"It has: {', '.join(run)}.",
        )


def _continue(plan: Plan, progress: bool | None, target: pp.Target, chains: Chain) -> Posterior:
    chains = driver.to_host(chains) if driver.on_host() else chains
    like, ready = precomputed(plan, target)
    sampler = Sampler(plan, like, ready, chains)
    # Other data show as another density at the points where the chains stopped.
    found = driver.read(driver.spread(_densities, (), plan.mesh)(ready(), chains.state.position))
    tolerance = 100 * np.finfo(found.dtype).eps * (target.size + abs(found)) + 1e-6
    is_same = (abs(found - chains.log_density) <= tolerance).all()
    chains = chains._replace(
        is_started=chains.is_started & is_same, num_gradients=0 * chains.num_gradients
    )
    _require_started(chains, target, None)
    return _posterior(plan, target, *sampler.sample(chains, progress))


def _densities(target: pp.Target, positions: jax.Array) -> jax.Array:
    return jax.lax.map(target.log_density, positions)


def _posterior(plan: Plan, target: pp.Target, chains: Chain, draws: tuple) -> Posterior:
    samples, active, stats = draws
    state = State(chains, plan, _latent_sizes(target), tuple(target.sources))
    return Posterior(samples, stats, active, chains.num_gradients.sum(), state)


def _latent_sizes(target: pp.Target) -> tuple[tuple[str, int], ...]:
    return tuple((name, part.stop - part.start) for name, part in target.slices.items())


def _reviewed(posterior: Posterior) -> Posterior:
    if driver.on_host():
        review(posterior, brief=True, stacklevel=4)
        on_device = jax.device_put(dataclasses.replace(posterior, state=None))  # type: ignore[arg-type]
        return dataclasses.replace(on_device, state=posterior.state)
    return posterior


def _require_started(chains: Chain, target: pp.Target, given: dict | None) -> None:
    """`given` is None for a resumed run."""
    if not driver.on_host() or np.all(chains.is_started):
        return
    if given is None:
        raise _another_run()
    points = np.asarray(chains.state.position)[~np.asarray(chains.is_started)]
    raise explain_failure(target, points, given.keys() >= target.slices.keys())


def _another_run() -> pp.ModelError:
    return pp.ModelError(
        "resume was given another model or other data than those of the earlier run.",
        None,
        "Pass the same arguments as before, or start a new run with inference.mcmc.",
    )
