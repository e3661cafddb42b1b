"""A trained run's outputs for raw examples."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.cli import process
from fnn.cli.folder import RunFolder
from fnn.core.context import Context
from fnn.core.errors import ArgumentError
from fnn.core.module import call
from fnn.data.batches import Batches


class Predictor:
    """Gives logits, or predictions in the units of the targets."""

    def __init__(self, folder: RunFolder, *, averaged: bool, best: bool) -> None:
        process.set_arithmetic(folder.config().train)
        self.model, self.params, self.buffers = folder.trained(averaged=averaged, best=best)
        self.preprocessing = preprocessing = folder.preprocessing()
        self._batch_size = (
            256 if preprocessing.brightness is None else folder.config().train.batch_size
        )

        def forward(model: Any, x: jax.Array, *folds: jax.Array) -> Any:
            x = preprocessing(x)
            return preprocessing.restore(model.held_out(x, *folds) if folds else model(x))

        def pure(params: Any, buffers: Any, *batch: jax.Array) -> Any:
            return call(forward, self.model, params, Context(train=False, buffers=buffers), *batch)[
                0
            ]

        self._forward = jax.jit(pure)

    def __call__(self, x: Any, *folds: NDArray[Any]) -> NDArray[np.float64]:
        """With `folds`, each example goes to the copy of an ensemble that left it out."""
        parts = []
        for inputs, *rest in Batches((x, *folds), self._batch_size):
            inputs = np.asarray(inputs, self.preprocessing.dtype)
            outputs = self._forward(self.params, self.buffers, inputs, *rest)
            if not isinstance(outputs, jax.Array):
                raise ArgumentError(
                    f"this needs a model that returns one array; got {type(outputs)}"
                )
            parts.append(np.asarray(outputs, np.float64))
        return np.concatenate(parts)


def probabilities(logits: NDArray[Any]) -> NDArray[Any]:
    shares: NDArray[Any] = np.exp(logits - logits.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    return shares
