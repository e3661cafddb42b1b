"""A model's outputs for a whole dataset."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.context import Buffers, Context, Params
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, call
from fnn.core.paths import Tree, describe
from fnn.data.batches import Batches
from fnn.parallel.devices import to_local
from fnn.parallel.group import reporting_losses
from fnn.parallel.placement import Placement, split_batch
from fnn.train.feeding import loaders
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.streams import Stream
from fnn.train.loop.evaluation import put_weights
from fnn.train.step import programs
from fnn.train.step.totals import batch_sizes


def predict_batches(
    model: Module,
    params: Params,
    buffers: Buffers,
    batches: Iterable[Any],
    *,
    method: str | Callable[[Any, Any], Any] = "__call__",
    placement: Placement | None = None,
) -> Any:
    """Compute a model's outputs for a whole dataset, in evaluation mode.

    The model is compiled for you. The device holds only two batches and their outputs at a time,
    however long the data is.

    Args:
        model: The plain model, as it was constructed.
        params, buffers: The model's arrays, such as `state.params` and `state.buffers`. `buffers`
            is `{}` for a model without any.
        batches: Any iterable, each item of which is passed to the model as its one argument.
            `fnn.data.Batches` with `shuffle` or `drop_last` gives a warning, because the outputs
            would not match the rows of the data.
        method: The name of the model's method to call, or a function `(bound_model, batch)`. For
            batches of `(inputs, targets)`, pass `lambda model, batch: model(batch[0])`.
        placement: The devices over which each batch is split, from `fnn.parallel`. In a cluster,
            every process gets all outputs.

    Returns:
        The outputs joined along their first axis, as a NumPy array of shape `(examples, ...)`. If
        the model returns a tuple or dict of arrays, the result has the same structure.

    Raises:
        ShapeError: An output lacks a row for each example, or its other axes change between
            batches.
        ArgumentError: `batches` is empty, or is not an iterable of batches, or the model has no
            such `method`.
        TreeError: `params` or `buffers` does not fit the model.

    >>> model = fnn.nn.Linear(3, 2)
    >>> batches = fnn.data.Batches(np.ones((10, 3)), 4)
    >>> fnn.predict_batches(model, model.init(jax.random.key(0)), {}, batches).shape
    (10, 2)
    """
    loaders.check(batches, "batches")
    if isinstance(batches, Batches) and (batches.shuffle or batches.drop_last):
        warnings.warn(
            "the batches have shuffle or drop_last, so the outputs will not match the data's rows",
            stacklevel=2,
        )
    programs.load_extensions()
    if not (callable(method) or hasattr(model, str(method))):
        raise ArgumentError(f"{type(model).__name__} has no method {method!r:.80}")
    fn = method if callable(method) else functools.partial(_call, method)
    forward = functools.partial(_forward, model, fn, placement)
    with reporting_losses():
        weights = put_weights(params, buffers, placement)
        outputs = _dispatched(forward, weights, batches, placement)
        # Each is fetched once the next is under way.
        parts = [_fetched(y) for y, _ in itertools.pairwise(itertools.chain(outputs, [None]))]
    if not parts:
        raise ArgumentError("there are no batches. A generator is used up after one pass.")
    return jax.tree.map(_joined, *parts)


def _dispatched(
    forward: Callable[..., Any], weights: Tree, batches: Iterable[Any], placement: Placement | None
) -> Iterator[Tree]:
    stream = Stream(zip(batches, itertools.repeat(Cursor())), "batches", placement)
    traced: dict[Any, programs.Program] = {}
    while stream.peek():
        batch = stream.upcoming()
        stream.drop()
        if (shapes := programs.signature(batch)) not in traced:
            first = next(iter(traced.values()), None)
            traced[shapes] = programs.trace(forward, weights, (), batch, first=first)[0]
        yield traced[shapes].one(weights, (), batch)[1]


def _call(method: str, model: Any, batch: Tree) -> Any:
    try:
        return getattr(model, method)(batch)
    except Exception as error:
        if isinstance(batch, tuple | list):
            error.add_note(
                "For batches of (inputs, targets), pass method=lambda m, batch: m(batch[0])."
            )
        raise


def _forward(
    model: Module,
    fn: Callable[[Any, Any], Any],
    placement: Placement | None,
    weights: Tree,
    carry: Tree,
    batch: Tree,
) -> tuple[Tree, Tree]:
    ctx = Context(train=False, buffers=weights[1])
    outputs, _ = call(fn, model, weights[0], ctx, split_batch(placement, batch))
    leaves = jax.tree.leaves(outputs)
    doubled = _rows_if_doubled(lambda batch: call(fn, model, weights[0], ctx, batch)[0], batch)
    for leaf, rows in zip(leaves, doubled or [None] * len(leaves), strict=True):
        if not np.ndim(leaf) or len(leaf) not in batch_sizes(batch) or rows == leaf.shape[:1]:
            raise ShapeError(
                f"each output needs a row for each example; got {describe(leaf)} for the batch "
                f"{jax.tree.map(describe, batch)}. Choose the outputs with method=."
            )
    return carry, outputs


def _rows_if_doubled(forward: Callable[[Tree], Tree], batch: Tree) -> list[Any] | None:
    """An output's first axis may be as long as the batch by chance."""
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]) if np.ndim(x) else x, batch)
    with contextlib.suppress(Exception):  # the model may take one size alone
        return [leaf.shape[:1] for leaf in jax.tree.leaves(jax.eval_shape(forward, twice))]
    return None


def _fetched(outputs: Tree) -> Tree:
    return jax.tree.map(lambda leaf: np.array(to_local(leaf)), outputs)


def _joined(*parts: Any) -> Any:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ShapeError(
            f"cannot join outputs whose examples have the shapes {sorted(shapes)}. Pad all batches "
            "to one length, or reduce over it with method=."
        )
    return np.concatenate(parts)
