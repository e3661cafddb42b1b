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
    """A model in evaluation mode together with its weights, which runs without the model's code.

    Call it as you would call the model, with any batch size. It comes from `inference` or `load`;
    the constructor is not public.

    Attributes:
        weights: A dict of the `params` and `buffers` that the outputs depend on.
        metadata: A dict for values of your own, which `save` writes and `load` restores.

    >>> model = fnn.nn.Linear(3, 2)
    >>> program = fnn.export.inference(model, model.init(jax.random.key(0)), jnp.ones((1, 3)))
    >>> program(jnp.ones((5, 3))).shape
    (5, 2)
    >>> program.signature()["main"]["inputs"]["inputs/0"]
    'float32[batch,3]'
    """

    _kind = "frozen program"

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Run the program. It is compiled on the first call with each shape of input.

        Args:
            *inputs: Arrays like the export's `example`. Only the free axes may differ in size.
            **keywords: The inputs that the export was given as `keywords`.

        Returns:
            What the model returns, or a dict of the `outputs` that the export named.

        Raises:
            TreeError: An input is missing or extra, or has the wrong type or fixed size.
            ShapeError: An input lacks its batch axis, or a free axis has a size that the program
                does not take.
            FileError: This version of JAX, or this platform, cannot run the program.
        """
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
    """Export a model and its weights as a program that runs without the model's code.

    The program runs in JAX on cpu, cuda and tpu, and takes any batch size. It is checked against
    the model before it is returned. To run a model without JAX, use `onnx`.

    Args:
        model: The model to export. It runs in evaluation mode.
        params: The parameters. Or give an `fnn.Checkpoints` or its folder, whose latest checkpoint
            then supplies both the parameters and the buffers.
        example: A typical input, or a tuple of the positional inputs. The first axis of every array
            is the batch.
        buffers: The model's buffers, if it has any, such as BatchNorm's statistics.
        outputs: Return a dict of only these, which are keys of the model's output or paths of its
            layers. Whatever they do not need is left out of the program, including weights.
        averaged: Take the moving average of the parameters from the checkpoint's optimizer state.
        free_axes: The other axes whose size may vary, each with a name. `{1: "time"}` frees axis 1
            of every input. `{"tokens": {1: "time"}}` frees it in one input, which is named as in
            the method's signature. A name like `"8*n"` allows only multiples of 8, and `{0: None}`
            fixes the batch size. The program keeps any limits that the model has on these sizes.
        keywords: Examples of the inputs that are passed by keyword, such as `{"mask": mask}`.
        method: What to export: the name of a method, or a function `(model, *inputs, **keywords)`.

    Returns:
        A program that you call like the model, and can `save`.

    Raises:
        ShapeError: The model does not work for every size of a free axis, or the program's results
            differ from the model's.
        ArgumentError: The example's arrays share no batch axis; `free_axes`, `outputs` or `method`
            names something that is not there; or `averaged` is set without checkpoints.
        TreeError: The parameters or the buffers do not fit the model.
        FileError: The folder holds no checkpoint that can be read.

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
