"""`compare` measures what it says, for any kind of result."""

import functools
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, close, inference_warnings, model_error

import probprim as pp
from probprim import inference
from probprim.inference.runtime import progress

REFERENCE = {"x": np.array([[[-1.0, 8.0], [1.0, 12.0]]] * 3)}  # Means 0 and 10, sds 1 and 2.


def model():
    pp.sample("x", dist.Normal(np.array([0.0, 10.0]), np.array([1.0, 2.0])))


def returning(result):
    return lambda model: lambda key: result


def test_errors_costs_warnings_and_refusals():
    keys = []

    def doubtful(model):
        def run(key):
            keys.append(tuple(np.asarray(jax.random.key_data(key))))
            warnings.warn("Too short.", inference.InferenceWarning, stacklevel=1)
            return {"x": np.array([[-1.0, 7.0], [1.0, 13.0]])}

        return run

    def choosy(one):
        if one is not model:
            raise pp.ModelError("not this one.")
        return lambda key: {"x": np.full((2, 2), np.nan)}

    draws = {"x": np.array([[-1.0, 9.0], [1.0, 13.0], [99.0, 99.0]])}
    weighted = [
        returning(SimpleNamespace(samples=draws, log_weights=[2, 2, -np.inf], num_gradients=n))
        for n in (10, 2000)
    ]
    with inference_warnings() as texts:
        report = inference.compare(
            {"first": model, "<second>": lambda: model()},
            {"weighted": weighted, "doubtful": doubtful, "choosy": choosy},
            reference={"first": REFERENCE, "<second>": REFERENCE},
            num_seeds=3,
            measures={"is dict": lambda result: isinstance(result, dict)},
        )(KEY)
    assert texts == ["choosy failed on <second>: not this one."]
    assert len(report.runs) == 3 * (4 + 3) and len(set(keys)) == 3 and keys[:4] == keys[4:]
    found = {run[1:3]: run for run in report.runs}
    close(found["weighted", 1][4:6], (0.5, 0.0))
    assert found["weighted", 1].num_gradients == 2000
    close(found["doubtful", 0][4:6], (0.0, 0.5))
    assert found["choosy", 0].mean_error == np.inf
    assert found["doubtful", 0].warnings == ("Too short.",)
    assert re.search(r"first: weighted \[1\] +0.5 +0 +\S+ +\S+ +2,000 .* 0 +0/3", repr(report))
    assert re.search(r"first: doubtful +0 +0.5 +\S+ +- +- .* 1 +3/3", repr(report))
    assert "&lt;second&gt;: doubtful" in report._repr_html_()

    pytest.importorskip("matplotlib").use("agg")
    figure = report.plot()
    assert [axis.get_xlabel() for axis in figure.axes] == ["Gradients", "Seconds"] * 2
    close(figure.axes[0].lines[0].get_xydata(), np.array([[10, 0.5], [2000, 0.5]]))


@pytest.mark.slow
def test_a_fit_against_the_default_reference():
    (run,) = inference.compare(model, {"laplace": inference.laplace}, num_seeds=1)(KEY).runs
    assert run.mean_error < 0.05 and run.sd_error < 0.05
    assert run.num_gradients > 0 and run.seconds > 0


@pytest.mark.slow
def test_a_result_as_the_reference_gives_its_weighted_latents():
    def with_record():
        pp.deterministic("twice", 2 * pp.sample("x", dist.Normal()))

    samples = {"x": np.array([-1.0, 1.0, 50.0, 50.0]), "twice": np.arange(4.0)}
    reference = SimpleNamespace(samples=samples, log_weights=[0.0, 0.0, -np.inf, -np.inf])
    algorithms = {"a": returning({"x": np.array([-1.0, 3.0])})}
    report = inference.compare(with_record, algorithms, reference=reference, num_seeds=1)(KEY)
    close(report.runs[0][4:6], (1.0, 1.0))
    pytest.importorskip("matplotlib").use("agg")
    report.plot().canvas.draw()  # No algorithm counts gradients, so one panel is empty.


def test_bad_arguments_are_refused():
    def compared(result, reference=REFERENCE):
        inference.compare(model, {"a": returning(result)}, reference=reference)(KEY)

    with model_error("dict by name"):
        inference.compare(model, [inference.nuts()])
    with model_error("an entry for each"):
        inference.compare({"m": model}, {"a": inference.nuts()}, reference=REFERENCE)
    with model_error("no draws of 'x'"):
        compared({"y": np.zeros((5, 2))})
    with model_error("'x'", "(5, 3)"):
        compared({"x": np.zeros((5, 3))})
    with model_error("nothing varies"):
        compared({"x": np.zeros((5, 2))}, {"x": np.ones((4, 2))})


def test_the_manuals_kernel_is_short():
    page = (Path(__file__).parents[3] / "docs/workbench.md").read_text()
    block = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    assert "inference.Kernel(" in block and block.count("\n") < 40


def test_algorithms_take_turns_and_one_that_fails_late_leaves_no_runs():
    calls = []

    def named(name):
        def fit(key):
            calls.append(name)
            if calls.count("c") == 3 and name == "c":
                raise pp.ModelError("no more.")
            return {"x": np.arange(4.0)}

        return lambda model: fit

    algorithms, reference = {name: named(name) for name in "abc"}, {"x": np.arange(4.0)}
    with pytest.warns(pp.InferenceWarning, match="c failed"):
        report = inference.compare(lambda: None, algorithms, reference=reference, num_seeds=3)(KEY)
    assert "".join(calls) == "aabbcc" + "abc" + "ab"
    assert [(run.algorithm, run.seed) for run in report.runs] == [
        (name, seed) for name in "ab" for seed in range(3)
    ]


@pytest.mark.slow
def test_the_joint_error_shows_up_independent_normals_with_the_right_moments():
    def hyperbola():
        a, b = pp.sample("x", dist.Normal(0, 2), sample_shape=2)
        pp.sample("y", dist.Normal(a * b, 0.2), obs=2.0)

    particles = functools.partial(inference.smc, num_particles=2000)
    reference = inference.smc(hyperbola, num_particles=8000)(jax.random.key(1)).samples

    def independent(model):
        x = reference["x"]
        return lambda key: {"x": x.mean(0) + x.std(0) * jax.random.normal(key, (100_000, 2))}

    algorithms = {"smc": particles, "independent": independent}
    right, wrong = inference.compare(hyperbola, algorithms, reference=reference, num_seeds=1)(
        KEY
    ).runs
    assert wrong.mean_error < 0.02 and right.joint_error < 0.05 < 0.1 < wrong.joint_error


def test_a_fit_inside_compare_shows_no_bar_of_its_own(capsys, monkeypatch):
    def with_bar(model):
        def run(key):
            with progress.Progress(0, 1, None, None) as bar:
                bar.report(1, "inner")
            return {"x": REFERENCE["x"][0]}

        return run

    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with_bar(model)(KEY)
    assert "0/1" in capsys.readouterr().err
    inference.compare(model, {"a": with_bar}, reference=REFERENCE, num_seeds=2)(KEY)
    assert "0/2" in (text := capsys.readouterr().err) and "0/1" not in text
