"""Runs the notebooks here, and fails if a cell raises an error or prints a warning.

python examples/run_notebooks.py [--save] [NAME ...]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, record_timing=False).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    for output in (output for output in outputs if output.get("name") == "stderr"):
        raise SystemExit(f"{path.name} warned: {output.text}")
    if not any("image/png" in output.get("data", ()) for output in outputs):
        raise SystemExit(f"{path.name} drew no picture.")
    if save:
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            cell.outputs = [x for x in cell.outputs if not x.get("text", "").startswith("\r")]
        nbformat.write(notebook, path)
    print(path.name, "ran", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="keep the outputs, but for the bars")
    parser.add_argument("names", nargs="*", default=["*"])
    options, folder = parser.parse_args(), Path(__file__).parent
    paths = [path for name in options.names for path in sorted(folder.glob(f"{name}.ipynb"))]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda path: run(path, options.save), paths))
