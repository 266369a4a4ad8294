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
from .kernels.kernel import Kernel, built_in
from .kernels.langevin import sghmc, sgld
from .kernels.mala import mala
from .kernels.mams import mams
from .kernels.nuts import nuts
from .kernels.random_walk import random_walk
from .loading import load
from .methods import particle_gibbs as _particle_gibbs
from .methods import walnuts as _walnuts
from .methods.dais import dais
from .methods.involutive import involutive
from .methods.parallel_tempering import ladder, parallel_tempering
from .particles.filter import particle_filter
from .particles.smc import smc
from .results.draws import draws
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
from .variational.weighted import weighted_guide
from .workbench import problems
from .workbench.calibrate import calibrate
from .workbench.compare import compare
from .workbench.cross_validation import cross_validate
from .workbench.evidence import evidence
from .workbench.geweke import geweke

# A saved run can then make these kernels again.
walnuts = built_in(_walnuts.walnuts)
particle_gibbs = built_in(_particle_gibbs.particle_gibbs)
ladder = built_in(ladder)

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
    "dais",
    "draws",
    "elbo",
    "evidence",
    "flow",
    "full_rank",
    "geweke",
    "gibbs",
    "hmc",
    "involutive",
    "iw_elbo",
    "ladder",
    "laplace",
    "learn_centring",
    "load",
    "low_rank",
    "mala",
    "mams",
    "mcmc",
    "mean_field",
    "nuts",
    "parallel_tempering",
    "particle_filter",
    "particle_gibbs",
    "pathfinder",
    "problems",
    "random_walk",
    "resume",
    "sghmc",
    "sgld",
    "smc",
    "vi",
    "walnuts",
    "weighted_guide",
]
