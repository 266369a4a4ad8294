"""Finds out whether a program's density can be differentiated in reverse."""

import jax
import jax.numpy as jnp
from jax.extend.core.primitives import while_p

from .._util import compat
from .._util.cache import cached
from .._util.compat import Jaxpr
from ..core.site import Key, Site
from ..core.staging import Code, Program
from ..core.walker import run_program
from ..jaxpr.layout import PyTree


@cached
def needs_forward_mode(code: Code, data_types: tuple) -> bool:
    """Returns whether a derivative by some latent passes through a `while_loop`.

    JAX cannot differentiate such a loop in reverse. The test traces the gradient, and sees whether
    JAX refuses it.
    """
    if not _has_loop(code.jaxpr):
        return False

    def density(probe: jax.Array, program: Program) -> jax.Array:
        def score(site: Site, key: Key, _: PyTree) -> tuple[PyTree, jax.Array]:
            value = site.obs
            entry = code.sites[site.name]
            if entry.role == "latent":
                value = jax.tree.map(lambda x: x + probe.astype(x.dtype), entry.zeros())
            return value, site.log_prob(value).sum()

        return sum(run_program(program, score, summed=True)[1].values(), jnp.zeros(()))

    try:
        jax.eval_shape(jax.grad(density), 0.0, Program(list(data_types), code))
    except ValueError as error:
        return "Reverse-mode" in str(error)
    return False


def _has_loop(closed: Jaxpr) -> bool:
    """Returns whether a jaxpr has a `while_loop` outside any function with derivative rules."""
    return any(
        eqn.primitive is while_p or any(map(_has_loop, compat.inner_jaxprs(eqn)))
        for eqn in compat.open_jaxpr(closed)[0].eqns
        if not compat.derivative_rules(eqn)
    )
