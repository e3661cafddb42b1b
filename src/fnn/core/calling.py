"""One call of a model: checking its arrays, and binding them to a short-lived copy of it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fnn.core import fields, parametrized
from fnn.core.binding import Binding, Frame
from fnn.core.context import Context, Params
from fnn.core.declarations import BoundBuffer, Buffer, Declaration, Param
from fnn.core.dtypes import Precision, to_arrays
from fnn.core.errors import ArgumentError, EffectError, ShapeError
from fnn.core.paths import check_leaves, describe, flatten, join, nest
from fnn.core.taps import Taps

R = TypeVar("R")


def bind_and_run(
    model: Any,
    params: Params,
    ctx: Context,
    fn: Callable[[Any], R],
    *,
    taps: Taps | None = None,
    outer: Binding | None = None,
    derived: Mapping[str, jax.Array] | None = None,
) -> tuple[R, Context]:
    """`fnn.call`, with taps on the layers, and the binding of a wrapper that `model` runs inside.

    `derived` has the parametrized weights that are not to be computed again.
    """
    arrays, buffers = flatten(params), flatten(check_context(ctx).buffers)
    name = type(model).__name__
    check_leaves(declared(model, Param), arrays, f"the parameters do not fit {name}")
    hint = "" if buffers else " (pass state.buffers, or start from model.init_buffers(key))"
    check_leaves(declared(model, Buffer), buffers, f"the buffers do not fit {name}{hint}")

    frame = Frame(ctx.key, to_arrays(buffers), outer or model._fnn_binding, taps, ctx.step)
    frame.derived = derived or {}
    root = Binding(unbound(model), frame, None, "", ctx.train)
    try:
        bound = _bind(root, to_arrays(arrays))
        root.rewind()
        result = fn(bound)
    finally:
        frame.open = False
    for binding in frame.loans:
        raise EffectError(
            "fnn.unbind was not followed by fnn.commit(module, ctx), so its buffers and its key "
            "would be lost",
            layer=binding.label,
        )
    root.finish()
    if frame.outer:
        above = frame.outer.frame
        above.emissions.absorb(frame.emissions, above.in_transform())
    after = Context(train=ctx.train, key=root.key(), buffers=nest(frame.buffers), step=ctx.step)
    return result, after


def check_context(ctx: Context) -> Context:
    if not isinstance(ctx, Context):
        raise ArgumentError(f"expected an fnn.Context; got {type(ctx).__name__}")
    return ctx


def unbound(module: Any) -> Any:
    return module._fnn_binding.module if module._fnn_binding else module


def declared(module: Any, kind: type[Declaration]) -> dict[str, Declaration]:
    """The parameters or buffers of `module` and of all below it, by path."""
    if not fields.is_module(module):
        raise ArgumentError(f"expected an instance of fnn.Module; got {module!r}")
    return {path: item for path, item in module._fnn_declared.items() if isinstance(item, kind)}


def _bind(binding: Binding, params: dict[str, jax.Array]) -> Any:
    def bind_item(name: str, item: Any) -> Any:
        if name in between:
            return between[name]
        if fields.is_module(item) and not module._fnn_wraps:
            return _bind(Binding(item, binding.frame, binding, name, binding.train), params)
        if isinstance(item, Param):
            return binding.parameter(name)
        return BoundBuffer(item, binding, name) if isinstance(item, Buffer) else item

    module = binding.module
    binding.params = {path: params[join(binding.path, path)] for path in declared(module, Param)}
    between = dict(_derive(binding, name, params) for name in module._fnn_settings.parametrized)
    return _bound_copy(binding, fields.transform(vars(module), bind_item))


def _derive(binding: Binding, name: str, params: dict[str, jax.Array]) -> tuple[str, Any]:
    """Run the parametrization of `name`, and return its attribute and the bound module."""
    home, stored = parametrized.attribute_for(name), binding.params[name]
    inner = Binding(vars(binding.module)[home], binding.frame, binding, home, binding.train)
    dtype = jnp.promote_types(stored.dtype, jnp.float32)
    if inner.precision:
        dtype = jnp.promote_types(dtype, inner.precision.compute)
        inner.precision = Precision(inner.precision.params, dtype, dtype)
    bound = _bind(inner, params)
    if (weight := binding.frame.derived.get(join(binding.path, name))) is None:
        weight = bound(stored.astype(dtype))
    if getattr(weight, "shape", None) != stored.shape:
        raise ShapeError(
            f"must return {describe(stored)}; got {describe(weight)}", layer=inner.label
        )
    binding.derived[name] = weight if binding.precision else weight.astype(stored.dtype)
    return home, bound


def _bound_copy(binding: Binding, attributes: Mapping[str, Any]) -> Any:
    module = binding.module
    copy = object.__new__(type(module))
    vars(copy).update(attributes)
    record(copy, binding=binding, identity=module._fnn_identity, declared=module._fnn_declared)
    record(copy, settings=module._fnn_settings)
    return copy


def cast_anew(bound: Any, binding: Binding) -> Any:
    """A copy for one call. The gradients of many calls then add up in the parameters' own type."""

    def renew(name: str, item: Any) -> Any:
        return binding.parameter(name) if name in binding.params else item

    return _bound_copy(binding, fields.transform(vars(bound), renew))


def record(module: Any, **records: object) -> None:
    for name, value in records.items():
        object.__setattr__(module, f"_fnn_{name}", value)
