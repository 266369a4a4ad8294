"""Derivatives of a Gaussian fit by its model's inputs, from the implicit function theorem.

At an optimum the objective's gradient stays zero as the inputs move. So the optimum moves as one
step of Newton's method from it does, however it was reached.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

import probprim as pp
from probprim import Target
from probprim._util.memory import map_in_batches

from ..initialization import modes
from ..initialization.approximations import FullRank, MeanField
from ..results.fit import Fit
from ..runtime import noise
from ..runtime.derivatives import held, may_vary, refuse_derivative
from .fitted import OnTarget

# The fewest opposite pairs of draws in the ELBO that is differentiated. It is a round choice: fewer
# give a noisier derivative where the posterior is not Gaussian, and each costs gradients.
_NUM_PAIRS = 1000
# From a target and the fit at its present inputs, to the fit as a function of those inputs.
Follow = Callable[[Target, Any, jax.Array], Any]


def differentiable(
    fit: Fit,
    model: Callable,
    target: Target,
    follow: Follow,
    seed: Any,
    drawn: Collection[str] = (),
) -> Fit:
    """Gives derivatives to a fit that was made with the inputs of this model and target held.

    If `follow` takes a Hessian through draws, `drawn` names their latents. A kink in any of them
    would bias that Hessian, so the derivative is then refused.
    """
    if not may_vary(target):
        return fit

    @jax.custom_jvp
    def tied(
        target: Target, q: Any, elbo: jax.Array, seed: jax.Array, model: Callable
    ) -> tuple[Any, jax.Array]:
        # JAX differentiates this body only if an earlier derivative of a `scan` lost the rule.
        refuse_derivative(target, "the derivative of a fit")
        return q, elbo

    def rule(primals: tuple, tangents: tuple) -> tuple:
        refuse_derivative(primals, "the derivative of a fit")
        target, q, elbo, seed, model = primals
        if drawn:  # The data were checked before the fit, so only their shapes are passed.
            jax.eval_shape(lambda model: pp.check(model, smooth_in=drawn, order=2)(), model)
        leaves, tree = jax.tree.flatten(target)
        # The data that stay fixed get no tangent, since some of them have no derivative.
        each = enumerate(jax.tree.leaves(tangents[0]))
        changes = {i: x for i, x in each if not isinstance(x, SymbolicZero)}

        def moved(inputs: dict[int, jax.Array]) -> tuple[Any, jax.Array]:
            target = jax.tree.unflatten(tree, [inputs.get(i, x) for i, x in enumerate(leaves)])
            new = follow(target, q, seed)
            return new, _elbo(target, new, seed)

        return (q, elbo), jax.jvp(moved, ({i: leaves[i] for i in changes},), (changes,))[1]

    tied.defjvp(rule, symbolic_zeros=True)
    q, elbo = tied(target, fit.params, fit.elbo, seed, model)
    quality = fit._quality._replace(elbo=elbo)
    return dataclasses.replace(fit, _fitted=OnTarget(target, q), _quality=quality, _model=model)


def follow_peak(target: Target, q: FullRank, seed: jax.Array) -> FullRank:
    """Returns Laplace's approximation, as a function of the target's inputs."""
    root = q.scale_tril
    loc = q.loc + root @ (_change(jax.grad(target.log_density)(q.loc)) @ root)
    whitened = -modes.hessian(lambda z: target.log_density(loc + root @ z), jnp.zeros_like(loc))
    return FullRank(loc, root @ jnp.linalg.cholesky(jnp.linalg.inv(whitened)))


def follow_elbo(target: Target, q: FullRank | MeanField, seed: jax.Array) -> FullRank | MeanField:
    """Returns the Gaussian with the highest ELBO, as a function of the target's inputs.

    The steps are in the fit's own units, in which the Hessian is well conditioned.
    """

    def stepped(step: tuple[jax.Array, jax.Array]) -> FullRank | MeanField:
        shift, stretch = step
        if isinstance(q, MeanField):
            return MeanField(q.loc + q.scale * shift, q.scale * (1 + stretch))
        return q.after(FullRank(shift, jnp.eye(len(shift)) + jnp.tril(stretch)))

    def slope(target: Target) -> Callable:
        return jax.grad(lambda step: -_elbo(target, stepped(step), seed))

    zero = tuple(map(jnp.zeros_like, q))
    _, times_hessian = jax.vjp(slope(held(target)), zero)
    pull = jax.tree.map(lambda x: -_change(x), slope(target)(zero))
    return stepped(jax.scipy.sparse.linalg.cg(lambda v: times_hessian(v)[0], pull, maxiter=200)[0])


def _change(x: jax.Array) -> jax.Array:
    """Returns zero, with the derivatives of `x`."""
    return x - jax.lax.stop_gradient(x)


def _elbo(target: Target, q: FullRank | MeanField, seed: jax.Array) -> jax.Array:
    """Returns an estimate of the ELBO that is exact for a Gaussian target.

    Its noise is made to have exactly the right mean and covariance.
    """
    half = noise.normal_rows(noise.derive(seed, 4), max(_NUM_PAIRS, target.size), target.size)
    half = jnp.linalg.qr(half)[0] * len(half) ** 0.5
    x, log_q = q.draw(jnp.concatenate([half, -half]))
    return (map_in_batches(target.log_density, x) - log_q).mean()
