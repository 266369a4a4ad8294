"""`mcmc` and `resume`: from a model to a `Posterior`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp

from . import arguments, chain, driver
from .chain import Chain, Draws
from .kernel import Kernel
from .nuts import nuts
from .posterior import Posterior, State, review
from .progress import Progress
from .start import Search, advance_all, start_chains


def mcmc(
    model: Callable,
    kernel: Kernel | None = None,
    *,
    num_chains: int = 4,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    init: Mapping | Sequence[Mapping] | None = None,
    progress: bool | None = None,
) -> Callable[..., Posterior]:
    """Markov chain Monte Carlo, as a pure function `(key, *args)` that returns a `Posterior`.

    Doubts about the draws are raised as an `InferenceWarning`. Under `jit` or `vmap` they wait
    for `Posterior.summary()`.

    Args:
        kernel: `nuts()` by default.
        num_warmup: By default it depends on the kernel and the number of latents.
        init: Values at which some or all latents start, or a list of such dicts, one a chain.
        progress: Whether to show a bar. By default, only in a terminal or a notebook.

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
    num_chains = arguments.count("num_chains", num_chains)
    num_samples = arguments.count("num_samples", num_samples)
    if num_warmup is not None:
        num_warmup = arguments.count("num_warmup", num_warmup, least=0)

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Posterior:
        key = arguments.random_key(key)
        with driver.full_precision():
            target = _require_latents(make_target(*args, **kwargs))
            length = num_warmup
            if length is None:
                length = max(chosen.num_warmup, min(1000, 400 + 2 * (target.size - 25)))
            chains = start_chains(Search(chosen, target, key, np.int32(length)), num_chains, init)
            return _sample(chosen, target, chains, num_samples, progress)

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
            return _sample(state.kernel, target, _continued(state, target), num_samples, progress)

    return run


def _require_latents(target: pp.Target) -> pp.Target:
    if not target.size:
        raise pp.ModelError(
            "the model has no latent to sample.", None, "Leave at least one site unobserved."
        )
    return target


def _continued(state: State, target: pp.Target) -> Chain:
    """The state's chains, if they belong to this target."""
    error = pp.ModelError(
        "resume was given another model or other data than those of the earlier run.",
        None,
        "Pass the same arguments as before, or start a new run with inference.mcmc.",
    )
    chains = driver.to_host(state.chains) if driver.on_host() else state.chains
    if state.latents != tuple(target.slices) or chains.state.position.shape[1:] != (target.size,):
        raise error
    log_density = driver.each(pp.Target.log_density, target, chains.state.position)
    xp = driver.namespace(log_density)
    tolerance = 100 * np.finfo(log_density.dtype).eps * (target.size + abs(log_density))
    is_same = abs(log_density - chains.log_density) <= xp.maximum(tolerance, 1e-6)
    if driver.on_host() and not is_same.all():
        raise error
    return chains._replace(
        is_started=chains.is_started & is_same.all(),
        num_gradients=xp.zeros_like(chains.num_gradients),
    )


def _sample(
    kernel: Kernel, target: pp.Target, chains: Chain, num_samples: int, progress: bool | None
) -> Posterior:
    if driver.on_host():
        chains, draws = _collect_on_host(kernel, target, chains, num_samples, progress)
    else:
        chains, draws = _collect_in_trace(kernel, target, chains, num_samples)
    state = State(chains, kernel, tuple(target.slices), tuple(target.sources))
    posterior = Posterior(
        draws.samples, draws.stats, draws.active, chains.num_gradients.sum(), state
    )
    if driver.on_host():
        posterior = jax.device_put(posterior)
        review(posterior, brief=True, stacklevel=4)
    return posterior


def _collect_in_trace(
    kernel: Kernel, target: pp.Target, chains: Chain, num_samples: int
) -> tuple[Chain, Draws]:
    def run(_: None, one: Chain) -> tuple[Chain, Draws]:
        stop = jnp.maximum(one.iteration, one.warmup.length) + num_samples
        one, draws = chain.advance(kernel, target, one, stop, num_samples)

        # An error cannot be raised from here, so a chain that never ran must look like one.
        def spoil(x: jax.Array) -> jax.Array:
            return jnp.where(one.is_started, x, jnp.nan) if x.dtype.kind == "f" else x

        return one, draws._replace(samples=jax.tree.map(spoil, draws.samples))

    return driver.each(run, None, chains)


def _collect_on_host(
    kernel: Kernel, target: pp.Target, chains: Chain, num_samples: int, shown: bool | None
) -> tuple[Chain, Draws]:
    done = int(chains.iteration[0])
    first = max(done, int(chains.warmup.length[0]))
    draws = None
    with Progress(done, first + num_samples, shown) as progress:
        while done < first + num_samples:
            chains, block = advance_all(kernel, target, chains, np.int32(progress.next_stop))
            if draws is None:
                draws = jax.tree.map(
                    lambda x: np.empty((len(x), num_samples, *x.shape[2:]), x.dtype), block
                )
            begin, done = max(done - first, 0), int(chains.iteration[0])
            end = max(done - first, 0)
            for whole, part in zip(jax.tree.leaves(draws), jax.tree.leaves(block)):
                whole[:, begin:end] = part[:, : end - begin]
            progress.report(done, "warm-up" if done < first else "sampling")
    assert draws is not None
    return chains, draws
