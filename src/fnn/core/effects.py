"""What a layer may ask of the running call: its mode, step and keys, and ways out of it."""

import difflib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.binding import Binding
from fnn.core.calling import check_context
from fnn.core.context import Context, Params
from fnn.core.declarations import Buffer
from fnn.core.dtypes import to_array
from fnn.core.emissions import Source
from fnn.core.errors import ArgumentError, EffectError
from fnn.core.module import Module, declared
from fnn.core.paths import Tree, check_leaves, flatten, join, nest


def is_training(module: Module, /) -> bool:
    """Tell whether a layer is running in training mode, like PyTorch's `self.training`.

    Args:
        module: `self` in a layer, or the bound model that an objective or `fnn.call` provides.

    Returns:
        The `train` of the call's Context, or False in a layer that `fnn.evaluating` holds. It is a
        Python bool, so `if` works on it under `jax.jit` too.

    Raises:
        EffectError: `module` is not part of a model that is being called.

    >>> fnn.call(fnn.is_training, fnn.nn.Identity(), {}, fnn.Context(train=True))[0]
    True
    """
    return binding_of(module).train


def next_key(module: Module, /) -> jax.Array:
    """Draw a fresh random key inside a layer, to pass to a function of `jax.random`.

    JAX has no global generator. The key is derived from the Context's key and the layer's path, so
    the draws of one layer do not change those of another.

    Args:
        module: `self` in a layer, or the bound model that an objective or `fnn.call` provides.

    Returns:
        A single key, which differs at each draw.

    Raises:
        EffectError: The call has no key, as in `apply` and `fnn.predict`, or `module` is not part
            of a model that is being called. It is also raised inside a JAX transform that began
            within the model, such as `jax.lax.scan`. Draw before the transform, or use
            `fnn.unbind`.

    >>> class Noise(fnn.Module):
    ...     def __call__(self, x):
    ...         return x + jax.random.normal(fnn.next_key(self), x.shape)
    >>> first, ctx = Noise().run({}, fnn.Context(train=True, key=jax.random.key(0)), jnp.zeros(()))
    >>> second, ctx = Noise().run({}, ctx, jnp.zeros(()))
    >>> bool(first == second)
    False
    """
    return binding_of(module).draw()


def global_step(module: Module, /, *, default: ArrayLike | None = None) -> jax.Array:
    """Give an objective or a layer the number of training steps taken so far.

    The number is `state.step` in `fnn.fit` and its validation, in the step of `fnn.make_step`, and
    in `fnn.evaluate` on a TrainState. In `run` and `fnn.call`, it is the `step` of the Context. If
    `apply` is called on a bound model, inside another call, it has the step of that outer call.

    Args:
        module: `self` in a layer, or the bound model that an objective or `fnn.call` provides.
        default: The result where no step is known, as in `apply`, `fnn.predict` and exports.

    Returns:
        An integer scalar. Under `jax.jit` its value is not known to Python, so choose with
        `jnp.where` instead of `if`.

    Raises:
        EffectError: No step is known and there is no `default`, or `module` is not part of a model
            that is being called.

    >>> def warm_up(model):
    ...     return jnp.minimum(fnn.global_step(model) / 100, 1)
    >>> fnn.call(warm_up, fnn.nn.Identity(), {}, fnn.Context(train=True, step=25))[0]
    Array(0.25, dtype=float32...)
    """
    binding = binding_of(module)
    if (step := default if binding.frame.step is None else binding.frame.step) is None:
        raise EffectError(
            "needs the global step, and this call has none. Evaluate a TrainState, use run with "
            "fnn.Context(..., step=n), or give fnn.global_step a default=.",
            layer=binding.label,
        )
    return to_array(step, "the step")


def emit(module: Module, name: str, value: Tree, /) -> None:
    """Hand a value, such as an auxiliary loss, from inside a layer to whoever calls `fnn.emitted`.

    Gradients flow through the value. If nobody asks for it, `jax.jit` drops its computation.

    Args:
        module: `self`, the layer that emits.
        name: The name under which `fnn.emitted` finds the value. Many layers can use one name.
        value: An array, or nested lists, tuples and dicts of arrays.

    Raises:
        ArgumentError: `name` is not a string.
        EffectError: `module` is not part of a model that is being called.

    >>> class Sparse(fnn.Module):
    ...     def __call__(self, x):
    ...         fnn.emit(self, "activity", abs(x).mean())
    ...         return x
    >>> def activity(model, x):
    ...     model(x)
    ...     return fnn.emitted(model, "activity")[""]
    >>> fnn.call(activity, Sparse(), {}, fnn.Context(train=True), jnp.array([-1.0, 3.0]))[0]
    Array(2., dtype=float32)
    """
    binding = binding_of(module)
    if not isinstance(name, str):
        raise ArgumentError(f"the name comes before the value, and is text; got {name!r:.80}")
    value = jax.tree.map(jnp.asarray, value)
    binding.frame.emissions.add(
        Source(binding.full_path, name), value, binding.frame.in_transform()
    )


def emitted(module: Module, name: str, /) -> dict[str, Any]:
    """Collect the values that a module and the layers below it have passed to `fnn.emit` so far.

    Call it in an objective, after calling the model. Inside a layer, it gives the values from that
    layer's present call only.

    Args:
        module: The bound model that an objective or `fnn.call` provides, one of its layers, or
            `self` in a layer.
        name: The name that was given to `fnn.emit`.

    Returns:
        A dict from each emitting layer's path, relative to `module`, to its value. The path of
        `module` itself is `""`. A layer that has emitted several times gives a list, and the copies
        in an `fnn.nn.Repeat` give one array, stacked on a new first axis. The dict is empty if no
        layer has emitted under this name.

    Raises:
        EffectError: The model has not been called yet, or a value was emitted inside a JAX
            transform, from which it cannot get out. `fnn.nn.Repeat` and `fnn.nn.Remat` do pass
            their values out.

    >>> class Sparse(fnn.Module):
    ...     def __call__(self, x):
    ...         fnn.emit(self, "activity", abs(x).mean())
    ...         return x
    >>> def activity(model, x):
    ...     model(x)
    ...     return fnn.emitted(model, "activity")
    >>> model = fnn.nn.Sequential(first=Sparse())
    >>> fnn.call(activity, model, {}, fnn.Context(train=True), jnp.array([-1.0, 3.0]))[0]
    {'first': Array(2., dtype=float32)}
    """
    binding = binding_of(module)
    emissions, above = binding.frame.emissions, join(binding.full_path, "*")[:-1]

    def is_below(source: Source) -> bool:
        return f"{source.path}/".startswith(above)

    for source in sorted(filter(is_below, emissions.hidden)):
        if source.name == name:
            raise EffectError(
                f"{source.path or 'the model'} emitted {name!r} inside a JAX transform. Call "
                "fnn.emitted there, in a function that fnn.call runs, return the values through "
                "the transform, and emit them again outside."
            )
    caller = next((layer for layer in binding.lineage() if layer.running), None)
    first = caller.first_emission if caller else emissions.early
    visible = emissions.values[: emissions.early] + emissions.values[first:]
    below = [(source, value) for source, value in visible if is_below(source)]
    found: dict[str, list[Any]] = {}
    for source, value in below:
        if source.name == name:
            found.setdefault(source.path[len(above) :], []).append(value)
            if not caller:
                emissions.read.add(source)
    if not (found or binding.frame.called):
        raise EffectError(f"nothing has emitted {name!r} yet; call the model first")
    if not found and (close := difflib.get_close_matches(name, {s.name for s, _ in below}, 1, 0.8)):
        warnings.warn(f"nothing emitted {name!r}. Did you mean {close[0]!r}?", stacklevel=2)
    return {path: values if len(values) > 1 else values[0] for path, values in found.items()}


def unbind(module: Module, /) -> tuple[Params, Context]:
    """Take out a child layer's parameters and Context, to pass them through a JAX transform.

    Inside a transform that begins within the model, such as `jax.lax.scan` or `jax.checkpoint`, a
    layer cannot draw random keys or write buffers, because JAX would repeat or lose those effects.
    Instead, unbind the child, call its `run` inside the transform, and give the Context that comes
    out to `fnn.commit`. The child draws the same random numbers as it would in a direct call.

    Args:
        module: A layer of the model that is being called, such as `self.block`.

    Returns:
        `(params, ctx)`, the first two arguments of `module.run`.

    Raises:
        EffectError: `module` is not part of a model that is being called, or it is unbound again
            before `fnn.commit`. The model's call also raises this if it ends without the
            `fnn.commit`.

    >>> class Rematerialized(fnn.Module):
    ...     def __init__(self, block):
    ...         self.block = block
    ...     def __call__(self, x):
    ...         p, ctx = fnn.unbind(self.block)
    ...         y, ctx = jax.checkpoint(self.block.run)(p, ctx, x)
    ...         fnn.commit(self.block, ctx)
    ...         return y
    >>> model = Rematerialized(fnn.nn.Linear(3, 2))
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones(3)).shape
    (2,)
    """
    return lend(module, new_call=True)


def lend(module: Module, *, new_call: bool = False) -> tuple[Params, Context]:
    """`unbind`. A wrapper lends from within its own call, and so begins no new one."""
    binding = binding_of(module)
    frame = binding.frame
    buffers = {name: binding.read(name) for name in declared(module, Buffer)}
    # Within another transform the child gets no key, and may do nothing but read parameters.
    if frame.open and frame.in_transform() and not buffers:
        key = None
    else:
        binding.check_effect("was unbound")
        for other in frame.loans:
            if binding in other.lineage():
                raise EffectError(f"commit {other.label} first", layer=binding.label)
        if new_call:
            binding.enter()
        key = binding.key()
    frame.loans[binding] = key
    return nest(binding.params), Context(train=binding.train, key=key, buffers=nest(buffers))


def commit(module: Module, ctx: Context, /) -> None:
    """Put a child layer's buffers and random key back into the running call, after `fnn.unbind`.

    Args:
        module: The layer that was given to `fnn.unbind`.
        ctx: The Context that the layer's last `run` returned.

    Raises:
        EffectError: There was no `fnn.unbind` of this layer.
        ArgumentError: `ctx` is not an `fnn.Context`.
        TreeError: `ctx.buffers` does not fit the layer.

    >>> def checkpointed(layer, x):
    ...     params, ctx = fnn.unbind(layer)
    ...     y, ctx = jax.checkpoint(layer.run)(params, ctx, x)
    ...     fnn.commit(layer, ctx)
    ...     return y
    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> fnn.call(checkpointed, fnn.nn.Dropout(0.5), {}, ctx, jnp.ones(4))[0].shape
    (4,)
    """
    binding = binding_of(module)
    frame = binding.frame
    if binding not in frame.loans:
        raise EffectError("fnn.commit needs an earlier fnn.unbind", layer=binding.label)
    lent = frame.loans.pop(binding)
    buffers = flatten(check_context(ctx).buffers)
    check_leaves(declared(module, Buffer), buffers, f"the buffers do not fit {binding.label}")
    for name, value in buffers.items():
        if value is not frame.buffers[join(binding.path, name)]:
            binding.write(name, value)
    if lent is not None and ctx.key is not None and ctx.key is not lent:
        binding.check_effect("was committed")
        binding.adopt(ctx.key)


def binding_of(module: Module) -> Binding:
    if module._fnn_binding is None:
        raise EffectError(
            f"{type(module).__name__} is not part of a running model, so it has no mode or key. "
            "Use apply or run; inside a model, assign the layer in __init__."
        )
    return module._fnn_binding
