"""Progress, interrupts and checkpoints: however a run is stopped, it goes on to the same draws."""

import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import line
import numpy as np
import pytest
from helpers import KEY, close, inference_warnings, model_error, tolerated
from line import MEAN, Line, X, Y, regression

import probprim as pp
from probprim import inference
from probprim.inference.runtime import checkpoints, executors, progress
from probprim.inference.sampling import pilots, sampler


def assert_same_run(found, whole):
    close((found.samples, found.stats), (whole.samples, whole.stats), 0)
    assert found.num_gradients == whole.num_gradients


def finished(posterior):
    return inference.resume(regression, num_samples=None)(posterior, X, Y)


def interrupt_at(patch, iteration):
    run = sampler.Sampler.advance

    def interrupted(self, target, chains, first_kept, stop):
        if stop > iteration:
            raise KeyboardInterrupt
        return run(self, target, chains, first_kept, stop)

    patch.setattr(progress, "_stride", lambda rate: 50)
    patch.setattr(sampler.Sampler, "advance", interrupted)


def every_checkpoint(patch):
    paths, save = [], inference.Posterior.save

    def numbered(self, path):
        paths.append(Path(path).with_name(f"{len(paths)}.npz"))
        save(self, paths[-1])

    patch.setattr(inference.Posterior, "save", numbered)
    return paths


@pytest.mark.parametrize(("iteration", "num_draws"), [(50, 0), (100, 0), (250, 0), (450, 50)])
def test_an_interrupt_loses_nothing(iteration, num_draws, tmp_path):
    whole = line.posterior()
    with pytest.MonkeyPatch.context() as patch, inference_warnings() as seen:
        interrupt_at(patch, iteration)
        part = inference.mcmc(regression, checkpoint=tmp_path / "run")(KEY, X, Y)
    assert len(seen) == 1 and f"interrupted after {num_draws} of 1000" in seen[0]
    assert f"stopped {1000 - num_draws} draws short" in repr(part)
    close(part.samples, jax.tree.map(lambda x: np.asarray(x)[:, :num_draws], whole.samples), 0)
    assert_same_run(finished(part), whole)
    assert_same_run(finished(inference.load(tmp_path / "run")), whole)
    if not num_draws:
        with model_error("stopped in warm-up"):
            part.summary()


def test_an_interrupt_in_a_later_block_of_draws(monkeypatch):
    whole = inference.mcmc(regression, num_samples=1500)(KEY, X, Y)
    interrupt_at(monkeypatch, 1650)
    with tolerated("interrupted"):
        part = inference.mcmc(regression, num_samples=1500)(KEY, X, Y)
    close(part.samples["mean"], np.asarray(whole.samples["mean"])[:, :1250], 0)


def test_an_interrupt_with_nothing_to_keep_is_raised(monkeypatch):
    interrupt_at(monkeypatch, 0)
    with pytest.raises(KeyboardInterrupt):
        inference.mcmc(regression)(KEY, X, Y)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="It needs POSIX signals.")
def test_an_interrupt_does_not_wait_for_the_program_under_way():
    release, ended = threading.Event(), threading.Event()

    def program(row):
        release.wait(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(20)
        ended.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            executors.current().map(program, np.zeros(1))
        assert not ended.is_set()
    finally:
        release.set()
        signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_every_checkpoint_resumes_through_several_rounds_of_pilots(tmp_path, monkeypatch):
    monkeypatch.setattr(
        pilots.PilotLoop, "_is_good", lambda _, chains: chains.state.position[:, 2] > 1.5
    )
    options = {"init": {"line": Line(0.0, 0.0)}}
    whole = inference.mcmc(regression, **options)(KEY, X, Y)
    paths = every_checkpoint(monkeypatch)
    run = inference.mcmc(regression, checkpoint=tmp_path / "run", checkpoint_every=70, **options)
    assert_same_run(run(KEY, X, Y), whole)
    loaded = [inference.load(path) for path in paths]
    assert {int(x.state.pilots.round) for x in loaded if x.state.pilots} >= {0, 1}
    for one in loaded[:3] + loaded[3::6]:
        assert_same_run(finished(one), whole)
    close(finished(loaded[-1]).stats, whole.stats, 0)


@pytest.mark.slow
def test_a_new_process_makes_the_same_draws_and_its_death_spoils_no_file(tmp_path, monkeypatch):
    paths = every_checkpoint(monkeypatch)
    inference.mcmc(regression, checkpoint=tmp_path / "run", checkpoint_every=50)(KEY, X, Y)
    chosen = [paths[0], paths[8]]  # Step 50 of warm-up, and draw 50.
    assert [inference.load(path).state.chains.iteration[0] for path in chosen] == [50, 450]
    command = [sys.executable, Path(__file__).with_name("another_process.py"), tmp_path]
    paths = os.pathsep.join(str(Path(x.__file__).parents[n]) for x, n in ((line, 0), (pp, 1)))
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": paths}
    ended = subprocess.run(command + chosen, env=env, timeout=300)
    assert ended.returncode == 9
    for path in chosen:
        assert_same_run(inference.load(path, like=line.posterior()), line.posterior())


@pytest.mark.slow
def test_an_ensemble_resumes_to_the_same_draws(tmp_path, monkeypatch):
    options = {"kernel": inference.chees(), "num_chains": 8}
    whole, paths = inference.mcmc(regression, **options)(KEY, X, Y), every_checkpoint(monkeypatch)
    inference.mcmc(regression, checkpoint=tmp_path / "run", checkpoint_every=90, **options)(
        KEY, X, Y
    )
    for path in paths[0:6:2]:
        assert_same_run(finished(inference.load(path)), whole)


def test_checkpoints_go_by_the_clock_and_a_full_disk_ends_no_run(tmp_path, monkeypatch):
    def fail(self, path):
        raise OSError("No space left")

    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(inference.Posterior, "save", fail)
    with inference_warnings() as seen:
        found = inference.mcmc(regression, checkpoint=tmp_path / "run")(KEY, X, Y)
    assert len(seen) > 1 and all("No space left" in text for text in seen)
    assert_same_run(found, line.posterior())


def test_a_checkpoint_that_cannot_be_written_is_refused_at_once(tmp_path):
    with model_error("cannot be written"):
        inference.mcmc(regression, checkpoint=tmp_path / "absent" / "run")(KEY, X, Y)
    with model_error("under jit"):
        jax.jit(inference.mcmc(regression, checkpoint=tmp_path / "run"))(KEY, X, Y)
    with model_error("checkpoint=path"):
        inference.mcmc(regression, checkpoint_every=5)(KEY, X, Y)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def eager_bar(monkeypatch):
    bar = progress.tqdm
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_stride", lambda rate: 200)
    monkeypatch.setattr(progress, "tqdm", lambda **options: bar(mininterval=0, **options))


@pytest.mark.parametrize(("stream", "name"), [(Terminal, "stderr"), (Notebook, "stdout")])
def test_a_person_sees_one_bar_with_the_phase(stream, name, eager_bar, monkeypatch):
    whole = line.posterior()
    streams = {"stdout": stream(), "stderr": stream()}
    for key, one in streams.items():
        monkeypatch.setattr(sys, key, one)
    assert_same_run(inference.mcmc(regression)(KEY, X, Y), whole)
    text = streams.pop(name).getvalue()
    assert all(phase in text for phase in ("pilot chains", "warm-up", "sampling, 0 diverged"))
    assert "\n" not in text and not streams.popitem()[1].getvalue()


@pytest.mark.slow
def test_a_fit_shows_its_elbo_and_changes_nothing(eager_bar, capsys):
    quiet = line.fit()
    assert capsys.readouterr().err == ""
    close(inference.vi(regression, progress=True)(KEY, X, Y).params, quiet.params, 0)
    assert f"ELBO {quiet.elbo:.2f}"[:-1] in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("guide", [None, inference.custom_guide(line.guide, line.START)])
def test_an_interrupted_fit_is_the_fit_so_far(guide, monkeypatch):
    calls = []

    def interrupted(*_):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "report", interrupted)
    with inference_warnings() as seen:
        fit = inference.vi(regression, guide, num_steps=1000)(KEY, X, Y)
    assert len(calls) == 2 and len(fit.losses) == 500
    assert len(seen) == 1 and "interrupted" in seen[0]
    assert not fit.converged and np.isnan(fit.khat)
    close(fit.elbo, line.fit().elbo, 0.03)
    close(np.mean(fit.sample(KEY, 4000)["line"], axis=1), MEAN, 0.08)
