"""Minibatches of sequences of unequal length."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree
from fnn.data.batches import Batches
from fnn.data.rows import as_array, fingerprint, permutation
from fnn.parallel.placement import Placement

_MULTIPLE = 8  # of the sizes that are chosen here
_MAX_CANDIDATES = 512
_COLUMNS = (
    "The columns go in a tuple or a dict, as in (texts, labels), and each is a list with an item "
    "for each example."
)


class Padded(NamedTuple):
    """Sequences padded to one size, as `RaggedBatches` yields them. It unpacks as `values, mask`.

    Args:
        values: The sequences, padded at their ends, `(batch, size, ...)`.
        mask: True where `values` is real and False on the padding, `(batch, size)`. That is the
            opposite of PyTorch's `key_padding_mask`.

    >>> padded = fnn.data.Padded(np.array([[5, 6], [7, 0]]), np.array([[1, 1], [1, 0]], bool))
    >>> padded.lengths.tolist()
    [2, 1]
    """

    values: Any
    mask: Any

    @property
    def lengths(self) -> Any:
        """The length of each sequence, `(batch,)`, as recurrent layers take it."""
        return self.mask.sum(-1)


class RaggedBatches(Batches):
    """Batches of sequences of unequal length, padded at their ends to one of a few sizes.

    JAX compiles a step again for each new shape, so a few sizes cost much less than padding every
    batch to its own longest sequence. Nothing is ever cut off. Each `for` loop over the object is
    its next epoch, and `fit` takes it as it takes `Batches`.

    Args:
        arrays: One column, or a tuple or dict of columns, each with an item for each example. A
            column that is a list of sequences becomes a `Padded` in each batch, and all such
            columns get the same size. An array or a list of numbers is only cut into batches.
        batch_size: The number of examples in a batch. The last batch may have fewer.
        buckets: How many lengths to pad to. They are chosen among the multiples of 8, for the least
            padding, and the attribute `sizes` has them.
        sizes: The lengths to pad to, in place of chosen ones.
        fill: The value of the padding.
        shuffle: Draw a new order in each epoch, in which sequences of similar length share a batch.
            Without it, the examples keep their order, and each batch gets the smallest size that
            holds it.
        seed: The shuffled order depends only on this and on the epoch, so `fit` resumes exactly.
        drop_last: Leave out the last batch if it is short.

    Raises:
        ShapeError: A sequence is longer than the largest size, sequences differ in an axis other
            than their first, the columns differ in length, or there is no batch at all.
        ArgumentError: No column is a list of sequences, a column holds something other than
            numbers, `fill` does not fit a column's type, or an option is out of range.

    >>> texts, labels = [[5, 6, 7], [8], [9, 9]], [0, 1, 0]
    >>> for (tokens, mask), y in fnn.data.RaggedBatches((texts, labels), 2, sizes=[2, 4]):
    ...     print(tokens.tolist(), mask.sum(1), y)
    [[5, 6, 7, 0], [8, 0, 0, 0]] [3 1] [0 1]
    [[9, 9]] [2] [0]
    """

    def __init__(
        self,
        arrays: Tree,
        batch_size: int,
        *,
        buckets: int = 4,
        sizes: Sequence[int] | None = None,
        fill: float = 0,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        found, self._structure = jax.tree.flatten_with_path(arrays, lambda x: isinstance(x, list))
        if any(np.isscalar(column) for _, column in found):
            raise ArgumentError(f"a column is a tuple, or a single number. {_COLUMNS}")
        self._columns = [_column(keys, column, fill) for keys, column in found]
        ragged = [column for column in self._columns if isinstance(column, _Sequences)]
        if not ragged:
            raise ArgumentError(f"there is no list of sequences here. {_COLUMNS}")
        rows = [c.lengths if isinstance(c, _Sequences) else c for c in self._columns]
        options: Any = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        super().__init__(jax.tree.unflatten(self._structure, rows), batch_size, **options)
        longest = np.max([column.lengths for column in ragged], 0)
        check_int("buckets", buckets)
        self.sizes = _best_sizes(buckets, longest) if sizes is None else _sizes(sizes, longest)
        self._buckets = np.searchsorted(self.sizes, longest)

    def epoch(self, number: int, *, placement: Placement | None = None) -> Iterator[Any]:
        """Iterate over one particular epoch. The same number always gives the same batches.

        Args:
            number: Which epoch, counted from 0.
            placement: An `fnn.parallel.Placement`, on whose devices to put each batch.

        Returns:
            An iterator of batches, each in the structure of `arrays`, with a `Padded` in place of
            each list of sequences.

        Raises:
            ArgumentError: `number` is negative or not an integer.
        """
        batches = map(self._batch, self._rows(check_int("number", number, 0)))
        return map(placement.put_batch, batches) if placement else batches

    def __repr__(self) -> str:
        return f"Ragged{super().__repr__()[:-1]}, padded to {[*self.sizes]})"

    def _more_settings(self) -> dict[str, Any]:
        values = [column.values for column in self._columns if isinstance(column, _Sequences)]
        return {"sizes": [*self.sizes], "padded values": fingerprint(values)}

    def _rows(self, epoch: int) -> list[NDArray[Any]]:
        order: NDArray[Any] = np.arange(self.examples)
        if self.shuffle:
            order = permutation(self.examples, [self.seed, epoch])
        # The short batch is drawn before sorting, or drop_last would always drop the longest.
        full, rest = np.split(order, [self.examples - self.examples % self.batch_size])
        if self.shuffle:
            full = full[np.argsort(self._buckets[full], kind="stable")]
        table = full.reshape(-1, self.batch_size)
        if self.shuffle:
            table = table[permutation(len(table), [self.seed, epoch, 1])]
        return [*table, rest][: len(self)]

    def _batch(self, rows: NDArray[Any]) -> Tree:
        # A short batch that changed its size from epoch to epoch would compile each time.
        varies = self.shuffle and len(rows) < self.batch_size
        size = self.sizes[(self._buckets if varies else self._buckets[rows]).max()]
        parts = (
            c.padded(rows, size) if isinstance(c, _Sequences) else c[rows] for c in self._columns
        )
        return jax.tree.unflatten(self._structure, parts)


class _Sequences:
    """They lie end to end in `values`, whose last row is the padding."""

    def __init__(self, keys: Any, sequences: Sequence[Any], fill: float) -> None:
        name = f"arrays{jax.tree_util.keystr(keys)}"
        try:
            parts = [*map(np.asarray, sequences)]
        except ValueError:
            raise ArgumentError(f"an item of {name} is itself ragged. {_COLUMNS}") from None
        for i, part in enumerate(parts):
            if not part.ndim or part.dtype.kind in "USO":
                raise ArgumentError(
                    f"{name}[{i}] must be a sequence of numbers; got {sequences[i]!r:.60}"
                )
        self.lengths = np.array([*map(len, parts)], np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        parts = [part for part in parts if len(part)] or parts  # NumPy takes [] for floats
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise ShapeError(
                f"{name} may vary in its first axis alone; the rest are {sorted(shapes)}"
            )
        values = np.concatenate(parts)
        with np.errstate(all="ignore"):
            padding = np.full((1, *values.shape[1:]), np.asarray(fill)).astype(values.dtype)
        if values.dtype.kind in "iub" and (padding != fill).any():
            raise ArgumentError(f"{name} is {values.dtype}, which cannot hold fill={fill}")
        self.values = as_array(keys, np.concatenate([values, padding]))

    def padded(self, rows: NDArray[Any], size: int) -> Padded:
        mask = np.arange(size) < self.lengths[rows, None]
        return Padded(
            self.values[np.where(mask, self.starts[rows, None] + np.arange(size), -1)], mask
        )


def _column(keys: Any, column: Any, fill: float) -> Any:
    listed = isinstance(column, list) or getattr(column, "dtype", None) == np.dtype(object)
    if listed and any(isinstance(item, list | tuple) or np.ndim(item) for item in column):
        return _Sequences(keys, [*column], fill)
    return as_array(keys, column)


def _sizes(sizes: Sequence[int], lengths: NDArray[Any]) -> tuple[int, ...]:
    if not np.ndim(sizes):
        raise ArgumentError(f"sizes is a list of lengths; got {sizes!r}. Their number is buckets=.")
    found = sorted({check_int("sizes", size) for size in np.asarray(sizes).tolist()})
    if lengths.max() > max(found, default=-1):
        raise ShapeError(
            f"example {lengths.argmax()} has the length {lengths.max()}, and the sizes are "
            f"{found}. Add a larger size, or cut the sequences first."
        )
    return tuple(found)


def _best_sizes(count: int, lengths: NDArray[Any]) -> tuple[int, ...]:
    """At most `count` sizes that give the fewest cells in all."""
    unit = _MULTIPLE * max(1, math.ceil(lengths.max() / (_MULTIPLE * _MAX_CANDIDATES)))
    sizes, examples = np.unique(-(-lengths.clip(1) // unit) * unit, return_counts=True)
    within = np.cumsum(examples)
    # cells[j] is the least for the examples that fit in sizes[j], and chosen[j] its sizes.
    cells = within * sizes
    chosen: list[tuple[int, ...]] = [(int(size),) for size in sizes]
    for _ in range(min(count, len(sizes)) - 1):
        for j in reversed(range(1, len(sizes))):
            options = cells[:j] + (within[j] - within[:j]) * sizes[j]
            cells[j], chosen[j] = options.min(), (*chosen[options.argmin()], int(sizes[j]))
    return chosen[-1]
