"""Probabilistic programming as JAX transformations."""

import os as _os

from .core.errors import InferenceWarning, ModelError
from .core.interpret import interpret
from .core.language import deterministic, factor, sample
from .core.plates import plate
from .core.site import Site
from .pytrees.lists import list_map, stack, unstack
from .pytrees.primitive import primitive
from .transformations.check import check
from .transformations.condition import condition
from .transformations.freeze import freeze
from .transformations.from_numpyro import from_numpyro
from .transformations.graph import Graph, graph
from .transformations.intervene import intervene
from .transformations.log_density import log_density
from .transformations.marginalize import marginalize
from .transformations.minibatch import minibatch
from .transformations.noncenter import noncenter
from .transformations.predict import predict
from .transformations.scope import scope
from .transformations.steps import Steps, steps
from .transformations.substitute import substitute
from .transformations.trace import Trace, trace
from .transformations.unconstrain import Target, unconstrain

# In a checkout, inference/ lies beside this package; in a wheel, inside it.
if not _os.path.isdir(_os.path.join(__path__[0], "inference")):
    __path__.append(_os.path.dirname(__path__[0]))

__all__ = [
    "Graph",
    "InferenceWarning",
    "ModelError",
    "Site",
    "Steps",
    "Target",
    "Trace",
    "check",
    "condition",
    "deterministic",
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
]
