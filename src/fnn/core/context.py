"""What a call needs besides parameters and inputs."""

import dataclasses
from typing import Any, TypeAlias

import jax
from jax.typing import ArrayLike

from fnn.core.errors import ArgumentError

Params: TypeAlias = dict[str, Any]
Buffers: TypeAlias = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, init=False)
class Context:
    """The mode, the random key and the buffers of one call of a model.

    PyTorch keeps these in the module and in a global generator. In fnn you pass them to
    `Module.run` or `fnn.call`, which return the next Context, with updated buffers and an advanced
    key. A Context is an immutable pytree (a container of arrays that JAX can look into), so it can
    pass through `jax.jit` and be the carry of `jax.lax.scan`.

    Args:
        train: True for training mode, and False for evaluation mode. It is static, which means that
            `jax.jit` compiles once for each value.
        key: A random key, such as `jax.random.key(0)`. It is needed only if a layer draws random
            numbers, as dropout does in training mode.
        buffers: The state that is not trained, starting from `model.init_buffers(key)`. The default
            is `{}`, which suits a model without buffers.
        step: The integer that `fnn.global_step` returns during the call. A call does not increase
            it.

    Raises:
        ArgumentError: `train` is not a Python bool.

    >>> model = fnn.nn.BatchNorm(1)
    >>> ctx = fnn.Context(train=True, buffers=model.init_buffers())
    >>> y, ctx = model.run(model.init(jax.random.key(0)), ctx, jnp.full((4, 1), 10.0))
    >>> round(ctx.buffers["mean"].item(), 3)
    1.0
    """

    train: bool = dataclasses.field(metadata={"static": True})
    key: jax.Array | None
    buffers: Buffers
    step: ArrayLike | None = None

    def __init__(
        self,
        *,
        train: bool,
        key: jax.Array | None = None,
        buffers: Buffers | None = None,
        step: ArrayLike | None = None,
    ) -> None:
        if not isinstance(train, bool):
            raise ArgumentError(f"train must be True or False, known while tracing; got {train!r}")
        buffers = {} if buffers is None else buffers
        vars(self).update(train=train, key=key, buffers=buffers, step=step)
