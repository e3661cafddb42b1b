"""The data and the settings of each workload. Every contestant builds the same network for it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    shape: tuple[int, ...]  # of a batch of inputs, channels last
    products: float  # the multiplications of one example's forward pass, by the direct count
    classes: int = 0  # 0 for a regression, which uses SGD; the others use Adam
    tokens: bool = False
    batches: int = 2
    learning_rate: float = 1e-3
    # `fit` and the scans shuffle the rows for each of so many epochs. 0 is one epoch, in order.
    shuffles: int = 0

    @property
    def flops(self) -> float:
        """Of a training step, whose backward pass counts as two forward ones."""
        return 6 * self.products * self.shape[0]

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


# The inputs, the width and the stride of each block of ResNet-20.
RESNET_BLOCKS = (
    [(16, 16, 1)] * 3 + [(16, 32, 2)] + [(32, 32, 1)] * 2 + [(32, 64, 2)] + [(64, 64, 1)] * 2
)

WORKLOADS = {
    "cnn": Workload(
        "Two-block CNN", (64, 28, 28, 1), 576 * 500 + 64 * 25_000 + 8000, 10, batches=8
    ),
    "mlp": Workload("MLP", (128, 784), 784 * 512 + 512 * 256 + 2560, 10, batches=32),
    "resnet": Workload("ResNet-20", (64, 32, 32, 3), 40.8e6, 10),
    "separable": Workload("Depthwise-separable", (32, 32, 32, 3), 1024 * 64 * (27 + 4 * 73), 10),
    "gpt": Workload("GPT", (8, 256), 256 * 256**2 * (4 * (12 + 2) + 1), 256, tokens=True),
    "lstm": Workload("LSTM", (32, 100, 256), 100 * 8 * 256**2, 10),
    "regression": Workload("Regression", (20, 13), 13, batches=2000, shuffles=100),
}
