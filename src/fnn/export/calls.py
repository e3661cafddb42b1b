"""The call of a model that an export stands for: its weights, its method and its inputs."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from fnn.core import fields
from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError, suggestion
from fnn.core.module import Module, bind_and_run
from fnn.core.paths import Tree, flatten, join
from fnn.core.rewriting import modules
from fnn.core.taps import Taps
from fnn.files import PathLike
from fnn.optim import averaging
from fnn.store.checkpoints import Checkpoints

Method: TypeAlias = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function of one tree, which has `weights`, positional `inputs` and `keywords`."""

    model: Module
    method: Method
    outputs: Sequence[str] | None

    def __post_init__(self) -> None:
        if not (isinstance(self.method, str) or callable(self.method)):
            raise ArgumentError(f"method must be a name or a function; got {self.method!r:.80}")
        if isinstance(self.method, str) and not hasattr(self.model, self.method):
            options = [name for name in dir(self.model) if not name.startswith("_")]
            raise ArgumentError(
                f"{type(self.model).__name__} has no method {self.method!r}."
                f"{suggestion(self.method, options)} For one inside a wrapper, pass a function."
            )

    def __call__(self, arguments: Tree) -> Any:
        def run(bound: Module) -> Any:
            return self._of(bound)(*arguments["inputs"], **arguments["keywords"])

        weights, taps = arguments["weights"], None if self.outputs is None else Taps()
        ctx = Context(train=False, buffers=weights["buffers"])
        result, _ = bind_and_run(self.model, weights["params"], ctx, run, taps=taps)
        if self.outputs is None or taps is None:
            return result
        return _named(self.outputs, result, taps.by_path())

    @property
    def has_own_code(self) -> bool:
        """Whether any layer or function in it is the user's."""
        layers = [layer for _, layer in modules(self.model)]
        attributes = [item for layer in layers for _, item in fields.walk(vars(layer))]
        code = [*map(type, layers), *filter(callable, [self.method, *attributes])]
        return not all(str(getattr(x, "__module__", "")).startswith(("fnn.", "jax.")) for x in code)

    def names(self, arguments: Tree, given: Sequence[str] | None = None) -> dict[str, str]:
        """For the path of each input, a name: that of its parameter, and its path within that."""
        inputs = arguments["inputs"]
        names = self._parameters(len(inputs)) if given is None else given
        if len(names) != len(inputs):
            raise ArgumentError(f"expected a name for each of {len(inputs)} inputs; got {names}")
        owners = {f"inputs/{i}": pair for i, pair in enumerate(zip(names, inputs, strict=True))}
        owners |= {f"keywords/{pair[0]}": pair for pair in arguments["keywords"].items()}
        return {
            join(place, path): join(name, path)
            for place, (name, tree) in owners.items()
            for path in flatten(tree)
        }

    def _of(self, model: Module) -> Any:
        method: Any = self.method
        if isinstance(method, str):
            return getattr(model, method)
        is_its_own = getattr(method, "__self__", None) is self.model
        return functools.partial(method.__func__ if is_its_own else method, model)

    def _parameters(self, count: int) -> list[str]:
        every = inspect.signature(self._of(self.model)).parameters.values()
        names = [p.name for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return [*names, *(f"input_{i}" for i in range(len(names), count))][:count]


def arguments_of(
    params: Params | Checkpoints | PathLike,
    buffers: Buffers | None,
    averaged: bool,
    example: Tree,
    keywords: Mapping[str, Tree] | None,
) -> dict[str, Any]:
    """What a `Call` takes."""
    for path, leaf in flatten(keywords := {**(keywords or {})}).items():
        if isinstance(leaf, bool | str):
            raise ArgumentError(
                f"keywords are inputs, and {path} is {leaf!r:.40}. To fix a setting, pass "
                f"method=lambda model, x: model(x, {path}={leaf!r:.40})."
            )
    weights = _weights(params, buffers, averaged)
    # A copy, which a later step that donates its state cannot delete.
    weights = jax.tree.map(lambda x: jnp.array(check_integers("the weights", x)), weights)
    inputs = example if isinstance(example, tuple) else (example,)
    return {"weights": weights, "inputs": inputs, "keywords": keywords}


def _weights(
    params: Params | Checkpoints | PathLike, buffers: Buffers | None, averaged: bool
) -> Tree:
    if isinstance(params, str | os.PathLike):
        params = Checkpoints(params)
    if isinstance(params, Checkpoints):
        saved = params.restore()
        if "params" not in saved:
            raise ArgumentError(f"the latest checkpoint in {params.directory} has no 'params'")
        params = averaging.averaged(saved.get("opt_state")) if averaged else saved["params"]
        buffers = saved.get("buffers") if buffers is None else buffers
    elif averaged:
        raise ArgumentError("averaged=True needs checkpoints; pass fnn.optim.averaged(opt_state)")
    return {"params": params, "buffers": buffers or {}}


def _named(names: Sequence[str], result: Any, layers: dict[str, Any]) -> dict[str, Any]:
    offered = layers | (dict(result) if isinstance(result, Mapping) else {})
    offered.pop("", None)
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in offered:
            raise ArgumentError(
                f"{name!r} is neither an output of the model nor a layer that it calls."
                + suggestion(name, offered)
            )
    return {name: offered[name] for name in names}
