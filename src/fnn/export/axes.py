"""The axes of an export's inputs that may vary, and how far."""

import contextlib
import dataclasses
import keyword
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree, flatten, refill
from fnn.export.sizes import evaluate, names_in

T = TypeVar("T")
FreeAxes: TypeAlias = Mapping[int, str | None] | Mapping[str, Mapping[int, str | None]]
# The least and the greatest size. None is no limit.
Bounds: TypeAlias = Mapping[str, Sequence[int | None]]

BATCH = "batch"
_FREE = re.compile(r"(?:([1-9][0-9]*) ?\* ?)?([A-Za-z][A-Za-z0-9_]*)")
_LONGEST = 2**21  # a model's own limit is looked for up to here
# How JAX's errors show that two sizes were compared.
_COMPARISON = re.compile(r"comparison '([^']*)' ([<>]=?) '([^']*)' is inconclusive")
_EXTREME = re.compile(r"\b(?:min|max)\(([^(),]+), ([^(),]+)\)")
_COMPARE = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_MULTIPLES = " If an axis must be a multiple, say so, as in free_axes={1: '8*n'}."
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclasses.dataclass(frozen=True)
class Axes:
    """The `shapes` of the inputs by path, with text for a free axis, and the example's `sizes`."""

    shapes: dict[str, tuple[int | str, ...]]
    sizes: dict[str, int]
    bounds: Bounds = dataclasses.field(default_factory=dict)
    facts: tuple[str, ...] = ()  # which hold for all these sizes, and which JAX cannot prove

    @classmethod
    def of(cls, arguments: Tree, names: Mapping[str, str], free_axes: FreeAxes | None) -> "Axes":
        """`names` has the name of each input among `arguments`, by path."""
        leaves = flatten(arguments)
        given = {path: spec_of(leaves[path]).shape for path in names}
        chosen = _by_input({names[path]: len(shape) for path, shape in given.items()}, free_axes)
        shapes = {
            path: tuple(chosen[names[path]].get(axis) or n for axis, n in enumerate(shape))
            for path, shape in given.items()
        }
        found: dict[str, dict[str, int]] = {}
        for path, shape in shapes.items():
            for axis, factor, name in free_in(shape):
                size = given[path][axis]
                if size % factor or (name != BATCH and not size):
                    raise ArgumentError(f"{names[path]} has size {size}, which is no {shape[axis]}")
                found.setdefault(name, {})[f"axis {axis} of {names[path]}"] = size // factor
        if len({*found.get(BATCH, {}).values()}) > 1 or not (found or free_axes):
            seen = {names[path]: shape for path, shape in given.items()}
            raise ArgumentError(f"the example's arrays must share a first, batch axis; got {seen}")
        for name, sizes in found.items():
            if len({*sizes.values()}) > 1:
                raise ArgumentError(
                    f"free_axes calls several sizes {name!r}: {sizes}. Give each input its own "
                    f"axes, as in free_axes={{{next(iter(chosen))!r}: {{1: {name!r}}}}}."
                )
        return cls(shapes, {name: max(sizes.values()) for name, sizes in found.items()})

    def range(self, name: str) -> tuple[int, int]:
        low, high = self.bounds.get(name, (1, None))
        return low or 1, high or _LONGEST

    def abstract(self, arguments: Tree, sizes: Mapping[str, Any] | None = None) -> Tree:
        """`arguments` with the inputs' types in their place, at these sizes or at free ones."""
        sizes = sizes or self._symbols()
        specs = {}
        for path, leaf in flatten(arguments).items():
            if path in self.shapes:
                specs[path] = spec_of(leaf).update(shape=shape_at(self.shapes[path], sizes))
        return refill(arguments, specs)

    def traced(
        self, trace: Callable[[Tree], T], model: Callable[[Tree], Tree], arguments: Tree
    ) -> tuple[T, "Axes"]:
        """`trace` of the abstract `arguments`, and the axes within the bounds that it needs.

        Where the model compares a free size, the size is held to the example's side of that test.
        """
        axes = self
        while True:
            try:
                result = trace(axes.abstract(arguments))
                break
            except Exception as error:
                if (narrower := axes._narrowed(str(error)) or axes._told(str(error))) is None:
                    axes._explain(error, model, arguments)
                    raise
                axes = narrower
        axes._warn_of_lost_sizes(model, arguments)
        return result, axes

    def _symbols(self) -> dict[str, Any]:
        rules = [f"{name} >= {low}" for name, (low, _) in self.bounds.items()]
        rules += [f"{name} <= {high}" for name, (_, high) in self.bounds.items() if high]
        scope = jax.export.SymbolicScope([*rules, *self.facts])
        return {name: jax.export.symbolic_shape(name, scope=scope)[0] for name in self.sizes}

    def _narrowed(self, message: str) -> "Axes | None":
        """The axes for which a comparison in `message` comes out as it does for the example."""
        tests = [(a, [sign, _OPPOSITE[sign]], b) for a, sign, b in _COMPARISON.findall(message)]
        tests += [(a, ["<=", ">="], b) for a, b in _EXTREME.findall(message)]
        for a, signs, b in tests:
            with contextlib.suppress(SyntaxError, ValueError, KeyError):  # it is not of one size
                (name,) = (names_in(a) | names_in(b)) - {BATCH}
                (low, high), example = self.range(name), self.sizes[name]
                tried = np.arange(low, high + 1)
                sides = [evaluate(side, {name: tried}) for side in (a, b)]
                runs = [_run_around(example, tried, _COMPARE[sign](*sides)) for sign in signs]
                # An example at the end of a table of positions is on both sides. Shorter ones fit.
                first, last = min(filter(None, runs))
                if first < last and (first, last) != (low, high):
                    bounds = {name: (first, last if last < _LONGEST else None)}
                    return dataclasses.replace(self, bounds={**self.bounds, **bounds})
        return None

    def _told(self, message: str) -> "Axes | None":
        """JAX may doubt that a product of sizes, such as `batch*time - batch`, is not negative."""
        for size, sign, bound in _COMPARISON.findall(message):
            fact = f"{size} >= 0"
            if (sign, bound) not in ((">=", "0"), ("<", "0")) or fact in self.facts:
                continue
            names = sorted(names_in(size))
            tried = np.meshgrid(*(np.geomspace(*self.range(n), 16).astype(int) for n in names))
            if np.all(evaluate(size, dict(zip(names, np.array(tried, float), strict=True))) >= 0):
                return dataclasses.replace(self, facts=(*self.facts, fact))
        return None

    def _explain(self, error: Exception, model: Callable[[Tree], Tree], arguments: Tree) -> None:
        """Raise a better error, if a free size is the cause of this one."""
        cause = str(error).partition("\n")[0]
        layers = [n[9:] for n in getattr(error, "__notes__", ()) if n.startswith("in layer ")]
        free = " and ".join(repr(name) for name in self.sizes)
        if isinstance(error, TypeError) and "_DimExpr" in cause:
            message = (
                "a free size is no Python integer. Write x.shape[0] in place of len(x), and do "
                f"not loop over {free} in Python ({cause})."
            )
        elif self.sizes.keys() - {BATCH} and _takes(model, self.abstract(arguments, self.sizes)):
            message = (
                f"the model takes the example, but not every size of {free}: {cause.rstrip('.')}."
                + (_MULTIPLES if re.search(r"floordiv|mod\(|divide evenly", cause) else "")
            )
        elif isinstance(error, jax.errors.InconclusiveDimensionOperation):
            message = f"the model does not work for every batch size: {cause}"
        else:
            return
        raise ShapeError(message, layer=next(iter(layers), None)) from error

    def _warn_of_lost_sizes(self, model: Callable[[Tree], Tree], arguments: Tree) -> None:
        for name, (low, high) in self.bounds.items():
            for size in filter(None, (low and low - 1, high and high + 1)):
                if _takes(model, self.abstract(arguments, self.sizes | {name: size})):
                    warnings.warn(
                        f"the model takes another path where {name} is {size}, so the export "
                        f"takes only {describe_bounds(name, (low, high))}",
                        stacklevel=4,
                    )
                    break


def sizes_of(
    shapes: Mapping[str, Sequence[int | str]], bounds: Bounds, arrays: Mapping[str, Any]
) -> dict[str, int]:
    """The size of each free axis in the first of `arrays` that has it. It must be allowed."""
    sizes: dict[str, int] = {}
    for path, shape in shapes.items():
        given = np.shape(arrays.get(path, 0))
        for axis, factor, name in free_in(shape):
            if name in sizes or axis >= len(given) or (axis and len(given) != len(shape)):
                continue
            if name == BATCH and given[axis] == 0:
                raise ShapeError("an exported model needs a batch of at least one example")
            low, high = limits = bounds.get(name, (1, None))
            size = sizes[name] = given[axis] // factor
            if given[axis] % factor or not (low or 1) <= size <= (high or size):
                raise ShapeError(
                    f"axis {axis} of {path} must be {shape[axis]}, with "
                    f"{describe_bounds(name, limits)}; got {given[axis]}"
                )
    return sizes


def shape_at(shape: Sequence[int | str], sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    free = {axis: factor * sizes.get(name, 1) for axis, factor, name in free_in(shape)}
    return tuple(free.get(axis, n) for axis, n in enumerate(shape))


def free_in(shape: Sequence[int | str]) -> Iterator[tuple[int, int, str]]:
    """Each free axis, with the factor and the name that make its size."""
    for axis, size in enumerate(shape):
        if match := _FREE.fullmatch(str(size)):
            yield axis, int(match[1] or 1), match[2]


def describe_bounds(name: str, bounds: Sequence[int | None]) -> str:
    low, high = bounds
    return f"{name} from {low} to {high}" if high else f"{name} of at least {low}"


def spec_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """The shape and type of a leaf, without its device. A typed key travels as its words."""
    shaped = jax.eval_shape(unwrap_key, leaf)
    return jax.ShapeDtypeStruct(shaped.shape, shaped.dtype)


def _run_around(example: int, sizes: NDArray[Any], holds: NDArray[Any]) -> tuple[int, int] | None:
    """The first and the last of the sizes next to `example` for which a test holds."""
    failing = sizes[~holds]
    if example in failing:
        return None
    first = failing[failing < example].max(initial=sizes[0] - 1) + 1
    return int(first), int(failing[failing > example].min(initial=sizes[-1] + 1) - 1)


def _takes(model: Callable[[Tree], Tree], arguments: Tree) -> bool:
    with contextlib.suppress(Exception):
        jax.eval_shape(model, arguments)
        return True
    return False


def _by_input(ranks: Mapping[str, int], free_axes: Any) -> dict[str, dict[int, str | None]]:
    """What `free_axes` says of each input, whose first axis is the batch unless it says more."""
    free_axes = {} if free_axes is None else free_axes
    if not isinstance(free_axes, Mapping) or len({*map(type, free_axes)}) > 1:
        raise ArgumentError(
            "free_axes is like {1: 'time'}, or like {'tokens': {1: 'time'}} for each input; "
            f"got {free_axes!r:.80}"
        )
    chosen: dict[str, dict[int, str | None]] = {name: {0: BATCH} for name in ranks}
    each = free_axes if str in map(type, free_axes) else {None: free_axes}
    for owner, axes in each.items():
        names = [name for name in ranks if owner in (None, name) or name.startswith(f"{owner}/")]
        if owner is not None and not names:
            raise ArgumentError(f"{owner!r} is none of the inputs, {[*ranks]}")
        if not isinstance(axes, Mapping):
            raise ArgumentError(
                f"free_axes[{owner!r}] must be like {{1: 'time'}}; got {axes!r:.80}"
            )
        for axis, size in axes.items():
            owners = [name for name in names if isinstance(axis, int) and 0 <= axis < ranks[name]]
            if not owners:
                raise ArgumentError(
                    f"{owner or 'the example'} has no axis {axis!r}. Axes count from 0, the batch."
                )
            for name in owners:
                chosen[name][axis] = None if size is None else _checked(size)
    return chosen


def _checked(size: object) -> str:
    match = _FREE.fullmatch(size) if isinstance(size, str) else None
    if not match or keyword.iskeyword(match[2]) or not names_in(match[2]):
        raise ArgumentError(
            f"a free axis is like 'time', or '8*n' for a multiple; got {size!r:.80}"
        )
    return match[2] if match[1] in (None, "1") else f"{match[1]}*{match[2]}"
