"""Models in ONNX, which run without JAX. The libraries of the `onnx` extra load on first use."""

import dataclasses
import functools
import importlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fnn.core.context import Buffers, Params
from fnn.core.errors import ArgumentError, MissingExtraError, ShapeError
from fnn.core.module import Module
from fnn.core.paths import Tree, check_leaves, flatten, join
from fnn.core.rewriting import modules
from fnn.export.axes import Axes, FreeAxes, shape_at, sizes_of
from fnn.export.calls import Call, Method, arguments_of
from fnn.export.checking import Twins
from fnn.files import PathLike
from fnn.store.checkpoints import Checkpoints


@dataclasses.dataclass(frozen=True)
class _Interface:
    """From the call of the model to that of its graph: the name of each input by its path."""

    inputs: dict[str, str]
    axes: Axes
    result: Any  # the structure of the outputs


class OnnxModel:
    """A model in evaluation mode, translated to ONNX. Calling it runs it in ONNX Runtime.

    It comes from `onnx`; the constructor is not public.

    Attributes:
        metadata: A dict for values of your own, which `save` writes into the file. Text is stored
            as it is, and other values as JSON.

    >>> model = fnn.nn.Linear(3, 2)
    >>> exported = fnn.export.onnx(model, model.init(jax.random.key(0)), jnp.ones((1, 3)))
    >>> exported(np.ones((5, 3))).shape
    (5, 2)
    """

    metadata: dict[str, Any]

    def __init__(self, model: Any, interface: _Interface) -> None:
        self._model, self._interface = model, interface
        self.metadata = {}

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Run the model in ONNX Runtime.

        Args:
            *inputs: Arrays like the export's `example`. Only the free axes may differ in size.
            **keywords: The inputs that the export was given as `keywords`. Any other input can also
                be passed by its name in `signature`.

        Returns:
            NumPy arrays in the structure that the model returns, or a dict of the `outputs` that
            the export named.

        Raises:
            TreeError: An input is missing or extra, or has the wrong type, rank or fixed size.
            ShapeError: A free axis has a size that the model does not take.
        """
        results = self._session.run(None, self._feed(inputs, keywords))
        return jax.tree.unflatten(self._interface.result, results)

    def signature(self) -> dict[str, dict[str, str]]:
        """Describe the graph's inputs and outputs, under the names that ONNX Runtime uses.

        Returns:
            A dict of `"inputs"` and `"outputs"`. Each maps a name to its type and shape, such as
            `"float32[batch,13]"`.
        """
        return signature_of(self._model.graph)

    def save(self, path: PathLike) -> None:
        """Write the model and its `metadata` as an ONNX file.

        Weights beyond 2 GB go to a second file in the same folder, whose name begins with the first
        file's name and ends in `.data`. Keep the two together.

        Args:
            path: The file to write. An existing one is replaced only once the new one is complete.

        Raises:
            ArgumentError: A value in `metadata` cannot be written as JSON.
            FileError: The file cannot be written.
        """
        from fnn.export.to_onnx import files

        self._model.metadata_props.clear()
        self._model.metadata_props.update(itertools.starmap(_as_text, self.metadata.items()))
        files.write(self._model, path)

    def quantized(self, batches: Iterable[Tree]) -> "OnnxModel":
        """Make a copy whose matrix products and convolutions work in 8-bit integers.

        The copy's results differ from the model's, so measure its accuracy on held-out data.

        Args:
            batches: Typical inputs, which show the range of each layer's values. Each batch is one
                input, a tuple of the inputs, or a dict of all of them by name. A few hundred
                examples in all are enough.

        Returns:
            A new model with the same inputs, outputs and `metadata`.

        Raises:
            ArgumentError: There is no batch, or the model's output on one is not finite.
            TreeError: A batch does not fit the model's inputs.
        """
        from fnn.export.to_onnx.quantization import quantize

        feeds = [*map(self._calibration_feed, [batches] if hasattr(batches, "shape") else batches)]
        results = (y for feed in feeds for y in self._session.run(None, feed))
        if not feeds or not all(np.isfinite(y).all() for y in results):
            raise ArgumentError("quantizing needs at least one batch, and finite outputs on each")
        copy = OnnxModel(quantize(self._model, feeds), self._interface)
        copy.metadata = dict(self.metadata)
        return copy

    @functools.cached_property
    def _session(self) -> Any:
        from fnn.export.to_onnx import files

        return files.start_session(self._model)

    def _calibration_feed(self, batch: Tree) -> dict[str, Any]:
        names = self._interface.inputs
        if isinstance(batch, Mapping) and batch.keys() == {*names.values()}:
            return self._checked(batch)
        return self._feed(batch if isinstance(batch, tuple) else (batch,), {})

    def _feed(self, inputs: Tree, keywords: Tree) -> dict[str, Any]:
        leaves, names = flatten({"inputs": inputs, "keywords": keywords}), self._interface.inputs
        return self._checked(
            {names.get(path, path.removeprefix("keywords/")): leaf for path, leaf in leaves.items()}
        )

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        interface, feed = self._interface, {name: np.asarray(x) for name, x in given.items()}
        shapes = {interface.inputs[path]: shape for path, shape in interface.axes.shapes.items()}
        sizes, expected = sizes_of(shapes, interface.axes.bounds, feed), {}
        for value in self._model.graph.inputs:
            name, dtype = value.name, value.dtype.numpy()
            expected[name] = np.broadcast_to(dtype.type(0), shape_at(shapes[name], sizes))
            if name in feed and (
                dtype.kind == "f" or (feed[name].astype(dtype) == feed[name]).all()
            ):
                feed[name] = feed[name].astype(dtype)
        check_leaves(expected, feed, "the arguments do not fit this model", dtypes=True)
        return feed


def onnx(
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
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | Mapping[str, str] | None = None,
) -> OnnxModel:
    """Translate a model and its weights to ONNX, which runs without JAX.

    The result takes any batch size, and is checked against the model in ONNX Runtime. Images keep
    their channels last, and half precision becomes float32.

    Args:
        model: The model to export. It runs in evaluation mode, and any `jnp` code of your own in it
            is translated too.
        params: The parameters. Or give an `fnn.Checkpoints` or its folder, whose latest checkpoint
            then supplies both the parameters and the buffers.
        example: A typical input, or a tuple of the positional inputs. The first axis of every array
            is the batch.
        buffers: The model's buffers, if it has any, such as BatchNorm's statistics.
        outputs: Return a dict of only these, which are keys of the model's output or paths of its
            layers.
        averaged: Take the moving average of the parameters from the checkpoint's optimizer state.
        free_axes: The other axes whose size may vary, like `dynamic_axes` in PyTorch. `{1: "time"}`
            frees axis 1 of every input, and `{"tokens": {1: "time"}}` frees it in the input of that
            name. A name like `"8*n"` allows only multiples of 8, and `{0: None}` fixes the batch
            size.
        keywords: Examples of the inputs that are passed by keyword, such as `{"mask": mask}`.
        method: What to export: the name of a method, or a function `(model, *inputs, **keywords)`.
        input_names: A name for each positional input. By default they are named as in the method's
            signature.
        output_names: New names for the outputs. By default a single array is `"output"`, a dict's
            arrays have its keys, and a tuple's are `"output_0"` and so on. Give a dict from those
            names to new ones, or a list in the order of the tuple or of `outputs`.

    Returns:
        An ONNX model that you call like the model, and can `save`.

    Raises:
        ArgumentError: The model uses a JAX operation that fnn cannot translate; the example's
            arrays share no batch axis; a name is unknown or is used twice; or `averaged` is set
            without checkpoints.
        ShapeError: The model does not work for every size of a free axis, or the ONNX model's
            results differ from the model's, on the example or at another size.
        TreeError: The parameters or the buffers do not fit the model.
        FileError: The folder holds no checkpoint that can be read.
        MissingExtraError: fnn's `onnx` extra is not installed.

    >>> model = fnn.nn.Linear(13, 1)
    >>> exported = fnn.export.onnx(model, model.init(jax.random.key(0)), jnp.ones((1, 13)))
    >>> exported.signature()
    {'inputs': {'x': 'float32[batch,13]'}, 'outputs': {'output': 'float32[batch,1]'}}
    >>> exported.save(folder / "linear.onnx")
    """
    _require_extra()
    from fnn.export.to_onnx import building

    call = Call(model, method, outputs)
    arguments = arguments_of(params, buffers, averaged, example, keywords)
    names = call.names(arguments, _listed(input_names))
    axes = Axes.of(arguments, names, free_axes)
    (jaxpr, result), axes = axes.traced(functools.partial(building.trace, call), call, arguments)
    inputs = {path: _identifier(name) for path, name in names.items()}
    results = _output_names(result, output_names, _listed(outputs))
    _check_names([*inputs.values(), *results])
    layers = {path: type(layer).__name__ for path, layer in reversed([*modules(model)])}
    graph = building.build(jaxpr, arguments, axes, inputs, results, layers)
    exported = OnnxModel(graph, _Interface(inputs, axes, jax.tree.structure(result)))

    def run(given: Tree) -> Any:
        try:
            return exported(*given["inputs"], **given["keywords"])
        except Exception as error:  # ONNX Runtime's errors share no class
            raise ShapeError(f"ONNX Runtime cannot run this model: {error}") from error

    half = bool(re.search(r"\bb?f16\[", str(jaxpr)))
    Twins("the ONNX model", run, call, half, call.has_own_code, strict=True).check(arguments, axes)
    vars(exported).pop("_session", None)  # which holds a copy of the weights
    return exported


def read(path: Path) -> Any:
    """The model in a file, as `onnx_ir` has it, once it has passed ONNX's checker."""
    _require_extra()
    from fnn.export.to_onnx import files

    return files.read(path)


def _require_extra() -> None:
    try:
        for library in ("onnx", "onnx_ir", "onnxruntime"):
            importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            "ONNX needs fnn's onnx extra: pip install onnx onnx-ir onnxruntime"
        ) from error


def signature_of(graph: Any) -> dict[str, dict[str, str]]:
    def types(values: Iterable[Any]) -> dict[str, str]:
        return {
            x.name: f"{x.dtype.numpy() if x.dtype else ''}{'' if x.shape is None else x.shape}"
            for x in values
        }

    return {"inputs": types(graph.inputs), "outputs": types(graph.outputs)}


def _listed(names: Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _identifier(path: str) -> str:
    return path.replace("/", "_")


def _output_names(result: Tree, given: Any, chosen: Sequence[str] | None) -> Sequence[str]:
    """In JAX's order, which for a dict is that of its sorted keys."""
    paths = flatten(result)
    if not paths:
        raise ArgumentError("the model returns no array")
    usual = [_identifier(p if p[:1].isalpha() else f"output/{p}".rstrip("/")) for p in paths]
    if not isinstance(given := _listed(given) or {}, Mapping):
        if len(given) != len(paths):
            raise ArgumentError(f"expected a name for each of the outputs {usual}; got {given}")
        order = _in_order({key: result[key] for key in chosen} if chosen else result, bool(chosen))
        if order is None and {*given} != {*usual}:
            raise ArgumentError(f"a dict has no order, so give output_names as a dict from {usual}")
        given = (
            {}
            if order is None
            else {
                usual[[*paths].index(path)]: name for path, name in zip(order, given, strict=True)
            }
        )
    for name in given.keys() - {*usual}:
        raise ArgumentError(f"output_names renames {name!r}, which is none of {usual}")
    return [given.get(name, name) for name in usual]


def _in_order(result: Tree, is_ordered: bool) -> list[str] | None:
    """The paths of the arrays as the user would list them, or None if a dict leaves that open."""
    parts = result if is_ordered else {"": result}
    nodes = jax.tree.leaves([*parts.values()], is_leaf=lambda node: isinstance(node, Mapping))
    if any(isinstance(node, Mapping) and len(flatten(node)) > 1 for node in nodes):
        return None
    return [join(key, path) for key, part in parts.items() for path in flatten(part)]


def _check_names(names: Sequence[str]) -> None:
    if len({*names}) < len(names) or not all(isinstance(name, str) and name for name in names):
        raise ArgumentError(
            f"the inputs and outputs need names that all differ, and have {names}. Pass "
            "input_names or output_names."
        )


def _as_text(key: str, value: Any) -> tuple[str, str]:
    try:
        text = (
            value
            if isinstance(value, str)
            else json.dumps(value, ensure_ascii=False, default=_plain)
        )
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the metadata {key!r} is neither text nor JSON: {error}") from None
    return str(key), text


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
