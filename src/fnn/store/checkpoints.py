"""A folder of checkpoints. The file names are its only index, so it can be moved or copied."""

import contextlib
import dataclasses
import math
import operator
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from fnn.checks.arguments import check_direction, check_int
from fnn.core.errors import ArgumentError, FileError
from fnn.core.paths import Selector, Tree, flatten
from fnn.files import PathLike, local, sweep
from fnn.parallel.group import Group
from fnn.store import container, shards, unchanging
from fnn.store.weights import conform, subset

_NAME = re.compile(r"([0-9]{6,})-step-([0-9]+)\.safetensors")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    metrics: dict[str, float]
    path: Path


class _Recorded:
    """A setting that was not given, and so is the folder's own."""

    def __repr__(self) -> str:
        return "recorded"


_RECORDED: Any = _Recorded()


class Checkpoints:
    """A folder of checkpoints, which keeps the latest few and, optionally, the best one.

    Pass it to `fnn.fit` as `checkpoints=`, or call `save` and `restore` yourself. The folder
    records `max_to_keep`, `keep_best` and `mode`. Each of them that you do not give is the one that
    the folder was last saved with.

    The first `save` claims the folder until `close` or the end of a `with` block, and another
    process that tries to save there is refused. Reading needs no claim. In a cluster, every process
    calls `save` and `restore`.

    Args:
        directory: A local folder, which the first save creates if needed.
        max_to_keep: How many of the most recently saved checkpoints to keep, or None to keep all.
            In a new folder, the default is 5.
        keep_best: The name of a metric, such as `"val_loss"`. The checkpoint with its best value is
            kept as well. In a new folder, the default is None, which keeps no extra checkpoint.
        mode: `"min"` if a lower `keep_best` metric is better, and `"max"` if a higher one is. For a
            new folder or a new metric, the default is `"min"`.

    Raises:
        ArgumentError: `directory` is a URL, `max_to_keep` is below 1, `mode` is unknown, or
            `keep_best` names an accuracy while `mode` is `"min"`.

    >>> with fnn.Checkpoints(folder, max_to_keep=2) as checkpoints:
    ...     for step in (10, 20, 30):
    ...         _ = checkpoints.save({"w": jnp.full(2, step)}, step=step)
    >>> checkpoints.steps(), checkpoints.restore()
    ([20, 30], {'w': Array([30, 30], dtype=int32)})
    """

    max_to_keep: int | None
    keep_best: str | None
    mode: Literal["min", "max"]
    _recorded: list[Any] | None = None

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = _RECORDED,
        *,
        keep_best: str | None = _RECORDED,
        mode: Literal["min", "max"] = _RECORDED,
    ) -> None:
        self.directory = local(directory).absolute()
        self._lock: Any = None
        if max_to_keep is not None and max_to_keep is not _RECORDED:
            max_to_keep = check_int("max_to_keep", max_to_keep)
        settings = {"max_to_keep": max_to_keep, "keep_best": keep_best, "mode": mode}
        vars(self).update({name: v for name, v in settings.items() if v is not _RECORDED})
        if required_metric(self) or mode is not _RECORDED:
            check_direction(required_metric(self), self.mode)

    def save(
        self,
        state: Tree,
        *,
        step: int | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        only: Selector | None = None,
    ) -> Path:
        """Write a checkpoint, and then delete those that are no longer to be kept.

        A checkpoint of the same step is replaced. The new one takes over its position in a run of
        `fnn.fit`, and also its metrics unless others are given.

        Args:
            state: A TrainState, or any other tree of arrays.
            step: The step to file it under. By default, it is `state.step` or `state["step"]`.
            metrics: Numbers to record by name, such as `{"val_loss": 0.25}`. `best` compares them.
            only: Save just the paths that this glob, or list of globs, picks, as in `fnn.select`.

        Returns:
            The path of the new file.

        Raises:
            ArgumentError: There is no step, `metrics` are given but lack the `keep_best` metric, or
                the checkpoint to be replaced has arrays that the new one lacks.
            TreeError: `state` holds something that safetensors cannot store, such as a string.
            FileError: Another process has claimed the folder, or it cannot be written to.
        """
        if step is None:
            step = state.get("step") if isinstance(state, Mapping) else getattr(state, "step", None)
        if step is None:
            raise ArgumentError("this tree has no step of its own; pass step=")
        return write(self, subset(state, only), operator.index(step), metrics or {}, {})

    def restore(
        self, like: Tree = None, *, step: int | None = None, only: Selector | None = None
    ) -> Tree:
        """Load a checkpoint, by default the one that was saved last.

        Args:
            like: A template, such as a fresh TrainState. The checkpoint must hold exactly its
                paths, shapes and dtypes.
            step: The step to load, such as `checkpoints.best()`. Without it, a damaged latest
                checkpoint gives a warning, and the one before it is taken.
            only: Take just the paths that this glob, or list of globs, picks, as in `fnn.select`.
                The other paths keep their values from `like`, or are left out if there is no
                `like`.

        Returns:
            The saved tree, with the container classes and device placement of `like`. Without
            `like`, a TrainState comes back as nested dicts.

        Raises:
            FileError: There is no such checkpoint, or it is damaged and none can take its place.
            TreeError: The checkpoint does not fit `like`.
        """
        path, contents = read(self, like, step)
        return conform(contents.tree, like, only, path)

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint in the folder.

        Returns:
            The steps in the order in which they were saved, which need not be rising.
        """
        return [*{step: None for _, step, _ in reversed(_files(self))}][::-1]

    def latest(self) -> int | None:
        """Find the checkpoint that was saved last.

        Returns:
            Its step, or None if the folder has no checkpoint.
        """
        return next(reversed(self.steps()), None)

    def best(self) -> int | None:
        """Find the checkpoint with the best value of the `keep_best` metric.

        Returns:
            Its step, to pass to `restore`, or None if no checkpoint has a value for the metric.

        Raises:
            ArgumentError: No `keep_best` metric is set.
        """
        if self.keep_best is None:
            raise ArgumentError("name the metric first: Checkpoints(..., keep_best='val_loss')")
        sign = 1 if self.mode == "min" else -1
        scores = {c.step: sign * c.metrics.get(self.keep_best, math.nan) for c in self.listing()}
        scored = [step for step, score in scores.items() if not math.isnan(score)]
        return min(scored, key=scores.__getitem__, default=None)

    def listing(self) -> "list[Checkpoint]":
        """Describe the checkpoints in the folder, without reading their arrays.

        Returns:
            A record for each checkpoint, oldest first, with the attributes `step`, `metrics` and
            `path`. Files with a damaged header are left out.
        """
        headers = ((step, _info(path), path) for _, step, path in _files(self))
        return [Checkpoint(step, info["metrics"], path) for step, info, path in headers if info]

    def close(self) -> None:
        """Give up the claim on the folder, so that another process can save there."""
        if self._lock:
            self._lock.release()
            self._lock = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A setting that was not given."""
            if name not in ("max_to_keep", "keep_best", "mode"):
                raise AttributeError(f"'Checkpoints' object has no attribute {name!r}")
            return _retention(self)[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoints({str(self.directory)!r}, steps={self.steps()})"


def required_metric(checkpoints: Checkpoints) -> str | None:
    """The `keep_best` that the caller gave. A recorded one only keeps the best that there is."""
    return vars(checkpoints).get("keep_best")


def _retention(checkpoints: Checkpoints) -> dict[str, Any]:
    if checkpoints._recorded is None:
        paths = [path for _, _, path in _files(checkpoints)]
        checkpoints._recorded = next(filter(None, map(_info, reversed(paths))), {}).get("keep")
    max_to_keep, keep_best, mode = checkpoints._recorded or (5, None, "min")
    same = required_metric(checkpoints) in (None, keep_best)
    if not same and mode == "max" and "mode" not in vars(checkpoints):
        warnings.warn(
            f"{checkpoints.directory} kept the highest {keep_best!r}, and will now keep the lowest "
            f"{required_metric(checkpoints)!r}. Pass mode= to say which is meant.",
            stacklevel=1,
        )
    return {"max_to_keep": max_to_keep, "keep_best": keep_best, "mode": mode if same else "min"}


def claim(checkpoints: Checkpoints) -> None:
    """Become the folder's one writer. The system drops the lock when the process dies."""
    import filelock

    directory = checkpoints.directory
    if checkpoints._lock:
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory.resolve() / ".lock", is_singleton=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileError(f"another writer is saving checkpoints in {directory}") from None
    except OSError as error:
        raise FileError(f"cannot save checkpoints in {directory}: {error.strerror}") from error
    checkpoints._lock, checkpoints._recorded = lock, None
    sweep(directory)


def write(
    checkpoints: Checkpoints,
    tree: Tree,
    step: int,
    metrics: Mapping[str, SupportsFloat],
    extra: Mapping[str, Any],
    sharing: container.Sharing | None = None,
) -> Path:
    values = {name: float(value) for name, value in metrics.items()}
    if not all(isinstance(name, str) for name in values):
        raise ArgumentError(f"the names of metrics must be text; got {[*values]}")
    if values and required_metric(checkpoints) not in (None, *values):
        raise ArgumentError(
            f"keep_best is {checkpoints.keep_best!r}, but the metrics are {[*values]}"
        )
    group = Group.of(tree)
    group.check_equal(check_int("step", step, 0), "the step to save")
    serial = group.first(lambda: _next_serial(checkpoints))
    old = group.first(lambda: _replaced(checkpoints, step, tree))
    path = checkpoints.directory / f"{serial:06}-step-{step}.safetensors"
    keep = [checkpoints.max_to_keep, checkpoints.keep_best, checkpoints.mode]
    info = {**old, "step": step, "metrics": values or old.get("metrics", {}), "keep": keep, **extra}
    container.write(path, container.Contents("checkpoint", info, tree), sharing)
    group.first(lambda: _prune(checkpoints, step))
    return path


def _next_serial(checkpoints: Checkpoints) -> int:
    claim(checkpoints)
    shards.sweep(checkpoints.directory)
    return 1 + max((serial for serial, _, _ in _files(checkpoints)), default=0)


def _replaced(checkpoints: Checkpoints, step: int, tree: Tree) -> dict[str, Any]:
    """The info of the checkpoint whose place `tree` takes, if there is one."""
    for _, old_step, path in reversed(_files(checkpoints)):
        if old_step == step and (info := _info(path)):
            if lost := container.read_paths(path) - {*flatten(tree)}:
                raise ArgumentError(
                    f"this would replace {path}, and lose {len(lost)} of its arrays, such as "
                    f"{min(lost)!r}. Save it elsewhere, or with fnn.save."
                )
            return info
    return {}


def _prune(checkpoints: Checkpoints, step: int) -> None:
    # A file whose header does not show that fnn wrote it is never deleted, nor counted as kept.
    for _, old_step, old in _files(checkpoints)[:-1]:
        if old_step == step and _info(old):
            old.unlink()
    if checkpoints.max_to_keep:
        best = checkpoints.best() if checkpoints.keep_best else None
        for surplus in checkpoints.listing()[: -checkpoints.max_to_keep]:
            if surplus.step != best:
                surplus.path.unlink()
    sweep_parts(checkpoints.directory)


def sweep_parts(directory: Path) -> None:
    """Delete what only checkpoints that are gone needed."""
    shards.sweep(directory)
    unchanging.sweep(directory)


def check_shared(checkpoints: Checkpoints, group: Group) -> None:
    what = f"what they find in {checkpoints.directory}. Use a file system that they share"
    group.check_equal(checkpoints.steps(), what)


def read(
    checkpoints: Checkpoints, like: Tree, step: int | None = None
) -> tuple[Path, container.Contents]:
    check_shared(checkpoints, Group.of(like))
    paths = [path for _, found, path in _files(checkpoints) if step in (None, found)]
    if not paths:
        which = "" if step is None else f" at step {step}; the steps are {checkpoints.steps()}"
        raise FileError(f"{checkpoints.directory} holds no checkpoint{which}")
    while True:
        path = paths.pop()
        try:
            contents = container.read(path, like)
            if contents.kind != "checkpoint":
                raise container.DamagedError(
                    f"{path} is damaged: it lacks the header of a checkpoint"
                )
        except container.DamagedError as error:
            if not paths:
                raise
            warnings.warn(f"{error}. Taking the previous checkpoint.", stacklevel=3)
        else:
            return path, contents


def _files(checkpoints: Checkpoints) -> list[tuple[int, int, Path]]:
    """The serial number, step and path of each checkpoint, oldest first."""
    named = ((_NAME.fullmatch(path.name), path) for path in checkpoints.directory.glob("*"))
    return sorted((int(match[1]), int(match[2]), path) for match, path in named if match)


def _info(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(FileError):
        if (header := container.read_header(path)).kind == "checkpoint":
            return header.info
    return None
