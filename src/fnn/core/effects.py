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
    """Whether this layer is running in training mode."""
    return binding_of(module).train


def next_key(module: Module, /) -> jax.Array:
    """A fresh random key, derived from the Context's key and this layer's path."""
    return binding_of(module).draw()


def global_step(module: Module, /, *, default: ArrayLike | None = None) -> jax.Array:
    """The number of steps taken so far, as an integer scalar, for an objective or a layer.

    It is `state.step` in `fit`, in its validation, in `make_step`, and in `evaluate` on a
    TrainState. In `run` and `fnn.call`, it is the `step` of the Context. A bound model's `apply`
    is part of the call that it is bound in, and has its step.

    Args:
        module: The bound model, or `self` in a layer.
        default: The result where no step is known, as in `apply`, `fnn.predict` and exports.

    Raises:
        EffectError: No step is known, and there is no `default`.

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
    """Hand a value from inside a layer to whoever calls `fnn.emitted`: a balancing loss, say.

    Gradients flow through it. Where nobody asks for it, XLA drops its computation.

    Args:
        module: `self`.
        name: What the value is called. Many layers can use one name.
        value: An array, or a tree of them.

    >>> class Sparse(fnn.Module):
    ...     def __call__(self, x):
    ...         fnn.emit(self, "activity", abs(x).mean())
    ...         return x
    """
    binding = binding_of(module)
    if not isinstance(name, str):
        raise ArgumentError(f"the name comes before the value, and is text; got {name!r:.80}")
    value = jax.tree.map(jnp.asarray, value)
    binding.frame.emissions.add(
        Source(binding.full_path, name), value, binding.frame.in_transform()
    )


def emitted(module: Module, name: str, /) -> dict[str, Any]:
    """What `module` and the layers below it have emitted as `name` so far, by their paths from it.

    The copies of a `Repeat` give one array, stacked on a first axis. A layer that has emitted
    several times gives a list. If none has emitted, the dict is empty. Inside a layer, it has the
    values of that layer's present call.

    Raises:
        EffectError: The model has not been called yet, or a value was emitted inside a JAX
            transform other than `Repeat` and `Remat`, from which it cannot get out.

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
    """A child's parameters and Context, to pass through a JAX transform. `commit` must follow.

    The child draws the same random numbers as it would in a direct call.

    >>> class Rematerialized(fnn.Module):
    ...     def __init__(self, block):
    ...         self.block = block
    ...     def __call__(self, x):
    ...         p, ctx = fnn.unbind(self.block)
    ...         y, ctx = jax.checkpoint(self.block.run)(p, ctx, x)
    ...         fnn.commit(self.block, ctx)
    ...         return y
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
    """Take back the Context that a child's `run` returned after `unbind`."""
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
