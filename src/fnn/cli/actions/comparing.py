"""What `fnn compare` does."""

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fnn.cli import config
from fnn.cli.actions.overview import WIDTH
from fnn.cli.folder import RunFolder
from fnn.core.errors import FileError


def comparison(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """For each run, the scores of the weights that it uses, and the settings that differ."""
    folders = [*map(RunFolder, paths)]
    settings = [config.flat(folder.config().model_dump(exclude_none=True)) for folder in folders]
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if any(s.get(key) != settings[0].get(key) for s in settings)]
    if len({folder.preprocessing().validation for folder in folders} - {None}) > 1:
        warnings.warn("these runs were not validated on the same examples", stacklevel=1)
    return [
        {"run": str(path), **_scores(folder), "settings": {key: own.get(key) for key in differing}}
        for path, folder, own in zip(paths, folders, settings, strict=True)
    ]


def table(runs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A column for each run, and as many runs side by side as fit."""
    cells = [{**run, **run["settings"]} for run in runs]
    keys = [key for key in dict.fromkeys(key for run in cells for key in run) if key != "settings"]
    keys.sort(key=lambda key: key in runs[0]["settings"])
    names, *columns = (
        _padded(texts)
        for texts in (keys, *([_shown(run.get(key)) for key in keys] for run in cells))
    )
    lines = names
    for column in columns:
        if lines is not names and len(lines[0] + column[0]) > WIDTH:
            yield from [*map(str.rstrip, lines), ""]
            lines = names
        lines = [line + cell for line, cell in zip(lines, column, strict=True)]
    yield from map(str.rstrip, lines)


def _scores(folder: RunFolder) -> dict[str, Any]:
    if not folder.metrics_file.exists() or not (rows := folder.history()):
        raise FileError(f"{folder.path} has no scores yet")
    is_finished = folder.weights_file.exists()
    best = folder.best_step() if is_finished else None
    row = next((row for row in rows if row["step"] == best), rows[-1])
    scores = {k: v for k, v in row.items() if k.startswith("val_") and not isinstance(v, list)}
    return scores | {"loss": row["loss"], "epoch": row["epoch"], "finished": is_finished}


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else "-" if value is None else json.dumps(value)


def _padded(texts: Sequence[str]) -> list[str]:
    short = [text if len(text) <= 40 else f"...{text[-37:]}" for text in texts]
    return [text.ljust(max(map(len, short)) + 2) for text in short]
