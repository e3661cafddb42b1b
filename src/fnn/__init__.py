"""Functional neural networks on JAX."""

import importlib
from typing import TYPE_CHECKING

from fnn import data, init, losses, metrics, moved, nn, ops, optim, parallel
from fnn.core.context import Buffers, Context, Params
from fnn.core.declarations import Buffer, Initializer, param
from fnn.core.effects import commit, emit, emitted, global_step, is_training, next_key, unbind
from fnn.core.errors import (
    ArgumentError,
    ClusterError,
    DefinitionError,
    EffectError,
    Error,
    FileError,
    FrozenError,
    MissingExtraError,
    ShapeError,
    TreeError,
)
from fnn.core.module import Module, as_layer, call, predict
from fnn.core.paths import Selector, select
from fnn.core.rewriting import paths_of
from fnn.core.weighted import Weighted
from fnn.nn.lora import add_lora, merge_lora
from fnn.nn.parametrization import init_parametrizations, merge_parametrizations, parametrize
from fnn.nn.summaries import summary
from fnn.nn.surgery import capture, evaluating, replace, with_precision
from fnn.store.checkpoints import Checkpoints
from fnn.store.transferring import transfer
from fnn.store.weights import load, save
from fnn.train.loop import evaluate, fit, iterate, predict_batches
from fnn.train.loop.failures import Diverged, Interrupted
from fnn.train.reporting.callbacks import Callback, EarlyStopping, Every
from fnn.train.reporting.events import TensorBoard
from fnn.train.reporting.history import History
from fnn.train.reporting.run import Run
from fnn.train.step import apply_gradients, compute_gradients, make_step
from fnn.train.step.objectives import Objective, supervised
from fnn.train.step.state import TrainState

if TYPE_CHECKING:
    from fnn import export, interop, models
else:

    def __getattr__(name: str) -> object:
        """These load on first use, which keeps `import fnn` quick."""
        if name in ("export", "interop", "models"):
            return importlib.import_module(f"fnn.{name}")
        raise AttributeError(f"module 'fnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


moved.install()

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Buffer",
    "Buffers",
    "Callback",
    "Checkpoints",
    "ClusterError",
    "Context",
    "DefinitionError",
    "Diverged",
    "EarlyStopping",
    "EffectError",
    "Error",
    "Every",
    "FileError",
    "FrozenError",
    "History",
    "Initializer",
    "Interrupted",
    "MissingExtraError",
    "Module",
    "Objective",
    "Params",
    "Run",
    "Selector",
    "ShapeError",
    "TensorBoard",
    "TrainState",
    "TreeError",
    "Weighted",
    "add_lora",
    "apply_gradients",
    "as_layer",
    "call",
    "capture",
    "commit",
    "compute_gradients",
    "data",
    "emit",
    "emitted",
    "evaluate",
    "evaluating",
    "export",
    "fit",
    "global_step",
    "init",
    "init_parametrizations",
    "interop",
    "is_training",
    "iterate",
    "load",
    "losses",
    "make_step",
    "merge_lora",
    "merge_parametrizations",
    "metrics",
    "models",
    "next_key",
    "nn",
    "ops",
    "optim",
    "parallel",
    "param",
    "parametrize",
    "paths_of",
    "predict",
    "predict_batches",
    "replace",
    "save",
    "select",
    "summary",
    "supervised",
    "transfer",
    "unbind",
    "with_precision",
]
