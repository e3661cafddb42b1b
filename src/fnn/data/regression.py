"""Two small regression datasets that ship with fnn."""

import numpy as np

from fnn.data.dataset import Split
from fnn.data.digits import BUNDLED
from fnn.data.tables import read_columns
from fnn.files import PathLike

HOUSING_FEATURES = (
    *("CRIM", "ZN", "INDUS", "CHAS", "NOX", "RM", "AGE"),
    *("DIS", "RAD", "TAX", "PTRATIO", "B", "LSTAT"),
)


def housing(path: PathLike | None = None) -> tuple[Split, Split]:
    """Load the Boston house prices, a small regression table that ships with fnn.

    The table (Harrison and Rubinfeld, 1978) is here as a numerical reference only: its column `B`
    encodes a racial assumption of the original study.

    Args:
        path: A CSV file with the same columns, to read instead of the bundled one.

    Returns:
        `(features, prices)` for training, and the same pair for testing, which has every fifth row.
        Features are `(N, 13)` and prices `(N, 1)`, in float32 and not standardized.

    Raises:
        FileError: `path` cannot be read, lacks a column, or has a cell that is not a number.

    >>> (features, prices), test = fnn.data.housing()
    >>> features.shape, prices.shape
    ((405, 13), (405, 1))
    """
    table, _ = read_columns(path or BUNDLED / "housing.csv", [*HOUSING_FEATURES, "MEDV"])
    train, test = np.delete(table, np.s_[4::5], 0), table[4::5]
    return (train[:, :-1], train[:, -1:]), (test[:, :-1], test[:, -1:])


def line() -> tuple[Split, Split]:
    """Load 25 points that lie near a straight line. They come from TensorFlow.NET's examples.

    Returns:
        `(x, y)` for 17 training points, and the same pair for 8 test points. Each array is float32,
        `(N, 1)`.

    >>> (x, y), test = fnn.data.line()
    >>> x.shape, y.shape
    ((17, 1), (17, 1))
    """
    table, _ = read_columns(BUNDLED / "line.csv", ["x", "y"])
    return (table[:17, :1], table[:17, 1:]), (table[17:, :1], table[17:, 1:])
