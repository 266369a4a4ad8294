"""Reads data and reference draws from a copy of posteriordb."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np


def _read(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def _database(root: Path) -> Path:
    return root / "posterior_database" if (root / "posterior_database").is_dir() else root


def load_data(root: Path, posterior: str) -> dict[str, Any]:
    data = _read(_database(root) / "data" / "data" / f"{posterior.split('-')[0]}.json.zip")
    return {name: np.asarray(x) if isinstance(x, list) else x for name, x in data.items()}


def load_reference(root: Path, posterior: str) -> dict[str, np.ndarray]:
    """Draws by site name, shaped (chain, draw, element)."""
    folder = _database(root) / "reference_posteriors" / "draws" / "draws"
    chains = _read(folder / f"{posterior}.json.zip")
    columns: dict[str, dict[int, list]] = {}
    for label in chains[0]:
        name, index = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", label).groups("1")
        columns.setdefault(name, {})[int(index)] = [chain[label] for chain in chains]
    return {name: np.stack([x[i] for i in sorted(x)], axis=-1) for name, x in columns.items()}
