"""Train an ensemble at once with `jax.vmap`, and rank examples by their own gradients."""

import argparse

import jax
import jax.numpy as jnp
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

train, test = ((x.reshape(-1, 784) / 255, y) for x, y in fnn.data.mnist_sample())
model, optimizer = fnn.models.MLP([784, 64, 10], dropout=0.1), optax.adam(3e-3)
objective = fnn.supervised(fnn.losses.cross_entropy)

# A TrainState is a pytree, so a stack of them is one too. Each member has its own key.
keys = jax.random.split(jax.random.key(0), args.members)
states = jax.vmap(lambda key: fnn.TrainState.create(model, optimizer, key))(keys)
step = jax.jit(jax.vmap(fnn.make_step(model, objective, optimizer), in_axes=(0, None)))

batches = fnn.data.Batches(train, 100, shuffle=True)
for _ in range(args.epochs):
    for batch in batches:
        states, _ = step(states, batch)

probabilities = jax.nn.softmax(jax.vmap(model.apply, (0, None))(states.params, test[0]))
alone = (probabilities.argmax(-1) == test[1]).mean()
together = fnn.metrics.accuracy(probabilities.mean(0), test[1]).mean()
print(f"test accuracy: {alone:.3f} for a member, {together:.3f} for the ensemble")


def gradient_norm(params, image, label):
    grads = jax.grad(lambda p: fnn.losses.cross_entropy(model.apply(p, image), label))(params)
    return optax.tree.norm(grads)


first = jax.tree.map(lambda stacked: stacked[0], states.params)
norms = jax.jit(jax.vmap(gradient_norm, (None, 0, 0)))(first, train[0][:500], train[1][:500])
print("the hardest of the first 500 digits:", jnp.argsort(-norms)[:5].tolist())
