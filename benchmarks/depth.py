"""The compile time of a GPT's training step on `Repeat`, by depth: `python -m benchmarks.depth`."""

import time

import jax
import numpy as np
import optax

import fnn


def seconds(depth):
    jax.clear_caches()
    model = fnn.models.GPT2(
        256, context=128, width=128, depth=depth, heads=4, dropout=0.1, repeat=True
    )
    optimizer, tokens = optax.adam(1e-3), np.zeros((4, 128), np.int32)
    state = jax.eval_shape(lambda: fnn.TrainState.create(model, optimizer, jax.random.key(0)))
    step = jax.jit(fnn.make_step(model, fnn.supervised(fnn.losses.cross_entropy), optimizer))
    start = time.perf_counter()
    step.lower(state, (tokens, tokens)).compile()
    return time.perf_counter() - start


shallow, deep = np.median([[seconds(4), seconds(48)] for _ in range(3)], 0)
print(f"depth 4: {shallow:.2f} s, depth 48: {deep:.2f} s, ratio {deep / shallow:.2f}")
