"""`as_distribution`: a program's output as a distribution, with a density.

The density is a change of variables. `inversion/` solves the output for some of the latents, and
gives the log determinant of that map. A new model observes those latents at their solutions, with
the determinant as a factor. Its log density, once the unsolved latents are marginalised, is that of
the output.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._util import compat
from .._util.errors import ModelError, listed, usage_error
from .._util.gradients import has_pathwise_gradient
from .._util.packaged import packaged
from ..analysis.missing import stage_whole
from ..core.language import factor
from ..core.site import Site
from ..core.staging import Model, Program, require_model
from ..core.walker import run_program
from ..distributions import parts
from ..inversion.programs import Inverse, Solution, log_prob_of
from ..jaxpr.layout import PyTree
from ..rewrites.ranges import discrete_names
from .log_density import log_density
from .marginalize import marginalize


def as_distribution(model: Model) -> Callable[..., Any]:
    """Returns a function from the model's arguments to the distribution of its output.

    Its density comes from inverting the program, with the log determinant. Latents that the output
    does not fix are summed or integrated out, as by `marginalize`. The result can be the
    distribution of a site. It is a NumPyro distribution if the output is one array. For any other
    pytree it has `sample`, `log_prob` and `support` too.

    >>> def model(scale):
    ...     return jnp.exp(scale * pp.sample("x", dist.Normal()))
    >>> ours, theirs = pp.as_distribution(model)(2.0), dist.LogNormal(0.0, 2.0)
    >>> bool(jnp.isclose(ours.log_prob(3.0), theirs.log_prob(3.0)))
    True
    """
    require_model(model)

    def distribution(*args: Any, **kwargs: Any) -> Any:
        program = stage_whole(model, args, kwargs)
        sites = program.sites
        if weighing := sites.names("observed", "factor"):
            raise sites[weighing[0]].spec.error(
                "weighs the draws, so the density of the model's output is not known.",
                "Leave it out. For a posterior, use inference.vi and Fit.as_distribution().",
            )
        inverse = Inverse(program, _arrays_of_output, "the model's output")
        tree = jax.tree.structure(jax.eval_shape(_draw, program, jax.random.key(0)))
        specs = (spec for name in sites.names("latent") for spec in sites.specs[name])
        is_smooth = all(has_pathwise_gradient(x) for y in specs for x in parts.split(y.outline)[0])
        draw, score = functools.partial(_draw, program), functools.partial(_score, program, inverse)
        made = packaged(draw, score, jax.tree.unflatten(tree, inverse.supports), is_smooth)
        if inverse.has_matrix and all(map(compat.is_readable, program.data)):
            with jax.core.eval_context():
                log_prob = made.log_prob(made.sample(jax.random.key(0)))
            if compat.is_readable(log_prob) and np.isnan(log_prob):
                raise sites[inverse.solved[0]].spec.error(
                    "reaches the output through a singular matrix, so that has no density.",
                    "Leave out of the output the entries that the others fix.",
                )
        return made

    return distribution


def _arrays_of_output(output: PyTree, _: Any) -> list:
    leaves = jax.tree.leaves(output)
    if not leaves or not all(hasattr(x, "dtype") for x in leaves):
        raise usage_error(
            f"the model returns {output!r:.80}.", "Return an array, or a tree of them."
        )
    return leaves


def _draw(program: Program, key: jax.Array) -> PyTree:
    return run_program(program, lambda site, key, _: (site.sample(key), None), key)[0]


def _score(program: Program, inverse: Inverse, value: PyTree) -> jax.Array:
    """Returns the log density of the program's output at `value`."""
    # The other latents integrate to 1, since nothing that the output fixes depends on them.
    kept = {*inverse.free, *inverse.ancestors([*inverse.solved, *inverse.free])}
    unfixed = [name for name in program.sites if name in kept and name not in inverse.solved]
    has_integral = not set(unfixed) <= set(discrete_names(program))

    def observe(site: Site, solution: Solution) -> None:
        d = parts.unwrapped(site.dist)
        if solution.is_fixed is not None:
            site.emit(kind="factor", obs=log_prob_of(site, solution))
        elif has_integral and type(d) is dist.Normal:
            # An integral needs its latents in the mean of a Normal, and not in the observation.
            zeros = jnp.zeros_like(solution.value)
            site.emit(dist=dist.Normal(solution.value - d.loc, d.scale), obs=zeros)
        else:
            site.emit(obs=solution.value)

    def given() -> None:
        log_dets = inverse.remake(jax.tree.leaves(value), observe, kept)[1]
        factor("<log determinant>", log_dets or 0.0)

    try:
        return log_density(marginalize(given, unfixed) if unfixed else given)({})
    except ModelError as error:
        if not unfixed:
            raise
        raise ModelError(
            f"the model's output does not fix {listed(unfixed)}, and no exact sum or integral "
            f"removes that. {str(error).splitlines()[0]}",
            program.sites[unfixed[0]].spec.source,
            "Return it too, or pass it as an argument.",
        ) from None
