"""probprim's gain over its peers, by problem, from the data files. Above 1 it is ahead."""

import re
from collections.abc import Callable

from results import read

Gains = dict[str, dict[str, float]]
PEERS = ("NumPyro", "BlackJAX", "nutpie")
NUMBER = r"\d[\d,]*\.?\d*"


def number(cell: str) -> float | None:
    """That with which a cell begins. It is None for a run that failed or disagreed."""
    found = re.match(NUMBER, cell)
    return float(found[0].replace(",", "")) if found and "R-hat" not in cell else None


def _best(row: dict[str, str], names: tuple[str, ...], pick: Callable) -> float | None:
    cells = (number(cell) for name, cell in row.items() if name.startswith(names))
    return pick(filter(None, cells), default=None)


def _ratios(table: str, above: Callable, below: Callable) -> dict[str, float]:
    pairs = {next(iter(row.values())): (above(row), below(row)) for row in read(table)}
    return {name: a / b for name, (a, b) in pairs.items() if a and b}


def _column(name: str) -> Callable[[dict[str, str]], float | None]:
    return lambda row: number(row[name])


def of_nuts() -> Gains:
    ours = _column("probprim")
    return {
        "Warm, over NumPyro's defaults": _ratios("nuts_warm", ours, _column("NumPyro")),
        "Warm, over the best peer": _ratios("nuts_warm", ours, lambda x: _best(x, PEERS, max)),
        "Cold, over the fastest peer": _ratios("nuts_cold", lambda x: _best(x, PEERS, min), ours),
    }


def of_hard_posteriors() -> Gains:
    """Those on which probprim converges, and some peer finishes."""
    rows = [row for row in read("hard") if not row["Agree (most divergences)"].startswith("0")]
    cells = {row["Posterior"]: list(map(number, row["Gains"].split(", "))) for row in rows}
    titles = ("Warm, over NumPyro", "Warm, over the best peer", "Cold, over NumPyro")
    return {title: {k: x[i] for k, x in cells.items() if x[i]} for i, title in enumerate(titles)}


def of_many_chains() -> Gains:
    return {
        f"{name} over BlackJAX's": _ratios("many_chains", _column(name), _column(peer))
        for name, peer in (("chees", "BlackJAX ChEES"), ("mams", "BlackJAX MAMS"))
    }


def of_approximations() -> Gains:
    """In the time to a good fit, on the posteriors where `vi` makes one."""

    def milliseconds(cell: str) -> float | None:
        return number(cell.rpartition(", ")[2])

    def if_good(row: dict[str, str]) -> float | None:
        return milliseconds(row["vi"]) if row["vi"].startswith("**") else None

    gains = _ratios("approximations", lambda row: milliseconds(row["NumPyro SVI"]), if_good)
    return {"vi over NumPyro's SVI": gains}


def of_enumeration() -> Gains:
    gains = _ratios("enumeration", _column("NumPyro, ms"), _column("probprim, ms"))
    return {"A gradient, over NumPyro's enumeration": gains}


def of_smc() -> Gains:
    return {
        f"{x}, over BlackJAX": _ratios("smc", _column(f"{x}: BlackJAX"), _column(f"{x}: `smc`"))
        for x in ("Moments", "Evidence")
    }


def of_langevin() -> Gains:
    rows = read("langevin")
    names = [f"correlation {x['Correlation of the columns']}, error {x['Error']}" for x in rows]
    return {
        f"{kernel} over BlackJAX's SGLD": {
            name: float(row["BlackJAX's SGLD"]) / float(row[f"`{kernel}`"])
            for name, row in zip(names, rows)
        }
        for kernel in ("sgld", "sghmc")
    }
