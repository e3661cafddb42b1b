"""Checks of options, which are known before anything is computed."""

import math
import numbers
import re
import warnings
from collections.abc import Iterable

from fnn.core.errors import ArgumentError, suggestion


def check_choice(name: str, value: object, options: Iterable[str]) -> None:
    options = list(options)
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(
            f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}."
            + suggestion(str(value), options)
        )


def check_int(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


def check_real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number; got {value!r}")
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name} must lie between {low:g} and {high:g}; got {value!r}")
    return float(value)


def check_direction(metric: str | None, mode: str) -> None:
    check_choice("mode", mode, ["min", "max"])
    if mode == "min" and (metric or "").endswith("accuracy"):
        raise ArgumentError(f"a lower {metric} is worse; pass mode='max'")
    if mode == "min" and is_score(metric or ""):
        warnings.warn(
            f"this keeps {metric} low. If higher is better, pass mode='max'.", stacklevel=4
        )
    if mode == "max" and (metric or "").lower().endswith(("rmse", "perplexity")):
        warnings.warn(
            f"this keeps {metric} high. If lower is better, pass mode='min'.", stacklevel=4
        )


def is_score(metric: str) -> bool:
    """Whether this is named for a well-known metric in which higher is better."""
    words = {*re.split(r"[\W_]", metric.lower())}
    scores = {"f1", "precision", "recall", "auc", "auroc", "r2"}
    scores |= {"acc", "mcc", "kappa", "iou", "miou", "bleu", "rouge", "ndcg", "psnr", "ssim"}
    return bool(words & scores) and not words & {"loss", "error", "penalty", "neg", "minus"}
