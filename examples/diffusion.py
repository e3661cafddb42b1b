"""A diffusion model on digits: a small U-Net learns to denoise, and DDIM draws from it."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import fnn
from fnn import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4000)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--out", type=Path, default=Path("diffusion-samples.png"))
args = parser.parse_args()


class Block(fnn.Module):
    def __init__(self, width):
        self.norm, self.time = nn.GroupNorm(4, width), nn.Linear(32, width)
        self.first = nn.Conv2d(width, width, 3, padding="SAME")
        self.second = nn.Conv2d(width, width, 3, padding="SAME")

    def __call__(self, x, time):
        hidden = self.first(jax.nn.silu(self.norm(x))) + self.time(time)[:, None, None]
        return x + self.second(jax.nn.silu(hidden))


class UNet(fnn.Module):
    def __init__(self, width):
        self.stem = nn.Conv2d(1, width, 4, stride=2, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)
        self.before, self.after = Block(width), Block(width)
        self.middle = [Block(2 * width) for _ in range(2)]
        self.up = nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1)
        self.head = nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1)

    def __call__(self, x, angle):
        phases = angle[:, None] * jnp.geomspace(1, 50, 16)
        time = jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], 1)
        skipped = self.before(self.stem(x), time)
        x = self.down(skipped)
        for block in self.middle:
            x = block(x, time)
        return jnp.tanh(self.head(self.after(self.up(x) + skipped, time)))


def blend(images, noise, angle):
    """All image at the angle 0, and all noise at a right angle."""
    angle = angle[:, None, None, None]
    return jnp.cos(angle) * images + jnp.sin(angle) * noise


def objective(model, images):
    angle = jax.random.uniform(fnn.next_key(model), (len(images),), maxval=jnp.pi / 2)
    noise = jax.random.normal(fnn.next_key(model), images.shape)
    return {"loss": (model(blend(images, noise, angle), angle) - images) ** 2}


@jax.jit
def sample(params, noise):
    def denoise(x, angles):
        now, then = angles
        images = model.apply(params, x, jnp.full(len(x), now))
        noise = (x - jnp.cos(now) * images) / jnp.sin(now)
        return blend(images, noise, jnp.full(len(x), then)), None

    angles = jnp.linspace(jnp.pi / 2, 0, 41)
    return jax.lax.scan(denoise, noise, (angles[:-1], angles[1:]))[0]


images = np.float32(fnn.data.mnist_sample()[0][0].reshape(-1, 28, 28, 1) / 127.5 - 1)
model = UNet(args.width)
rate = optax.warmup_cosine_decay_schedule(0, 3e-3, args.steps // 20, args.steps)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
data = fnn.data.Batches(images, 64, shuffle=True, drop_last=True)
state, history = fnn.fit(model, objective, optimizer, data, max_steps=args.steps)

drawn = sample(state.params, jax.random.normal(jax.random.key(0), (100, 28, 28, 1)))
gaps = abs(drawn.mean(0) - images.mean(0)) + abs(drawn.std(0) - images.std(0))
print(f"loss {history[-1]['loss']:.3f}, distance from the real digits {gaps.mean():.3f}")
grid = drawn.reshape(10, 10, 28, 28).swapaxes(1, 2).reshape(280, 280)
Image.fromarray(np.uint8((grid + 1) * 127.5)).save(args.out)
