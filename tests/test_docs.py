"""Runs the code in the manual, the docstrings and the examples."""

import doctest
import re
import runpy
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import MAX_Z

import probprim as pp
from probprim import inference

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(module, name) for module in (pp, inference) for name in module.__all__}


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_blocks(page)], ids=lambda p: p.name
)
def test_a_pages_code_runs_and_its_assertions_hold(page):
    exec(compile("\n".join(code_blocks(page)), str(page), "exec"), {"__name__": __name__})


def test_links_between_pages_resolve():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            found = page.parent / link if link else page
            assert found.exists(), (page, link)
            titles = re.findall(r"^#+ (.*)", found.read_text() if anchor else "", re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles]
            assert not anchor or anchor in anchors, (page, link, anchor)


def test_the_manuals_transformations_are_short():
    blocks = [
        block for block in code_blocks(ROOT / "docs/interpreters.md") if "pp.interpret" in block
    ]
    assert len(blocks) >= 2
    assert all(block.count("\n") < 30 for block in blocks)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name):
    names = {"pp": pp, "inference": inference, "jax": jax, "jnp": jnp, "dist": dist}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_the_readmes_figures_are_those_of_the_data_files(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    comparisons = runpy.run_path(f"{ROOT}/benchmarks/comparisons.py")
    first, warm = (
        [statistics.geometric_mean(gains.values()) for gains in comparisons[name]().values()]
        for name in ("of_first_answers", "of_warm_runs")
    )
    readme = (ROOT / "README.md").read_text()
    means = [f"{x:.2g}" for x in (first[0], first[1], warm[0], warm[1])]
    assert re.findall(r"([\d.]+)\s+times", readme) == means
    seconds = {tuple(row.values())[:3] for row in comparisons["read"]("nuts")}
    rows = re.findall(
        r"^\| (.+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", readme.replace("**", ""), re.M
    )
    assert rows
    for posterior, *cells in rows:
        for sampler, cell in zip(("probprim", "stanli", "NumPyro"), cells):
            assert (posterior, sampler, cell) in seconds


def test_a_benchmark_renews_only_the_cells_that_it_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("RESULTS", str(tmp_path))
    record = runpy.run_path(f"{ROOT}/benchmarks/results.py")["record"]
    monkeypatch.setenv("COMMIT", "old")
    record("table", ["Model", "Ours", "Theirs"], [["a", "1", "2"], ["b", "3", "4"]])
    monkeypatch.setenv("COMMIT", "new")
    record("table", ["Model", "Ours"], [["a", "5,000"], ["c", "6"]])
    lines = (tmp_path / "table.csv").read_text().splitlines()
    assert lines == ["Model,Ours,Theirs,Commit", 'a,"5,000",2,new', "b,3,4,old", "c,6,,new"]


@pytest.mark.slow
def test_eight_schools_prints_its_summary(capsys):
    row = runpy.run_path(f"{ROOT}/examples/eight_schools.py")["posterior"].summary()["mu"]
    assert "theta[7]" in capsys.readouterr().out
    # The exact posterior mean, with the schools' effects integrated out.
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    mu, tau = np.meshgrid(np.linspace(-30, 40, 400), np.linspace(0.05, 99.95, 1000))
    variance = tau[..., None] ** 2 + sigma**2
    log_likelihood = -0.5 * ((y - mu[..., None]) ** 2 / variance + np.log(variance)).sum(-1)
    weights = np.exp(log_likelihood - mu**2 / 50) / (1 + tau**2 / 25)
    assert abs(row["mean"] - np.average(mu, weights=weights)) < MAX_Z * row["mcse_mean"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tree", "neural_network"])
def test_an_example_recovers_what_it_simulated(name, optimised):
    made = runpy.run_path(f"{ROOT}/examples/{name}.py")
    means, sds = (made["summary"].column(column) for column in ("mean", "sd"))
    assert np.abs((means - np.array(made["true_values"])) / sds).max() < 4
    assert sds.max() < 0.5  # The priors' are over 1, but for the scales.


@pytest.mark.slow
def test_the_autoencoder_beats_independent_pixels():
    made = runpy.run_path(f"{ROOT}/examples/autoencoder.py")
    assert made["bound"] > made["baseline"] + 3


@pytest.mark.slow
def test_the_custom_objective_is_short_and_widens_the_fit():
    path = ROOT / "examples/custom_objective.py"
    fitted = runpy.run_path(str(path))["fit"].params
    assert abs(fitted.loc[0] - 2) < 0.05 and abs(fitted.scale_tril[0, 0] - 0.5**0.5) < 0.05
    assert path.read_text().count("\n") < 30
