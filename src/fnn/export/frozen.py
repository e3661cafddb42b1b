"""Inference programs, with the weights inside."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError, nearest
from fnn.core.module import Module, bind_and_run
from fnn.core.paths import Tree, flatten, nest, refill
from fnn.core.taps import Taps
from fnn.export.checking import check
from fnn.export.function import Function, with_free_batch
from fnn.export.program import Program
from fnn.files import PathLike
from fnn.optim import averaging
from fnn.store.checkpoints import Checkpoints


class FrozenProgram(Program):
    """A model in evaluation mode. Call it like the model, with any batch size.

    It comes from `inference` or `load`; the constructor is not public. `weights` holds the `params`
    and `buffers` that its outputs depend on.
    """

    _kind = "frozen program"

    def __call__(self, *inputs: Any) -> Any:
        return self._functions["main"]({"weights": self.weights, "inputs": inputs})


def inference(
    model: Module,
    params: Params | Checkpoints | PathLike,
    example: Tree,
    *,
    buffers: Buffers | None = None,
    outputs: Sequence[str] | None = None,
    averaged: bool = False,
) -> FrozenProgram:
    """Freeze `model` into a program for cpu, cuda and tpu, with a free batch size.

    Args:
        params: The parameters, or a folder of checkpoints, whose latest also gives the buffers.
        example: An input, or a tuple of them. The first axis of every array is the batch.
        outputs: Names to return, as a dict: keys of the model's output, or paths of its layers.
            Whatever they do not need is left out, weights too.
        averaged: Take the moving average from the checkpoint, instead of its parameters.

    Raises:
        fnn.Error: The program differs from the model on the example.

    >>> model = fnn.nn.Linear(13, 1)
    >>> program = fnn.export.inference(model, model.init(jax.random.key(0)), jnp.ones((1, 13)))
    >>> program.save(folder / "linear.safetensors")
    >>> fnn.export.load(folder / "linear.safetensors")(jnp.ones((7, 13))).shape
    (7, 1)
    """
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
    # A copy, which a later step that donates its state cannot delete.
    weights = {"params": params, "buffers": buffers or {}}
    weights = jax.tree.map(lambda x: jnp.array(check_integers("the weights", x)), weights)
    example = example if isinstance(example, tuple) else (example,)
    inputs = with_free_batch(example)

    def main(arguments: Tree) -> Any:
        given, taps = arguments["weights"], None if outputs is None else Taps()
        ctx = Context(train=False, buffers=given["buffers"])
        result, _ = bind_and_run(
            model, given["params"], ctx, lambda bound: bound(*arguments["inputs"]), taps=taps
        )
        return result if outputs is None or not taps else _named(outputs, result, taps.by_path())

    function = Function.lower(main, {"weights": weights, "inputs": inputs}, "main", "weights")
    used = {spec["path"] for spec in function.info["inputs"]}
    kept = {path: leaf for path, leaf in flatten(weights).items() if f"weights/{path}" in used}

    def whole(arguments: Tree) -> Any:
        return main({**arguments, "weights": refill(weights, flatten(arguments["weights"]))})

    check(function, whole, {"weights": nest(kept), "inputs": example}, "inputs")
    return FrozenProgram({"main": function}, nest(kept))


def _named(names: Sequence[str], result: Any, layers: dict[str, Any]) -> dict[str, Any]:
    offered = layers | (dict(result) if isinstance(result, Mapping) else {})
    offered.pop("", None)
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in offered:
            raise ArgumentError(
                f"{name!r} is neither an output of the model nor a layer that it calls. "
                f"The nearest are {nearest(name, offered, 3) or 'none'}."
            )
    return {name: offered[name] for name in names}
