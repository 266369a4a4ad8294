"""A variational autoencoder of handwritten digits, trained on minibatches.

The data are Alpaydin and Kaynak's optical digits, from the UCI repository, as scikit-learn ships
them. This needs scikit-learn and Equinox.
"""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from sklearn.datasets import load_digits

import probprim as pp
from probprim import inference

CODE_SIZE = 8


def model(decoder, images):
    def one(image):
        code = pp.sample("code", dist.Normal(), sample_shape=CODE_SIZE)
        pp.sample("image", dist.Bernoulli(logits=decoder(code)), obs=image)

    pp.plate("images", one)(images)


def guide(encoder, images):
    def one(image):
        loc, log_scale = jnp.split(encoder(image), 2)
        pp.sample("code", dist.Normal(loc, jnp.exp(log_scale)))

    pp.plate("images", one)(images)


images = (load_digits().data > 7).astype("float32")
training, held_out = images[:1500], images[1500:]
keys = jax.random.split(jax.random.key(0), 4)
train = inference.vi(
    model,
    inference.custom_guide(guide, eqx.nn.MLP(64, 2 * CODE_SIZE, 64, 1, key=keys[0])),
    model_params=eqx.nn.MLP(CODE_SIZE, 64, 64, 1, key=keys[1]),
    objective=inference.elbo(),
    optimizer=optax.adam(0.003),
    num_steps=2000,
    batch_size={"images": 100},
)
with warnings.catch_warnings():
    # The joint posterior of 1,500 codes is never matched well enough for importance sampling.
    warnings.simplefilter("ignore", inference.InferenceWarning)
    fit = train(keys[2], training)

trained = (lambda x: model(fit.model_params, x)), (lambda x: guide(fit.params, x))
bound = jax.jit(lambda key: inference.elbo(10)(key, *trained, held_out))(keys[3]) / len(held_out)
ink = (training.sum(0) + 1) / (len(training) + 2)
baseline = np.log(np.where(held_out, ink, 1 - ink)).sum(1).mean()
print(f"Log probability of a held-out digit: at least {bound:.1f}")
print(f"With independent pixels: {baseline:.1f}")
