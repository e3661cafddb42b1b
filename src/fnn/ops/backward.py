"""Backward kernels that, unlike `jax.custom_vjp`, keep forward mode and higher derivatives.

An operation's tangent is one more operation. Transposing that runs the backward kernel, and
anything else that JAX may ask of it falls back on differentiating XLA's form.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from fnn.ops.operation import Arrays, Gaps, Kernel, Operation, Types, of_some, pick


@dataclasses.dataclass(frozen=True)
class WithBackward(Operation):
    # So many of the last outputs are only for `backward`, and have no derivative.
    saved: ClassVar[int] = 0

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        """A gradient for each input of floats. XLA drops those that are not used."""
        raise NotImplementedError

    def fused(self, mesh: AbstractMesh, *inputs: jax.Array) -> Arrays:
        """If it `has_gpu_form`, that form. It needs a derivative in reverse mode only."""
        raise NotImplementedError

    def on_gpu(self, mesh: AbstractMesh, *inputs: jax.Array) -> Arrays:
        # The gradient begins with just this forward pass, so that XLA can merge the two.
        floats = [i for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)]
        varied = of_some(functools.partial(self.fused, mesh), inputs, floats)
        return list(jax.vjp(varied, *pick(inputs, floats))[0])

    def jvp(self, inputs: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        outputs = self.run(*inputs)
        live = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        tangent = _Tangent(self, len(inputs), len(outputs), live)
        found = tangent.run(*inputs, *outputs, *pick(tangents, live))
        return outputs, [*found, *[None] * self.saved]


@dataclasses.dataclass(frozen=True)
class _Derivative(Operation):
    """Its operands are the inputs and the outputs of `operation`, and then directions."""

    operation: WithBackward
    inputs: int
    outputs: int
    live: tuple[int, ...]  # the inputs that vary

    def plain(self, *operands: jax.Array) -> Arrays:
        return self._of(self.operation.plain, operands)

    def on_cpu(self, *operands: jax.Array) -> Arrays:
        return self._of(self.operation.on_cpu, operands)

    def has_gpu_form(self) -> bool:
        return self.operation.has_gpu_form()

    def _of(self, form: Callable[..., Arrays], operands: Arrays) -> Arrays:
        inputs, _, directions = self._split(operands)
        varied, count = of_some(form, inputs, self.live), self.outputs - self.operation.saved
        return self._apply(lambda *some: varied(*some)[:count], pick(inputs, self.live), directions)

    def _apply(self, fn: Callable[..., Arrays], point: Arrays, directions: Arrays) -> Arrays:
        raise NotImplementedError

    def _split(self, operands: Any) -> tuple[Any, Any, Any]:
        end = self.inputs + self.outputs
        return operands[: self.inputs], operands[self.inputs : end], operands[end:]


@dataclasses.dataclass(frozen=True)
class _Tangent(_Derivative):
    def _apply(self, fn: Callable[..., Arrays], point: Arrays, directions: Arrays) -> Arrays:
        return list(jax.jvp(fn, point, tuple(directions))[1])

    def has_kernel(self, *operands: Any) -> bool:
        return False

    def results(self, *operands: Any) -> Types:
        return tuple(self._split(operands)[1][: self.outputs - self.operation.saved])

    def transpose(self, operands: Gaps, cotangents: Arrays) -> Gaps:
        inputs, outputs, tangents = self._split(operands)
        gradient = _Gradient(self.operation, self.inputs, self.outputs, self.live)
        pairs = zip(tangents, gradient.run(*inputs, *outputs, *cotangents), strict=True)
        return [None] * (self.inputs + self.outputs) + [g if t is None else None for t, g in pairs]


@dataclasses.dataclass(frozen=True)
class _Gradient(_Derivative):
    def _apply(self, fn: Callable[..., Arrays], point: Arrays, directions: Arrays) -> Arrays:
        return list(jax.vjp(fn, *point)[1](list(directions)))

    def on_gpu(self, mesh: AbstractMesh, *operands: jax.Array) -> Arrays:
        return self._of(functools.partial(self.operation.fused, mesh), operands)

    def native(self, kernel: Kernel, results: Types, *operands: jax.Array) -> Arrays:
        return pick(self.operation.backward(kernel, *self._split(operands)), self.live)

    def has_kernel(self, *operands: Any) -> bool:
        return self.operation.has_kernel(*operands[: self.inputs])

    def results(self, *operands: Any) -> Types:
        return pick(operands, self.live)

    def transpose(self, operands: Gaps, cotangents: Arrays) -> Gaps:
        inputs, outputs, given = self._split(operands)
        tangent = _Tangent(self.operation, self.inputs, self.outputs, self.live)
        pairs = zip(given, tangent.run(*inputs, *outputs, *cotangents), strict=True)
        return [None] * (self.inputs + self.outputs) + [t if g is None else None for g, t in pairs]
