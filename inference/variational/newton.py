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

# A fit has converged if the error of a mean is at most this, in posterior standard deviations. It
# is a round choice, the error of 100 independent draws. Half of it would need about four times the
# steps.
TOLERANCE = 0.1
# The largest change of a parameter in a difference of gradients. It is about one step of Adam. A
# smaller one would be lost to rounding in float32, and a larger one would leave the quadratic.
_NUDGE = 0.01
# An iteration of conjugate gradients counts as progress if it adds this share to the gain. It is a
# judgement: a lower one lets the search follow noise, and a higher one ends it early in a valley.
_PROGRESS = 0.05
# The lengths that `stepped` tries, down to 1/32 of Newton's step. It is a judgement: a shorter step
# would gain too little to be worth its draws.
_MOST_HALVINGS = 6
# The point is an average over this many times more draws than a gradient here has. It is a
# judgement: a lower one makes examinations dearer, and a higher one noisier.
AVERAGED_PER_DRAW = 4
# The point is thus less noisy than the gradient, so a step of fewer standard errors than this would
# add more noise than it removes bias.
_SIGNIFICANT = 2.5


class Means(NamedTuple):
    """Means over some draws, which are NaN if many of those had no finite gradient."""

    loss: Any
    gradient: Any
    square: Any  # Of the slope along a direction.


# `measure(point, first, count, direction)` uses the `count` draws that are numbered from `first`.
Measure = Callable[[Any, Any, Any, Any], Means]


class Budget(NamedTuple):
    """The draws for one gradient and for one difference of gradients, and the search's limits.

    `patience` is the number of iterations without progress after which the search ends.
    """

    for_gradient: Any
    for_difference: Any
    most_iterations: Any
    patience: int


class Kinds(NamedTuple):
    """Flags for the parameters that the optimiser moves, and for those that may set a mean."""

    is_free: Any
    may_be_mean: Any


class Examination(NamedTuple):
    """What an examination found.

    Attributes:
        distance: The error of a mean, from the point's bias and from its noise.
        step: The part of the Newton step that is certainly no noise.
        length: The length of that part, in posterior standard deviations.
        num_draws: The number of draws that the examination took.
    """

    distance: Any
    length: Any
    step: Any
    num_draws: Any

    @property
    def is_converged(self) -> Any:
        return self.distance <= TOLERANCE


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
    executor: Executor,
    measure: Measure,
    point: Any,
    earlier: Any,
    kinds: Kinds,
    first: Any,
    budget: Budget,
) -> Examination:
    """Returns how far the optimum of the free parameters is from `point`, and a step towards it.

    `point` is the flat vector of parameters, and the draws are numbered from `first`. `earlier` is
    where the round that has just ended began, so that the round's gain can be measured. If that
    round was the first, `earlier` is `point` itself, and no gain is measured.
    """
    xp = namespace(point)
    count, few = budget.for_gradient, budget.for_difference
    is_free = kinds.is_free
    gradient = is_free * measure(point, first, count, point).gradient
    # Two sets of draws for the Hessian: the search's own, and those that are held out.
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
    # Each parameter's share of the squared distance.
    shares = xp.nan_to_num(abs(step * curved) / abs(step * curved).sum())
    of_means = shares * kinds.may_be_mean
    number = _effective_number(shares)
    excess = xp.maximum(claimed - confirmed, 0)  # The slope that fresh draws do not confirm.
    bias = xp.maximum(confirmed - excess / 2 - error * (1 - number**-0.5), 0)
    # All of the bias may lie in one mean. Of the other parameters only the typical one matters.
    square = bias**2 * of_means.sum()
    of_others = 1 - of_means.sum()
    # The search is too noisy to follow a long valley among those. The last round's gain shows one.
    has_past = (earlier != point).any() & ~kinds.may_be_mean.all()
    gain = executor.cond(
        has_past,
        lambda: measure(earlier, first + count, count, unit).loss - fresh.loss,
        lambda: 0 * bias,
    )
    square += of_others * xp.maximum(bias**2 / number, gain / number**0.5)
    # Noise that many means share is small in each.
    noise = xp.maximum(error**2, claimed * excess * (1 - 1 / number)) / AVERAGED_PER_DRAW
    square += noise * of_means.sum() / _effective_number(of_means)
    length = xp.where(bias > _SIGNIFICANT * error, bias, 0)
    return Examination(
        xp.sqrt(square), length, length * unit, (2 + has_past) * count + 4 * few * search.count
    )


def _effective_number(shares: Any) -> Any:
    """Returns how many equal shares would be as concentrated as these."""
    xp = namespace(shares)
    return xp.maximum(xp.nan_to_num(shares.sum() ** 2 / (shares @ shares), posinf=1), 1)


def stepped(
    executor: Executor, measure: Measure, point: Any, verdict: Examination, first: Any, count: Any
) -> tuple[Any, Any]:
    """Returns the point after as much of the step as stays quadratic, and the draws spent."""
    xp = namespace(point)
    here = measure(point, first, count, point)

    def halve(state: tuple) -> tuple:
        """Tries the next length. The state is the number tried, whether one held, and the point."""
        share = 0.5 ** state[0].astype(point.dtype)
        step = share * verdict.step
        rise = measure(point + step, first, count, point).loss - here.loss - here.gradient @ step
        rounding = 8 * xp.finfo(point.dtype).eps * abs(here.loss)
        # A quadratic rises by half of this square above its tangent, and the step gains twice that.
        is_sound = rise <= share * verdict.length**2 + rounding
        return state[0] + 1, is_sound, xp.where(is_sound, point + step, point)

    def goes_on(state: tuple) -> Any:
        return ~state[1] & (state[0] < _MOST_HALVINGS)

    num_tried, _, moved = executor.while_loop(goes_on, halve, (0 * count, count < 0, point))
    return moved, (1 + num_tried) * count
