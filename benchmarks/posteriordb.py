"""Reads data and reference draws from a copy of posteriordb, and compares draws with them."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MAX_Z = 4.5
MAX_R_HAT = 1.01
MIN_ESS = 400


def _read(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def _database(root: Path) -> Path:
    return root / "posterior_database" if (root / "posterior_database").is_dir() else root


def load_data(root: Path, posterior: str) -> dict[str, Any]:
    data = _read(_database(root) / "data" / "data" / f"{posterior.split('-')[0]}.json.zip")
    return {name: np.asarray(x) if isinstance(x, list) else x for name, x in data.items()}


def load_reference(root: Path, posterior: str) -> dict[str, np.ndarray]:
    """Draws shaped (chain, draw), by 1-based names such as `beta[2]`."""
    folder = _database(root) / "reference_posteriors" / "draws" / "draws"
    chains = _read(folder / f"{posterior}.json.zip")
    return {name: np.array([chain[name] for chain in chains]) for name in chains[0]}


def select(samples: dict[str, Any], label: str) -> np.ndarray:
    name, *indices = re.findall(r"\w+", label)
    return np.asarray(samples[name], float)[(..., *(int(i) - 1 for i in indices))]


class Agreement(NamedTuple):
    """The worst of each measure, over the quantities that the reference reports."""

    z: float
    r_hat: float
    ess: float

    @property
    def holds(self) -> bool:
        return self.z <= MAX_Z and self.r_hat < MAX_R_HAT and self.ess >= MIN_ESS


def compare(samples: dict[str, Any], reference: dict[str, np.ndarray]) -> Agreement:
    """Means and mean squared deviations, in combined Monte Carlo errors. ArviZ is the judge."""
    import arviz

    def mcse(draws: np.ndarray) -> float:
        return draws.std(ddof=1) / np.sqrt(float(arviz.ess(draws, method="mean")))

    scores, r_hats, sizes = [], [], []
    for label, theirs in reference.items():
        ours, centre = select(samples, label), theirs.mean()
        for a, b in ((ours, theirs), ((ours - centre) ** 2, (theirs - centre) ** 2)):
            scores.append(abs(a.mean() - b.mean()) / np.hypot(mcse(a), mcse(b)))
        r_hats.append(float(arviz.rhat(ours)))
        sizes.append(float(arviz.ess(ours, method="bulk")))
    return Agreement(float(np.max(scores)), float(np.max(r_hats)), float(np.min(sizes)))
