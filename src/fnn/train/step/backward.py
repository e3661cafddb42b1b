"""A backward pass that half precision does not spoil.

JAX sums the gradient of a broadcast or a lookup in the type of the values, and a sum in bfloat16
stops growing after 256 equal terms. fnn's layers see to that themselves; this does it for any code.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.dtypes import is_half, widened
from fnn.core.paths import Tree

_SUMS = {"reduce_sum", "scatter-add", "cumsum", "reduce_window_sum"}


def grad(
    loss: Callable[[Tree], tuple[jax.Array, Any]], params: Tree, scale: jax.Array | None, half: bool
) -> Any:
    """`jax.grad` with auxiliary results. The backward pass is scaled, and its result is not.

    `half` says that the model computes in half precision. The gradients are in at least float32.
    """
    value, backward, aux = jax.vjp(loss, params, has_aux=True)
    seed = jnp.ones_like(value) if scale is None else scale.astype(value.dtype)
    kept = jax.tree.leaves((backward, params))
    half = half or any(is_half(jnp.result_type(array)) for array in kept)
    (grads,) = _with_wide_sums(backward, seed) if half else backward(seed)
    return jax.tree.map(lambda g: widened(g) if scale is None else widened(g) / scale, grads), aux


def _with_wide_sums(backward: Callable[[jax.Array], Tree], seed: jax.Array) -> Any:
    traced, shapes = jax.make_jaxpr(backward, return_shape=True)(seed)
    results = jax.core.eval_jaxpr(_rewritten(traced).jaxpr, traced.consts, seed)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(item: Any) -> Any:
    """A jaxpr, or a parameter of an equation that may hold some, with its half sums widened."""
    core = importlib.import_module("jax.extend.core")  # slow to import
    if isinstance(item, core.Jaxpr):
        return item.replace(eqns=[*map(_equation, item.eqns)])
    if isinstance(item, core.ClosedJaxpr):
        return item.replace(jaxpr=_rewritten(item.jaxpr))
    return tuple(map(_rewritten, item)) if type(item) is tuple else item


def _equation(equation: Any) -> Any:
    dtype = equation.outvars[0].aval.dtype if equation.primitive.name in _SUMS else None
    if dtype is None or not is_half(dtype):
        return equation.replace(params={k: _rewritten(v) for k, v in equation.params.items()})

    def wide_sum(*operands: jax.Array) -> Any:
        wide: list[Any] = [widened(x) if x.dtype == dtype else x for x in operands]
        params = equation.params
        if equation.primitive.name == "scatter-add":  # whose addition is a jaxpr of the old type
            options = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            return jax.lax.scatter_add(*wide, **{k: params[k] for k in options}).astype(dtype)
        return equation.primitive.bind(*wide, **params).astype(dtype)

    (call,) = jax.make_jaxpr(jax.jit(wide_sum))(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
