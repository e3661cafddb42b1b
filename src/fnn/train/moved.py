"""Modules that pickles of released classes and functions name, and where those are now."""

import functools
import importlib
import sys
import types

_NAMES = {
    "callbacks": {"reporting.callbacks": ["EarlyStopping", "Every"]},
    "evaluation": {"loop.evaluation": ["evaluate"]},
    "events": {"reporting.events": ["TensorBoard"]},
    "history": {"reporting.history": ["History"]},
    "objectives": {"step.objectives": ["supervised", "_Supervised"]},
    "plotting": {"reporting.plotting": ["Figure"]},
    "run": {"reporting.run": ["Run"], "loop.failures": ["Diverged", "Interrupted"]},
    "scaling": {"step.loss_scaling": ["Scaled"]},
    "state": {"step.state": ["TrainState"]},
}


def install() -> None:
    for old, homes in _NAMES.items():
        module = types.ModuleType(f"fnn.train.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, homes)
        sys.modules[module.__name__] = module


def _find(homes: dict[str, list[str]], name: str) -> object:
    for home, names in homes.items():
        if name in names:
            return getattr(importlib.import_module(f"fnn.train.{home}"), name)
    raise AttributeError(name)
