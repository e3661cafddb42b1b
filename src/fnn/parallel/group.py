"""How the processes that share a state come to the same decision."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np
import xxhash

from fnn.core.errors import ArgumentError, ClusterError, Error
from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree
from fnn.parallel.devices import is_global

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_SHORT = 256  # bytes; most messages fit, and so take one exchange


@dataclasses.dataclass(frozen=True)
class Group:
    """Every process if `shared`, or else this one alone. Each member makes the same calls."""

    shared: bool

    @classmethod
    def of(cls, tree: Tree) -> Self:
        return cls(any(map(is_global, jax.tree.leaves(tree))))

    @property
    def index(self) -> int:
        return jax.process_index() if self.shared else 0

    @property
    def size(self) -> int:
        return jax.process_count() if self.shared else 1

    def gather(self, value: T) -> list[T]:
        """Each member's `value`, which travels as JSON."""
        if not self.shared:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        message, room = json.dumps(value).encode(), _SHORT
        while True:
            with reporting_losses():
                rows = process_allgather(np.frombuffer(message[:room].ljust(room, b"\0"), np.uint8))
            if not rows[:, -1].any():
                return [json.loads(row.tobytes().rstrip(b"\0")) for row in rows]
            room *= 16

    def each(self, fn: Callable[[], T]) -> list[T]:
        """What `fn` gives in each member. If it raises in one, this raises in all."""
        try:
            result = fn()
        except Exception as error:
            self.gather([str(error), None])
            self.agree(error)
            raise
        outcomes: list[Any] = self.gather([None, result])
        for index, (problem, _) in enumerate(outcomes):
            if problem is not None:
                raise self.agree(ClusterError(f"process {index} failed: {problem}"))
        return [result for _, result in outcomes]

    def agree(self, error: E) -> E:
        """Note that every member raises at this point, so that they can still work together."""
        if self.shared:
            vars(error)["_fnn_agreed"] = True
        return error

    def has_agreed(self, error: BaseException) -> bool:
        return not self.shared or "_fnn_agreed" in vars(error)

    def first(self, fn: Callable[[], Any]) -> Any:
        """What `fn` gives in the first member, for which the others wait."""
        return self.each(fn if self.index == 0 else lambda: None)[0]

    def check_equal(self, value: object, what: str) -> None:
        values = self.gather(value)
        for index, other in enumerate(values):
            if other != values[0]:
                raise self.agree(ArgumentError(f"processes 0 and {index} differ in {what}."))

    def check_same(self, tree: Tree, what: str) -> None:
        """Raise unless the arrays that each member made for itself are the same in all."""
        if self.shared:
            digest = xxhash.xxh3_64()
            for leaf in jax.tree.leaves(tree):
                if not is_global(leaf):
                    digest.update(np.asarray(unwrap_key(leaf)).tobytes())
            self.check_equal(digest.hexdigest(), what)


@contextlib.contextmanager
def reporting_losses() -> Iterator[None]:
    """Say what a failed collective may mean, after the cause that XLA gives."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        is_collective = re.search("gloo|nccl", str(error), re.IGNORECASE)
        if jax.process_count() == 1 or not is_collective or isinstance(error, Error):
            raise
        raise ClusterError(
            f"an exchange with the other processes failed: {str(error).strip()}\n"
            "If one of them has died, see its log. Restart all of them to go on from the last "
            "checkpoint."
        ) from error
