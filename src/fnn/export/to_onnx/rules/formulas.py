"""Primitives on each element that ONNX lacks, written in terms of others."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.export.to_onnx.arrays import Array
from fnn.export.to_onnx.translation import Step, rule


def _log1p(x: jax.Array) -> jax.Array:
    """The ratio makes up for what the sum rounds away."""
    total = 1 + x
    return jnp.where(total == 1, x, jnp.log(total) * jnp.where(abs(x) < 1, x / (total - 1), 1))


def _expm1(x: jax.Array) -> jax.Array:
    half = jnp.tanh(x / 2)
    return jnp.where(abs(x) < 0.5, 2 * half / (1 - half), jnp.exp(x) - 1)


def _erfc(x: jax.Array) -> jax.Array:
    """`1 - erf(x)` would be zero from 4 on, and a logarithm of it infinite."""
    t = 1 / (1 + abs(x) / 2)
    tail = t * jnp.exp(_horner(t, *_erfc_exponent()) - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_exponent() -> list[float]:
    """The polynomial in `_erfc`, which is within 1e-7 as far as a float32 can hold the result."""
    t = np.polynomial.chebyshev.chebpts1(64) * 0.425 + 0.575
    x = 2 / t - 2
    exponent = np.log([math.erfc(point) for point in x] / t) + x * x
    return [float(c) for c in np.polyfit(t, exponent, 9)]


def _horner(x: jax.Array, *coefficients: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, coefficients)


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.arctan(jnp.where((x == 0) & (y == 0), 0, y / x))
    is_left, is_below = ((z < 0) | (1 / z < 0) for z in (x, y))  # a zero has a sign too
    return jnp.where(is_left, angle + jnp.where(is_below, -math.pi, math.pi), angle)


def _shift_left(x: jax.Array, places: jax.Array) -> jax.Array:
    bits = 8 * x.dtype.itemsize
    powers = np.append(1 << np.arange(bits), 0).astype(x.dtype)
    return x * jnp.take(powers, jnp.where(places < 0, bits, places), mode="clip")


def _shift_right(x: jax.Array, places: jax.Array, logical: bool) -> jax.Array:
    """Negative numbers shift as their complements do, which are not negative."""
    bits = 8 * x.dtype.itemsize
    signed, whole = f"int{bits}", (places < 0) | (places >= bits - 1)
    y = x.astype(signed)
    divisor = _shift_left(jnp.ones_like(y), jnp.where(whole, 0, places).astype(signed))
    shifted = jnp.where(whole, 0, lax.div(jnp.where(y < 0, ~y, y), divisor))
    shifted = jnp.where(y < 0, ~shifted, shifted).astype(x.dtype)
    if not logical:
        return shifted
    kept = _shift_left(jnp.ones_like(x), bits - places) - 1
    return jnp.where((places < 0) | (places >= bits), 0, shifted & kept)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": _erfc,
    "exp2": lambda x: 2.0**x,
    "expm1": _expm1,
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "log2": lambda x: jnp.log(x) / math.log(2),
    "ne": lambda a, b: ~(a == b),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *coefficients: _horner(x, *coefficients[::-1]) + jnp.zeros_like(x),
    "shift_left": _shift_left,
    "shift_right_arithmetic": functools.partial(_shift_right, logical=False),
    "shift_right_logical": functools.partial(_shift_right, logical=True),
    "square": lambda x: x * x,
    # In the order of a sort, NaN is the largest number.
    "eq_to": lambda a, b: (a == b) | (jnp.isnan(a) & jnp.isnan(b)),
    "le_to": lambda a, b: (a <= b) | jnp.isnan(b),
    "lt_to": lambda a, b: (a < b) | (jnp.isnan(b) & ~jnp.isnan(a)),
}


@rule(*_FORMULAS)
def _formula(step: Step, *operands: Array, **_: Any) -> list[Array]:
    return step.trace(_FORMULAS[step.primitive], *operands)


@rule("integer_pow")
def _integer_pow(step: Step, x: Array, y: int) -> list[Array]:
    def power(x: jax.Array) -> jax.Array:
        factors = []
        for bit in range(abs(y).bit_length()):
            x = x * x if bit else x
            factors += [x] * (abs(y) >> bit & 1)
        product: jax.Array = functools.reduce(operator.mul, factors or [jnp.ones_like(x)])
        return 1 / product if y < 0 else product

    return step.trace(power, x)
