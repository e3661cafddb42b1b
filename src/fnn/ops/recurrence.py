"""An LSTM or a GRU over a whole sequence, with PyTorch's order of gates."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.dtypes import widened
from fnn.ops.backward import WithBackward
from fnn.ops.convolution.contractions import WeightGradient
from fnn.ops.operation import Arrays, Gaps, Kernel, Types
from fnn.ops.windows import Windows


class Step(NamedTuple):
    """The next state, whose first part is the output, and what the backward kernel needs."""

    state: Arrays
    gates: Arrays
    memory: jax.Array


def lstm_step(given: jax.Array, held: jax.Array, state: Arrays) -> Step:
    """`given` is the input's share of the gates, and `held` the state's."""
    sums = jnp.split(given + held, 4, -1)
    write, keep, read = (jax.nn.sigmoid(sums[i]) for i in (0, 1, 3))
    new = jnp.tanh(sums[2])
    c = keep * state[1] + write * new
    return Step([read * jnp.tanh(c), c], [write, keep, new, read], c)


def gru_step(given: jax.Array, held: jax.Array, state: Arrays) -> Step:
    x, h = jnp.split(given, 3, -1), jnp.split(held, 3, -1)
    reset, keep = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    new = jnp.tanh(x[2] + reset * h[2])
    return Step([keep * state[0] + (1 - keep) * new], [reset, keep, new], h[2])


def recur(
    weight: jax.Array,
    bias: jax.Array,
    given: jax.Array,
    real: jax.Array,
    state: Arrays,
    reverse: bool,
) -> tuple[jax.Array, Arrays]:
    """The outputs and the last state. A state of two parts is an LSTM's, and of one a GRU's.

    `given` is `(time, batch, width)`. A step that is not `real`, `(time, batch)`, keeps the state.
    """
    outputs, last, *_ = _Recurrence(reverse).run(real, weight, jnp.stack(state), given, bias)
    return outputs, list(last)


@dataclasses.dataclass(frozen=True)
class _Recurrence(WithBackward):
    reverse: bool

    per_example, example_axis, saved = (0, 2, 3), 1, 2

    def plain(self, *inputs: jax.Array) -> Arrays:
        real, weight, start, given, bias = inputs
        # Half precision is for the products. It can hold neither a long memory nor its gradient.
        weight, bias, start = map(widened, (weight, bias, start))
        take = lstm_step if len(start) == 2 else gru_step

        def step(before: Any, now: Arrays) -> tuple[Any, Any]:
            factors = (x.astype(given.dtype) for x in (before[0], weight))
            held = jnp.matmul(*factors, preferred_element_type=bias.dtype) + bias
            state, gates, memory = take(widened(now[0]), held, before)
            after = [jnp.where(now[1], new, old) for new, old in zip(state, before, strict=True)]
            memory = jnp.where(now[1], memory, before[-1])
            return after, (after[0], jnp.concatenate(gates, -1), memory)

        last, trail = lax.scan(step, [*start], (given, real[..., None]), reverse=self.reverse)
        return [x.astype(given.dtype) for x in (trail[0], jnp.stack(last), *trail[1:])]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("recurrence", results, inputs, [self.reverse], overwritten={3: 2})

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        (real, weight, start, given, _), (hs, _, gates, memory) = inputs, outputs
        is_lstm = len(start) == 2  # whose two shares of the gates have one gradient
        results = given, jnp.float32(0) if is_lstm else given, start
        arrays = real, weight, start, hs, gates, memory, *cotangents
        d_given, d_held, d_start = kernel("recurrence_gradient", results, arrays, [self.reverse])
        d_held = d_given if is_lstm else d_held
        before = jnp.concatenate([hs[1:], start[:1]] if self.reverse else [start[:1], hs[:-1]])
        product = WeightGradient(Windows.over(before.shape, (1,), 1, 0), 1, "direct")
        (d_weight,) = product.native(kernel, [weight[None]], before, d_held)
        return None, d_weight[0], d_start, d_given, d_held.sum((0, 1))
