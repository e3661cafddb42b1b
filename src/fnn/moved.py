"""Modules that pickles of released classes and functions name, and where those are now."""

import functools
import importlib
import sys
import types

_NAMES = {
    "ops.attending": {"ops": ["attention", "rotary"]},
    "ops.transposed": {"ops": ["conv_transpose"]},
    "train.callbacks": {"train.reporting.callbacks": ["EarlyStopping", "Every"]},
    "train.evaluation": {"train.loop.evaluation": ["evaluate"]},
    "train.events": {"train.reporting.events": ["TensorBoard"]},
    "train.history": {"train.reporting.history": ["History"]},
    "train.objectives": {"train.step.objectives": ["supervised", "_Supervised"]},
    "train.plotting": {"train.reporting.plotting": ["Figure"]},
    "train.run": {
        "train.reporting.run": ["Run"],
        "train.loop.failures": ["Diverged", "Interrupted"],
    },
    "train.scaling": {"train.step.loss_scaling": ["Scaled"]},
    "train.state": {"train.step.state": ["TrainState"]},
}


def install() -> None:
    for old, homes in _NAMES.items():
        module = types.ModuleType(f"fnn.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, homes)
        sys.modules[module.__name__] = module


def _find(homes: dict[str, list[str]], name: str) -> object:
    for home, names in homes.items():
        if name in names:
            return getattr(importlib.import_module(f"fnn.{home}"), name)
    raise AttributeError(name)
