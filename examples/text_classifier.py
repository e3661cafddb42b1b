"""Classify texts of any length with a GRU, and stop when F1 no longer rises.

The input is a UTF-8 CSV file with the columns `text` and `label`.
"""

import argparse
import collections
import csv
import re
from pathlib import Path

import numpy as np
import optax

import fnn
from fnn import metrics, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", type=Path)
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--width", type=int, default=64)
args = parser.parse_args()


class Classifier(fnn.Module):
    def __init__(self, words, width, classes):
        self.embedding = nn.Embedding(words, width)
        self.gru = nn.GRU(width, width, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * width, classes))

    def __call__(self, texts):
        outputs, _ = self.gru(self.embedding(texts.values), lengths=texts.lengths)
        return self.head(outputs.max(1, where=texts.mask[..., None], initial=-1))


with args.table.open(encoding="utf-8-sig", newline="") as file:
    rows = [*csv.DictReader(file)]
if len(rows) < 10 or not {"text", "label"} <= rows[0].keys():
    parser.error("the table needs the columns text and label, and at least 10 rows")
rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
texts = [re.findall(r"\w+|[^\w\s]", row["text"].lower()) for row in rows]
classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)

split = len(rows) * 8 // 10
counts = collections.Counter(word for text in texts[:split] for word in text)
known = [word for word, count in counts.most_common(20_000) if count > 1]
numbers = {word: number for number, word in enumerate(known, 1)}  # 0 is any other word
tokens = [[numbers.get(word, 0) for word in text] for text in texts]
data = fnn.data.RaggedBatches((tokens[:split], labels[:split]), 32, buckets=3, shuffle=True)
validation = fnn.data.RaggedBatches((tokens[split:], labels[split:]), 32, buckets=2)

model = Classifier(len(known) + 1, args.width, len(classes))
objective = fnn.supervised(
    fnn.losses.cross_entropy, f1=metrics.f1, confusion=metrics.confusion_matrix
)
stopping = fnn.EarlyStopping("val_f1", mode="max", patience=3)
_, history = fnn.fit(
    model,
    objective,
    optax.adam(3e-3),
    data,
    epochs=args.epochs,
    validation=validation,
    callbacks=[stopping],
)
best = max(history, key=lambda row: row["val_f1"])
print(f"F1 {best['val_f1']:.3f} in epoch {best['epoch']} of {len(history)}")
for name, row in zip(classes, best["val_confusion"], strict=True):
    print(f"{name!s:>12}", *(f"{count:6.0f}" for count in row))
