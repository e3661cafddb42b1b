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
    """The mode, the random key and the buffers of a call. An immutable pytree; `train` is static.

    `Module.run` and `fnn.call` return the next Context, with new buffers and an advanced key, so it
    can be carried through `jax.lax.scan`. `step` is what `fnn.global_step` gives.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.Dropout(0.5).run({}, ctx, jnp.ones(4))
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
