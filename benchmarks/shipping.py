"""ResNet-18 and MiniLM in ONNX Runtime, as fnn exports them and as PyTorch's two exporters do."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import torch
import transformers

import fnn
from benchmarks.contestants import torch_models

MINILM, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 41
RNG = np.random.default_rng(0)


def session(path: Path) -> onnxruntime.InferenceSession:
    """Threads that wait by spinning would take the cores from the next contestant."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def sessions(ours: fnn.export.OnnxModel, twin: Any, example: dict[str, Any], free: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        ours.save(path := Path(folder, "fnn.onnx"))
        found = {"fnn": session(path)}
        for name, dynamo in (("torch.export", True), ("TorchScript", False)):
            with (
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
            ):
                torch.onnx.export(
                    twin.eval(),
                    tuple(map(torch.tensor, example.values())),
                    path := Path(folder, f"{name}.onnx"),
                    input_names=[*example],
                    dynamic_axes=dict.fromkeys(example, free),
                    dynamo=dynamo,
                    opset_version=20,
                )
            found[name] = session(path)
    return found


def race(title: str, contestants: dict[str, Any], feeds: dict[str, Any]) -> None:
    def seconds(name: str) -> float:
        start = time.perf_counter()
        contestants[name].run(None, feeds[name])
        return time.perf_counter() - start

    ours, *others = (each.run(None, feeds[name])[0] for name, each in contestants.items())
    if any(abs(ours - theirs).max() > 1e-4 * abs(theirs).max() for theirs in others):
        sys.exit(f"{title}: the results differ")
    rounds = [{name: seconds(name) for name in contestants} for _ in range(ROUNDS)]
    line = f"{title}: {1000 * statistics.median(r['fnn'] for r in rounds):.1f} ms"
    for name in [*contestants][1:]:
        low, middle, high = statistics.quantiles(r["fnn"] / r[name] for r in rounds)
        line += f", {middle:.2f} ({low:.2f} to {high:.2f}) times {name}'s"
    print(line)


def resnet() -> None:
    """Each takes images in its own layout, so only fnn's graph transposes them."""
    model, twin = fnn.models.ResNet(18), torch_models.ResNet(large=True)
    params, buffers = fnn.interop.from_torch(model, twin.state_dict())
    images = RNG.normal(size=(8, 224, 224, 3)).astype(np.float32)
    ours = fnn.export.onnx(model, params, images[:2], buffers=buffers)
    first = np.ascontiguousarray(np.moveaxis(images, -1, 1))
    contestants = sessions(ours, twin, {"images": first[:2]}, {0: "batch"})
    for batch in (1, 8):
        feeds = {name: {"images": first[:batch]} for name in contestants}
        race(f"ResNet-18, batch {batch}", contestants, feeds | {"fnn": {"images": images[:batch]}})


class Encoder(torch.nn.Module):
    """Without the pooler, which fnn's model does not run either."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, mask).last_hidden_state


def minilm() -> None:
    def texts(batch: int, length: int) -> dict[str, Any]:
        mask = np.arange(length) < RNG.integers(length // 2, length + 1, (batch, 1))
        return {"tokens": RNG.integers(1000, 30_000, mask.shape), "mask": mask.astype(np.int64)}

    (model, params, _), example = fnn.models.pretrained(MINILM), texts(2, 16)
    options = {"keywords": {"mask": example["mask"]}, "free_axes": {1: "time"}}
    ours = fnn.export.onnx(model, params, example["tokens"], **options)
    contestants = sessions(ours, Encoder(), example, {0: "batch", 1: "time"})
    for batch, length in ((1, 16), (1, 128), (8, 128), (2, 512)):
        feeds = dict.fromkeys(contestants, texts(batch, length))
        race(f"MiniLM, {batch} x {length} tokens", contestants, feeds)


transformers.logging.set_verbosity_error()
print(f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}, JAX {jax.__version__}")
resnet()
minilm()
