"""Low-rank adaptation of Linear layers."""

import warnings
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.context import Params
from fnn.core.declarations import Param, create_all, param
from fnn.core.dtypes import floating, is_half, widened
from fnn.core.errors import ArgumentError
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

    @property
    def weight(self) -> jax.Array:  # type: ignore[override]
        """During a call, the adapted weight. The parameter of this name is the base."""
        base: jax.Array = vars(self)["weight"]
        if isinstance(base, Param):
            return base
        return _adapted(base, self.lora_a, self.lora_b, self.lora_scale).astype(base.dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        # Going through `weight` would take a gradient as large as the base.
        x = floating(x, (base := vars(self)["weight"]).dtype)
        y = self._affine(x, base)
        return y + self.lora_scale * (x @ self.lora_a.astype(x.dtype) @ self.lora_b.astype(x.dtype))


def _adapted(base: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    return widened(base) + scale * jnp.matmul(widened(a), widened(b), precision="highest")


def add_lora(
    model: M,
    params: Params,
    selector: Selector,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[M, Params]:
    """Give each selected Linear the parameters `lora_a` and `lora_b`. The output starts unchanged.

    Their product is scaled by `alpha / rank`, which is 1 by default. Train them alone with
    `fnn.optim.freeze(optimizer, "!**/lora_*")`, and save them with `only="**/lora_*"`. They are
    float32 even beside half-precision weights, unless `dtype` says otherwise.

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
        bound = layer.in_features**-0.5
        kind = jnp.promote_types(layer.weight.dtype, jnp.float32) if dtype is None else dtype
        added = {
            "lora_a": param((layer.in_features, rank), Uniform(-bound, bound), dtype=kind),
            "lora_b": param((rank, layer.out_features), Constant(), dtype=kind),
        }
        adapted: Module = rebuilt(layer, {**vars(layer), **added, "lora_scale": scale}, LoRALinear)
        return adapted

    old, adapted = _checked(model, params), rewrite(model, adapt)
    new = {path: item for path, item in declared(adapted, Param).items() if path not in old}
    return adapted, nest(old | create_all(new, check_key(key)))


def merge_lora(model: M, params: Params) -> tuple[M, Params]:
    """The model without its adapters, and parameters that have them added into the weights."""
    leaves = _checked(model, params)

    def merge(path: str, layer: Module) -> Module | None:
        if not isinstance(layer, LoRALinear):
            return None
        if layer._fnn_settings.parametrized:
            raise ArgumentError(f"{path or 'the layer'} is parametrized; call fnn.fold first")
        a, b, base = (leaves.pop(join(path, name)) for name in ("lora_a", "lora_b", "weight"))
        exact = _adapted(base, a, b, layer.lora_scale)
        _warn_if_rounded(join(path, "weight"), base, exact)
        leaves[join(path, "weight")] = exact.astype(base.dtype)
        plain = {name: item for name, item in vars(layer).items() if not name.startswith("lora_")}
        merged: Module = rebuilt(layer, plain, Linear)
        return merged

    merged = rewrite(model, merge)
    if merged == model:
        raise ArgumentError("this model has no adapters; pass the one that add_lora returned")
    return merged, nest(leaves)


def _warn_if_rounded(path: str, base: jax.Array, exact: jax.Array) -> None:
    if is_half(base.dtype) and not isinstance(exact, jax.core.Tracer):
        lost, change = (jnp.linalg.norm(exact - x) for x in (exact.astype(base.dtype), base))
        if lost > 0.1 * change:
            warnings.warn(
                f"{path} is {base.dtype}, which rounds away {lost / change:.0%} of its adapter. "
                "Cast the parameters to float32 before merging.",
                stacklevel=1,
            )


def _checked(model: Module, params: Params) -> dict[str, jax.Array]:
    leaves = flatten(params)
    check_leaves(
        declared(model, Param), leaves, f"the parameters do not fit {type(model).__name__}"
    )
    return leaves
