"""Losses whose gradient is zero wherever their value goes unused, even if that value is NaN.

JAX multiplies a loss's derivative with the zero of its mask, which gives NaN. A `custom_vjp` could
avoid that, but would lose forward mode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

from fnn.checks.values import nan_where
from fnn.stock import only_stock_primitives


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _contained(loss: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    return loss(*inputs)


def contained(loss: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """`loss(*inputs)`. Each input has the shape of the result, or one more axis at the end.

    Where the result is not finite, its gradient is NaN if it is used, and zero if it is not.
    """
    # Under shard_map, a gradient may need a sum over devices that only JAX's own rules add.
    if only_stock_primitives.value or jax.sharding.get_abstract_mesh().manual_axes:
        return loss(*inputs)
    return jnp.asarray(_contained(loss, *inputs))


@functools.partial(_contained.defjvp, symbolic_zeros=True)
def _derivative(
    loss: Callable[..., jax.Array], inputs: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    live = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_live(given: dict[int, jax.Array]) -> jax.Array:
        return loss(*(given.get(i, x) for i, x in enumerate(inputs)))

    values, linear = jax.linearize(of_live, {i: inputs[i] for i in live})
    finite = jnp.isfinite(values)
    extra = {i: tuple(range(values.ndim, t.ndim)) for i, t in live.items()}
    # Transposed, this `where` drops the NaN that `linear` makes of a zero.
    kept = {i: jnp.where(jnp.expand_dims(finite, extra[i]), t, 0) for i, t in live.items()}
    moved = sum(t.astype(values.dtype).sum(extra[i]) for i, t in live.items())
    return values, jnp.where(finite, linear(kept), _spoiling().bind(moved))


def _nan_unless_zero(x: jax.Array) -> jax.Array:
    return nan_where(x != 0, x.dtype)


@functools.cache
def _spoiling() -> Any:
    """`_nan_unless_zero` as a linear operation, which is its own transpose."""
    from jax.extend.core import Primitive  # slow to import

    spoil = Primitive("fnn_spoil")
    spoil.def_impl(_nan_unless_zero)
    spoil.def_abstract_eval(lambda x: x)
    mlir.register_lowering(spoil, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
    ad.deflinear2(spoil, lambda cotangent, _: [_nan_unless_zero(cotangent)])
    batching.primitive_batchers[spoil] = lambda operands, axes: (spoil.bind(*operands), axes[0])
    return spoil
