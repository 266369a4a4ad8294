"""Finds where a density, or its slope, may jump as a latent changes.

The derivative of an average over draws is the average of the derivatives only if the averaged
function is continuous. So a jump biases a gradient through a draw. A kink, at which the slope
jumps, leaves that gradient right and biases the second derivative.
"""

import itertools
from collections.abc import Collection, Iterator

from numpyro import distributions as dist

from .._util import stack
from .._util.compat import Atom, Equation
from .._util.errors import ModelError
from ..core.staging import Program
from ..jaxpr.calls import function_name
from .influence import Cause, StepTest, influences, jumps_in

# Primitives and functions of `jax.numpy`. Libraries also use them to keep smooth functions stable.
_KINKS = {"abs", "max", "min", "clamp", "clip", "fmax", "fmin", "_interp", "sort", "top_k"}
_KINKS |= {"reduce_max", "reduce_min", "cummax", "cummin", "median", "_quantile", "_ptp"}
_KINKED_ACTIVATIONS = {"relu", "relu6", "leaky_relu", "selu", "sparse_sigmoid"}
_KINKED_ACTIVATIONS |= {"hard_tanh", "hard_sigmoid", "hard_silu"}
KINKED_DENSITIES = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)


def require_smooth(program: Program, names: Collection[str], order: int) -> None:
    """Raises an error if a derivative of this order through draws of these latents is biased."""
    program.sites.check_names(dict.fromkeys(names), "smooth_in", ("latent",))
    for site, cause in _causes(program, names, jumps_in(program.code.jaxpr)):
        if cause.step:
            raise ModelError(
                f"the density of site {site!r} may jump as {cause.name!r} changes, so a "
                "gradient through a draw of that would be biased.",
                cause.step,
                "Write it with smooth functions, or with jnp.maximum, jnp.abs and those of jax.nn. "
                "If it is continuous as it stands, pass check=False. With a guide of your own, "
                f"you can instead use elbo(score=[{cause.name!r}]).",
            )
    if order <= 1:
        return
    for site, name, source in _kinks(program, names):
        raise ModelError(
            f"the slope of the density of site {site!r} may jump as {name!r} changes, so a second "
            "derivative through a draw of that would be biased.",
            source,
            "Use a smooth function, such as jax.nn.softplus, or a smooth density, such as "
            "SoftLaplace. If no draw comes near the kink, pass check=False. With a guide of "
            f"your own, you can instead use elbo(score=[{name!r}]).",
        )


def first_kink(program: Program, names: Collection[str]) -> tuple[str, str] | None:
    """Returns a site whose density or slope may jump with these latents, and its line, or None."""
    causes = _causes(program, names, jumps_in(program.code.jaxpr))
    jumps = ((site, x.step) for site, x in causes if x.step)
    kinks = ((site, source) for site, _, source in _kinks(program, names))
    return next(itertools.chain(jumps, kinks), None)


def _kinks(program: Program, names: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Yields each site whose slope may jump, with the latent that causes that, and the line."""
    for site, cause in _causes(program, names, is_kink):
        specs = program.sites.specs[site]
        classes = (cls for spec in specs for cls in spec.fields.classes())
        if cause.step or any(issubclass(cls, KINKED_DENSITIES) for cls in classes):
            yield site, cause.name, cause.step or specs[0].source


def _causes(
    program: Program, names: Collection[str], test: StepTest
) -> Iterator[tuple[str, Cause]]:
    """Yields each scored site with each named latent that its density reads, itself included."""
    for site, marks in influences(program.code.jaxpr, test).items():
        if program.sites[site].role not in ("deterministic", "hidden"):
            causes = [Cause(site, None), *(x for x in marks if isinstance(x, Cause))]
            for cause in sorted(causes, key=lambda x: (x.name, x.step or "")):
                if cause.name in names:
                    yield site, cause


def is_kink(eqn: Equation, result: Atom) -> bool:
    """Returns whether an equation is a function whose slope jumps, such as `abs` or `relu`."""
    name = function_name(eqn)
    return name in _KINKED_ACTIVATIONS or (name in _KINKS and stack.is_users_own_operation(eqn))
