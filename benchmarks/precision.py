"""How closely training in bfloat16 follows float32. It fails beyond 3%."""

import sys
from pathlib import Path

import numpy as np
import optax

import fnn

STEPS, WINDOW, LIMIT = 200, 20, 0.03


def text() -> tuple[np.ndarray, np.ndarray]:
    """The manual's bytes in rows of 64, and the byte after each."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    tokens = np.frombuffer(b"".join(map(Path.read_bytes, pages)), np.uint8).astype(np.int32)
    rows = np.lib.stride_tricks.sliding_window_view(tokens, 65)[::8]
    return rows[:, :-1], rows[:, 1:]


def digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = fnn.data.mnist_sample()[0]
    return images / np.float32(255), labels


def losses(model: fnn.Module, optimizer: optax.GradientTransformation, rows: tuple) -> np.ndarray:
    objective = fnn.supervised(fnn.losses.cross_entropy)
    data = fnn.data.Batches(rows, 32, shuffle=True, drop_last=True)
    options = {"max_steps": STEPS, "validate_every": WINDOW, "progress": False}
    return np.array(fnn.fit(model, objective, optimizer, data, **options)[1]["loss"])


worst = 0.0
for name, model, optimizer, rows in [
    (
        "GPT",
        fnn.models.GPT2(256, context=64, width=128, depth=2, heads=4),
        optax.adam(3e-4),
        text(),
    ),
    ("ResNet-20", fnn.models.ResNet(20, 10, in_channels=1), optax.adam(3e-4), digits()),
]:
    full = losses(model, optimizer, rows)
    half = losses(fnn.with_precision(model, compute="bfloat16"), optimizer, rows)
    gap = np.abs(half / full - 1).max()
    print(f"{name}: the loss falls from {full[0]:.3f} to {full[-1]:.3f}.", end=" ")
    print(f"Over {WINDOW} steps, bfloat16's mean is at most {gap:.2%} from float32's.", flush=True)
    worst = max(worst, gap)
sys.exit(int(worst > LIMIT))
