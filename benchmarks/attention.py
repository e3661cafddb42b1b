"""The temporary memory of attention with a key mask, forward and backward, as XLA plans it."""

import jax
import jax.numpy as jnp

import fnn

BATCH, WIDTH, HEADS, LENGTHS = 8, 512, 8, (4096, 8192)
KINDS = {
    "plain": {},
    "causal, with a window": {"causal": True, "window": 1024},
    "causal, with dropout": {"causal": True, "dropout": 0.1},
}


def mebibytes(layer: fnn.Module, length: int, dtype: str) -> float:
    key = jax.random.key(0)

    def loss(params: fnn.Params, x: jax.Array, real: jax.Array) -> jax.Array:
        y, _ = layer.run(params, fnn.Context(train=True, key=key), x, key_mask=real)
        return jnp.sum(y)

    x = jax.ShapeDtypeStruct((BATCH, length, WIDTH), dtype)
    real = jax.ShapeDtypeStruct((BATCH, length), bool)
    step = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(jax.eval_shape(layer.init, key), x, real)
    return step.compile().memory_analysis().temp_size_in_bytes / 2**20


for dtype in ("float32", "bfloat16"):
    for name, options in KINDS.items():
        layer = fnn.nn.MultiHeadAttention(WIDTH, HEADS, **options)
        short, long = (mebibytes(layer, length, dtype) for length in LENGTHS)
        print(f"{dtype}, {name}: {short:,.0f} and {long:,.0f} MiB, {long / short:.2f} times")
