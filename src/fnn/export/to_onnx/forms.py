"""The forms that fnn's own operations take in ONNX, in place of their formulas.

Each is given the formula, and then the operation's arguments.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.dtypes import floating
from fnn.export.to_onnx.arrays import Array, carrier
from fnn.export.to_onnx.translation import Step, rule
from fnn.nn import activations, resizing
from fnn.nn import pooling as pooling_layers
from fnn.ops import dot_attention, normalization, pooling, products
from fnn.ops.masks import Band
from fnn.ops.modes import Form
from fnn.ops.operation import Arrays, Operation
from fnn.ops.windows import Windows

Formula: TypeAlias = Callable[..., jax.Array]
# What an operator needs of the axes of its first input, whose channels come last in JAX.
Layout: TypeAlias = Literal["any", "channels last", "channels second", "as given"]


@dataclasses.dataclass(frozen=True, eq=False)
class _Operator(Operation):
    """One of ONNX's operators. Under a transform, or in float64, it is its `formula` instead."""

    kind: str
    layout: Layout
    formula: Formula
    attributes: dict[str, Any]

    __hash__, __eq__ = object.__hash__, object.__eq__

    def plain(self, *inputs: jax.Array) -> Arrays:
        return [self.formula(*inputs)]


def _operator(kind: str, layout: Layout, formula: Formula, **attributes: Any) -> Formula:
    return lambda *inputs: _Operator(kind, layout, formula, attributes).bind(*inputs)[0]


@rule("fnn_operation")
def _operation(step: Step, *operands: Array, operation: Operation, **_: Any) -> Sequence[Array]:
    if not isinstance(operation, _Operator) or carrier(operands[0].dtype) != np.float32:
        return step.trace(operation.plain, *operands)
    x, shape = operands[0], step.shape
    if operation.kind == "BatchNormalization" and x.whole_order[-1] == x.ndim - 1:
        x = x.reshaped(shape := (math.prod(x.shape[:-1]), x.shape[-1]))  # saves two transposes
    channels = x.ndim - 1
    order = {
        "any": x.whole_order,
        "channels last": [*(axis for axis in x.whole_order if axis != channels), channels],
        "channels second": [0, channels, *range(1, channels)],
        "as given": [*range(x.ndim)],
    }[operation.layout]
    weights = (w.astype(x.dtype).full() for w in operands[1:])
    value = step.graph.op(operation.kind, x.full(order), *weights, **operation.attributes)
    return [x.like(value, order, shape).reshaped(step.shape).astype(step.dtype)]


def _or_full(weight: jax.Array | None, default: float, x: jax.Array) -> jax.Array:
    return jnp.full(x.shape[-1], default, x.dtype) if weight is None else weight


def _layer_norm(formula: Formula, x: jax.Array, weight: Any, bias: Any, eps: float) -> jax.Array:
    norm = _operator(
        "LayerNormalization", "channels last", lambda *a: formula(*a, eps), epsilon=float(eps)
    )
    return norm(x, weight, bias)


def _rms_norm(formula: Formula, x: jax.Array, weight: Any, eps: float) -> jax.Array:
    norm = _operator(
        "RMSNormalization", "channels last", lambda *a: formula(*a, eps), epsilon=float(eps)
    )
    return norm(x, _or_full(weight, 1, x))


def _running_norm(
    formula: Formula, x: jax.Array, weight: Any, bias: Any, mean: Any, var: Any, eps: float
) -> jax.Array:
    norm = _operator(
        "BatchNormalization", "channels second", lambda *a: formula(*a, eps), epsilon=float(eps)
    )
    return norm(x, _or_full(weight, 1, x), _or_full(bias, 0, x), mean, var)


def _group_norm(formula: Formula, x: jax.Array, groups: int, eps: float) -> jax.Array:
    """ONNX Runtime's GroupNormalization is imprecise where the mean is far from zero."""

    def plain(rows: jax.Array, *_: jax.Array) -> jax.Array:
        return normalization.standardize(rows, (2,), eps)[0]

    first = jnp.moveaxis(x, -1, 1)
    rows = first.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    norm = _operator("InstanceNormalization", "as given", plain, epsilon=float(eps))
    rows = norm(rows, jnp.ones(groups), jnp.zeros(groups))
    return jnp.moveaxis(rows.reshape(first.shape), 1, -1)


def _window_means(formula: Formula, x: jax.Array, windows: Windows, exclusive: bool) -> jax.Array:
    pads = [pair[end] for end in (0, 1) for pair in windows.padding]
    if windows.rank > 3 or not all(isinstance(n, int) for n in pads):
        return formula(x, windows, exclusive)
    pool = _operator(
        "AveragePool",
        "channels second",
        lambda x: formula(x, windows, exclusive),
        kernel_shape=[*windows.window],
        strides=[*windows.stride],
        pads=pads,
        count_include_pad=int(not exclusive),
    )
    return pool(x)


def _global_mean(formula: Formula, x: jax.Array) -> jax.Array:
    spatial = tuple(range(1, x.ndim - 1))
    pool = _operator(
        "GlobalAveragePool", "channels second", lambda x: x.mean(spatial, keepdims=True)
    )
    return pool(x).squeeze(spatial)


def _in_bins(pool: Formula) -> Form:
    """Adaptive pooling is ordinary pooling where its bins are all alike."""

    def form(formula: Formula, x: jax.Array, size: Sequence[int]) -> jax.Array:
        pairs = [*zip(x.shape[1:-1], size, strict=True)]
        if len(size) > 3 or any(not isinstance(n, int) or n % m for n, m in pairs):
            return formula(x, size)
        return pool(x, [n // m for n, m in pairs])

    return form


def _gelu(formula: Formula, x: jax.Array, approximate: bool) -> jax.Array:
    kind = "tanh" if approximate else "none"
    return _operator("Gelu", "any", lambda x: formula(x, approximate), approximate=kind)(
        floating(x)
    )


def _softmax(formula: Formula, x: jax.Array) -> jax.Array:
    return _operator("Softmax", "channels last", formula)(x)


def _log_softmax(formula: Formula, x: jax.Array) -> jax.Array:
    return _operator("LogSoftmax", "channels last", formula)(x)


def _dense(formula: Formula, x: jax.Array, w: jax.Array, *, transposed: bool = False) -> jax.Array:
    return x @ (w.T if transposed else w)


def _attention(
    formula: Formula,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    bias: jax.Array | None,
    dropping: dot_attention.Dropping | None,
    band: Band,
    scale: float | None,
    algorithm: str,
) -> jax.Array:
    if dropping is not None:
        return formula(q, k, v, allowed, bias, dropping, band, scale, "auto")
    seen = band.within(allowed, jnp.arange(q.shape[-3]), k.shape[-3])
    k, v, hide = _hiding(k, v, seen)
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if bias is not None:
        seen = (bias != -jnp.inf) & (True if seen is None else seen)
        scores = jnp.where(seen, scores + bias.astype(scores.dtype), _lowest(scores))
    else:
        scores = hide(scores)
    y = activations.softmax(scores) @ v.swapaxes(-2, -3)
    if seen is not None and (allowed is not None or bias is not None):
        y = jnp.where(seen.any(-1, keepdims=True), y, 0)
    return y.swapaxes(-2, -3)


def _lowest(x: jax.Array) -> Any:
    """Not minus infinity, of which a whole row gives a softmax of NaN that cannot be calibrated."""
    return jnp.finfo(x.dtype).min  # type: ignore[no-untyped-call]


def _hiding(
    k: jax.Array, v: jax.Array, seen: jax.Array | None
) -> tuple[jax.Array, jax.Array, Formula]:
    """Keys and values whose hidden NaNs do no harm, and what hides their scores."""
    if seen is None:
        return k, v, lambda scores: scores
    if seen.shape[-3:-1] == (1, 1):  # a mask of keys; ONNX Runtime adds faster than it selects
        real = seen[..., 0, 0, :, None, None]
        penalty = jnp.where(seen, 0, _lowest(k))
        return jnp.where(real, k, 0), jnp.where(real, v, 0), lambda scores: scores + penalty
    # A value that is not finite spoils its key instead, which the mask can hide.
    spoilt = v.sum(-1, keepdims=True) * 0
    return (
        k + spoilt,
        jnp.where(spoilt == 0, v, 0),
        lambda scores: jnp.where(seen, scores, _lowest(scores)),
    )


FORMS: dict[Callable[..., Any], Form] = {
    activations.gelu: _gelu,
    activations.log_softmax: _log_softmax,
    activations.softmax: _softmax,
    dot_attention.weighted_values: _attention,
    normalization.group_norm: _group_norm,
    normalization.layer_norm: _layer_norm,
    normalization.rms_norm: _rms_norm,
    normalization.running_norm: _running_norm,
    pooling.window_means: _window_means,
    pooling_layers.first_max: lambda formula, x, axis: x.max(axis),
    pooling_layers.global_mean: _global_mean,
    products.dense: _dense,
    resizing.bin_maxima: _in_bins(pooling.max_pool),
    resizing.bin_means: _in_bins(pooling.avg_pool),
}
