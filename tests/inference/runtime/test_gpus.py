"""The compiler's options for a GPU, and the notice that one is installed but unused."""

import os
import subprocess
import sys

import pytest

from probprim._util import devices
from probprim.inference.runtime import gpus


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.setattr(devices, "is_nvidia", lambda: True)


def test_only_nvidias_cards_get_its_options(monkeypatch):
    monkeypatch.setattr(devices, "is_nvidia", lambda: False)
    assert gpus.compiler_options() == {}


def test_an_option_that_xla_does_not_know_is_left_out(nvidia, monkeypatch):
    known = dict(gpus.FOR_NVIDIA)
    monkeypatch.setitem(gpus.FOR_NVIDIA, "xla_gpu_of_a_past_release", True)
    assert gpus.compiler_options() == known


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_users_flags_win(in_a_file, nvidia, monkeypatch, tmp_path):
    known = gpus.compiler_options()
    flags = "--xla_gpu_enable_command_buffer= --xla_gpu_enable_triton_gemm=true"
    (tmp_path / "flags").write_text(flags)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_a_file else flags)
    assert known.keys() - gpus.compiler_options().keys() == {
        "xla_gpu_enable_command_buffer",
        "xla_gpu_enable_triton_gemm",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("platforms", "count"), [("", 1), ("cpu", 0)])
def test_a_plugin_that_did_not_load_is_mentioned_once(platforms, count, tmp_path):
    plugin = tmp_path / "jax_plugins" / "xla_cuda12"
    plugin.mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize(): pass")
    code = """if True:
        import jax, numpyro.distributions as dist, probprim as pp
        from probprim import inference
        for _ in range(2):
            inference.laplace(lambda: pp.sample("x", dist.Normal()))(jax.random.key(0))"""
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    changes = {"PYTHONPATH": paths, "JAX_PLATFORMS": platforms, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", code]
    run = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert run.returncode == 0 and run.stderr.count("has fallen back to the CPU") == count
