"""The data files from which the manual's tables and charts are made: a CSV file for each table."""

import csv
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(os.environ.get("RESULTS") or Path(__file__).parent / "results")


def read(name: str) -> list[dict[str, str]]:
    path = FOLDER / f"{name}.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def record(name: str, header: Iterable[str], rows: Iterable[Iterable[str]], keys: int = 1) -> None:
    """Prints each row and saves it at once, into the saved row with the same first `keys` cells.

    The other rows and columns stay, so a run of one problem or one sampler renews only its cells.
    Each row that is written gets the commit that is checked out.
    """
    header = list(header)
    print(f"\n{name}: {' | '.join(header)}", flush=True)
    for cells in rows:
        new, table = dict(zip(header, cells, strict=True)), read(name)
        print(" | ".join(new.values()), flush=True)
        new["Commit"] = _commit()
        same = [row for row in table if all(row[x] == new[x] for x in header[:keys])]
        if same:
            same[0].update(new)
        else:  # It goes after the last row with the same first cell, or else at the end.
            kin = [i for i, row in enumerate(table) if row[header[0]] == new[header[0]]]
            table.insert(kin[-1] + 1 if kin else len(table), new)
        _write(name, table)


def note(name: str, measure: str, value: str) -> None:
    """A row of a table whose figures are each of their own kind."""
    record(name, ["Measure", "Value"], [[measure, value]])


def _commit() -> str:
    """Returns the short hash of the checkout. In a copy with no history, `COMMIT` can give it."""
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short=7", "HEAD"]
    return (
        os.environ.get("COMMIT")
        or subprocess.run(command, capture_output=True, text=True).stdout.strip()
    )


def _write(name: str, table: list[dict[str, str]]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    named = dict.fromkeys(column for row in table for column in row if column != "Commit")
    columns = [*named, "Commit"]
    unfinished = FOLDER / f"{name}.part"
    with unfinished.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
    unfinished.replace(FOLDER / f"{name}.csv")


def figure(x: float) -> str:
    return f"{float(f'{x:.3g}'):,.0f}" if x >= 10 else f"{x:.2g}" if x < 1 else f"{x:.1f}"
