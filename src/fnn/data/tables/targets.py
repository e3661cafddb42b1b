"""The column to predict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.data.dataset import FEW, Task, check_classes
from fnn.data.tables import numbers
from fnn.data.tables.cells import Cells
from fnn.data.tables.texts import MISSING, Texts, spellings_of

# Fewer words than in a feature, since "None", "-" and "Na" may be classes.
NO_LABEL = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "?")


def drop_unlabelled(
    cells: Cells, index: int, missing: Sequence[str], classes: Sequence[str] | None
) -> NDArray[Any]:
    """Delete the records without a target. A word that is one of `classes` is a target."""
    (cast,) = cells.cast([index])
    if not missing and not np.isnan(cast).any():
        return np.zeros(0, int)
    is_numeric = classes is None and np.isfinite(cast).mean() >= 0.5
    text = f"trim(coalesce(c{index}, ''))"
    words = [word for word in NO_LABEL if not word or word not in (classes or ())]
    lower = [*(MISSING if is_numeric else ()), *spellings_of(missing)]
    condition = f"{text} IN (SELECT unnest($1)) OR lower({text}) IN (SELECT unnest($2::VARCHAR[]))"
    return cells.drop(condition, words, lower)


def holds_labels(texts: Texts, task: Task | None) -> bool:
    """A column that is mostly numbers is a number column with mistakes, not a set of labels."""
    if texts.is_plain:
        return False
    cells, different = len(texts.cells.records), texts.count()[1]
    if task is not None:
        plain = r"regexp_full_match(text, '[+-]?[\d.,]+([eE][+-]?\d+)?')"
        numeric = texts.count(f"{numbers.IS_NUMBER} AND {plain}")[0]
        return task == "classification" and numeric < cells
    wordless = r"regexp_full_match(text, '[^\pL]*\d[^\pL]*')"
    if texts.count(f"{numbers.IS_NUMBER} OR {wordless}")[0] >= cells / 2:
        return False
    with_units = texts.count(r"regexp_full_match(text, '[^\pL]*\d.*')")[1]  # such as 12 kg
    return different <= FEW or with_units < different / 2


def spellings(texts: Texts) -> list[str]:
    """Each different text, by its id."""
    return [*texts.cells.arrays(f"SELECT trimmed FROM {texts.table} ORDER BY id")[0]]


def labels_of(texts: Texts, name: str) -> tuple[NDArray[np.int32], tuple[str, ...]]:
    classes, labels = np.unique(np.array(spellings(texts), object), return_inverse=True)
    if len(classes) == len(texts.ids) > FEW:
        raise ValueError(f"{name} has another text in every row, so it names no classes")
    return labels[texts.ids].astype(np.int32), check_classes([*classes], name)
