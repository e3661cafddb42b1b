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
    """Make a copy of a model in which the selected layers are replaced.

    Modules are frozen, so this takes the place of PyTorch's `model.fc = nn.Linear(...)`. To get
    parameters for the result, call its `init`, and carry the old ones over with `fnn.transfer`.

    Args:
        model: The model to start from. It is not changed.
        selector: A glob over layer paths, such as `"fc"`, or a list of globs, as in `fnn.select`.
            Where a layer and its children all match, the outermost one is replaced.
        new: A module, of which each place gets its own copy, or a function that makes the new layer
            from the old one, such as `fnn.nn.Remat`.

    Returns:
        The changed model. The parameters of all other layers keep their paths.

    Raises:
        ArgumentError: A glob matches no layer, or `new` does not give an `fnn.Module`.

    >>> model = fnn.replace(fnn.models.LeNet(), "fc", fnn.nn.Linear(800, 2))
    >>> model = fnn.replace(model, "conv*", fnn.nn.Remat)
    >>> model.fc.out_features, type(model.conv1).__name__
    (2, 'Remat')
    """
    if not isinstance(new, Module) and not callable(new):
        raise ArgumentError(f"new must be an fnn.Module, or a function that makes one; got {new!r}")

    def make(old: Module) -> Module:
        layer = copy.deepcopy(new) if isinstance(new, Module) else new(old)
        if not isinstance(layer, Module):
            raise ArgumentError(f"a replacement must be an fnn.Module; got {layer!r}")
        return layer

    return rewrite_at(model, subtrees(model, selector), make)


def evaluating(model: M, selector: Selector | None = None) -> M:
    """Make a copy of a model in which the selected layers always run in evaluation mode.

    This corresponds to calling `eval()` on a part of a PyTorch model. Those layers apply no dropout
    and keep their running statistics fixed, even during training. Their parameters still train,
    unless `fnn.optim.freeze` holds them too.

    Args:
        model: The model to start from. It is not changed.
        selector: A glob over layer paths, such as `"!fc"` for all but `fc`, or a list of globs, as
            in `fnn.select`. By default, the whole model is held.

    Returns:
        The changed model, which takes the same parameters and buffers.

    Raises:
        ArgumentError: A glob matches no layer.

    >>> model = fnn.evaluating(fnn.nn.Sequential(drop=fnn.nn.Dropout(0.5)), "drop")
    >>> model.run({}, fnn.Context(train=True), jnp.ones(3))[0]
    Array([1., 1., 1.], dtype=float32)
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
    """Make a copy of a model that computes in another float type, as for mixed precision.

    This takes the place of PyTorch's `autocast`. Norms, softmaxes, losses and the sums of gradients
    over positions stay in at least float32. With `compute=jnp.float16`, a `fnn.TrainState` scales
    the loss dynamically, so nothing like a `GradScaler` is needed.

    Args:
        model: The model to start from. It is not changed.
        selector: A glob over layer paths, or a list of globs, as in `fnn.select`. By default, the
            types apply to the whole model. They replace any set earlier within the selected layers.
        compute: The type to which each layer's parameters and float arguments are cast.
        params: The type in which `init` creates the float parameters. Arrays that you already have
            are not converted.
        output: The type of the results of the model, or of each selected layer. By default it is
            float32, or `compute` if that is wider.

    Returns:
        The changed model, whose parameters keep their paths and shapes.

    Raises:
        ArgumentError: One of the types is not a float type, or a glob matches no layer. Using a
            model with float64 raises it too while JAX's `jax_enable_x64` setting is off.

    >>> model = fnn.with_precision(fnn.nn.Linear(3, 2), compute=jnp.bfloat16, output=jnp.bfloat16)
    >>> params = model.init(jax.random.key(0))
    >>> params["weight"].dtype.name, model.apply(params, jnp.ones(3)).dtype.name
    ('float32', 'bfloat16')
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
    """Wrap a model so that it also returns the outputs of the selected layers.

    This takes the place of PyTorch's forward hooks, and works under `jax.jit` and `jax.grad`.

    Args:
        model: The model whose layers are to be watched. It is not changed.
        selector: A glob over layer paths, such as `"conv*"`, or a list of globs, as in
            `fnn.select`. A layer and another within it can both be named.

    Returns:
        A model with the same parameters and buffers, whose call returns `(output, seen)`. `seen` is
        a dict from each selected path to that layer's output. A layer that is called several times
        gives a list, and one inside `fnn.nn.Repeat` gives an array stacked on a new first axis.

    Raises:
        ArgumentError: A glob matches no layer.
        EffectError: During a call, a selected layer was not called, or ran inside a JAX transform
            that its output cannot leave. If the layer lies within another selected one, and only a
            wildcard picked it, it is left out instead.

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
