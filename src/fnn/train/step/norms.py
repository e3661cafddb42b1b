"""The norms of a step's gradients, updates and parameters, as entries of its totals."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from fnn.core.context import Params
from fnn.core.declarations import Param
from fnn.core.dtypes import widened
from fnn.core.module import Module, declared
from fnn.core.paths import Selector, flatten, join
from fnn.core.rewriting import modules, subtrees
from fnn.nn.containers import Repeat
from fnn.train.step.totals import Total

_SHRINK = 2.0**-80  # for values whose squares overflow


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
    repeats = [path for path, layer in modules(model) if isinstance(layer, Repeat)]
    for layer in ["", *([] if isinstance(layers, bool) else sorted(subtrees(model, layers)))]:
        paths = [path for path in trained if path.startswith(join(layer, "*")[:-1])]
        repeated = layer and any(f"{layer}/".startswith(join(r, "*")[:-1]) for r in repeats)
        count = params[paths[0]].shape[0] if repeated and paths else 0
        for kind, arrays in kinds.items() if paths else ():
            rows = [widened(arrays[path]).reshape(count or 1, -1) for path in paths]
            entries[join(kind, layer)] = _norm(rows)
            for i in range(count):
                entries[join(kind, layer, str(i))] = _norm([row[i] for row in rows])
    return entries


def _norm(arrays: list[jax.Array]) -> Total:
    """A step that loss scaling skips has an infinite gradient, which is left out of the mean."""
    plain, shrunk = (
        jnp.sqrt(jnp.stack([jnp.square(abs(x) * scale).sum() for x in arrays]).sum()) / scale
        for scale in (1, _SHRINK)
    )
    norm = jnp.where(jnp.isfinite(plain), plain, shrunk)
    return Total(jnp.where(jnp.isfinite(norm), norm, 0), jnp.isfinite(norm).astype(norm.dtype))
