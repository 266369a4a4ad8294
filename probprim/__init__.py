"""Probabilistic programming as JAX transformations."""

from ._util.errors import InferenceWarning, ModelError
from .core.language import deterministic, factor, sample
from .core.plates import plate
from .core.site import Site
from .core.trace import Trace
from .distributions.icar import ICAR
from .distributions.truncated import Truncated
from .interop.from_numpyro import from_numpyro
from .native.dispatch import compiler
from .pytrees.lists import list_map, stack, unstack
from .pytrees.primitive import primitive
from .target.target import Target, unconstrain
from .transformations.as_distribution import as_distribution
from .transformations.check import check
from .transformations.complete_conditional import complete_conditional
from .transformations.condition import condition
from .transformations.counterfactual import counterfactual
from .transformations.expectation import expectation
from .transformations.freeze import freeze
from .transformations.graph import Graph, graph
from .transformations.interpret import interpret
from .transformations.intervene import intervene
from .transformations.log_density import log_density
from .transformations.marginalize import marginalize
from .transformations.minibatch import minibatch
from .transformations.noncenter import noncenter
from .transformations.predict.predict import predict
from .transformations.scope import scope
from .transformations.steps import Steps, steps
from .transformations.substitute import substitute
from .transformations.trace import trace
from .transformations.update import update

__version__ = "0.4.0"

__all__ = [
    "ICAR",
    "Graph",
    "InferenceWarning",
    "ModelError",
    "Site",
    "Steps",
    "Target",
    "Trace",
    "Truncated",
    "as_distribution",
    "check",
    "compiler",
    "complete_conditional",
    "condition",
    "counterfactual",
    "deterministic",
    "expectation",
    "factor",
    "freeze",
    "from_numpyro",
    "graph",
    "interpret",
    "intervene",
    "list_map",
    "log_density",
    "marginalize",
    "minibatch",
    "noncenter",
    "plate",
    "predict",
    "primitive",
    "sample",
    "scope",
    "stack",
    "steps",
    "substitute",
    "trace",
    "unconstrain",
    "unstack",
    "update",
]
