"""An objective of your own: the ELBO with the guide's entropy doubled, which widens the fit."""

import jax
import numpyro.distributions as dist

import probprim as pp
from probprim import inference


def heated_elbo(key, model, guide, *args):
    def one_draw(key):
        draw = pp.trace(guide)(key, *args)
        return pp.log_density(model)(draw.values, *args) - 2 * draw.log_density

    return jax.vmap(one_draw)(jax.random.split(key, 32)).mean()


def model(y):
    pp.sample("y", dist.Normal(pp.sample("mean", dist.Normal())), obs=y)


fit = inference.vi(model, objective=heated_elbo)(jax.random.key(0), [1.0, 2.0, 5.0])
print(fit.summary())  # The posterior's sd is 0.5, and this is √2 times that.
