"""A model as a joint distribution of latents and data, and the quantities that are tested on it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import probprim as pp
from probprim._util.errors import usage_error

from ..particles import prior
from ..results.summary import summarize
from ..runtime import executors

LOG_LIKELIHOOD = "log likelihood"
_MISSING = "/missing"


def require_host(who: str) -> None:
    problem = f"{who} was called inside jit or vmap."
    executors.require_host(problem, "Call it directly: it compiles itself.")


class Joint:
    """A model with its arguments, as a joint distribution of latents and data.

    The model's own observations only say which sites are data, and of what shape.

    Attributes:
        latents: The names of the latents, in program order.
        after_data: The latents that depend on the data.
        labels: A name for each entry of `quantities`.
    """

    def __init__(self, who: str, model: Callable, args: tuple, kwargs: dict):
        require_host(who)
        self._model, self._args, self._kwargs = model, args, kwargs
        self._drawable = prior.drawable(model, who)
        graph = self.call(pp.graph(model))
        self._data = [name for name, site in graph.sites.items() if site.observed]
        for name, site in graph.sites.items():
            if site.kind == "factor":
                raise pp.ModelError(
                    f"{who} simulates the data, but factor {name!r} cannot be simulated.",
                    site.source,
                    "Write it as an observed site, with a distribution that can be sampled.",
                )
        if not self._data:
            raise usage_error(
                f"{who} simulates the data, but the model observes no site.",
                "Mark the data with obs= or pp.condition. Any values of the right shape will do.",
            )
        self._recorded: list[str] = []
        self.latents: list[str] = []
        self.after_data: set[str] = set()
        types = jax.eval_shape(lambda: self._survey(jax.random.key(0)))
        if not self.latents:
            raise usage_error("the model has no latent.", "Leave some site unobserved.")
        one = jax.tree.map(lambda x: np.zeros((1, 1, *x.shape)), types)
        ordered, active = {name: one[name] for name in self._recorded}, np.ones((1, 1), bool)
        table = summarize(ordered, dict.fromkeys(ordered, active), 0, independent=True)
        self.labels = [*table, LOG_LIKELIHOOD]

    def _survey(self, key: jax.Array) -> dict[str, Any]:
        """Notes the latents and the recorded sites, and returns the values of one run."""
        observed = self.observing(
            self.call(pp.predict(self._drawable, check=False, given=()), key, {})
        )
        graph, run = self.call(pp.graph(observed)), self.call(pp.trace(observed), key)
        self.latents = [name for name in graph.sites if name in run.values]
        self._recorded = [name for name in graph.sites if name in run.values | run.deterministic]
        reached, size = {*self._data, *(name + _MISSING for name in self._data)}, 0
        while size < len(reached):
            size = len(reached)
            reached |= {name for name, parents in graph.parents.items() if parents & reached}
        self.after_data = reached.intersection(self.latents)
        return run.values | run.deterministic

    def call(self, fun: Callable, *first: Any) -> Any:
        """Calls `fun` with `first`, followed by the model's arguments."""
        return fun(*first, *self._args, **self._kwargs)

    def simulate(self, key: jax.Array, given: dict[str, Any]) -> tuple[dict[str, Any], Callable]:
        """Draws the data, and the latents that are not `given`.

        Returns the drawn latents, and the model that observes the drawn data.
        """
        drawn = self.call(pp.predict(self._drawable, check=False, given=()), key, given)
        # A latent that stands for missing values is drawn as a part of its observed site.
        values = {
            name: drawn[name if name in drawn else name.removesuffix(_MISSING)]
            for name in self.latents
            if name not in given
        }
        return values, self.observing(drawn)

    def observing(self, drawn: dict[str, Any]) -> Callable:
        """Returns the model with its data replaced by their values in `drawn`."""
        return pp.condition(self._model, {name: drawn[name] for name in self._data})

    def quantities(self, run: pp.Trace) -> jax.Array:
        """Returns a run's latent and deterministic scalars, and then its log likelihood.

        The log likelihood is the one quantity that ties the latents to the data.
        """
        values = run.values | run.deterministic
        leaves = jax.tree.leaves([*(values[name] for name in self._recorded)])
        return jnp.concatenate(
            [x.ravel().astype(float) for x in (*leaves, prior.log_likelihood(run))]
        )
