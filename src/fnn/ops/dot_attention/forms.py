"""Attention without a bias as an operation: the formula, the CPU's kernel, or cuDNN's."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from fnn.ops.backward import WithBackward
from fnn.ops.dot_attention import cudnn, formula
from fnn.ops.dot_attention.formula import Scores
from fnn.ops.masks import Band
from fnn.ops.operation import Arrays, Gaps, Kernel, Types

# For a single query, the kernel's copy of the keys costs more than it saves.
_LEAST_QUERIES = 2


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: Scores,
    kept: Scores,
    band: Band,
    fused: bool,
) -> jax.Array:
    """With any number of batch axes. If `fused`, a program for a GPU calls cuDNN."""
    leading, (queries, heads, size), groups = q.shape[:-3], q.shape[-3:], k.shape[-2]
    alike = allowed is None or allowed.shape[-3] == 1
    if queries == 1 and heads > groups and alike and kept is None and not fused:
        # The heads that share their keys stand in as queries, which saves repeating a cache.
        folded = q.reshape(*leading, groups, heads // groups, size).swapaxes(-2, -3)
        return attend(folded, k, v, allowed, None, Band(), False).swapaxes(-2, -3).reshape(q.shape)

    def with_one_batch_axis(x: jax.Array | None) -> jax.Array:
        if x is None:
            return jnp.ones((1, 1, 1, 1), bool)
        if all(n == 1 for n in x.shape[:-3]):
            return x.reshape(1, *x.shape[-3:])
        whole = jnp.broadcast_to(x, (*leading, *x.shape[-3:]))
        return whole.reshape(math.prod(leading), *x.shape[-3:])

    operation = _Attention(band, allowed is not None, kept is not None, fused)
    return operation.run(*map(with_one_batch_axis, (q, k, v, allowed, kept)))[0].reshape(q.shape)


@dataclasses.dataclass(frozen=True)
class _Attention(WithBackward):
    """Of `q`, `k`, `v`, what is allowed before the softmax, and what dropout keeps after it."""

    band: Band
    masked: bool
    dropped: bool
    on_cudnn: bool

    per_example = (0, 1, 2, 3, 4)

    def plain(self, *inputs: jax.Array) -> Arrays:
        q, k, v, allowed, kept = inputs
        masks = allowed if self.masked else None, kept if self.dropped else None
        return [formula.attend(q, k, v, *masks, self.band)]

    def has_gpu_form(self) -> bool:
        return self.on_cudnn

    def fused(self, mesh: AbstractMesh, *inputs: jax.Array) -> Arrays:
        q, k, v, allowed, _ = inputs
        if q.shape[0] > cudnn.MAX_BATCH:
            return self.plain(*inputs)
        return [cudnn.over(mesh, q, k, v, allowed if self.masked else None, self.band)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("attention", results, inputs, self._settings())

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        return kernel("attention_gradient", inputs[:3], (*inputs, *cotangents), self._settings())

    def has_kernel(self, *inputs: Any) -> bool:
        return bool(inputs[0].shape[1] >= _LEAST_QUERIES)

    def _settings(self) -> tuple[int, ...]:
        return self.band.causal, self.masked, self.dropped, self.band.window or 0
