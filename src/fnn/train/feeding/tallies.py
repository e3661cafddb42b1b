"""Adding up the tallies of steps, on the host and in float64."""

import base64
import dataclasses
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.tally import Tally, check_alike
from fnn.metrics import histograms


class Stacked(NamedTuple):
    """The tally of the entry `name` in some `steps` of a stretch, one on each row of its sums."""

    name: str
    steps: range
    tally: Tally


@dataclasses.dataclass(frozen=True)
class Running:
    """The leaves of the sums so far, and their finished value: a number, or nested lists."""

    leaves: list[NDArray[np.float64]]
    value: Any
    structure: Any = None  # with the tally's functions; a checkpoint does not keep it


Tallies: TypeAlias = dict[str, Running]


def stack(tallies: Mapping[str, Tally], steps: range, stacked: bool) -> list[Stacked]:
    """The tallies of one dispatch. If `stacked`, they have a row for each step, and more."""
    rows = slice(len(steps)) if stacked else None
    on_host = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tallies)
    return [Stacked(name, steps, tally) for name, tally in on_host.items()]


def add(so_far: Tallies, parts: Iterable[Stacked], left_out: Iterable[int] = ()) -> Tallies:
    """Steps are added in order, so that where a stretch ends does not affect the bits."""
    sums: dict[str, list[NDArray[np.float64]]] = {}
    latest: dict[str, Tally] = {}
    skipped, known = {*left_out}, {name: x.structure for name, x in so_far.items()}
    for name, steps, tally in parts:
        if rows := [row for row, step in enumerate(steps) if step not in skipped]:
            if name not in sums and name in so_far:
                sums[name] = [leaf.copy() for leaf in so_far[name].leaves]
            _warn_if_other(name, known.get(name), tally)
            known[name] = jax.tree.structure(tally)
            sums[name], latest[name] = _merged(tally, rows, sums.get(name)), tally
    return so_far | {name: _finished(latest[name], leaves) for name, leaves in sums.items()}


def values(tallies: Tallies) -> dict[str, Any]:
    return {name: tallies[name].value for name in sorted(tallies)}


def steps_with_nan(parts: Iterable[Stacked]) -> set[int]:
    return {
        part.steps[row]
        for part in parts
        for leaf in jax.tree.leaves(part.tally)
        for row in np.flatnonzero(np.isnan(leaf).any(tuple(range(1, leaf.ndim))))
    }


def to_json(tallies: Tallies) -> dict[str, Any]:
    """Histograms are large and mostly zero, so their bytes are compressed."""

    def packed(leaf: NDArray[np.float64]) -> list[Any]:
        data = zlib.compress(leaf.astype("<f8").tobytes(), 1)
        return [leaf.shape, base64.b64encode(data).decode()]

    return {name: [[*map(packed, x.leaves)], x.value] for name, x in tallies.items()}


def from_json(record: Mapping[str, Any]) -> Tallies:
    def unpacked(shape: list[int], text: str) -> NDArray[np.float64]:
        size = 8 * max(int(np.prod(shape)), 1)
        data = zlib.decompressobj().decompress(base64.b64decode(text), size)
        return np.frombuffer(data, "<f8").reshape(shape)

    return {
        name: Running([unpacked(*leaf) for leaf in leaves], value)
        for name, (leaves, value) in record.items()
    }


def _warn_if_other(name: str, structure: Any, tally: Tally) -> None:
    if structure is not None and structure != jax.tree.structure(tally):
        warnings.warn(
            f"the tallies of {name!r} finish differently, and the last finishes the sums of all. "
            "What depends on the batch, such as its size, belongs in the sums.",
            stacklevel=1,
        )


def _merged(tally: Tally, rows: list[int], total: list[Any] | None) -> list[Any]:
    """It may write into `total`."""
    stacks, structure = jax.tree.flatten(tally.sums)
    if total is None:
        total, rows = [np.array(leaf[rows[0]], float) for leaf in stacks], rows[1:]
    check_alike([leaf.shape for leaf in total], [leaf.shape[1:] for leaf in stacks])
    if tally.merge is histograms.merge and rows and len(rows) > rows[-1] - rows[0]:
        stack = histograms.Histograms(*(leaf[rows[0] : rows[-1] + 1] for leaf in stacks))
        return [*map(np.asarray, histograms.merge_stack(histograms.Histograms(*total), stack))]
    with np.errstate(all="ignore"):
        for row in rows:
            if tally.merge:
                more = [np.array(leaf[row], float) for leaf in stacks]
                both = tally.merge(*(jax.tree.unflatten(structure, x) for x in (total, more)))
                total = [np.require(leaf, float, "W") for leaf in jax.tree.leaves(both)]
            else:
                for running, leaf in zip(total, stacks, strict=True):
                    running += leaf[row]
    return total


def _finished(tally: Tally, leaves: list[NDArray[np.float64]]) -> Running:
    copies = [leaf.copy() for leaf in leaves]  # to which the user's function may write
    sums = jax.tree.unflatten(jax.tree.structure(tally.sums), copies)
    value = np.asarray(dataclasses.replace(tally, sums=sums))
    return Running(leaves, value.tolist(), jax.tree.structure(tally))
