"""A variational autoencoder on digits: an objective of its own, and a model with two methods."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--out", type=Path, default=Path("vae-samples.png"))
args = parser.parse_args()


class VAE(fnn.Module):
    def __init__(self, latent):
        self.encoder = fnn.models.MLP([784, 256, 2 * latent])
        self.decoder = fnn.models.MLP([latent, 256, 784])

    def __call__(self, x):
        mean, log_var = jnp.split(self.encoder(x), 2, -1)
        noise = jax.random.normal(fnn.next_key(self), mean.shape)
        return self.decoder(mean + jnp.exp(log_var / 2) * noise), mean, log_var

    def decode(self, z):
        return jax.nn.sigmoid(self.decoder(z))


def objective(model, images):
    x = images.reshape(-1, 784) / 255
    logits, mean, log_var = model(x)
    reconstruction = fnn.losses.binary_cross_entropy(logits, x).sum(-1)
    kl = (mean**2 + jnp.exp(log_var) - 1 - log_var).sum(-1) / 2
    return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}


(images, _), (test_images, _) = fnn.data.mnist_sample()
data, validation = fnn.data.Batches(images, 100, shuffle=True), fnn.data.Batches(test_images, 100)
model = VAE(16)
state, history = fnn.fit(
    model, objective, optax.adam(1e-3), data, epochs=args.epochs, validation=validation
)
print(f"negative ELBO on the test digits {history[-1]['val_loss']:.1f}")

z = jax.random.normal(jax.random.key(1), (64, 16))
samples, _ = fnn.call(VAE.decode, model, state.params, fnn.Context(train=False), z)
grid = samples.reshape(8, 8, 28, 28).swapaxes(1, 2).reshape(8 * 28, 8 * 28)
Image.fromarray(np.uint8(grid * 255)).save(args.out)
