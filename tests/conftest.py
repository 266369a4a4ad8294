import gc
import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

# Test processes share a GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
# The tests spend their time compiling.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--compiler", default="auto", help="the choice of pp.compiler for each test")


def pytest_configure(config):
    # This XLA's older code generator compiles far sooner.
    if jax.__version__.startswith("0.10.") and config.option.markexpr != "usual_compiler":
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
    # The workers share what they compile, in a folder that lasts for this run.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["PROBPRIM_TEST_CACHE"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["PROBPRIM_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    # The collector would search the imported modules again and again, for 5% of the time.
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def compiler(request):
    import probprim as pp

    with pp.compiler(request.config.option.compiler):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised():
    """For a test that takes longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def accelerator():
    from helpers import as_on_an_accelerator  # It starts JAX, which must be configured first.

    with as_on_an_accelerator():
        yield
