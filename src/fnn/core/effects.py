"""What a layer may ask of the running call: its mode, a key, and a way across a transform."""

import jax

from fnn.core.binding import Binding
from fnn.core.context import Context, Params
from fnn.core.declarations import Buffer
from fnn.core.errors import EffectError
from fnn.core.module import Module, check_context, declared
from fnn.core.paths import check_leaves, flatten, join, nest


def is_training(module: Module, /) -> bool:
    """Whether this layer is running in training mode."""
    return binding_of(module).train


def next_key(module: Module, /) -> jax.Array:
    """A fresh random key, derived from the Context's key and this layer's path."""
    return binding_of(module).draw()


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
