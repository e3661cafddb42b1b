"""Making harmless what lies at the positions that a mask hides.

A dense layer multiplies their inputs with their gradients, which are zero, and 0 times NaN is NaN.
So a value there that is NaN, infinite or beyond 2**32 is read as zero. Others stay as they are.
A mask of the wrong shape is passed over here, and left for attention to refuse.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.values import nan_where

Mask = ArrayLike | None


def in_sequence(x: Any, mask: Mask, key_mask: Mask) -> tuple[Any, jax.Array | None]:
    """The input of self-attention, and a term to add to the output.

    A mask with a row for each query may hide a position that is itself a real query. The term puts
    NaN back into the output of such a position, if it was not finite.
    """
    if (mask is None and key_mask is None) or not _is_float_sequence(x):
        return x, None
    x = _zeroed(x, _hidden(key_mask, x))
    if mask is None or jnp.ndim(mask) != x.ndim + 1:
        return x, None
    allowed = jnp.asarray(mask, bool)
    unseen = _hidden(allowed.any((-3, -2)), x)
    if allowed.shape[-2] == 1:
        return _zeroed(x, unseen), None
    tame = _zeroed(x, unseen)
    spoilt = (tame != x).any(-1) & ~_hidden(allowed.any((-3, -1)), x)
    return tame, nan_where(spoilt, x.dtype)[..., None]


def in_context(x: Any, context: Any, mask: Mask, key_mask: Mask) -> tuple[Any, Any]:
    """The two inputs of cross-attention."""
    if not (_is_float_sequence(x) and _is_float_sequence(context)):
        return x, context
    if key_mask is not None:
        context = _zeroed(context, _hidden(key_mask, context))
    if mask is not None and jnp.ndim(mask) == x.ndim + 1:
        allowed = jnp.asarray(mask, bool)
        x = _zeroed(x, _hidden(allowed.any((-3, -1)), x))
        context = _zeroed(context, _hidden(allowed.any((-3, -2)), context))
    return x, context


def in_new_positions(x: Any, start: jax.Array, capacity: int, key_mask: Mask) -> Any:
    """The input of `decode`, whose `key_mask` covers the whole cache."""
    if key_mask is None or jnp.shape(key_mask)[1:] != (capacity,) or not _is_float_sequence(x):
        return x
    real = jnp.take(jnp.asarray(key_mask, bool), start + jnp.arange(x.shape[-2]), 1, mode="clip")
    return _zeroed(x, _hidden(real, x))


def _is_float_sequence(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.ndim > 1


def _hidden(real: Mask, x: jax.Array) -> jax.Array:
    if real is None or jnp.ndim(real) != x.ndim - 1:
        return jnp.zeros((), bool)
    fits = all(n in (1, m) for n, m in zip(jnp.shape(real), x.shape[:-1], strict=True))
    return ~jnp.asarray(real, bool) if fits else jnp.zeros((), bool)


def _zeroed(x: jax.Array, hidden: jax.Array) -> jax.Array:
    limit = min(float(jnp.finfo(x.dtype).max), 2.0**32)  # type: ignore[no-untyped-call]
    return jnp.where(hidden[..., None] & ~(abs(x) <= limit), 0, x)
