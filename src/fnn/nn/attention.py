"""Multi-head attention."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_choice, check_int, check_real
from fnn.checks.values import nan_unless, require
from fnn.core.declarations import Initializer
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.init import Xavier
from fnn.nn.dropout import check_rate
from fnn.nn.linear import Linear
from fnn.nn.masking import in_context, in_new_positions, in_sequence
from fnn.ops.dot_attention import Algorithm, attention, attention_weights
from fnn.ops.masks import Band, joined
from fnn.ops.rotation import Scaling, rotary

_EXPECTED = "expected an input of shape (..., length, features)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """The keys and values that decoding has computed so far. It is a pytree.

    A layer's `init_cache` makes an empty one, and its `decode` returns a longer one.

    Args:
        keys, values: `(batch, capacity, kv_heads, head_size)`.
        length: How many of the `capacity` places are set, as an integer scalar.

    >>> cache = fnn.nn.MultiHeadAttention(32, 4, causal=True).init_cache(2, 100)
    >>> cache.keys.shape, int(cache.length)
    ((2, 100, 4, 8), 0)
    """

    keys: jax.Array
    values: jax.Array
    length: jax.Array


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Options that share one attribute, since subclasses may have given their names other uses."""

    scale: float | None = None
    window: int | None = None
    rotary_scaling: Scaling | None = None


class MultiHeadAttention(Module):
    """Attention from each position of a sequence to the others, or to those of a context.

    Its layers are the Linears `query`, `key`, `value` and `out`. Unlike in PyTorch, the batch comes
    first, masks are True where attention is allowed, and a call returns the output alone. Memory is
    linear in the length.

    Args:
        features: The width of the input and of the output.
        heads: The number of query heads.
        kv_heads: Fewer heads for keys and values, for grouped-query attention. It divides `heads`.
        head_size: The width of a head, `features // heads` by default.
        context_features: The width of the `context`, if it differs from `features`.
        causal: A position attends only to itself and to earlier ones.
        rotary_base: Turns on rotary positions, whose slowest rate is about its inverse. 10,000 is
            usual.
        dropout: The chance that an attention weight is dropped in training.
        bias: Whether the Linears have biases.
        weight_init: Makes the Linears' first weights.
        dtype: The float type of the parameters.
        algorithm: "auto" uses cuDNN's fused kernel where it can: on an Ampere GPU or later, in half
            precision, without dropout, and with a head size that is a multiple of 8, up to 128.
            "cudnn" raises where it cannot, and also gives it a `mask` with a row for each query.
        rotary_scaling: A `fnn.ops.RotaryScaling`, for a longer context.
        window: A query attends only to keys that are fewer than so many places from it.
        scale: Multiplies the scores, in place of `1 / sqrt(head_size)`.
        qk_norm: Makes the layers `query_norm` and `key_norm` from the head size, as
            `fnn.nn.RMSNorm` does.
        out_bias: Whether `out` has a bias, where that differs from `bias`.

    Raises:
        ArgumentError: If the heads do not divide as they must, or options contradict each other.

    >>> layer = fnn.nn.MultiHeadAttention(32, 4, causal=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 32))).shape
    (2, 10, 32)
    """

    # These are set only where they differ.
    scoring = Scoring()
    query_norm: Any = None
    key_norm: Any = None

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        context_features: int | None = None,
        causal: bool = False,
        rotary_base: float | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        weight_init: Initializer = Xavier(),
        dtype: DTypeLike = jnp.float32,
        algorithm: Algorithm = "auto",
        rotary_scaling: Scaling | None = None,
        window: int | None = None,
        scale: float | None = None,
        qk_norm: Callable[[int], Module] | None = None,
        out_bias: bool | None = None,
    ) -> None:
        self.heads = check_int("heads", heads)
        self.kv_heads = heads if kv_heads is None else check_int("kv_heads", kv_heads)
        if heads % self.kv_heads or (head_size is None and check_int("features", features) % heads):
            raise ArgumentError(
                f"heads={heads} must divide features={features}, and kv_heads must divide heads"
            )
        self.head_size = (
            features // heads if head_size is None else check_int("head_size", head_size)
        )
        self.causal = causal
        self.rotary_base = (
            None if rotary_base is None else check_real("rotary_base", rotary_base, 1)
        )
        if rotary_base and self.head_size % 2:
            raise ArgumentError(f"rotary positions need an even head size; got {self.head_size}")
        self.dropout = check_rate("dropout", dropout)
        check_choice("algorithm", algorithm, ["auto", "cudnn"])
        if algorithm == "cudnn" and dropout:
            raise ArgumentError("algorithm='cudnn' takes no dropout")
        self.algorithm: Algorithm = algorithm

        if rotary_scaling is not None and not rotary_base:
            raise ArgumentError("rotary_scaling has no effect without rotary_base")
        if (scale, window, rotary_scaling) != (None, None, None):
            self.scoring = Scoring(
                None if scale is None else check_real("scale", scale),
                None if window is None else check_int("window", window),
                rotary_scaling,
            )

        def linear(inputs: int, outputs: int, bias: bool = bias) -> Linear:
            return Linear(inputs, outputs, bias=bias, weight_init=weight_init, dtype=dtype)

        source = features if context_features is None else context_features
        self.query = linear(features, heads * self.head_size)
        self.key = linear(source, self.kv_heads * self.head_size)
        self.value = linear(source, self.kv_heads * self.head_size)
        self.out = linear(heads * self.head_size, features, bias if out_bias is None else out_bias)
        if qk_norm is not None:
            self.query_norm, self.key_norm = qk_norm(self.head_size), qk_norm(self.head_size)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | KVCache | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Attend from `x` to `context`, or to `x` itself.

        What lies at a position that no query attends to, NaN included, reaches no other position's
        output and no gradient.

        Args:
            x: The queries' sequence, `(..., queries, features)`.
            context: `(..., keys, context_features)`, or what `cache_context` made of it.
            mask: True where a query may attend, `(..., heads, queries, keys)`. Any axis may be 1.
            key_mask: True on the real keys, `(..., keys)`: the opposite of `key_padding_mask`.
            positions: Replace 0, 1, 2, ... in rotary positions, `(..., queries)`.
            bias: Floats with the axes of `mask`, which are added to the scores.

        Returns:
            `(..., queries, features)`.

        Raises:
            ShapeError: If an input or a mask has the wrong shape, or a mask holds floats.
            ArgumentError: If `positions` come without `rotary_base`, or a `context` with rotary
                positions or a window.
        """
        q, k, v, mask, spoilt = self._prepare(x, context, mask, key_mask, positions)
        y = self._attend(q, k, v, mask, bias, self._band(), self.algorithm)
        return y if spoilt is None else y + spoilt

    def attention_weights(
        self,
        x: ArrayLike,
        context: ArrayLike | KVCache | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """The weights that a call with the same arguments uses, before any dropout.

        Args:
            x: The queries' sequence, `(..., queries, features)`.
            context: The keys' sequence, if that is not `x`.
            mask, key_mask, positions, bias: As in a call of the layer.

        Returns:
            `(..., heads, queries, keys)`. Each row sums to 1, or to 0 if all its keys are hidden.
        """
        q, k, _, mask, _ = self._prepare(x, context, mask, key_mask, positions)
        return attention_weights(q, k, mask, self._band(), bias, self.scoring.scale)

    def cache_context(self, context: ArrayLike, *, key_mask: ArrayLike | None = None) -> KVCache:
        """Project a context once, for many calls.

        Args:
            context: `(..., keys, context_features)`.
            key_mask: True on its real keys, `(..., keys)`. The later calls need it too.

        Returns:
            The keys and values, which a call takes in place of `context`.
        """
        _, context = in_context(context, context, None, key_mask)
        keys, values = self._keys_and_values(context)
        return KVCache(keys, values, jnp.asarray(keys.shape[-3], jnp.int32))

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32) -> KVCache:
        """An empty cache for `decode`. It needs no parameters.

        Args:
            batch: The number of sequences.
            capacity: The most positions that it will hold.
            dtype: The float type of the stored keys and values.

        Returns:
            A cache of length 0.

        Raises:
            ArgumentError: If `capacity` is no positive integer.
        """
        shape = (batch, check_int("capacity", capacity), self.kv_heads, self.head_size)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    @as_layer
    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        *,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Causal attention for the next positions of sequences whose start is in `cache`.

        Args:
            x: The new positions, `(batch, new, features)`.
            cache: From `init_cache`, or from the last call.
            key_mask: True on the real keys of the whole cache, `(batch, capacity)`.
            positions: For rotary positions, `(batch, new)`. By default, the places in the cache.
            bias: Added to the scores, `(batch, heads, new, capacity)`.

        Returns:
            The output, `(batch, new, features)`, and the cache with the new positions.

        Raises:
            ArgumentError: If the layer is not causal, or the cache is full. Under `jax.jit` a full
                cache gives NaN.
            ShapeError: If `x` does not fit the cache.
        """
        warn_unless_decoded_alike(self)
        if not self.causal:
            raise ArgumentError("decoding from a cache needs causal=True")
        if jnp.ndim(x) != 3 or jnp.shape(x)[0] != cache.keys.shape[0]:
            raise ShapeError(f"expected ({cache.keys.shape[0]}, new, features); got {jnp.shape(x)}")
        places, capacity = cache.length + jnp.arange(jnp.shape(x)[1]), cache.keys.shape[1]
        fits = require(places < capacity, places, "the cache has no room for position {}")
        x = in_new_positions(x, cache.length, capacity, key_mask)
        q, k, v = self._project(x, x, positions, places)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), cache.length, 1)
            for old, new in ((cache.keys, k), (cache.values, v))
        )
        mask = self._band().mask(places, capacity)[None, None]
        y = self._attend(
            q, keys, values, self._allowed(q, keys, mask, key_mask), bias, Band(), "auto"
        )
        return nan_unless(fits.all(), y), KVCache(keys, values, cache.length + places.shape[0])

    def _prepare(
        self, x: Any, context: Any, mask: Any, key_mask: Any, positions: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array, Any, jax.Array | None]:
        """The queries, keys and values, the whole mask, and a term for the output."""
        if (self.rotary_base or self.scoring.window) and context is not None:
            option = "rotary positions are" if self.rotary_base else "a window is"
            raise ArgumentError(f"{option} for self-attention; this call has a context")
        if context is None:
            x, spoilt = in_sequence(x, mask, key_mask)
        else:
            x, context, spoilt = *in_context(x, context, mask, key_mask), None
        if jnp.ndim(x) < 2:
            raise ShapeError(f"{_EXPECTED}; got {jnp.shape(x)}")
        places = jnp.arange(jnp.shape(x)[-2])
        q, k, v = self._project(x, x if context is None else context, positions, places)
        return q, k, v, self._allowed(q, k, mask, key_mask), spoilt

    def _project(
        self, x: ArrayLike, context: Any, positions: ArrayLike | None, places: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        q = self._by_head(self.query(x), self.query_norm)
        if isinstance(context, KVCache):
            k, v = context.keys, context.values
        else:
            k, v = self._keys_and_values(context)
        if self.rotary_base:
            at = places if positions is None else positions
            q, k = (
                rotary(y, at, base=self.rotary_base, scaling=self.scoring.rotary_scaling)
                for y in (q, k)
            )
        elif positions is not None:
            raise ArgumentError("positions have no effect without rotary_base")
        return q, k, v

    def _keys_and_values(self, context: ArrayLike) -> tuple[jax.Array, jax.Array]:
        if jnp.ndim(context) < 2:
            raise ShapeError(f"{_EXPECTED}; got {jnp.shape(context)}")
        return self._by_head(self.key(context), self.key_norm), self._by_head(self.value(context))

    def _by_head(self, y: jax.Array, norm: Any = None) -> jax.Array:
        y = y.reshape(*y.shape[:-1], y.shape[-1] // self.head_size, self.head_size)
        return y if norm is None else norm(y)

    def _band(self) -> Band:
        return Band(bool(self.causal), self.scoring.window)

    def _allowed(self, q: jax.Array, k: jax.Array, mask: Any, key_mask: Any) -> Any:
        scores = (*q.shape[:-3], self.heads, q.shape[-3], k.shape[-3])
        return mask if key_mask is None else joined(mask, key_mask, scores)

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: ArrayLike | None,
        bias: ArrayLike | None,
        band: Band,
        algorithm: Algorithm,
    ) -> jax.Array:
        rate = self.dropout if is_training(self) else 0.0
        dropping: Any = {"dropout": rate, "dropout_key": next_key(self) if rate else None}
        options: Any = {"mask": mask, "bias": bias, "scale": self.scoring.scale}
        y = attention(q, k, v, algorithm=algorithm, **vars(band), **options, **dropping)
        return self.out(jax.lax.collapse(y, -2))


def warn_unless_decoded_alike(layer: Module) -> None:
    """`decode` does not go through `__call__`, so a subclass that changes one needs the other."""
    nearest = next(kind for kind in type(layer).__mro__ if {"__call__", "decode"} & {*vars(kind)})
    if "decode" not in vars(nearest):
        warnings.warn(
            f"{nearest.__name__} overrides __call__ and not decode, so decoding runs the formula "
            "of its base class. Override decode too.",
            stacklevel=1,
        )
