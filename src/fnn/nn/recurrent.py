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
        """Declares the cell's parameters.

        Args:
            in_features: The size of the input's last axis.
            features: The size of the output and of each array of the state: PyTorch's
                `hidden_size`.
            bias: Whether `input` and `hidden` each have a bias.
            weight_init, bias_init: The initializers of the weights and of the biases. By default
                both are uniform between `±1 / sqrt(features)`, as in PyTorch.
            dtype: The type in which the parameters are stored.

        Raises:
            ArgumentError: `in_features` or `features` is not a positive integer.
        """
        self.features = check_int("features", features)
        default = Uniform(-(features**-0.5), features**-0.5)
        options: Any = {"weight_init": weight_init or default, "bias_init": bias_init or default}
        self.input = Linear(in_features, self._gates * features, bias=bias, dtype=dtype, **options)
        self.hidden = Linear(features, self._gates * features, bias=bias, dtype=dtype, **options)

    def __call__(self, x: ArrayLike, state: Tree = None) -> tuple[jax.Array, Tree]:
        """Takes one step. Unlike PyTorch's cells, it returns the output as well as the state.

        Args:
            x: The input at this step, `(..., in_features)`.
            state: The state after the previous step: the tuple `(h, c)` for an `LSTMCell`, or `h`
                for a `GRUCell`. Each array is `(..., features)`. None starts from zeros.

        Returns:
            The pair `(output, state)`. The output is the new `h`, `(..., features)`.

        Raises:
            ShapeError: The last axis of `x` is not `in_features`, or `state` has the wrong
                structure or shapes.
        """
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
    """One step of a long short-term memory, with PyTorch's gates and gate order.

    The state is the tuple `(h, c)`, and a step computes::

        i, f, g, o = split(input(x) + hidden(h), 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    `input` and `hidden` are `Linear` layers. The parameters are `input/weight`,
    `(in_features, 4 * features)`; `hidden/weight`, `(features, 4 * features)`; and `input/bias` and
    `hidden/bias`, each `(4 * features,)`. The weights are the transposes of PyTorch's `weight_ih`
    and `weight_hh`. To run over a whole sequence, use `LSTM`.

    >>> cell = fnn.nn.LSTMCell(3, 8)
    >>> y, (h, c) = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    >>> y.shape, c.shape
    ((2, 8), (2, 8))
    """

    _gates, _parts = 4, 2

    @staticmethod
    def _update(given: jax.Array, held: jax.Array, state: Arrays) -> Arrays:
        return recurrence.lstm_step(given, held, state).state


class GRUCell(Cell):
    """One step of a gated recurrent unit, with PyTorch's gates and gate order.

    The state is the output `h`, and a step computes::

        xr, xz, xn = split(input(x), 3)
        hr, hz, hn = split(hidden(h), 3)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        h = z * h + (1 - z) * tanh(xn + r * hn)

    `input` and `hidden` are `Linear` layers. The parameters are `input/weight`,
    `(in_features, 3 * features)`; `hidden/weight`, `(features, 3 * features)`; and `input/bias` and
    `hidden/bias`, each `(3 * features,)`. The weights are the transposes of PyTorch's `weight_ih`
    and `weight_hh`. To run over a whole sequence, use `GRU`.

    >>> cell = fnn.nn.GRUCell(3, 8)
    >>> y, h = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    >>> y.shape, h.shape
    ((2, 8), (2, 8))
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
    """Runs any recurrent cell over the time axis of a batch of sequences.

    Unlike PyTorch's `RNN`, it has no formula of its own. The cell's parameters and buffers are
    under the path `forward`, and those of the second direction under `backward`.

    Args:
        cell: A module that is called as `cell(x, state)` and returns `(output, state)`, where `x`
            and `output` are `(batch, features)`. The state is an array, or a tuple or dict of
            arrays, each with the batch as its first axis. When `state` is None, the cell must make
            its own first state. It may draw random keys and write buffers.
        bidirectional: Also run a copy of `cell`, with parameters of its own, from the end of each
            sequence to its start.

    Raises:
        ArgumentError: `cell` is not a module, or is a whole recurrent layer such as an `LSTM`.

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
        """Runs the cell over every step of each sequence.

        Args:
            x: `(batch, time, in_features)`. The batch comes first, as with PyTorch's
                `batch_first=True`.
            state: The cell's state before the first step: `(h, c)` for an `LSTM` and `h` for a
                `GRU`, each `(batch, features)`. A bidirectional layer takes a tuple of two such
                states, `(forward, backward)`. None leaves the first state to the cell, which for an
                `LSTM` or a `GRU` means zeros.
            lengths: The number of real steps in each sequence, as integers of shape `(batch,)`.
                This replaces PyTorch's packed sequences. Past its length, a sequence's outputs are
                zero and its state stays as it was. By default every step is real.

        Returns:
            The pair `(outputs, state)`. The outputs are `(batch, time, features)`. A bidirectional
                layer concatenates those of both directions, which gives `2 * features`. The state
                is the last one, in the form that the argument `state` takes.

        Raises:
            ShapeError: `x`, `state` or `lengths` has the wrong shape, `x` has no steps, `lengths`
                are not integers, or the cell does not return `(output, state)`.
            ArgumentError: A length is negative or greater than `time`. Under `jax.jit`, that
                sequence's outputs are NaN instead.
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
        """Declares a cell for each direction.

        Args:
            in_features: The size of the input's last axis.
            features: The size of each direction's output and state: PyTorch's `hidden_size`.
            bidirectional: Also run a second cell, with parameters of its own, from the end of each
                sequence to its start.
            bias: Whether `input` and `hidden` each have a bias.
            weight_init, bias_init: The initializers of the weights and of the biases. By default
                both are uniform between `±1 / sqrt(features)`, as in PyTorch.
            dtype: The type in which the parameters are stored.

        Raises:
            ArgumentError: `in_features` or `features` is not a positive integer.
        """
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
    """One layer of long short-term memory, which runs an `LSTMCell` over time.

    Each step computes::

        i, f, g, o = split(input(x) + hidden(h), 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    The parameters are `forward/input/weight`, `(in_features, 4 * features)`;
    `forward/hidden/weight`, `(features, 4 * features)`; and beside each a `bias`,
    `(4 * features,)`. A bidirectional layer has the same again under `backward`.

    Unlike in PyTorch, the batch axis comes first, and the state `(h, c)` has no axis for layers and
    directions. For PyTorch's `num_layers` and `dropout`, use `StackedRNN`.

    >>> layer = fnn.nn.LSTM(3, 8)
    >>> params = layer.init(jax.random.key(0))
    >>> outputs, (h, c) = layer.apply(params, jnp.ones((2, 10, 3)), lengths=jnp.array([10, 4]))
    >>> outputs.shape, h.shape
    ((2, 10, 8), (2, 8))
    """

    _cell = LSTMCell


class GRU(Recurrent):
    """One layer of gated recurrent units, which runs a `GRUCell` over time.

    Each step computes::

        xr, xz, xn = split(input(x), 3)
        hr, hz, hn = split(hidden(h), 3)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        h = z * h + (1 - z) * tanh(xn + r * hn)

    The parameters are `forward/input/weight`, `(in_features, 3 * features)`;
    `forward/hidden/weight`, `(features, 3 * features)`; and beside each a `bias`,
    `(3 * features,)`. A bidirectional layer has the same again under `backward`.

    Unlike in PyTorch, the batch axis comes first, and the state `h` has no axis for layers and
    directions. For PyTorch's `num_layers` and `dropout`, use `StackedRNN`.

    >>> layer = fnn.nn.GRU(3, 8, bidirectional=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 3)))[0].shape
    (2, 10, 16)
    """

    _cell = GRUCell


class StackedRNN(Module):
    """Runs recurrent layers in order, each on the outputs of the one before.

    This is what PyTorch's `num_layers` does.

    Args:
        *layers: Layers such as `LSTM`, `GRU` and `RNN`, or any modules that are called as
            `layer(x, state, lengths=lengths)` and return `(outputs, state)`. Their parameters are
            under the paths `layers/0`, `layers/1` and so on.
        dropout: In training, the rate of dropout on the outputs of every layer but the last.

    Raises:
        ArgumentError: There are no layers, one of them is an `LSTMCell`, a `GRUCell` or not a
            module, or `dropout` is outside `[0, 1)`.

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
        """Runs each layer in turn over the whole sequences.

        Args:
            x: `(batch, time, in_features)`.
            state: A tuple with the first state of each layer. None, for the tuple or for one of its
                items, leaves that state to the layer.
            lengths: The number of real steps in each sequence, as integers of shape `(batch,)`.
                Past its length, a sequence's outputs are zero and its states stay as they were.

        Returns:
            The last layer's outputs, `(batch, time, features)`, and a tuple with the last state of
                each layer.

        Raises:
            ShapeError: `state` does not have one item for each layer, or a layer refuses the shape
                of its input, of its state or of `lengths`.
            ArgumentError: A length is negative or greater than `time`. Under `jax.jit`, that
                sequence's outputs are NaN instead.
        """
        state = (None,) * len(self.layers) if state is None else state
        if not isinstance(state, tuple | list) or len(state) != len(self.layers):
            raise ShapeError(f"expected a tuple with a state for each of {len(self.layers)} layers")
        y, after = floating(x), []
        for i, (layer, before) in enumerate(zip(self.layers, state, strict=True)):
            y, last = layer(self.dropout(y) if i else y, before, lengths=lengths)
            after.append(last)
        return y, tuple(after)
