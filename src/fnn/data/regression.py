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
    """Boston house prices: `(features, prices)` for training, and every fifth row for testing.

    The table (Harrison and Rubinfeld, 1978) is here as a numerical reference only: its column `B`
    encodes a racial assumption of the original study. `path` is another CSV with the same columns.

    >>> (features, prices), test = fnn.data.housing()
    >>> features.shape, prices.shape
    ((405, 13), (405, 1))
    """
    table, _ = read_columns(path or BUNDLED / "housing.csv", [*HOUSING_FEATURES, "MEDV"])
    train, test = np.delete(table, np.s_[4::5], 0), table[4::5]
    return (train[:, :-1], train[:, -1:]), (test[:, :-1], test[:, -1:])


def line() -> tuple[Split, Split]:
    """`(x, y)` for 17 training and 8 test points near a line, from TensorFlow.NET's examples.

    >>> (x, y), test = fnn.data.line()
    >>> x.shape, y.shape
    ((17, 1), (17, 1))
    """
    table, _ = read_columns(BUNDLED / "line.csv", ["x", "y"])
    return (table[:17, :1], table[:17, 1:]), (table[17:, :1], table[17:, 1:])
