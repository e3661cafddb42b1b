"""Recurrent layers, with PyTorch's gates, gate order and initial values."""

import copy
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int
from fnn.checks.values import in_range, nan_unless
from fnn.core.declarations import Initializer
from fnn.core.dtypes import floating, is_half, to_array
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree, describe
from fnn.init import Uniform
from fnn.nn.dropout import Dropout, check_rate
from fnn.nn.linear import Linear
from fnn.nn.lora import LoRALinear
from fnn.nn.stepping import step_by_step
from fnn.ops import recurrence
from fnn.ops.operation import Arrays


class Cell(Module):
    """One step. `input` and `hidden` are Linears that give all the gates at once."""

    _gates: ClassVar[int]
    _parts: ClassVar[int]  # of the state

    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_int("features", features)
        default = Uniform(-(features**-0.5), features**-0.5)
        options: Any = {"weight_init": weight_init or default, "bias_init": bias_init or default}
        self.input = Linear(in_features, self._gates * features, bias=bias, dtype=dtype, **options)
        self.hidden = Linear(features, self._gates * features, bias=bias, dtype=dtype, **options)

    def __call__(self, x: ArrayLike, state: Tree = None) -> tuple[jax.Array, Tree]:
        """From `(..., in_features)` and a state (zeros by default) to the output and next state."""
        gates = self.input(x)
        before = self._start(state, gates)
        after = self._update(gates, self.hidden(before[0]), before)
        return after[0], self._state(after)

    @as_layer
    def _scan(
        self, x: jax.Array, state: Tree, real: jax.Array, reverse: bool
    ) -> tuple[jax.Array, Tree]:
        """Run over `(time, batch, in_features)`. A step that is not `real` keeps the state."""
        gates, hidden = self.input(x), self.hidden  # the input's product is outside the scan
        start = self._start(state, gates[0])
        weight = hidden.weight.astype(gates.dtype)
        bias = jnp.zeros_like(weight[0]) if hidden.bias is None else hidden.bias.astype(gates.dtype)
        outputs, last = recurrence.recur(weight, bias, gates, real[..., 0], start, reverse)
        return outputs, self._state(last)

    def _start(self, state: Tree, gates: jax.Array) -> Arrays:
        zeros = [jnp.zeros_like(gates[..., : self.features])] * self._parts
        if state is None:
            return zeros
        if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, self._state(zeros)):
            expected, got = jax.tree.map(describe, (self._state(zeros), state))
            raise ShapeError(f"expected a state of {expected}; got {got}")
        return [jnp.asarray(part, gates.dtype) for part in jax.tree.leaves(state)]

    def _state(self, parts: Arrays) -> Tree:
        return tuple(parts) if self._parts > 1 else parts[0]

    @staticmethod
    def _update(given: jax.Array, held: jax.Array, state: Arrays) -> Arrays:
        raise NotImplementedError


class LSTMCell(Cell):
    """One step of an LSTM. Its state is `(h, c)`, each `(..., features)`.

    >>> cell = fnn.nn.LSTMCell(3, 8)
    >>> y, (h, c) = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    """

    _gates, _parts = 4, 2

    @staticmethod
    def _update(given: jax.Array, held: jax.Array, state: Arrays) -> Arrays:
        return recurrence.lstm_step(given, held, state).state


class GRUCell(Cell):
    """One step of a GRU. Its state is its output, `(..., features)`.

    >>> cell = fnn.nn.GRUCell(3, 8)
    >>> y, h = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    """

    _gates, _parts = 3, 1

    @staticmethod
    def _update(given: jax.Array, held: jax.Array, state: Arrays) -> Arrays:
        return recurrence.gru_step(given, held, state).state


def _run(
    cell: Module, x: jax.Array, state: Tree, real: jax.Array, reverse: bool
) -> tuple[jax.Array, Tree]:
    """The fast scan has the cell's formula built in, so it is for cells that are as they came."""
    if (
        isinstance(cell, Cell)
        and type(cell).__call__ is Cell.__call__
        and cell._update in (LSTMCell._update, GRUCell._update)
        and {type(cell.input), type(cell.hidden)} <= {Linear, LoRALinear}
        and not cell.hidden._fnn_settings.precision
        # An adapted weight in half precision rounds a small adapter away.
        and not (type(cell.hidden) is LoRALinear and is_half(cell.hidden.weight.dtype))
    ):
        return cell._scan(x, state, real, reverse)
    return step_by_step(cell, x, state, real, reverse)


class RNN(Module):
    """Runs any `cell` over time.

    Args:
        cell: A module `cell(x, state) -> (output, state)` on `(batch, features)`. Given None, it
            makes its own first state: a tree of arrays with a row for each example. It may draw
            keys and write buffers.
        bidirectional: Also run a copy of `cell`, with parameters of its own, from the end.

    >>> class Elman(fnn.Module):
    ...     def __init__(self):
    ...         self.input, self.hidden = fnn.nn.Linear(3, 8), fnn.nn.Linear(8, 8)
    ...     def __call__(self, x, h):
    ...         h = jnp.zeros((x.shape[0], 8)) if h is None else h
    ...         h = jnp.tanh(self.input(x) + self.hidden(h))
    ...         return h, h
    >>> layer = fnn.nn.RNN(Elman())
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 3)))[0].shape
    (2, 10, 8)
    """

    def __init__(self, cell: Module, *, bidirectional: bool = False) -> None:
        if not isinstance(cell, Module) or isinstance(cell, RNN):
            raise ArgumentError(f"expected a cell, such as fnn.nn.GRUCell(3, 8); got {cell!r:.80}")
        self.forward = cell
        self.backward = copy.deepcopy(cell) if bidirectional else None

    def __call__(
        self, x: ArrayLike, state: Tree = None, *, lengths: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """From `(batch, time, in_features)` to the outputs, `(batch, time, features)`, and a state.

        Past its length, a sequence's outputs are zero and its state stays as it was. With both
        directions, the outputs are concatenated and the state is a pair, `(forward, backward)`.
        """
        x = floating(x)
        if x.ndim != 3 or x.shape[1] == 0:
            raise ShapeError(f"expected an input of shape (batch, time, features); got {x.shape}")
        x = x.swapaxes(0, 1)
        real = jnp.ones((*x.shape[:2], 1), bool)
        if lengths is not None:
            lengths = to_array(lengths, "lengths")
            if lengths.shape != x.shape[1:2] or not jnp.issubdtype(lengths.dtype, jnp.integer):
                raise ShapeError(f"expected {x.shape[1]} integer lengths; got {describe(lengths)}")
            valid = in_range(lengths, x.shape[0] + 1, "length")[:, None]
            real = (jnp.arange(x.shape[0])[:, None, None] < lengths[:, None]) | ~valid
            x = nan_unless(valid, jnp.where(real, x, 0))
        if self.backward is None:
            outputs, state = _run(self.forward, x, state, real, False)
            return jnp.where(real, outputs, 0).swapaxes(0, 1), state
        if state is not None and not (isinstance(state, tuple) and len(state) == 2):
            raise ShapeError("with both directions, the state is a pair: (forward, backward)")
        ahead, first = _run(self.forward, x, state and state[0], real, False)
        back, second = _run(self.backward, x, state and state[1], real, True)
        outputs = jnp.where(real, jnp.concatenate([ahead, back], -1), 0)
        return outputs.swapaxes(0, 1), (first, second)


class Recurrent(RNN):
    _cell: ClassVar[type[Cell]]

    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        bidirectional: bool = False,
        bias: bool = True,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        options: Any = {
            "bias": bias,
            "weight_init": weight_init,
            "bias_init": bias_init,
            "dtype": dtype,
        }
        super().__init__(self._cell(in_features, features, **options))
        if bidirectional:  # a deep copy's initializers might not equal the given ones
            self.backward = self._cell(in_features, features, **options)


class LSTM(Recurrent):
    """One layer of `LSTMCell` over time. The batch axis comes first, unlike in PyTorch.

    >>> layer = fnn.nn.LSTM(3, 8)
    >>> params = layer.init(jax.random.key(0))
    >>> outputs, (h, c) = layer.apply(params, jnp.ones((2, 10, 3)), lengths=jnp.array([10, 4]))
    >>> outputs.shape, h.shape
    ((2, 10, 8), (2, 8))
    """

    _cell = LSTMCell


class GRU(Recurrent):
    """One layer of `GRUCell` over time. See `LSTM`.

    >>> layer = fnn.nn.GRU(3, 8, bidirectional=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 3)))[0].shape
    (2, 10, 16)
    """

    _cell = GRUCell


class StackedRNN(Module):
    """Recurrent layers, each on the outputs of the one before: PyTorch's `num_layers`.

    Args:
        layers: Each is called as an `RNN` is. Their paths are "layers/0" and so on.
        dropout: The rate of dropout on the outputs of all layers but the last.

    >>> stack = fnn.nn.StackedRNN(fnn.nn.LSTM(3, 8), fnn.nn.LSTM(8, 8), dropout=0.1)
    >>> outputs, states = stack.apply(stack.init(jax.random.key(0)), jnp.ones((2, 10, 3)))
    >>> outputs.shape, len(states)
    ((2, 10, 8), 2)
    """

    def __init__(self, /, *layers: Module, dropout: float = 0.0) -> None:
        if not layers or any(not isinstance(x, Module) or isinstance(x, Cell) for x in layers):
            raise ArgumentError(f"expected layers such as fnn.nn.LSTM(3, 8); got {layers!r:.80}")
        self.layers = layers
        self.dropout = Dropout(check_rate("dropout", dropout))

    def __call__(
        self, x: ArrayLike, state: Tree = None, *, lengths: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """As `RNN`, where the state is a tuple with that of each layer."""
        state = (None,) * len(self.layers) if state is None else state
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise ShapeError(f"expected a tuple with a state for each of {len(self.layers)} layers")
        y, after = floating(x), []
        for i, (layer, before) in enumerate(zip(self.layers, state, strict=True)):
            y, last = layer(self.dropout(y) if i else y, before, lengths=lengths)
            after.append(last)
        return y, tuple(after)
