"""Several copies of a model, trained side by side and averaged."""

import math
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fnn import nn
from fnn.core.context import Context, Params
from fnn.core.module import Module
from fnn.core.paths import Tree
from fnn.core.wrapper import Pure
from fnn.data.rows import permutation


class Ensemble(nn.Repeat):
    """The mean of `count` copies' outputs, or for `logits` the logarithm of their mean probability.

    Their arrays are stacked as `Repeat` stacks them.
    """

    def __init__(self, layer: Module, count: int, *, logits: bool) -> None:
        super().__init__(layer, count)
        self.logits = logits

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> jax.Array:
        # One by one, which gives an export plain products to quantize.
        outputs: jax.Array = self.scan(lambda layer, *_: (None, layer(x)), None)[1]
        if not self.logits:
            return outputs.mean(0)
        return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0) - math.log(self.count)

    def members(self, x: jax.Array) -> jax.Array:
        """Each copy's outputs, `(batch, count, outputs)`."""

        def mapped(pure: Pure, params: Params, ctx: Context) -> tuple[Any, Context, list[Any]]:
            def member(params: Params, buffers: Tree, key: jax.Array | None) -> Tree:
                y, after, taps = pure(params, Context(train=ctx.train, key=key, buffers=buffers))
                return y, after.buffers, taps

            keys = None if ctx.key is None else jax.random.split(ctx.key, self.count + 1)
            each = jax.vmap(member, axis_size=self.count)
            y, buffers, taps = each(params, ctx.buffers, None if keys is None else keys[1:])
            key = None if keys is None else keys[0]
            return y, Context(train=ctx.train, key=key, buffers=buffers), taps

        outputs: jax.Array = self._through(mapped, lambda layer: layer(x), self.count)
        return outputs.swapaxes(0, 1)

    def held_out(self, x: jax.Array, folds: jax.Array) -> jax.Array:
        """For each example, the output of the copy that did not train on it."""
        return self.members(x)[np.arange(x.shape[0]), folds]


def folds_of(targets: NDArray[Any], count: int, seed: int) -> NDArray[np.int32]:
    """For each example, the copy that leaves it out. Each gets its share of every class."""
    order = permutation(len(targets), [seed, 0, 2])
    if targets.ndim == 1:
        order = order[np.argsort(targets[order], kind="stable")]
    return (np.argsort(order) % count).astype(np.int32)
