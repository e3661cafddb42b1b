"""What `fnn export` does."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn import export, nn
from fnn.cli import objectives, recipes
from fnn.cli.folder import RunFolder
from fnn.cli.preprocessing import Preprocessing
from fnn.cli.sources import Arrays
from fnn.data.batches import Batches
from fnn.data.tables.encoder import Column
from fnn.models.hub.images import resizing_of

_CALIBRATION_ROWS = 512
_VALUES = {
    "number": "the number",
    "boolean": "1 for true or yes, and 0 for false or no",
    "date": "days since 1970-01-01, with the time of day as a fraction",
    "category": "its position in categories, from 0, or -1 for any other",
}


def program(
    folder: RunFolder, *, training: bool, averaged: bool, best: bool
) -> export.FrozenProgram | export.TrainingProgram:
    settings, preprocessing = folder.config(), folder.preprocessing()
    result: export.FrozenProgram | export.TrainingProgram
    if training:
        model = folder.model()
        objective = objectives.objective(settings, preprocessing)
        optimizer = recipes.optimizer_of(settings, model)
        result = export.training(model, objective, optimizer, preprocessing.example())
    else:
        result = export.inference(**_on_raw_input(folder, averaged, best))
    result.metadata = _metadata(folder)
    return result


def onnx(folder: RunFolder, *, averaged: bool, best: bool) -> export.OnnxModel:
    preprocessing = folder.preprocessing()
    output = "logits" if preprocessing.classes else "prediction"
    model = export.onnx(
        **_on_raw_input(folder, averaged, best),
        input_names=["input"],
        # A model with an objective of its own may return anything.
        output_names=None if folder.config().train.objective else [output],
    )
    model.metadata = _metadata(folder)
    return model


def quantized(
    model: export.OnnxModel, folder: RunFolder, report: Callable[[str], None]
) -> export.OnnxModel:
    """`model` in int8, calibrated on rows from all over the training data."""
    source, preprocessing = folder.data(), folder.preprocessing()
    examples, held_out = source.train, source.held_out
    rows = np.random.default_rng(0).permutation(len(examples.inputs))[:_CALIBRATION_ROWS]
    small = model.quantized(Batches(np.asarray(examples.inputs[np.sort(rows)]), 32))
    split = held_out or examples.arrays
    if getattr(model(_typical(preprocessing)), "shape", None) != (1, preprocessing.outputs):
        report("not scored, since the model's outputs are of its own kind")
        return small
    (name, before), (_, after) = (_score(m, split, preprocessing) for m in (model, small))
    data = "held-out" if held_out else "training"
    report(f"{name} on {len(split[0]):,} {data} examples: {before:.4f}, and {after:.4f} in int8")
    return small


def _score(
    model: export.OnnxModel, split: Arrays, preprocessing: Preprocessing
) -> tuple[str, float]:
    x, y = split
    outputs = [model(batch) for batch in Batches(x, 256)]
    if preprocessing.classes:
        return "accuracy", float(np.mean(np.concatenate(outputs).argmax(1) == y))
    return "RMSE", float(np.sqrt(np.mean(np.square(np.concatenate(outputs) - y, dtype=float))))


def _on_raw_input(folder: RunFolder, averaged: bool, best: bool) -> dict[str, Any]:
    """The arguments that both kinds of export take."""
    model, params, buffers = folder.trained(averaged=averaged, best=best)
    preprocessing = folder.preprocessing()
    return {
        "model": nn.Sequential(
            preprocess=preprocessing, model=model, restore=preprocessing.restore
        ),
        "params": {"model": params},
        "example": _typical(preprocessing),
        "buffers": {"model": buffers},
    }


def _typical(preprocessing: Preprocessing) -> NDArray[Any]:
    """An input within a deviation of the mean, on which the export is checked."""
    x = preprocessing.example()[0]
    if preprocessing.dtype == "int32":
        return x
    if preprocessing.encoder:
        return np.array([[column.fill or 0 for column in preprocessing.encoder.columns]], x.dtype)
    deviations = np.random.default_rng(0).uniform(-1, 1, x.shape)
    return np.asarray(preprocessing.offset + deviations * preprocessing.scale, x.dtype)


def _metadata(folder: RunFolder) -> dict[str, Any]:
    """What a caller must know to make the input, and to read the output."""
    preprocessing = folder.preprocessing()
    metadata = preprocessing.model_dump(
        mode="json", include={"columns", "classes"}, exclude_none=True
    )
    columns = preprocessing.table_encoder.columns
    if any(column.kind != "number" or column.gaps for column in columns):
        metadata["encoding"] = {column.name: _how_to_encode(column) for column in columns}
    if pretrained := folder.pretrained():
        metadata["resizing"] = json.loads(json.dumps(resizing_of(pretrained.preprocessor())))
    return metadata


def _how_to_encode(column: Column) -> dict[str, Any]:
    rule: dict[str, Any] = {"kind": column.kind, "value": _VALUES[column.kind]}
    rule["missing"] = "NaN" if column.gaps or column.fill is None else column.fill
    return rule | ({"categories": [*column.categories]} if column.kind == "category" else {})
