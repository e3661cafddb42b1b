"""Recurrent layers, with PyTorch's gates, gate order and initial values."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.core.declarations import Initializer
from fnn.core.dtypes import floating
from fnn.core.errors import ShapeError, check_int
from fnn.core.labels import in_range, nan_unless
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree, describe
from fnn.init import Uniform
from fnn.nn.linear import Linear


class Cell(Module):
    """One step. `input` and `hidden` are Linears that give all the gates at once."""

    _gates: ClassVar[int]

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
        return self._step(gates, self._start(state, gates))

    @as_layer
    def scan(
        self, x: jax.Array, state: Tree, real: jax.Array | None, reverse: bool
    ) -> tuple[jax.Array, Tree]:
        """Run over `(time, batch, in_features)`. A step that is not `real` keeps the state."""

        def step(before: Tree, now: tuple[jax.Array, jax.Array | None]) -> tuple[Tree, jax.Array]:
            (y, after), counts = self._step(now[0], before), now[1]
            if counts is None:
                return after, y
            after = jax.tree.map(lambda new, old: jnp.where(counts, new, old), after, before)
            return after, jnp.where(counts, y, 0)

        gates = self.input(x)  # for all steps in one product, outside the scan
        state, outputs = jax.lax.scan(
            step, self._start(state, gates[0]), (gates, real), reverse=reverse
        )
        return outputs, state

    def _start(self, state: Tree, gates: jax.Array) -> Tree:
        zeros = self._state(jnp.zeros_like(gates[..., : self.features]))
        if state is None:
            return zeros
        if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, zeros):
            expected, got = jax.tree.map(describe, (zeros, state))
            raise ShapeError(f"expected a state of {expected}; got {got}")
        return jax.tree.map(lambda part: jnp.asarray(part, gates.dtype), state)

    def _state(self, zeros: jax.Array) -> Tree:
        raise NotImplementedError

    def _step(self, gates: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        raise NotImplementedError


class LSTMCell(Cell):
    """One step of an LSTM. Its state is `(h, c)`, each `(..., features)`.

    >>> cell = fnn.nn.LSTMCell(3, 8)
    >>> y, (h, c) = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    """

    _gates = 4

    def _state(self, zeros: jax.Array) -> Tree:
        return zeros, zeros

    def _step(self, gates: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        h, c = state
        write, keep, new, read = jnp.split(gates + self.hidden(h), 4, -1)
        c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(write) * jnp.tanh(new)
        h = jax.nn.sigmoid(read) * jnp.tanh(c)
        return h, (h, c)


class GRUCell(Cell):
    """One step of a GRU. Its state is its output, `(..., features)`.

    >>> cell = fnn.nn.GRUCell(3, 8)
    >>> y, h = cell.apply(cell.init(jax.random.key(0)), jnp.ones((2, 3)))
    """

    _gates = 3

    def _state(self, zeros: jax.Array) -> Tree:
        return zeros

    def _step(self, gates: jax.Array, state: Tree) -> tuple[jax.Array, Tree]:
        given, held = jnp.split(gates, 3, -1), jnp.split(self.hidden(state), 3, -1)
        reset, keep = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
        h = keep * state + (1 - keep) * jnp.tanh(given[2] + reset * held[2])
        return h, h


class Recurrent(Module):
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
        self.forward = self._cell(in_features, features, **options)
        self.backward = self._cell(in_features, features, **options) if bidirectional else None

    def __call__(
        self, x: ArrayLike, state: Tree = None, *, lengths: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """From `(batch, time, in_features)` to the outputs, `(batch, time, features)`, and a state.

        Past its length, a sequence's outputs are zero and its state stays as it was. With both
        directions, the outputs are concatenated and the state is a pair, `(forward, backward)`.
        """
        x, real = floating(x), None
        if x.ndim != 3 or x.shape[1] == 0:
            raise ShapeError(f"expected an input of shape (batch, time, features); got {x.shape}")
        x = x.swapaxes(0, 1)
        if lengths is not None:
            lengths = jnp.asarray(lengths)
            if lengths.shape != x.shape[1:2] or not jnp.issubdtype(lengths.dtype, jnp.integer):
                raise ShapeError(f"expected {x.shape[1]} integer lengths; got {describe(lengths)}")
            valid = in_range(lengths, len(x) + 1, "length")[:, None]
            real = (jnp.arange(len(x))[:, None, None] < lengths[:, None]) | ~valid
            x = nan_unless(valid, jnp.where(real, x, 0))
        if self.backward is None:
            outputs, state = self.forward.scan(x, state, real, False)
            return outputs.swapaxes(0, 1), state
        if state is not None and not (isinstance(state, tuple) and len(state) == 2):
            raise ShapeError("with both directions, the state is a pair: (forward, backward)")
        ahead, first = self.forward.scan(x, state and state[0], real, False)
        back, second = self.backward.scan(x, state and state[1], real, True)
        return jnp.concatenate([ahead, back], -1).swapaxes(0, 1), (first, second)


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
