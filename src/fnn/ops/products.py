"""The two halves of a dense layer."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import jax

from fnn.core.dtypes import widened
from fnn.ops.modes import replaceable
from fnn.ops.operation import Arrays, Kernel, Operation, Types

_DECODING = contextvars.ContextVar("decoding", default=False)
# With more rows, packing the weights as XLA does repays itself.
_THIN_ROWS = 16


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Products of few rows may use a kernel. Elsewhere they stay XLA's, which every tool knows."""
    token = _DECODING.set(True)
    try:
        yield
    finally:
        _DECODING.reset(token)


@replaceable
def dense(x: jax.Array, w: jax.Array, *, transposed: bool = False) -> jax.Array:
    """`x @ w` on two matrices. With more axes, XLA makes transposed copies for `w`'s gradient."""
    rows, product = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), _Thin(transposed)
    thin = _DECODING.get() and isinstance(rows.shape[0], int) and rows.shape[0] <= _THIN_ROWS
    (y,) = product.run(rows, w) if thin else product.plain(rows, w)
    return y.reshape(*x.shape[:-1], y.shape[-1])


@dataclasses.dataclass(frozen=True)
class _Thin(Operation):
    transposed: bool

    per_example = (0,)

    def plain(self, *inputs: jax.Array) -> Arrays:
        x, w = inputs
        return [x @ (w.T if self.transposed else w)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("thin_product", results, inputs, [self.transposed])


def add_shared(x: jax.Array, shared: jax.Array | None) -> jax.Array:
    """`x` plus a bias, or the like, in the type of `x`. Its gradient is summed in float32.

    A sum in bfloat16 stops growing after 256 equal terms.
    """
    if shared is None:
        return x
    wide = widened(x)
    return (wide + shared.astype(wide.dtype)).astype(x.dtype)
