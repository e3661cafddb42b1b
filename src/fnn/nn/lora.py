"""Low-rank adaptation of Linear layers."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.context import Params
from fnn.core.declarations import Param, create_all, param
from fnn.core.dtypes import floating, widened
from fnn.core.errors import ArgumentError, check_int, check_real
from fnn.core.keys import check_key
from fnn.core.module import Module, declared
from fnn.core.paths import Selector, check_leaves, choose, flatten, join, nest
from fnn.core.rewriting import modules, rebuilt, rewrite
from fnn.init import Constant, Uniform
from fnn.nn.linear import Linear

M = TypeVar("M", bound=Module)


class LoRALinear(Linear):
    """A Linear, plus `lora_scale · x @ lora_a @ lora_b`. `add_lora` makes these."""

    lora_a: jax.Array
    lora_b: jax.Array
    lora_scale: float

    def __call__(self, x: ArrayLike) -> jax.Array:
        y, x = super().__call__(x), floating(x, self.weight.dtype)
        return y + self.lora_scale * (x @ self.lora_a.astype(x.dtype) @ self.lora_b.astype(x.dtype))


def add_lora(
    model: M,
    params: Params,
    selector: Selector,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float | None = None,
) -> tuple[M, Params]:
    """Give each selected Linear the parameters `lora_a` and `lora_b`. The output starts unchanged.

    Their product is scaled by `alpha / rank`, which is 1 by default. Train them alone with
    `fnn.optim.freeze(optimizer, "!**/lora_*")`, and save them with `only="**/lora_*"`.

    >>> model, key = fnn.models.MLP([4, 16, 2]), jax.random.key(0)
    >>> model, params = fnn.add_lora(model, model.init(key), "layers/0", key, rank=2)
    >>> sorted(params["layers"]["0"])
    ['bias', 'lora_a', 'lora_b', 'weight']
    >>> model, params = fnn.merge_lora(model, params)
    """
    scale = check_real("alpha", rank if alpha is None else alpha, 0) / check_int("rank", rank)
    paths = set(choose([path for path, m in modules(model) if type(m) is Linear], selector))

    def adapt(path: str, layer: Module) -> Module | None:
        if type(layer) is not Linear or path not in paths:
            return None
        bound, dtype = layer.in_features**-0.5, layer.weight.dtype
        added = {
            "lora_a": param((layer.in_features, rank), Uniform(-bound, bound), dtype=dtype),
            "lora_b": param((rank, layer.out_features), Constant(), dtype=dtype),
        }
        return rebuilt(LoRALinear, {**vars(layer), **added, "lora_scale": scale})

    old, adapted = _checked(model, params), rewrite(model, adapt)
    new = {path: item for path, item in declared(adapted, Param).items() if path not in old}
    return adapted, nest(old | create_all(new, check_key(key)))


def merge_lora(model: M, params: Params) -> tuple[M, Params]:
    """The model without its adapters, and parameters that have them added into the weights."""
    leaves = _checked(model, params)

    def merge(path: str, layer: Module) -> Module | None:
        if not isinstance(layer, LoRALinear):
            return None
        a, b = (widened(leaves.pop(join(path, name))) for name in ("lora_a", "lora_b"))
        weight, change = leaves[join(path, "weight")], jnp.matmul(a, b, precision="highest")
        leaves[join(path, "weight")] = (weight + layer.lora_scale * change).astype(weight.dtype)
        return rebuilt(Linear, {k: v for k, v in vars(layer).items() if not k.startswith("lora_")})

    merged = rewrite(model, merge)
    if merged == model:
        raise ArgumentError("this model has no adapters; pass the one that add_lora returned")
    return merged, nest(leaves)


def _checked(model: Module, params: Params) -> dict[str, jax.Array]:
    leaves = flatten(params)
    check_leaves(
        declared(model, Param), leaves, f"the parameters do not fit {type(model).__name__}"
    )
    return leaves
