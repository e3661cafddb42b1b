"""The data and the settings of each workload. Every contestant builds the same network for it."""

import dataclasses
import math

import numpy as np

# Left alone, glibc returns freed memory to the system and faults it in again at each step, which
# costs PyTorch 40% on the CNN. Every contestant gets an allocator that keeps it.
TUNED_ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_ARENA_MAX": "1",
}
# What a longer epoch's inputs may take. Every contestant draws and holds a copy.
_EPOCH_BYTES = 2**27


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
    # The epochs in a call of `fit`, if it does not shuffle. 0 leaves `fit` out.
    fit_epochs: int = 0
    dtype: str = "float32"  # of the computation; weights and losses are float32 always

    @property
    def flops(self) -> float:
        """Of a training step, whose backward pass counts as two forward ones."""
        return 6 * self.products * self.shape[0]

    def lengthened(self, batches: int) -> "Workload":
        """With at least so many batches in an epoch, or as many as there is room for."""
        room = _EPOCH_BYTES // (4 * math.prod(self.shape))
        return dataclasses.replace(self, batches=max(self.batches, min(batches, room)))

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


def resnet_stages(large: bool) -> list[list[tuple[int, int, int]]]:
    """The inputs, the width and the stride of each block of ResNet-18, or of ResNet-20."""
    widths, blocks = ((64, 128, 256, 512), 2) if large else ((16, 32, 64), 3)
    firsts = [(widths[0], widths[0], 1), *((width // 2, width, 2) for width in widths[1:])]
    return [[first, *[(first[1], first[1], 1)] * (blocks - 1)] for first in firsts]


WORKLOADS = {
    "cnn": Workload(
        "Two-block CNN", (64, 28, 28, 1), 576 * 500 + 64 * 25_000 + 8000, 10, batches=8
    ),
    "mlp": Workload("MLP", (128, 784), 784 * 512 + 512 * 256 + 2560, 10, batches=32),
    "resnet": Workload("ResNet-20", (64, 32, 32, 3), 40.8e6, 10),
    "resnet18": Workload("ResNet-18", (16, 224, 224, 3), 1.814e9, 1000),
    "separable": Workload("Depthwise-separable", (32, 32, 32, 3), 1024 * 64 * (27 + 4 * 73), 10),
    "gpt": Workload("GPT", (8, 256), 256 * 256**2 * (4 * (12 + 2) + 1), 256, tokens=True),
    "lstm": Workload("LSTM", (32, 100, 256), 100 * 8 * 256**2, 10),
    "regression": Workload("Regression", (20, 13), 13, batches=2000, shuffles=100),
}
