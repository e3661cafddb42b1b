"""The norms of a step's gradients, updates and parameters, as entries of its totals."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from fnn.core.context import Params
from fnn.core.declarations import Param, stacked_axes
from fnn.core.dtypes import widened
from fnn.core.module import Module, declared
from fnn.core.paths import Selector, flatten, join
from fnn.core.rewriting import subtrees
from fnn.train.step.totals import Total


def measure_norms(
    model: Module,
    layers: bool | Selector,
    grads: Params,
    before: Params,
    after: Params,
    trained: Collection[str],
) -> dict[str, Total]:
    """Over the `trained` parameters, and over those of each of the `layers`.

    `before` and `after` are the parameters on either side of the update.
    """
    old, new, params = flatten(before), flatten(after), declared(model, Param)
    kinds = {
        "grad_norm": flatten(grads),
        "update_norm": {path: widened(new[path]) - widened(old[path]) for path in trained},
        "param_norm": old,
    }
    entries = {}
    for layer in ["", *([] if isinstance(layers, bool) else sorted(subtrees(model, layers)))]:
        paths = [path for path in trained if path.startswith(join(layer, "*")[:-1])]
        copies = {params[p].shape[0] if stacked_axes(params[p].init) else 0 for p in paths}
        count = copies.pop() if layer and len(copies) == 1 else 0
        for kind, arrays in kinds.items() if paths else ():
            rows = [widened(arrays[path]).reshape(count or 1, -1) for path in paths]
            squares = jnp.stack([jnp.square(abs(row)).sum(1) for row in rows]).sum(0)
            entries[join(kind, layer)] = _root(squares.sum())
            entries |= {join(kind, layer, str(i)): _root(squares[i]) for i in range(count)}
    return entries


def _root(square: jax.Array) -> Total:
    """A step that loss scaling skips has an infinite gradient, which is left out of the mean."""
    finite = jnp.isfinite(square)
    return Total(jnp.sqrt(jnp.where(finite, square, 0)), finite.astype(square.dtype))
