"""Fit y = W x + b to 17 points by gradient descent: the smallest module there is."""

import jax

import fnn


class Line(fnn.Module):
    def __init__(self):
        self.W = fnn.param((), fnn.init.Normal())
        self.b = fnn.param((), fnn.init.Normal())

    def __call__(self, x):
        return self.W * x + self.b


(x, y), _ = fnn.data.line()
model = Line()


def loss(params):
    return fnn.losses.squared_error(model.apply(params, x), y).mean()


@jax.jit
def step(params):
    return jax.tree.map(lambda p, g: p - 0.02 * g, params, jax.grad(loss)(params))


params = model.init(jax.random.key(0))
for _ in range(3000):
    params = step(params)

print(f"W = {params['W']:.3f}, b = {params['b']:.3f}, mean squared error {loss(params):.4f}")
