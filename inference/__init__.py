"""Inference algorithms, written with probprim's public names alone."""

from probprim import InferenceWarning

from .chees import chees
from .gibbs import gibbs
from .hmc import hmc
from .kernel import Kernel
from .langevin import sghmc, sgld
from .mala import mala
from .mams import mams
from .mcmc import mcmc, resume
from .nuts import nuts
from .particles.filter import particle_filter
from .particles.particles import Particles
from .particles.smc import smc
from .posterior import Posterior
from .random_walk import random_walk
from .saving.load import load
from .variational.batch_and_match import batch_and_match
from .variational.centring import learn_centring
from .variational.custom import custom_guide
from .variational.dadvi import dadvi
from .variational.fit import Fit
from .variational.flow import flow
from .variational.guides import full_rank, low_rank, mean_field
from .variational.laplace import laplace
from .variational.objectives import elbo, iw_elbo
from .variational.pathfinder import pathfinder
from .variational.vi import vi
from .workbench.calibrate import calibrate
from .workbench.compare import compare
from .workbench.geweke import geweke

__all__ = [
    "Fit",
    "InferenceWarning",
    "Kernel",
    "Particles",
    "Posterior",
    "batch_and_match",
    "calibrate",
    "chees",
    "compare",
    "custom_guide",
    "dadvi",
    "elbo",
    "flow",
    "full_rank",
    "geweke",
    "gibbs",
    "hmc",
    "iw_elbo",
    "laplace",
    "learn_centring",
    "load",
    "low_rank",
    "mala",
    "mams",
    "mcmc",
    "mean_field",
    "nuts",
    "particle_filter",
    "pathfinder",
    "random_walk",
    "resume",
    "sghmc",
    "sgld",
    "smc",
    "vi",
]
