"""A GAN on digits: two networks and two optimizers in one step, which `fnn.iterate` runs."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--checkpoints", type=Path, help="a folder in which to save and resume")
parser.add_argument("--out", type=Path, default=Path("gan-samples.png"))
args = parser.parse_args()

nn, LATENT = fnn.nn, 32
generator = nn.Sequential(fnn.models.MLP([LATENT, 128, 256, 784]), nn.Tanh())
critic = nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(256, 1))
generator_optimizer, critic_optimizer = optax.adam(1e-3, b1=0.5), optax.adam(4e-4, b1=0.5)


def critic_objective(critic, batch):
    real, fake = batch
    return {"loss": jax.nn.softplus(-critic(real)) + jax.nn.softplus(critic(fake))}


def step(state, real):
    making, judging = state["generator"], state["critic"]
    key, noise_key = jax.random.split(state["key"])
    noise = jax.random.normal(noise_key, (len(real), LATENT))

    train_critic = fnn.make_step(critic, critic_objective, critic_optimizer)
    judging, judged = train_critic(judging, (real, generator.apply(making.params, noise)))

    def generator_objective(generator, noise):
        return {"loss": jax.nn.softplus(-critic.apply(judging.params, generator(noise)))}

    making, made = fnn.make_step(generator, generator_objective, generator_optimizer)(making, noise)
    metrics = {"critic_loss": judged["loss"], "generator_loss": made["loss"]}
    return {"generator": making, "critic": judging, "key": key}, metrics


def sample(state, count):
    noise = jax.random.normal(jax.random.key(0), (count, LATENT))
    return generator.apply(state["generator"].params, noise)


def validate(state):
    """How far the pixels' means and deviations are from those of real digits."""
    fake = sample(state, 1000)
    gaps = jnp.abs(fake.mean(0) - images.mean(0)) + jnp.abs(fake.std(0) - images.std(0))
    return {"distance": gaps.mean()}


images = np.float32(fnn.data.mnist_sample()[0][0].reshape(-1, 784) / 127.5 - 1)
keys = jax.random.split(jax.random.key(1), 3)
state = {
    "generator": fnn.TrainState.create(generator, generator_optimizer, keys[0]),
    "critic": fnn.TrainState.create(critic, critic_optimizer, keys[1]),
    "key": keys[2],
}
state, history = fnn.iterate(
    step,
    state,
    fnn.data.Batches(images, 100, shuffle=True),
    max_steps=args.steps,
    validate=validate,
    validate_every=1000,
    checkpoints=args.checkpoints,
)
print(f"distance from the real digits {history[-1]['val_distance']:.3f}")

grid = sample(state, 64).reshape(8, 8, 28, 28).swapaxes(1, 2).reshape(8 * 28, 8 * 28)
Image.fromarray(np.uint8((grid + 1) * 127.5)).save(args.out)
