"""The picture of an evaluation. It needs the `plot` extra."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fnn.cli.actions.scoring import Evaluation
from fnn.files import replacing

_MAX_NAMED, _MAX_POINTS = 30, 5000


def draw(evaluation: Evaluation, path: Path) -> None:
    scores, figure = evaluation.scores, Figure(figsize=(6.4, 5.6), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    if "confusion" in scores:
        _confusion(axes, scores["classes"], np.array(scores["confusion"]))
        name, shown = "accuracy", "Accuracy"
    else:
        _scatter(axes, np.asarray(evaluation.outputs).ravel(), np.ravel(evaluation.targets))
        name, shown = "rmse", "RMSE"
    axes.set_title(
        f"{shown} {scores[name]:.4g}, beside {scores['baseline'][name]:.4g} for the baseline"
    )
    with replacing(path) as written, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class's name may be beyond the font
        figure.savefig(written)


def _confusion(axes: Any, classes: Sequence[str], counts: Any) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.figure.colorbar(image, label="share of the true class", shrink=0.8)
    if len(classes) > _MAX_NAMED:
        return
    names = ["".join(filter(str.isprintable, name))[:20] for name in classes]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts):
        style = {"color": "white" if shares[row, column] > 0.5 else "black"}
        style["size"] = "medium" if len(names) <= 10 else "xx-small"
        axes.text(column, row, counts[row, column], ha="center", va="center", **style)


def _scatter(axes: Any, outputs: Any, targets: Any) -> None:
    step, mean = -(-len(targets) // _MAX_POINTS), targets.mean()
    axes.scatter(outputs[::step], targets[::step], s=12, alpha=0.5, linewidths=0)
    axes.axline((mean, mean), slope=1, color="black", linewidth=1, label="a perfect model")
    axes.axvline(mean, color="grey", linestyle="--", linewidth=1, label="the baseline")
    axes.grid(alpha=0.3)
    axes.legend()
