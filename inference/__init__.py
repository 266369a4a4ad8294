"""Inference algorithms, written with probprim's public names alone."""

from probprim import InferenceWarning

from .chees import chees
from .hmc import hmc
from .kernel import Kernel
from .mala import mala
from .mams import mams
from .mcmc import mcmc, resume
from .nuts import nuts
from .posterior import Posterior
from .random_walk import random_walk

__all__ = [
    "InferenceWarning",
    "Kernel",
    "Posterior",
    "chees",
    "hmc",
    "mala",
    "mams",
    "mcmc",
    "nuts",
    "random_walk",
    "resume",
]
