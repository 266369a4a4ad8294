"""probprim's gain over its peers, by problem, from the data files. Above 1 it is ahead."""

import re
from collections.abc import Callable

from results import read

Gains = dict[str, dict[str, float]]
# A name that ends in a full stop is whole. Any other stands for all of that library's settings.
PEERS = {
    "NumPyro's defaults": ("NumPyro.",),
    "stanli": ("stanli",),
    "the best peer": ("stanli", "NumPyro", "BlackJAX", "nutpie"),
}
NUMBER = r"\d[\d,]*\.?\d*"


def number(cell: str) -> float | None:
    """That with which a cell begins. It is None for a run that failed or disagreed."""
    found = re.match(NUMBER, cell)
    return float(found[0].replace(",", "")) if found and "R-hat" not in cell else None


def _ratios(table: str, above: Callable, below: Callable) -> dict[str, float]:
    pairs = {next(iter(row.values())): (above(row), below(row)) for row in read(table)}
    return {name: a / b for name, (a, b) in pairs.items() if a and b}


def _column(name: str) -> Callable[[dict[str, str]], float | None]:
    return lambda row: number(row[name])


def _nuts(column: str, samplers: tuple[str, ...], pick: Callable) -> dict[str, float]:
    """Picks, for each posterior, among the samplers whose names begin with one of those given.

    A first answer that was stopped counts as one at its limit, which favours that sampler.
    """
    found: dict[str, list[float]] = {}
    for row in read("nuts"):
        value = number(row[column].removeprefix("over "))
        if value and f"{row['Sampler']}.".startswith(samplers):
            found.setdefault(row["Posterior"], []).append(value)
    return {posterior: pick(values) for posterior, values in found.items()}


def _over_peers(column: str, pick: Callable) -> Gains:
    ours = _nuts(column, ("probprim.",), pick)
    power = 1 if pick is max else -1
    return {
        title: {name: (ours[name] / x) ** power for name, x in theirs.items() if name in ours}
        for title, peers in PEERS.items()
        for theirs in [_nuts(column, peers, pick)]
    }


def of_first_answers() -> Gains:
    gains = _over_peers("Seconds to 400 effective draws", min)
    return {f"First answer, over {title}": some for title, some in gains.items()}


def of_warm_runs() -> Gains:
    return {f"Warm, over {title}": some for title, some in _over_peers("Warm, ESS/s", max).items()}


def of_hard_posteriors() -> Gains:
    gains = of_first_answers() | of_warm_runs()
    return {
        f"{title}, on the hard posteriors": {k: x for k, x in some.items() if "as written" in k}
        for title, some in gains.items()
    }


def of_many_chains() -> Gains:
    return {
        f"{name} over BlackJAX's": _ratios("many_chains", _column(name), _column(peer))
        for name, peer in (("chees", "BlackJAX ChEES"), ("mams", "BlackJAX MAMS"))
    }


def of_approximations() -> Gains:
    """In the time to a good fit, on the posteriors where `vi` makes one."""
    rows = read("approximations")
    theirs = {x["Posterior"]: number(x["ms"]) for x in rows if x["Method"] == "NumPyro SVI"}
    ours = (x for x in rows if x["Method"] == "vi" and x["Accurate"] == "yes")
    gains = {x["Posterior"]: theirs[x["Posterior"]] / number(x["ms"]) for x in ours}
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
