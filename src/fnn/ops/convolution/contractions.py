"""A convolution and its two gradients. Each is bilinear, and its derivatives are the other two."""

import dataclasses
import functools
import operator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fnn.core.dtypes import widened
from fnn.ops.convolution import direct
from fnn.ops.operation import Arrays, Gaps, Kernel, Operation, Types
from fnn.ops.windows import Windows

# In the kernels' order. The last, which is for tests and benchmarks, takes that form where allowed.
ALGORITHMS = ("auto", "direct", "winograd")


@dataclasses.dataclass(frozen=True)
class Contraction(Operation):
    windows: Windows
    groups: int
    algorithm: str

    kernel_name: ClassVar[str]

    def plain(self, *inputs: jax.Array) -> Arrays:
        form = direct.Stock if jnp.issubdtype(inputs[0].dtype, jnp.inexact) else direct.Integers
        return [self._apply(form(self.windows, self.groups), *inputs)]

    def on_cpu(self, *inputs: jax.Array) -> Arrays:
        form = direct.choose(self.windows, self.groups, *self._sizes(*inputs))
        return [self._apply(form, *map(widened, inputs)).astype(inputs[0].dtype)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        if self._has_few_outputs(*inputs):
            windows = dataclasses.replace(
                self.windows, size=self.windows.output, padding=self.windows.reversed
            )
            return [self._mirrored(kernel, results[0], windows, *inputs)]
        return self._call(kernel, results, *inputs)

    def _has_few_outputs(self, *inputs: jax.Array) -> bool:
        """Vectors run along the outputs, so the convolution that goes the other way is faster."""
        (_, ins, outs), windows = self._sizes(*inputs), self.windows
        dense = self.groups == 1 and max(windows.stride) == 1 and self.algorithm != "winograd"
        return dense and outs <= 4 <= ins // outs and min(map(min, windows.reversed)) >= 0

    def _mirrored(
        self, kernel: Kernel, result: Any, windows: Windows, a: jax.Array, b: jax.Array
    ) -> jax.Array:
        """The same result from the convolution over `windows`, which takes `dy` to `dx`."""
        other = Convolution if isinstance(self, InputGradient) else InputGradient
        return other(windows, 1, "direct")._call(kernel, [result], a, _mirror(b))[0]

    def _call(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        settings = *self.windows.settings, self.groups, ALGORITHMS.index(self.algorithm)
        return kernel(self.kernel_name, results, inputs, settings)

    def has_kernel(self, *inputs: Any) -> bool:
        return self.windows.rank <= 3

    def jvp(self, inputs: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        (a, b), (da, db) = inputs, tangents
        terms = [self.of(p, q) for p, q in ((da, b), (a, db)) if p is not None and q is not None]
        return self.run(a, b), [functools.reduce(operator.add, terms)]

    def of(self, a: Any, b: Any) -> jax.Array:
        return self.run(a, b)[0]

    def _other(self, kind: type["Contraction"], a: Any, b: Any) -> jax.Array:
        return kind(self.windows, self.groups, self.algorithm).of(a, b)

    def _apply(self, form: direct.Form, a: jax.Array, b: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _sizes(self, a: jax.Array, b: jax.Array) -> tuple[Any, int, int]:
        """The batch, and the inputs and the outputs of each group."""
        return a.shape[0], b.shape[-2], b.shape[-1] // self.groups


@dataclasses.dataclass(frozen=True)
class Convolution(Contraction):
    """From `x` and `w` to `y`."""

    kernel_name, per_example = "convolution", (0,)

    def _apply(self, form: direct.Form, a: jax.Array, b: jax.Array) -> jax.Array:
        return form.forward(a, b)

    def transpose(self, inputs: Gaps, cotangents: Arrays) -> Gaps:
        (x, w), (dy,) = inputs, cotangents
        if x is None:
            return self._other(InputGradient, dy, w), None
        return None, self._other(WeightGradient, x, dy)


@dataclasses.dataclass(frozen=True)
class InputGradient(Contraction):
    """From `dy` and `w` to `dx`, which is also the transposed convolution."""

    kernel_name, per_example = "input_gradient", (0,)

    def _apply(self, form: direct.Form, a: jax.Array, b: jax.Array) -> jax.Array:
        return form.to_input(a, b)

    def transpose(self, inputs: Gaps, cotangents: Arrays) -> Gaps:
        (dy, w), (x,) = inputs, cotangents
        if dy is None:
            return self._other(Convolution, x, w), None
        return None, self._other(WeightGradient, x, dy)


@dataclasses.dataclass(frozen=True)
class WeightGradient(Contraction):
    """From `x` and `dy` to `dw`."""

    kernel_name = "weight_gradient"

    def _apply(self, form: direct.Form, a: jax.Array, b: jax.Array) -> jax.Array:
        return form.to_weight(a, b)

    def _sizes(self, a: jax.Array, b: jax.Array) -> tuple[Any, int, int]:
        return a.shape[0], a.shape[-1] // self.groups, b.shape[-1] // self.groups

    def _mirrored(
        self, kernel: Kernel, result: Any, windows: Windows, a: jax.Array, b: jax.Array
    ) -> jax.Array:
        shape = jax.ShapeDtypeStruct((*windows.window, b.shape[-1], a.shape[-1]), result.dtype)
        return _mirror(WeightGradient(windows, 1, "direct")._call(kernel, [shape], b, a)[0])

    def transpose(self, inputs: Gaps, cotangents: Arrays) -> Gaps:
        (x, dy), (w,) = inputs, cotangents
        if x is None:
            return self._other(InputGradient, dy, w), None
        return None, self._other(Convolution, x, w)


def _mirror(w: jax.Array) -> jax.Array:
    return jnp.flip(w, range(w.ndim - 2)).swapaxes(-1, -2)
