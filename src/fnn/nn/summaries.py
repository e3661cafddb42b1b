"""A table of a model's layers."""

import dataclasses
import html
import math
from typing import Any

import jax

from fnn.core.context import Context
from fnn.core.declarations import Buffer, Param
from fnn.core.module import Module, bind_and_run, declared
from fnn.core.paths import describe, nest
from fnn.core.reprs import titled
from fnn.core.rewriting import modules
from fnn.core.taps import Taps

_HEADER = ("path", "layer", "output", "arrays", "parameters")


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The table that `fnn.summary` returns. Print it, or display it in a notebook.

    Args:
        rows: For each layer, its path, class, output, arrays and parameter count, as text.
        parameters: The number of values in all parameters.
        buffers: The number of values in all buffers.
    """

    rows: list[tuple[str, ...]]
    parameters: int
    buffers: int

    def __repr__(self) -> str:
        table = [
            [cell if cell.isprintable() else ascii(cell) for cell in row] for row in self._table()
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in table
        )
        return "\n".join([*map(str.rstrip, lines), self._totals()])

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            sides = ["left"] * (len(row) - 1) + ["right"]
            cells = zip(sides, map(html.escape, row), strict=True)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:{s}">{c}</{tag}>' for s, c in cells)
                + "</tr>"
            )

        header, *rows = self._table()
        body = "".join(line("td", row) for row in rows)
        table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p>{self._totals()}</p>"

    def _table(self) -> list[tuple[str, ...]]:
        filled = [i for i in range(len(_HEADER)) if i == 4 or any(row[i] for row in self.rows)]
        return [tuple(row[i] for i in filled) for row in (_HEADER, *self.rows)]

    def _totals(self) -> str:
        return f"{self.parameters:,} parameters, {self.buffers:,} buffer values"


def summary(model: Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Make a table of a model's layers, with their paths, arrays and parameter counts.

    A layer's count includes the parameters of its children. No parameters are needed, and nothing
    is computed or allocated, so this suits a model of any size.

    Args:
        model: The plain model, as it was constructed.
        args, kwargs: Optional example inputs for the model's `__call__`. With them, the table
            also shows the type and shape of each layer's output in evaluation mode. A
            `jax.ShapeDtypeStruct` can stand for an array.

    Returns:
        An object that prints as a table, and displays as one in a notebook. Its `parameters` and
        `buffers` attributes are the total numbers of values, and `rows` has the cells as text.

    Raises:
        ArgumentError: `model` is not an instance of `fnn.Module`.
        ShapeError: The example inputs do not fit a layer.

    >>> fnn.summary(fnn.models.LeNet(), jnp.ones((64, 28, 28, 1)))
    path   layer   output                arrays                      parameters
           LeNet   float32[64,10]                                        33,580
    conv1  Conv2d  float32[64,24,24,20]  weight[5,5,1,20] bias[20]          520
    conv2  Conv2d  float32[64,8,8,50]    weight[5,5,20,50] bias[50]      25,050
    fc     Linear  float32[64,10]        weight[800,10] bias[10]          8,010
    33,580 parameters, 0 buffer values
    """
    params, buffers = declared(model, Param), declared(model, Buffer)
    kinds: dict[str, list[str]] = {}
    for path, layer in modules(model):
        kinds.setdefault(path, []).append(titled(layer))
    arrays: dict[str, list[str]] = {path: [] for path in kinds}
    counts = dict.fromkeys(kinds, 0)
    for path, item in (params | buffers).items():
        parents = ["", *(path[:i] for i, c in enumerate(path) if c == "/" and path[:i] in kinds)]
        name = path.removeprefix(parents[-1]).lstrip("/")
        arrays[parents[-1]].append(f"{name}[{','.join(map(str, item.shape))}]")
        for parent in parents if path in params else ():
            counts[parent] += math.prod(item.shape)
    outputs = _outputs(model, args, kwargs) if args or kwargs else {}
    rows: list[tuple[str, ...]] = [
        (
            path,
            " of ".join(names),
            outputs.get(path, ""),
            " ".join(arrays[path]),
            f"{counts[path]:,}",
        )
        for path, names in kinds.items()
    ]
    return Summary(rows, counts[""], sum(math.prod(item.shape) for item in buffers.values()))


def _outputs(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    shown = {}

    def run(params: Any, buffers: Any, traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(i, v) for i, v in enumerate(leaves)]
        )
        taps, ctx = Taps(), Context(train=False, key=jax.random.key(0), buffers=buffers, step=0)
        bind_and_run(model, params, ctx, lambda bound: bound(*args, **kwargs), taps=taps)
        for tap in taps.seen:
            shown[tap.path] = " ".join(map(describe, jax.tree.leaves(tap.output)))

    shapes = (
        nest(
            {
                path: jax.ShapeDtypeStruct(d.shape, d.dtype)
                for path, d in declared(model, kind).items()
            }
        )
        for kind in (Param, Buffer)
    )
    jax.eval_shape(run, *shapes, traced)
    return shown
