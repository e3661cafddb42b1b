"""The data and the settings of each workload. Every contestant builds the same network for it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    shape: tuple[int, ...]  # of a batch of inputs, channels last
    classes: int = 0  # 0 for a regression, which uses SGD; the others use Adam
    tokens: bool = False
    batches: int = 4

    @property
    def learning_rate(self) -> float:
        return 1e-3

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets, each with a leading axis of batches."""
        rng, shape = np.random.default_rng(0), (self.batches, *self.shape)
        if self.tokens:
            x, y = rng.integers(0, self.classes, (2, *shape), np.int32)
            return x, y
        x = rng.normal(size=shape).astype(np.float32)
        if self.classes:
            return x, rng.integers(0, self.classes, shape[:2], np.int32)
        return x, x.sum(-1, keepdims=True)


WORKLOADS = {
    "cnn": Workload("Two-block CNN, batch 64", (64, 28, 28, 1), 10),
    "regression": Workload("Regression 13 to 1, batch 20", (20, 13), batches=2000),
}
