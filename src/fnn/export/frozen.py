"""Inference programs, with the weights inside."""

from collections.abc import Mapping, Sequence
from typing import Any

from fnn.core.context import Buffers, Params
from fnn.core.module import Module
from fnn.core.paths import Tree, flatten, nest, refill
from fnn.export.axes import Axes, FreeAxes
from fnn.export.calls import Call, Method, arguments_of
from fnn.export.function import Function
from fnn.export.program import Program
from fnn.files import PathLike
from fnn.store.checkpoints import Checkpoints


class FrozenProgram(Program):
    """A model in evaluation mode. Call it like the model, with any batch size.

    It comes from `inference` or `load`; the constructor is not public. `weights` holds the `params`
    and `buffers` that its outputs depend on.
    """

    _kind = "frozen program"

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        arguments = {"weights": self.weights, "inputs": inputs, "keywords": keywords}
        return self._functions["main"](arguments)


def inference(
    model: Module,
    params: Params | Checkpoints | PathLike,
    example: Tree,
    *,
    buffers: Buffers | None = None,
    outputs: Sequence[str] | None = None,
    averaged: bool = False,
    free_axes: FreeAxes | None = None,
    keywords: Mapping[str, Tree] | None = None,
    method: Method = "__call__",
) -> FrozenProgram:
    """Freeze `model` into a program for cpu, cuda and tpu, with a free batch size.

    Args:
        model: It runs in evaluation mode.
        params: The parameters, or a folder of checkpoints, whose latest also gives the buffers.
        example: An input, or a tuple of them. The first axis of every array is the batch.
        buffers: Those of a model that has any, such as BatchNorm's statistics.
        outputs: Names to return, as a dict: keys of the model's output, or paths of its layers.
            Whatever they do not need is left out, weights too.
        averaged: Take the moving average from the checkpoint, instead of its parameters.
        free_axes: Other axes that may vary. `{1: "time"}` frees that axis of every input, and
            `{"tokens": {1: "time"}}` that of one, named as in the method's signature. `"8*n"`
            stands for a multiple, and `{0: None}` fixes the batch size. The program keeps the
            model's own limits on these sizes, and refuses others.
        keywords: Examples of the inputs that go by keyword, such as `{"mask": mask}`.
        method: What to call: a method's name, or a function `(model, *inputs, **keywords)`.

    Returns:
        A program to call as the model is called, and to save.

    Raises:
        fnn.ShapeError: The model does not work for free sizes, or the program differs from it.

    >>> model = fnn.nn.Linear(13, 1)
    >>> program = fnn.export.inference(model, model.init(jax.random.key(0)), jnp.ones((1, 13)))
    >>> program.save(folder / "linear.safetensors")
    >>> fnn.export.load(folder / "linear.safetensors")(jnp.ones((7, 13))).shape
    (7, 1)
    """
    call = Call(model, method, outputs)
    arguments = arguments_of(params, buffers, averaged, example, keywords)
    axes = Axes.of(arguments, call.names(arguments), free_axes)
    function, axes = Function.lower_freely(call, arguments, axes, "main")
    used, weights = {spec["path"] for spec in function.info["inputs"]}, arguments["weights"]
    kept = nest({p: leaf for p, leaf in flatten(weights).items() if f"weights/{p}" in used})

    def whole(given: Tree) -> Any:
        return call({**given, "weights": refill(weights, flatten(given["weights"]))})

    function.check(whole, {**arguments, "weights": kept}, axes, call.has_own_code)
    return FrozenProgram({"main": function}, kept)
