"""Changed copies of a model. None of them changes the path of a parameter that stays."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.typing import DTypeLike

from fnn.core import fields
from fnn.core.context import Context, Params
from fnn.core.declarations import Param
from fnn.core.dtypes import Precision
from fnn.core.effects import binding_of
from fnn.core.errors import ArgumentError, EffectError
from fnn.core.module import Module, bind_and_run
from fnn.core.paths import Selector, join, named_exactly
from fnn.core.rewriting import modules, rebuilt, rewrite_at, subtrees
from fnn.core.taps import Taps
from fnn.core.wrapper import ForwardingWrapper, Pure

M = TypeVar("M", bound=Module)


def replace(model: M, selector: Selector, new: Module | Callable[[Any], Module]) -> M:
    """`model` with the selected layers replaced by `new`, or by `new(old_layer)`.

    `fnn.transfer` carries the old parameters over.

    >>> model = fnn.replace(fnn.models.LeNet(), "fc", fnn.nn.Linear(800, 2))
    >>> model = fnn.replace(model, "conv*", fnn.nn.Remat)
    """

    def make(old: Module) -> Module:
        layer = copy.deepcopy(new) if isinstance(new, Module) else new(old)
        if not isinstance(layer, Module):
            raise ArgumentError(f"a replacement must be an fnn.Module; got {layer!r}")
        return layer

    return rewrite_at(model, subtrees(model, selector), make)


def evaluating(model: M, selector: Selector | None = None) -> M:
    """`model` with the selected layers held in evaluation mode: no dropout, and fixed statistics.

    Their parameters still train, unless `fnn.optim.freeze` holds them too.

    >>> model = fnn.evaluating(fnn.models.ResNet(18), "!fc")
    """
    paths = subtrees(model, selector)
    return rewrite_at(model, paths, lambda layer: rebuilt(layer, vars(layer), evaluating=True))


def with_precision(
    model: M,
    selector: Selector | None = None,
    *,
    compute: DTypeLike,
    params: DTypeLike = jnp.float32,
    output: DTypeLike | None = None,
) -> M:
    """`model`, or its selected layers, under one policy of float types.

    Parameters are stored as `params`. They and the float arguments of every layer are cast to
    `compute`, and the results to `output`, which is float32 unless `compute` is wider. Norms,
    softmaxes, losses and the sums of gradients over positions stay in at least float32. With
    `compute=float16`, a TrainState scales the loss dynamically.

    >>> model = fnn.with_precision(fnn.models.LeNet(), compute=jnp.bfloat16)
    """
    if output is None:
        output = compute if jnp.dtype(compute).itemsize > 4 else jnp.float32
    policy = Precision(jnp.dtype(params), jnp.dtype(compute), jnp.dtype(output))
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in vars(policy).values()):
        raise ArgumentError(f"a precision policy is made of float types; got {policy}")

    def stored(_: str, item: Any, own: Precision | None = None) -> Any:
        if isinstance(item, Module):
            return rebuilt(item, fields.transform(vars(item), stored), precision=own)
        if isinstance(item, Param) and jnp.issubdtype(item.dtype, jnp.floating):
            return Param(item.shape, item.init, dtype=policy.params)
        return item

    paths = subtrees(model, selector)
    return rewrite_at(model, paths, lambda layer: stored("", layer, policy))


def capture(model: Module, selector: Selector) -> Module:
    """A model with the same parameters, which returns `(output, {path: a layer's output})`.

    A layer that is called several times gives a list, and one inside `Repeat` a stacked array.
    A layer and one within it can both be named. Of the inner layers that only a wildcard picks,
    those that cannot be seen are left out.

    >>> model = fnn.capture(fnn.models.LeNet(), "conv*")
    >>> logits, seen = jax.jit(model.apply)(model.init(jax.random.key(0)), jnp.ones((1, 28, 28, 1)))
    >>> seen["conv2"].shape
    (1, 8, 8, 50)
    """
    paths = {path for path, _ in modules(model) if path}
    outermost = subtrees(model, selector)
    named = frozenset(named_exactly(paths, selector) if selector else ())
    literal = named.intersection([selector] if isinstance(selector, str) else selector or ())
    return Capture(model, literal | outermost, named)


class Capture(ForwardingWrapper):
    """Returns the outputs at `paths`, and those at `_optional` that it can see."""

    _optional: frozenset[str] = frozenset()

    def __init__(self, layer: Module, paths: frozenset[str], optional: frozenset[str]) -> None:
        super().__init__(layer)
        self.paths, self._optional = paths, optional

    def _around(self, fn: Callable[[Any], Any]) -> Any:
        binding = binding_of(self)
        wanted = {join(binding.full_path, path): path for path in self.paths | self._optional}
        taps = Taps(wanted)

        def tapped(_: Pure, params: Params, ctx: Context) -> tuple[Any, Context, list[Any]]:
            return *bind_and_run(self.layer, params, ctx, fn, taps=taps, outer=binding), []

        output, seen = self._through(tapped, fn), taps.by_path()
        found = {wanted[path]: value for path, value in seen.items() if path not in taps.hidden}
        for path in sorted(join(binding.full_path, path) for path in self.paths - found.keys()):
            why = "runs inside a JAX transform" if path in taps.hidden else "was not called"
            raise EffectError(f"cannot capture {path}, which {why}")
        return output, found
