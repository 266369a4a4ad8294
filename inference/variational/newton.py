"""The one rule for stopping: how far the optimum is, in posterior standard deviations.

With g the loss's gradient and H its Hessian, the Newton decrement (g'H⁻¹g)^½ is the distance to the
optimum in the metric of H. For the means of a guide, H is about the posterior's precision. So the
decrement bounds each mean's error in its own standard deviations, however the parameters are
correlated (Giordano, Ingram and Broderick 2024).

Conjugate gradients find the Newton step, from differences of gradients on common draws. Both g and
H are noisy, and a step that is fitted to noise seems to gain more than it does. So other draws
choose when to stop the search, and measure the slope along the step (as in Martens 2010).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime.arrays import namespace
from ..runtime.executors import Executor

# In posterior standard deviations.
TOLERANCE = 0.1
# The largest change of a parameter in a difference of gradients. It is about one step of Adam. A
# smaller one would be lost to rounding in float32, and a larger one would leave the quadratic.
_NUDGE = 0.01
# An iteration of conjugate gradients counts as progress if it adds this share to the gain.
_PROGRESS = 0.05
_MOST_HALVINGS = 6


class Sums(NamedTuple):
    """Means over some draws, which are NaN if many of those had no finite gradient."""

    loss: Any
    gradient: Any
    square: Any  # Of the slope along a direction.


# `measure(point, first, count, direction)` uses the `count` draws that are numbered from `first`.
Measure = Callable[[Any, Any, Any, Any], Sums]


class Budget(NamedTuple):
    """The draws for one gradient and for one difference of gradients, and the search's limits.

    `patience` is the number of iterations without progress after which the search ends.
    """

    for_gradient: Any
    for_difference: Any
    most_iterations: Any
    patience: int


class Verdict(NamedTuple):
    """Attributes:

    bias: The distance to the optimum along the Newton step, beyond what noise explains.
    noise: The error that the gradient's noise leaves in one parameter.
    step: The part of the Newton step that would remove the bias.
    num_draws: Those that the verdict took.
    """

    bias: Any
    noise: Any
    step: Any
    num_draws: Any

    @property
    def is_converged(self) -> Any:
        return self.bias + self.noise <= TOLERANCE


class _Search(NamedTuple):
    """The state of conjugate gradients. `curved` is the held-out Hessian times the step."""

    count: Any
    residual: Any
    direction: Any
    step: Any
    curved: Any
    best: tuple  # The count, the gain, the step and `curved`, where the gain was highest.
    last_progress: Any


def examine(
    executor: Executor, measure: Measure, point: Any, is_free: Any, first: Any, budget: Budget
) -> Verdict:
    """Returns how far the optimum of the free parameters is, from draws numbered from `first`."""
    xp, (count, few, *_) = namespace(point), budget
    gradient = is_free * measure(point, first, count, point).gradient
    numbers = [first + 2 * count + i * few for i in range(2)]

    def times_hessian(number: Any, vector: Any) -> Any:
        size = _NUDGE / xp.maximum(abs(vector).max(), xp.finfo(point.dtype).tiny ** 0.5)
        ends = [measure(point + x * vector, number, few, point).gradient for x in (size, -size)]
        return is_free * (ends[0] - ends[1]) / (2 * size)

    def iterate(old: _Search) -> _Search:
        own, held_out = (times_hessian(number, old.direction) for number in numbers)
        curvature = old.direction @ own
        length = xp.nan_to_num(old.residual @ old.residual / abs(curvature), posinf=0)
        step, curved = old.step + length * old.direction, old.curved + length * held_out
        residual, count = old.residual - length * own, old.count + 1
        gain = -gradient @ step - abs(step @ curved) / 2
        is_best = (count == 1) | ((curvature > 0) & (gain > old.best[1]))
        best = tuple(
            xp.where(is_best, *pair) for pair in zip((count, gain, step, curved), old.best)
        )
        has_progress = is_best & (gain > old.best[1] + _PROGRESS * abs(gain))
        last_progress = xp.where(has_progress, count, old.last_progress)
        last_progress = xp.where(curvature > 0, last_progress, -budget.patience)
        direction = residual + (residual @ residual) / (old.residual @ old.residual) * old.direction
        return _Search(count, residual, direction, step, curved, best, last_progress)

    def goes_on(search: _Search) -> Any:
        is_hopeful = search.count - search.last_progress < budget.patience
        return is_hopeful & (search.count < budget.most_iterations) & (search.residual != 0).any()

    zero, none = 0 * count, 0 * point
    start = _Search(zero, -gradient, -gradient, none, none, (zero, none.sum(), none, none), zero)
    search = executor.while_loop(goes_on, iterate, start)
    step, curved = search.best[2:]
    # Scaled so, the step is one posterior standard deviation long.
    unit = step / xp.sqrt(xp.maximum(abs(step @ curved), xp.finfo(point.dtype).tiny))
    fresh = measure(point, first + count, count, unit)
    claimed, confirmed = -gradient @ unit, -fresh.gradient @ unit
    error = xp.sqrt(xp.maximum(fresh.square - confirmed**2, 0) / count)
    # Noise that many parameters share is small in each. This is their effective number.
    shares = xp.nan_to_num(abs(step * curved) / abs(step * curved).sum())
    number = 1 / xp.maximum(shares @ shares, 1 / len(point))
    excess = xp.maximum(claimed - confirmed, 0)
    noise = xp.sqrt(xp.maximum(error**2, claimed * excess * (1 - 1 / number)) / number)
    bias = xp.maximum(confirmed - excess / 2 - error * (1 - number**-0.5), 0)
    return Verdict(bias, noise, bias * unit, 2 * count + 4 * few * search.count)


def stepped(
    executor: Executor, measure: Measure, point: Any, verdict: Verdict, first: Any, count: Any
) -> tuple[Any, Any]:
    """Returns the point after as much of the step as stays quadratic, and the draws that took."""
    xp, here = namespace(point), measure(point, first, count, point)

    def halve(state: tuple) -> tuple:
        share = 0.5 ** state[0].astype(point.dtype)
        step = share * verdict.step
        rise = measure(point + step, first, count, point).loss - here.loss - here.gradient @ step
        rounding = 8 * xp.finfo(point.dtype).eps * abs(here.loss)
        # A quadratic rises by half of this square above its tangent, and the step gains twice that.
        is_sound = rise <= share * verdict.bias**2 + rounding
        return state[0] + 1, is_sound, xp.where(is_sound, point + step, point)

    def goes_on(state: tuple) -> Any:
        return ~state[1] & (state[0] < _MOST_HALVINGS)

    num_tried, _, moved = executor.while_loop(goes_on, halve, (0 * count, count < 0, point))
    return moved, (1 + num_tried) * count
