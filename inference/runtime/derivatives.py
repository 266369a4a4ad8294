"""Refuses the derivative of an algorithm's steps, which is not the derivative of its answer."""

from typing import Any

import jax

from probprim._util.refusals import may_vary, refuse_derivative_by

__all__ = ["held", "may_vary", "refuse_derivative"]


def held(tree: Any) -> Any:
    """Returns the tree under `stop_gradient`, but leaves what is not traced as it is."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if may_vary(x) else x, tree)


def refuse_derivative(tree: Any, who: str) -> None:
    """Makes it an error to differentiate by anything that the tree's arrays depend on."""
    refuse_derivative_by(
        tree,
        f"{who} cannot be differentiated: the derivative of its steps is not that of its answer.",
        None,
        "laplace, and vi with a full_rank or mean_field guide, have a first derivative. For draws, "
        "the derivative of a mean is its covariance with the slope of the log density. To hold "
        "the result fixed, apply jax.lax.stop_gradient to the model's inputs.",
    )
