"""A backward pass that half precision does not spoil.

JAX sums the gradient of a broadcast, a lookup or a scan in the type of the values, and a sum in
bfloat16 stops growing after 256 equal terms. fnn's layers see to that themselves; this does it for
any code.
"""

import collections
import importlib
import re
import warnings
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
    (grads,) = _with_wide_sums(backward, seed, scale is not None) if half else backward(seed)
    return jax.tree.map(lambda g: widened(g) if scale is None else widened(g) / scale, grads), aux


def _with_wide_sums(backward: Callable[[jax.Array], Tree], seed: jax.Array, scaled: bool) -> Any:
    traced, shapes = jax.make_jaxpr(backward, return_shape=True)(seed)
    if not scaled and re.search(r"\bf16\[", str(traced)):
        warnings.warn(
            "gradients are computed in float16 without loss scaling, and small ones round to zero. "
            "Create the TrainState from fnn.with_precision(model, compute='float16'), or give the "
            "model float32 data.",
            stacklevel=1,
        )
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
    if equation.primitive.name == "shard_map":  # whose body can be traced only under its mesh
        return equation
    dtype = equation.outvars[0].aval.dtype if equation.primitive.name in _SUMS else None
    if dtype is None or not is_half(dtype):
        equation = equation.replace(params={k: _rewritten(v) for k, v in equation.params.items()})
        return _with_wide_totals(equation) if equation.primitive.name == "scan" else equation

    def wide_sum(*operands: jax.Array) -> Any:
        wide: list[Any] = [widened(x) if x.dtype == dtype else x for x in operands]
        params = equation.params
        if equation.primitive.name == "scatter-add":  # whose addition is a jaxpr of the old type
            options = ("dimension_numbers", "indices_are_sorted", "unique_indices", "mode")
            return jax.lax.scatter_add(*wide, **{k: params[k] for k in options}).astype(dtype)
        return equation.primitive.bind(*wide, **params).astype(dtype)

    return _computed_by(equation, wide_sum)


def _with_wide_totals(scan: Any) -> Any:
    """A scan carries the gradient of whatever its body closes over, and adds to it at each step."""
    body, totals = scan.params["jaxpr"], _totals(scan)
    if not totals:
        return scan

    def wide_body(*inputs: jax.Array) -> list[jax.Array]:
        given = list(inputs)
        for i in totals:
            given[i] = jnp.zeros(inputs[i].shape, body.in_avals[i].dtype)
        outputs = list(jax.core.eval_jaxpr(body.jaxpr, body.consts, *given))
        for i, place in totals.items():
            outputs[place] = inputs[i] + widened(outputs[place])
        return outputs

    def wide_scan(*operands: jax.Array) -> list[jax.Array]:
        wide = [widened(x) if i in totals else x for i, x in enumerate(operands)]
        types = [jax.typeof(wide[i]) if i in totals else t for i, t in enumerate(body.in_avals)]
        params = scan.params | {"jaxpr": jax.make_jaxpr(wide_body)(*types)}
        results = zip(scan.primitive.bind(*wide, **params), scan.outvars, strict=True)
        return [y.astype(old.aval.dtype) if y.dtype != old.aval.dtype else y for y, old in results]

    return _computed_by(scan, wide_scan)


def _totals(scan: Any) -> dict[int, int]:
    """From input to output, the half-precision carries that are only added to."""
    body = scan.params["jaxpr"].jaxpr

    def unsliced(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    users = collections.defaultdict(list)
    for equation in body.eqns:
        for atom in equation.invars:
            users[id(atom)].append(equation)
    results = collections.Counter(map(id, body.outvars))
    carries, found = unsliced(scan.outvars, body.outvars), {}
    for place, i in enumerate(range(unsliced(scan.invars, body.invars))[-carries:][:carries]):
        value = body.invars[i]
        while [e.primitive.name for e in users[id(value)]] == ["add_any"] and id(
            value
        ) not in results:
            value = users[id(value)][0].outvars[0]
        ends = value is body.outvars[place] and results[id(value)] == 1 and not users[id(value)]
        if ends and is_half(value.aval.dtype):
            found[i] = place
    return found


def _computed_by(equation: Any, fn: Callable[..., Any]) -> Any:
    (call,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
