"""500 fits of eight schools by `calibrate`, beside the usual loop over NumPyro's `MCMC.run`.

python benchmarks/calibration.py

Each fit is one chain of NUTS with 1,000 draws, after the library's own default warm-up, or 400
steps for NumPyro, which has none. Only 20 of NumPyro's fits are timed, and the rest extrapolated.
"""

import functools
import time
from collections.abc import Callable

import jax
import models
import numpyro
from numpyro.infer import MCMC, NUTS, Predictive
from problems import SCHOOLS
from results import figure, record

import probprim as pp
from probprim import inference

NUM_FITS, NUM_TIMED = 500, 20


def ours() -> float:
    start = time.perf_counter()
    run = inference.calibrate(functools.partial(models.eight_schools, pp), num_fits=NUM_FITS)
    report = run(jax.random.key(0), SCHOOLS)
    seconds = time.perf_counter() - start
    print(report)
    return seconds


def numpyro_loop(wrap: Callable) -> float:
    def model(y: jax.Array | None) -> None:
        models.eight_schools(numpyro, SCHOOLS | {"y": y})

    sampler = MCMC(NUTS(model), num_warmup=400, num_samples=1000, progress_bar=False)

    @wrap
    def fit(key: jax.Array, y: jax.Array) -> dict:
        sampler.run(key, y)
        return sampler.get_samples()

    data, times = Predictive(model, num_samples=NUM_TIMED)(jax.random.key(0), None)["y"], []
    for seed, y in enumerate(data):
        start = time.perf_counter()
        jax.block_until_ready(fit(jax.random.key(seed), y))
        times.append(time.perf_counter() - start)
    # What only the first fit pays for is counted once.
    return times[0] + sum(times[1:]) / (NUM_TIMED - 1) * (NUM_FITS - 1)


def main() -> None:
    found = {
        "calibrate, with compilation": ours(),
        "NumPyro's loop": numpyro_loop(lambda fit: fit),
        "NumPyro's loop, with jax.jit around each fit": numpyro_loop(jax.jit),
    }
    rows = ([name, figure(seconds)] for name, seconds in found.items())
    record("calibration", [f"{NUM_FITS} fits", "Seconds"], rows)


if __name__ == "__main__":
    main()
