"""Modules that normalize a weight, for `fnn.parametrize`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fnn.checks.arguments import check_int
from fnn.core.context import Params
from fnn.core.declarations import Buffer, param
from fnn.core.dtypes import widened
from fnn.core.effects import is_training
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.init import Constant

# The power iterations that stand in for a history, where the buffers are fresh.
_FIRST_ITERATIONS = 50


class WeightNorm(Module, keeps_precision=True):
    """Splits a weight into a direction and a trained length, for use with `fnn.parametrize`.

    The layer then uses `scale * weight / norm(weight)` in place of its weight, where the Euclidean
    norm is taken over every axis but `axis`. The only parameter is `scale`, `(shape[axis],)`. Under
    `fnn.parametrize` it starts as the norm, so that the layer starts with the weight it would have
    had anyway.

    Args:
        shape: The weight's shape. `fnn.parametrize` passes it, so give it the class itself, or a
            `functools.partial` of the class to set the other arguments.
        axis: The axis that has one scale for each index. The default, the last axis, gives one for
            each output. That is PyTorch's `dim=0` in a `Linear` or a convolution, and its `dim=1`
            in a transposed convolution without groups. None gives one scalar scale for the whole
            weight.

    Raises:
        ArgumentError: `axis` is not None, and the weight lacks that axis or has fewer than two
            axes.

    >>> layer = fnn.parametrize(fnn.nn.Conv1d(4, 8, 3), "weight", fnn.nn.WeightNorm)
    >>> layer.init(jax.random.key(0))["weight_parametrization"]["scale"].shape
    (8,)
    """

    def __init__(self, shape: Sequence[int], *, axis: int | None = -1) -> None:
        self.axis = None if axis is None else _check_axis(axis, shape)
        self.scale = param(() if self.axis is None else (shape[self.axis],), Constant(1.0))

    def __call__(self, weight: jax.Array) -> jax.Array:
        """Computes the weight that the layer uses.

        Args:
            weight: The stored array, of the shape given to the constructor.

        Returns:
            `scale * weight / norm(weight)`, of the same shape and in at least float32. It is zero
                where the norm is zero.
        """
        norm = self._norm(weight := widened(weight))
        return weight * (self.scale.reshape(norm.shape) / jnp.where(norm == 0, 1, norm))

    def invert(self, weight: jax.Array) -> tuple[jax.Array, Params]:
        """Finds a stored array and a scale from which this module computes `weight`.

        `init` and `fnn.init_parametrizations` call it, so that adding the parametrization changes
        no output.

        Args:
            weight: The weight that the layer should use, of the shape given to the constructor.

        Returns:
            The array to store, and a dict with the norm of `weight` under "scale". The array is
                `weight` itself, except that a slice of zeros gets a random direction, so that its
                scale of zero can be trained.
        """
        norm = self._norm(widened(weight))
        # Zeros have no direction, and get one so that their scale has a gradient.
        drawn = jax.random.normal(jax.random.key(0), weight.shape, weight.dtype)
        return jnp.where(norm == 0, drawn, weight), {"scale": norm.reshape(self.scale.shape)}

    def _norm(self, weight: jax.Array) -> jax.Array:
        others = tuple(axis for axis in range(weight.ndim) if axis != self.axis)
        return _root(jnp.square(weight).sum(others, keepdims=True))


class SpectralNorm(Module):
    """Divides a weight by its largest singular value, for use with `fnn.parametrize`.

    The weight is treated as a matrix with a row for each output. As in PyTorch, the singular value
    is estimated by power iteration. The buffers `u`, `(rows,)`, and `v`, `(columns,)`, hold the
    estimated singular vectors, and each call in training improves them. The module has no
    parameters.

    Fresh buffers are zero. A call that finds them so runs 50 iterations on the current weight, in
    evaluation too.

    Args:
        shape: The weight's shape. `fnn.parametrize` passes it, so give it the class itself, or a
            `functools.partial` of the class to set the other arguments.
        axis: The weight's axis of outputs, which gives the rows of the matrix.
        iterations: The number of power iterations in each call in training: PyTorch's
            `n_power_iterations`.

    Raises:
        ArgumentError: The weight lacks `axis` or has fewer than two axes, or `iterations` is not a
            positive integer.

    >>> critic = fnn.parametrize(fnn.nn.Linear(3, 2), "weight", fnn.nn.SpectralNorm)
    >>> critic.init_buffers()["weight_parametrization"]["u"].shape
    (2,)
    """

    def __init__(self, shape: Sequence[int], *, axis: int = -1, iterations: int = 1) -> None:
        self.axis = _check_axis(axis, shape)
        self.iterations = check_int("iterations", iterations)
        self.u = Buffer((shape[axis],), Constant())
        self.v = Buffer((math.prod(shape) // max(shape[axis], 1),), Constant())

    def __call__(self, weight: jax.Array) -> jax.Array:
        """Computes the weight that the layer uses. In training, it also updates `u` and `v`.

        Args:
            weight: The stored array, of the shape given to the constructor.

        Returns:
            `weight` divided by its estimated largest singular value, of the same shape and in at
                least float32. A weight of zeros stays zero.
        """
        weight = widened(weight)
        # PyTorch's kernels have the input channels before the window, and `v` has its order.
        first = (self.axis, -2) if self.axis == weight.ndim - 1 else (self.axis,)
        matrix = jnp.moveaxis(weight, first, range(len(first)))
        matrix = matrix.reshape(*self.u.shape, *self.v.shape)
        u, v = self._singular_vectors(jax.lax.stop_gradient(matrix))
        if is_training(self):
            self.u.set(u)
            self.v.set(v)
        largest = (u * _product(matrix, v)).sum()
        return weight / jnp.where(largest == 0, 1, largest)

    def _singular_vectors(self, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        def improve(_: int, vectors: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            u = _unit(_product(matrix, vectors[1]))
            return u, _unit(_product(matrix.T, u))

        u, v = (buffer.value.astype(matrix.dtype) for buffer in (self.u, self.v))
        fresh = ~v.any()
        v = jnp.where(fresh, np.random.RandomState(0).normal(size=v.shape).astype(v.dtype), v)
        count = jnp.where(fresh, _FIRST_ITERATIONS, self.iterations * is_training(self))
        u, v = jax.lax.fori_loop(0, count, improve, (u, v))
        return u, v


def _check_axis(axis: int, shape: Sequence[int]) -> int:
    if len(shape) < 2:
        raise ArgumentError(
            f"expected a weight with two or more axes; got {shape}. Leave biases and norms out of "
            "the selector, as with fnn.paths_of."
        )
    if check_int("axis", axis, -len(shape)) >= len(shape):
        raise ArgumentError(f"a weight of shape {shape} has no axis {axis}")
    return axis % len(shape)


def _product(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.matmul(matrix, vector, precision="highest")


def _root(square: jax.Array) -> jax.Array:
    """With a gradient of 0, not NaN, at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _unit(vector: jax.Array) -> jax.Array:
    length = jnp.linalg.norm(vector)
    return vector / jnp.where(length == 0, 1, length)
