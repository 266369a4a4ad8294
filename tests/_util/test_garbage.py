import contextlib
import gc

import numpyro.distributions as dist
import pytest
from helpers import KEY

import probprim as pp
from probprim import inference

USES = {
    "trace": lambda model: pp.trace(model)(KEY),
    "mcmc": lambda model: inference.mcmc(model, num_chains=2, progress=False)(KEY),
}


@pytest.fixture(params=[True, False], ids=["on", "off"])
def was_collecting(request):
    (gc.enable if request.param else gc.disable)()
    yield request.param
    gc.enable()


@pytest.mark.parametrize("use, fails", [("trace", False), ("trace", True), ("mcmc", False)])
def test_the_collector_rests_during_a_trace_and_is_left_as_it_was(was_collecting, use, fails):
    seen = []

    def model():
        seen.append(gc.isenabled())
        pp.sample("x", dist.Normal())
        if fails:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        USES[use](model)
    assert seen and not any(seen)
    assert gc.isenabled() == was_collecting
