"""Inference algorithms, written with probprim's public names alone."""

# A checkout has this folder at its top level, where a second import would copy every class.
if __name__ != "probprim.inference":
    raise ModuleNotFoundError(
        "No module named 'inference'. Write `from probprim import inference`.", name=__name__
    )

from probprim import InferenceWarning

from .adaptation.metric import Metric
from .adaptation.tuning import Tuning
from .kernels.chees import chees
from .kernels.gibbs import gibbs
from .kernels.hmc import hmc
from .kernels.kernel import Kernel
from .kernels.langevin import sghmc, sgld
from .kernels.mala import mala
from .kernels.mams import mams
from .kernels.nuts import nuts
from .kernels.random_walk import random_walk
from .loading import load
from .particles.filter import particle_filter
from .particles.smc import smc
from .results.fit import Fit
from .results.particles import Particles
from .results.posterior import Posterior
from .sampling.mcmc import mcmc, resume
from .variational.batch_and_match import batch_and_match
from .variational.centring import learn_centring
from .variational.custom import custom_guide
from .variational.dadvi import dadvi
from .variational.flow import flow
from .variational.guides import full_rank, low_rank, mean_field
from .variational.laplace import laplace
from .variational.objectives import elbo, iw_elbo
from .variational.pathfinder import pathfinder
from .variational.vi import vi
from .workbench.calibrate import calibrate
from .workbench.compare import compare
from .workbench.cross_validation import cross_validate
from .workbench.evidence import evidence
from .workbench.geweke import geweke

__all__ = [
    "Fit",
    "InferenceWarning",
    "Kernel",
    "Metric",
    "Particles",
    "Posterior",
    "Tuning",
    "batch_and_match",
    "calibrate",
    "chees",
    "compare",
    "cross_validate",
    "custom_guide",
    "dadvi",
    "elbo",
    "evidence",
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
