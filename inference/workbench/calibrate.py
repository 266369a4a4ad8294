"""Simulation-based calibration: whether the truth ranks uniformly among an algorithm's draws.

Latents that are drawn from the prior are also an exact draw from the posterior of the data that
they generate. They are therefore exchangeable with a right algorithm's independent draws, and any
function of them has a uniform rank among those (Talts et al. 2018). Ties are broken at random, so
that this holds for discrete quantities too. The draws are thinned to be nearly independent, and
`uniformity.py` tests the ranks.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error, warn
from probprim._util.keys import as_key

from ..kernels.kernel import Kernel
from ..kernels.nuts import nuts
from ..runtime import arguments, executors, machine
from ..runtime.arrays import take
from ..runtime.progress import Progress
from .algorithms import Algorithm, as_algorithm, draws_of
from .joint import Joint
from .report import Verdict, panels
from .uniformity import Uniformity

# The most panels in the plot, and how many go in a row: round numbers that fit a page.
_PLOTTED, _COLUMNS = 12, 4
# Neighbouring draws that are more correlated than this make extreme ranks too common, and get a
# warning. It is a judgement: a lower value warns of harmless correlation, and a higher one lets a
# right algorithm fail without a reason.
_MOST_CORRELATION = 0.15
# The fits that an accelerator runs at once. It is a round choice, which holds the default 500 in
# one batch: fewer leave the device idle, and more need more memory.
_BATCH_ON_ACCELERATOR = 512


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Verdict):
    """The report of `calibrate`.

    Attributes:
        ranks: By quantity, for each fit, how many of the draws lay below the truth.
    """

    ranks: dict[str, np.ndarray]
    _test: Uniformity

    def plot(self) -> Any:
        """Returns a matplotlib figure of the ranks' ECDF less uniform, for the 12 worst quantities.

        The band is simultaneous: a quantity fails exactly if its line leaves it anywhere.
        """
        worst = self._worst(_PLOTTED)
        names = [name for name in self.ranks if name in worst]
        columns = min(len(worst), _COLUMNS)
        figure, axes = panels(-(-len(names) // columns), columns, (2.7, 2.0))
        shares = np.pad(self._test.shares, 1, constant_values=(0, 1))
        count = len(self.ranks[worst[0]])

        def excess(counts: np.ndarray) -> np.ndarray:
            return np.pad(counts / count - self._test.shares, 1)

        low, high = map(excess, self._test.band(self._threshold))
        for axis, name in zip(axes.flat, names):
            fails = self.p_values[name] < self._threshold
            axis.fill_between(shares, low, high, color="0.88", linewidth=0)
            axis.plot(shares, excess(self._test.ecdf(self.ranks[name])), "C3" if fails else "C0")
            title = f"{name}: {self._symptoms[name]}" if fails else name
            axis.set_title(title, fontsize="medium", parse_math=False)
            axis.set_xlim(0, 1)
        for axis in axes.flat[len(names) :]:
            axis.remove()
        figure.suptitle(self._content()[0])
        figure.supxlabel("Rank of the truth, as a share of the draws", fontsize="medium")
        figure.supylabel("ECDF less uniform", fontsize="medium")
        return figure


def calibrate(
    model: Callable,
    algorithm: Algorithm | None = None,
    *,
    num_fits: int = 500,
    num_draws: int = 31,
    level: float = 0.01,
    batch_size: int | None = None,
    jit: bool = True,
    progress: bool | None = None,
) -> Callable[..., Calibration]:
    """Returns simulation-based calibration (Talts et al. 2018), as a function `(key, *args)`.

    Each fit is to data simulated from the prior, in place of the model's observations. If the
    algorithm is right, each true latent and deterministic value has a uniform rank among the
    draws. So has the log likelihood, which catches an algorithm that ignores the data (Modrák et
    al. 2023). The report has `.passed`, `.p_values`, `.ranks` and `.plot()`.

    Args:
        algorithm: A `Kernel`, by default `nuts()`; or a function such as `inference.vi`, which
            takes a model and returns a function `(key, *args)`.
        num_draws: How many draws are kept from each fit, evenly spaced.
        level: The chance, at most, that a right algorithm fails.
        batch_size: How many fits are vectorised together. By default 512 on an accelerator, and
            on a CPU one for each core.
        jit: Whether to compile one program for all fits. Without, the algorithm may be any Python.

    >>> def model(y):
    ...     pp.sample("y", dist.Normal(pp.sample("m", dist.Normal())), obs=y)
    >>> def prior_only(model):
    ...     return lambda key, y: {"m": jax.random.normal(key, (100,))}
    >>> report = inference.calibrate(model, prior_only)(jax.random.key(0), 0.0)
    >>> report.passed, report.p_values["m"] > 0.01
    (False, True)
    """
    num_fits = arguments.count("num_fits", num_fits, least=2)
    num_draws = arguments.count("num_draws", num_draws)
    level = arguments.probability("level", level)
    if batch_size is None:
        batch_size = 1 if machine.is_cpu() or not jit else _BATCH_ON_ACCELERATOR
    size = min(arguments.count("batch_size", batch_size), num_fits)
    adaptation = algorithm.adaptation if isinstance(algorithm, Kernel) else None
    # A kernel makes about 1,000 draws for every 31 that are kept, so that those are far apart.
    chains, length = (32, 32) if adaptation and adaptation.is_ensemble else (1, 1000)
    method = as_algorithm(
        nuts() if algorithm is None else algorithm,
        num_chains=chains,
        num_samples=length * -(-num_draws // 31),
    )

    def run(key: jax.Array, /, *args: Any, **kwargs: Any) -> Calibration:
        joint = Joint("calibrate", model, args, kwargs)
        fit = functools.partial(_one_fit, joint, method, num_draws, as_key(key))

        def batch(numbers: Any) -> Any:
            if size > 1:
                return jax.vmap(fit)(numbers)
            return jax.tree.map(lambda x: x[None], fit(numbers[0]))

        batches = np.arange(-(-num_fits // size) * size, dtype=np.int32).reshape(-1, size)
        with machine.settings():
            program = executors.current().compile_closure(batch, batches[0]) if jit else batch
            columns = _run_all(program, batches, jit, progress)
        report = _judge(joint.labels, num_draws, level, *(x[:num_fits] for x in columns))
        warn(*report._warnings)
        return report

    return run


def _run_all(program: Callable, batches: np.ndarray, jit: bool, shown: bool | None) -> Any:
    """Runs `program` on each row of fit numbers, and joins each of its results over the rows."""
    parts: list = []
    done = 0
    with Progress(0, len(batches), shown, 1.0) as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", pp.InferenceWarning)  # The ranks judge the fits.
        while done < len(batches):
            rows = batches[done : done + max(progress.stride, machine.num_cores())]
            if jit:
                parts += zip(*executors.current().map(program, rows))
            else:
                parts += map(program, rows)
            done += len(rows)
            progress.report(done, "fits")
    return map(np.concatenate, zip(*parts))


def _one_fit(
    joint: Joint, algorithm: Callable, num_draws: int, key: jax.Array, number: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Simulates one data set, fits it, and returns three arrays with an entry for each quantity.

    They are the truth's rank, the draws' autocorrelation at lag 1, and whether any value is NaN.
    """
    data_key, fit_key, draw_key, tie_key = jax.random.split(jax.random.fold_in(key, number), 4)
    truth, observed = joint.simulate(data_key, {})
    result = joint.call(algorithm(observed), fit_key)
    draws = _thinned(
        truth, *draws_of(result, joint.latents, draw_key, num_draws), draw_key, num_draws
    )

    def measure(values: dict) -> jax.Array:
        return joint.quantities(joint.call(pp.trace(pp.substitute(observed, values)), key))

    # One computation for the truth and the draws, so that what is equal ties exactly.
    table = jax.vmap(measure)(jax.tree.map(lambda x, xs: jnp.insert(xs, 0, x, 0), truth, draws))
    true, drawn = table[0], table[1:]
    ties = jax.random.randint(tie_key, true.shape, 0, (drawn == true).sum(0) + 1)
    scores = jnp.sign(drawn[:, None] - drawn).sum(1)  # Centred ranks, which no tail can sway.
    correlation = (scores[1:] * scores[:-1]).sum(0) / jnp.maximum((scores**2).sum(0), 1)
    return (drawn < true).sum(0) + ties, correlation, jnp.isnan(table).any(0)


def _thinned(truth: dict, draws: dict, log_weights: Any, key: jax.Array, count: int) -> dict:
    """Returns `count` of the draws: evenly spaced, or chosen at random if they have weights."""
    for name in truth:
        given, wanted = (jax.tree.map(jnp.shape, x[name]) for x in (draws, truth))
        if jax.tree.map(lambda x: jnp.shape(x)[1:], draws[name]) != wanted or given == wanted:
            raise usage_error(
                f"the algorithm's draws of {name!r} have shape {given}, and the site has {wanted}.",
                "Return the draws along one leading axis.",
            )
    draws = jax.tree.map(lambda xs, x: jnp.asarray(xs).astype(jnp.result_type(xs, x)), draws, truth)
    total = min(map(len, jax.tree.leaves(draws)))
    if total < count:
        raise usage_error(
            f"the algorithm returned {total} draws, and num_draws is {count}.",
            "Ask the algorithm for more, or lower num_draws.",
        )
    if log_weights is None:
        return take(draws, np.arange(1, count + 1) * total // count - 1)
    return take(draws, jax.random.choice(key, total, (count,), p=jax.nn.softmax(log_weights)))


def _judge(
    labels: list[str],
    num_draws: int,
    level: float,
    ranks: np.ndarray,
    correlations: np.ndarray,
    is_nan: np.ndarray,
) -> Calibration:
    """Returns the report, from the results of `_one_fit` with a row for each fit."""
    test, by_name = Uniformity(len(ranks), num_draws + 1), dict(zip(labels, ranks.T))
    faults, cautions = [], []
    if is_nan.any():
        name = labels[is_nan.sum(0).argmax()]
        faults.append(f"{is_nan.any(1).sum()} of the fits gave NaN, most often for {name}.")
    correlations = np.nan_to_num(correlations)
    typical = correlations.mean(0) + 1 / num_draws  # Independent draws give -1 / num_draws.
    noise = np.maximum(correlations.std(0), num_draws**-0.5) / len(ranks) ** 0.5
    is_high = (typical > _MOST_CORRELATION + 4 * noise) & correlations.any(0)
    if is_high.any():
        worst = np.where(is_high, typical, 0).argmax()
        cautions.append(
            f"The thinned draws of {labels[worst]} have autocorrelation {typical[worst]:.2f}, "
            "which can fail a right algorithm. Run it for longer, or lower num_draws."
        )
    return Calibration(
        p_values={name: test.p_value(x) for name, x in by_name.items()},
        _level=level,
        _title=f"Calibration by {len(ranks):,} fits",
        _symptoms={name: _symptom(x, num_draws) for name, x in by_name.items()},
        _faults=faults,
        _warnings=cautions,
        ranks=by_name,
        _test=test,
    )


def _symptom(ranks: np.ndarray, num_draws: int) -> str:
    """Names the draws' fault, by the ranks' mean or variance, whichever is further off."""
    # A uniform variable has variance 1 / 12. Once it is standardised, its square has variance 0.8.
    white = ((ranks + 0.5) / (num_draws + 1) - 0.5) * 12**0.5
    shift, spread = white.mean(), (white.var() - 1) / 0.8**0.5
    if abs(shift) > abs(spread):
        return "too low" if shift > 0 else "too high"
    return "too narrow" if spread > 0 else "too wide"
