"""Attention masks, and keeping what they hide out of the products, where 0 times NaN is NaN."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.values import nan_where, require
from fnn.core.dtypes import to_array
from fnn.core.errors import ShapeError
from fnn.core.paths import describe

_ADDITIVE = "A mask is True or 1 where attention is allowed; for an additive one, pass mask == 0."


@dataclasses.dataclass(frozen=True)
class Band:
    """The keys that a query may attend to by their places: none after it, or only near ones."""

    causal: bool = False
    window: int | None = None

    def mask(self, places: jax.Array, keys: int) -> jax.Array:
        """`(queries, keys)`, for the queries at `places`."""
        behind = places[:, None] - jnp.arange(keys)
        if self.window is None:
            return behind >= 0 if self.causal else jnp.ones_like(behind, bool)
        return (behind < self.window) & (behind >= (0 if self.causal else 1 - self.window))

    def within(
        self, allowed: jax.Array | None, places: jax.Array, keys: int, rank: int = 2
    ) -> jax.Array | None:
        """What is both `allowed` and in the band, with at least `rank` axes."""
        if self == Band():
            return allowed
        inside = jnp.expand_dims(self.mask(places, keys), range(rank - 2))
        return inside if allowed is None else allowed & inside


def read_mask(mask: ArrayLike, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array | None]:
    """The mask as booleans and, for one of integers, whether they can be read so.

    It needs all the axes of `shape`. With fewer, it is unclear which are meant.
    """
    mask = to_array(mask, "the mask")
    fits = mask.ndim == len(shape) and all(
        n in (1, m) for n, m in zip(mask.shape, shape, strict=True)
    )
    if not fits or jnp.issubdtype(mask.dtype, jnp.inexact):
        hint = f". {_ADDITIVE}" if fits else ""
        if 0 < mask.ndim < len(shape):
            hint = ". Say which axes it has by adding the others, as in mask[None, None]."
        raise ShapeError(
            f"expected a boolean mask of shape {shape}, in which any axis may be 1; "
            f"got {describe(mask)}{hint}"
        )
    if mask.dtype == bool:
        return mask, None
    valid = require(mask >= 0, mask, f"the mask holds {{}}. {_ADDITIVE}").all()
    if not isinstance(valid, jax.core.Tracer) and mask.size and not mask.any():
        warnings.warn(f"this mask of zeros hides everything. {_ADDITIVE}", stacklevel=1)
    return mask.astype(bool), valid


def joined(mask: ArrayLike | None, key_mask: ArrayLike, scores: tuple[int, ...]) -> jax.Array:
    """The mask that allows what both do. If either cannot be read, neither can it."""
    real, valid = read_mask(key_mask, (*scores[:-3], scores[-1]))
    both, verdicts = real[..., None, None, :], [valid]
    if mask is not None:
        allowed, valid = read_mask(mask, scores)
        both, verdicts = both & allowed, [*verdicts, valid]
    for verdict in verdicts:
        if isinstance(verdict, jax.core.Tracer):
            both = jnp.where(verdict, both, jnp.int8(-1))
    return both


@functools.partial(jax.jit, static_argnums=4)
def set_aside(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, band: Band
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """`q`, `k` and `v` with zeros for what is not finite, and a term to add to the result.

    The term is NaN for each query that would have met such a value, and else zero.
    """
    bad_queries = ~jnp.isfinite(q).all(-1).swapaxes(-1, -2)
    bad_keys = ~(jnp.isfinite(k) & jnp.isfinite(v)).all(-1).swapaxes(-1, -2)
    bad_keys = jnp.repeat(bad_keys, q.shape[-2] // k.shape[-2], -2)
    spoilt = _sees(bad_keys, allowed, band)
    spoilt |= bad_queries & _sees(jnp.ones_like(bad_keys), allowed, band)
    term = nan_where(spoilt, q.dtype).swapaxes(-1, -2)[..., None]
    q, k, v = (jnp.where(jnp.isfinite(x), x, 0) for x in (q, k, v))
    return q, k, v, term


def _sees(keys: jax.Array, allowed: jax.Array | None, band: Band) -> jax.Array:
    """For each query, whether it attends to any of `keys`, `(..., heads, keys)`."""
    visible = keys[..., None, :] if allowed is None else keys[..., None, :] & allowed
    length = visible.shape[-1]
    places = jnp.arange(length)
    if band == Band():
        return visible.any(-1)
    if visible.shape[-2] != 1:
        return (visible & band.mask(places, length)).any(-1)
    if band.window is None:
        return places >= jnp.where(visible, places, length).min(-1)
    seen = _spread(visible[..., 0, :], band.window, forward=True)
    return seen if band.causal else _spread(seen, band.window, forward=False)


def _spread(marks: jax.Array, width: int, *, forward: bool) -> jax.Array:
    """Each mark, widened to `width` places along the last axis by doubling."""
    length, covered, unpadded = marks.shape[-1], 1, [(0, 0)] * (marks.ndim - 1)
    while covered < width:
        shift = min(covered, width - covered)
        padded = jnp.pad(marks, [*unpadded, (shift, 0) if forward else (0, shift)])
        marks |= padded[..., :length] if forward else padded[..., shift:]
        covered += shift
    return marks
