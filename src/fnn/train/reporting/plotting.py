"""Learning curves."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence

from matplotlib import figure, ticker

from fnn.checks.arguments import check_choice
from fnn.core.errors import ArgumentError


class Figure(figure.Figure):
    """Shows itself in a notebook without pyplot, and so needs no screen or global state."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def curves(
    rows: Sequence[Mapping[str, float]], columns: Sequence[str], names: Sequence[str]
) -> Figure:
    if not rows:
        raise ArgumentError("the history is empty")
    metrics = [name for name in columns if name not in ("epoch", "step")]
    for name in names:
        check_choice("a metric", name, metrics)
    if len({row.get("learning_rate") for row in rows}) == 1:
        metrics = [name for name in metrics if name != "learning_rate"]
    names = names or [*dict.fromkeys(name.removeprefix("val_") for name in metrics)]
    by_epochs = all(a["epoch"] + 1 == b["epoch"] for a, b in itertools.pairwise(rows))
    unit = "epoch" if by_epochs or "step" not in columns else "step"
    across = min(len(names), 3)
    down = math.ceil(len(names) / across)
    result = Figure(figsize=(4.2 * across, 3.2 * down), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = result.add_subplot(down, across, place)
        values: list[float] = []
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if points := {row[unit]: row[key] for row in rows if key in row}:
                style = "o-" if len(points) <= 20 else "-"
                axes.plot([*points], [*points.values()], style, label=label, markersize=4)
                values += filter(math.isfinite, points.values())
        if values and max(values) > 20 * min(values) > 0:
            axes.set_yscale("log")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel(unit)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    return result
