"""Convolutions that sum exactly the products of the definition.

Each takes `x` of shape `(batch, *size, in)` and `w` of shape `(*window, in // groups, out)`.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from fnn.ops.windows import Windows


def plain(
    x: jax.Array, w: jax.Array, windows: Windows, layouts: tuple[str, ...] = ("N*C", "*IO", "N*C")
) -> jax.Array:
    """XLA's own convolution: the form for accelerators, and the one that the others must equal."""
    lhs, rhs, out = (layout.replace("*", "0123456789"[: windows.rank]) for layout in layouts)
    return lax.conv_general_dilated(
        x,
        w,
        windows.stride,
        windows.padding,
        rhs_dilation=windows.dilation,
        dimension_numbers=(lhs, rhs, out),
        feature_group_count=x.shape[lhs.index("C")] // w.shape[rhs.index("I")],
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def canonical(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """XLA's convolution, with gradients that stay fast inside a loop.

    The CPU backend has a fast kernel for channels-last convolutions only, and does not rearrange
    others inside a loop. The tangents are laid out so that their transposes are channels-last.
    """
    return plain(x, w, windows)


@functools.partial(canonical.defjvp, symbolic_zeros=True)
def _canonical_jvp(
    windows: Windows, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = primals, tangents
    # Without barriers, XLA folds each transpose back into the convolution.
    hold: Callable[[jax.Array], jax.Array] = lax.optimization_barrier
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(plain(dx, hold(w.swapaxes(-1, -2)), windows, ("N*C", "*OI", "N*C")))
    if not isinstance(dw, SymbolicZero):
        operands = hold(x.swapaxes(0, -1)), hold(jnp.moveaxis(dw, -2, 0))
        terms.append(jnp.moveaxis(hold(plain(*operands, windows, ("C*N", "I*O", "*NC"))), -2, 0))
    return canonical(x, w, windows), functools.reduce(operator.add, terms)


def unfolded(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Gather each window into a row, then take one matrix product for each group."""
    groups, out = x.shape[-1] // w.shape[-2], w.shape[-1]
    shifts = list(windows.shifts(windows.pad(x)))
    if groups == 1:
        rows = jnp.concatenate(shifts, -1)
        y = rows.reshape(-1, rows.shape[-1]) @ w.reshape(-1, out)
    else:
        rows = jnp.concatenate([s.reshape(-1, groups, w.shape[-2]) for s in shifts], -1)
        y = jnp.einsum("ngk,kgo->ngo", rows, w.reshape(-1, groups, out // groups))
    return y.reshape(x.shape[0], *windows.output, out)


def depthwise(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """With one input channel in each group, the convolution is a sum of shifted products."""
    x = jnp.repeat(x, w.shape[-1] // x.shape[-1], -1)
    taps = zip(windows.shifts(windows.pad(x)), w.reshape(windows.cells, -1), strict=True)
    return functools.reduce(operator.add, (shift * tap for shift, tap in taps))
