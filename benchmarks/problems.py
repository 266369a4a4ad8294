"""What the benchmarks fit: each problem's model, data, settings and reference."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import agreement
import hierarchies
import models
import numpy as np
import posteriordb
from scipy import signal, special

SCHOOLS = {
    "J": 8,
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def logistic_data(num_rows: int = 100_000, num_columns: int = 100) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, num_columns))
    beta = rng.normal(size=num_columns) / np.sqrt(num_columns)
    return {"X": x, "y": rng.binomial(1, special.expit(x @ beta))}


def volatility_data(num_steps: int = 2500) -> dict[str, Any]:
    shocks, noise = np.random.default_rng(0).normal(size=(2, num_steps))
    h = signal.lfilter([0.25], [1, -0.95], shocks)
    return {"y": np.exp((h - 1) / 2) * noise}


def gaussian_data(size: int = 1000) -> dict[str, Any]:
    """The correlation matrix has condition number 360, and the scales span a factor of 10,000."""
    return {"scales": np.geomspace(0.01, 100, size), "rho": 0.9}


class Problem(NamedTuple):
    """`model` names a function in models.py. `source` is posteriordb's name, or makes the data."""

    model: str
    source: str | Callable[[], dict[str, Any]]
    suits_dense_metric: bool = True
    limit_seconds: float = 120
    # For a model of hierarchies.py, how it draws its effects and chains.
    form: type[hierarchies.Centred] | None = None
    # A peer that would pass the time limit runs only this share of its warm-up and draws.
    share_for_peers: float = 1
    # A peer's chains may all sit in a mode of negligible mass, and so be no reference.
    has_false_mode: bool = False

    def program(self, ppl: Any) -> Callable:
        """The model in this library, as a function of the data."""
        if self.form is None:
            return functools.partial(getattr(models, self.model), ppl)
        return functools.partial(getattr(hierarchies, self.model), self.form(ppl))

    @property
    def has_reference_draws(self) -> bool:
        return isinstance(self.source, str) and "-" in self.source

    def data(self, root: Path) -> dict[str, Any]:
        return self.source() if callable(self.source) else posteriordb.load_data(root, self.source)

    def reference(self, root: Path) -> agreement.Moments | None:
        if self.has_reference_draws:
            return agreement.moments(posteriordb.load_reference(root, self.source))
        if self.source is gaussian_data:
            return agreement.exact(0.0, gaussian_data()["scales"] ** 2)
        return None


PROBLEMS = {
    "eight_schools": Problem("eight_schools", "eight_schools-eight_schools_noncentered"),
    "kidiq": Problem("kidiq", "kidiq-kidscore_momiq"),
    "earnings": Problem("earnings", "earnings-earn_height"),
    "mesquite": Problem("mesquite", "mesquite-logmesquite"),
    "sblrc": Problem("sblrc", "sblrc-blr"),
    "arK": Problem("ark", "arK-arK"),
    "garch": Problem("garch", "garch-garch11"),
    "hmm_example": Problem("hmm_example", "hmm_example-hmm_example"),
    "gauss_mix": Problem("gauss_mix", "low_dim_gauss_mix-low_dim_gauss_mix"),
    "lotka_volterra": Problem("lotka_volterra", "hudson_lynx_hare-lotka_volterra"),
    "radon_mn": Problem("radon", "radon_mn"),
    "radon_all": Problem("radon", "radon_all"),
    "irt_2pl": Problem("irt_2pl", "irt_2pl"),
    "gp_pois_regr": Problem("gp_pois_regr", "gp_pois_regr-gp_pois_regr"),
    "diamonds": Problem("diamonds", "diamonds-diamonds", limit_seconds=300),
    "gaussian": Problem("gaussian", gaussian_data, suits_dense_metric=False),
    "volatility": Problem("volatility", volatility_data, suits_dense_metric=False),
    "logistic": Problem("logistic", logistic_data, limit_seconds=900),
}

_HARD = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "radon_slopes": "radon_mn",
    "rats": "rats_data",
    "seeds": "seeds_data",
    "pilots": "pilots",
    "gp_pois": "gp_pois_regr-gp_pois_regr",
    "drivers": "uk_drivers",
    "volatility": hierarchies.volatility_data,
    "horseshoe": hierarchies.horseshoe_data,
    "election88": "election88",
    "bym2": "traffic_accident_nyc",
    "ovarian": "ovarian",
    "crossed": hierarchies.crossed_data,
    "seasons": "uk_drivers",
    "drug": hierarchies.drug_data,
}
FORMS = {
    "as written": hierarchies.Centred,
    "centred": hierarchies.Vectorised,
    "non-centred": hierarchies.NonCentred,
}
EVERY_PROBLEM = PROBLEMS | {
    f"{name}, {label}": Problem(
        name,
        source,
        limit_seconds=600 if name == "ovarian" else 120,
        form=form,
        share_for_peers={"election88": 0.1, "crossed": 0.25}.get(name, 1),
        has_false_mode=name == "drug",
    )
    for name, source in _HARD.items()
    for label, form in FORMS.items()
}
HARD_POSTERIORS = [f"{name}, as written" for name in _HARD]
POSTERIORS = [*PROBLEMS, *HARD_POSTERIORS]


def forms_of(posterior: str, is_peer: bool) -> list[str]:
    """A peer gets a hard posterior in each of the two forms that an expert would try."""
    name, _, form = posterior.partition(", ")
    if not (form and is_peer):
        return [posterior]
    # bym2 has no effects that a form would change.
    return [f"{name}, non-centred"] + [f"{name}, centred"] * (name != "bym2")
