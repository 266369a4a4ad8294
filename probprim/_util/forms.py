"""The forms of a transport, and the one model of their cost by which a form is chosen.

Every form is exact. They differ in how much of the likelihood's curvature they keep. Keeping more
makes a gradient dearer, and the posterior rounder. The choice counts operations and times nothing,
so that a key repeats its draws.
"""

from collections.abc import Callable, Iterable
from typing import Any

# For each form, from the richest, how many times more work it is presumed to need for an effective
# draw than its cost and size imply. The first four were set on the benchmark's hard posteriors, and
# lean towards the richer forms. A collapsed run pays for drawing its latents afterwards. The last
# two can fail to converge at all, so they are presumed only where the others cost far more.
ROUGHNESS = {
    "collapsed": 1.5,
    "full": 1.0,
    "tied": 6.0,
    "diagonal": 10.0,
    "sitewise": 100.0,
    "noncentred": 150.0,
}
# The roughness presumed of a model with no transport. It is a judgement, above that of any form.
AS_WRITTEN = 200.0
# A collapsed target lacks some latents, so only a sampler can use it.
BIJECTIVE = tuple(ROUGHNESS)[1:]
# The operations that a step of a sampler costs besides the density: a fixed number, and some for
# each coordinate. Both are rough estimates. Larger ones favour the richer forms, since a dear
# gradient then matters less, and smaller ones favour the cheap forms.
_STEP, _STEP_EACH = 1000, 15
# Below about this many coordinates, trajectories are too short to gain from having fewer. It is a
# judgement. A smaller one overrates collapsing a small model, and a larger one underrates it.
_FEW = 20


def work(cost: float, size: int, roughness: float) -> float:
    """Returns the operations for an effective draw, up to a constant, if a gradient takes `cost`.

    Hamiltonian Monte Carlo needs gradients in proportion to the fourth root of the size (Beskos et
    al. 2013).
    """
    return (cost + _STEP + _STEP_EACH * size) * (size + _FEW) ** 0.25 * roughness


def presumed(make: Callable[[str], Any], forms: Iterable[str], emphasis: float = 1.0) -> Any:
    """Returns the target of least presumed work, or None if the model has none of these forms.

    Args:
        make: Returns the target in a form, or None. Each call analyses the model, so none is made
            for a form that could not win even if its transport were free.
        emphasis: The power to which roughness is raised.
    """
    best, least = None, float("inf")
    for form in forms:
        roughness = ROUGHNESS[form] ** emphasis
        if best and least <= work(best.reparameterization.plain_cost, best.size, roughness):
            break
        if target := make(form):
            amount = work(target.reparameterization.cost, target.size, roughness)
            if amount < least:
                best, least = target, amount
    return best
