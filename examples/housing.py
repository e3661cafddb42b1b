"""Linear regression on 13 features, with the step written in plain JAX and optax.

The Boston table is a numerical reference only: its column B encodes a racial assumption of the
original study.
"""

import jax
import optax

import fnn

(features, prices), (test_features, test_prices) = fnn.data.housing()
mean, std = features.mean(0), features.std(0)  # of the training rows alone
batches = fnn.data.Batches(((features - mean) / std, prices), 20, shuffle=True, seed=0)

model, optimizer = fnn.nn.Linear(13, 1), optax.sgd(0.01)
params = model.init(jax.random.key(0))
opt_state = optimizer.init(params)


def loss(params, x, y):
    return fnn.losses.squared_error(model.apply(params, x), y).mean()


@jax.jit
def step(params, opt_state, x, y):
    updates, opt_state = optimizer.update(jax.grad(loss)(params, x, y), opt_state)
    return optax.apply_updates(params, updates), opt_state


for _ in range(100):
    for x, y in batches:
        params, opt_state = step(params, opt_state, x, y)

print(f"mean squared error: train {loss(params, (features - mean) / std, prices):.2f}", end=", ")
print(f"test {loss(params, (test_features - mean) / std, test_prices):.2f}")
