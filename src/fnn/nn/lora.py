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
    """Add low-rank adapters (LoRA) to the selected `fnn.nn.Linear` layers of a model.

    Each such layer gets the parameters `lora_a`, of shape `(in_features, rank)`, and `lora_b`, of
    shape `(rank, out_features)`. It adds `alpha / rank · x @ lora_a @ lora_b` to its output.
    `lora_b` starts at zero, so the model's output is unchanged at first.

    Nothing is frozen by this call. Train the adapters alone with
    `fnn.optim.freeze(optimizer, "!**/lora_*")`, and save them alone by passing `only="**/lora_*"`
    to `fnn.save`. `fnn.merge_lora` adds them into the weights afterwards.

    Args:
        model: The model to adapt. It is not changed.
        params: Its parameters, usually pretrained.
        selector: A glob over layer paths, or a list of globs, as in `fnn.select`. Naming a block
            picks every Linear in it. Subclasses of Linear, and layers that have adapters already,
            are not picked.
        key: The random key for `lora_a`, which starts uniform within `±1 / sqrt(in_features)`.
        rank: The inner size of the two matrices.
        alpha: Sets the scale `alpha / rank`. By default it equals `rank`, so the scale is 1.
        dtype: The type of the adapters. By default it is at least float32, even beside
            half-precision weights.

    Returns:
        `(model, params)`, the adapted model and the given parameters together with the new ones.

    Raises:
        ArgumentError: A glob matches no Linear, `rank` is not a positive integer, or `alpha` is
            negative.
        TreeError: `params` does not fit `model`.

    >>> model, key = fnn.models.MLP([4, 16, 2]), jax.random.key(0)
    >>> model, params = fnn.add_lora(model, model.init(key), "layers/0", key, rank=2)
    >>> jax.tree.map(jnp.shape, params["layers"]["0"])
    {'bias': (16,), 'lora_a': (4, 2), 'lora_b': (2, 16), 'weight': (4, 16)}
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
    """Add a model's LoRA adapters into its weights, and remove the adapters.

    Each adapted weight becomes `weight + alpha / rank · lora_a @ lora_b`, so the output stays the
    same up to rounding. There is a warning if a half-precision weight rounds away more than a tenth
    of its adapter. To avoid that, cast the parameters to float32 first.

    Args:
        model: The adapted model that `fnn.add_lora` returned.
        params: Its parameters, with both the base weights and the adapters.

    Returns:
        `(model, params)` with the layers, paths and shapes from before `fnn.add_lora`.

    Raises:
        ArgumentError: The model has no adapters, or an adapted layer is parametrized and needs
            `fnn.merge_parametrizations` first.
        TreeError: `params` does not fit `model`.

    >>> plain, key = fnn.models.MLP([4, 2]), jax.random.key(0)
    >>> model, params = fnn.merge_lora(*fnn.add_lora(plain, plain.init(key), "**", key, rank=2))
    >>> model == plain, sorted(params["layers"]["0"])
    (True, ['bias', 'weight'])
    """
    leaves = _checked(model, params)

    def merge(path: str, layer: Module) -> Module | None:
        if not isinstance(layer, LoRALinear):
            return None
        if layer._fnn_settings.parametrized:
            raise ArgumentError(
                f"{path or 'the layer'} is parametrized; call fnn.merge_parametrizations first"
            )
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
