"""Fine-tune a text encoder on a UTF-8 CSV file with the columns `text` and `label`.

Needs the `pretrained` extra.
"""

import argparse
import csv
from pathlib import Path

import jax
import numpy as np
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", type=Path, default=Path("runs/encoder"))
args = parser.parse_args()

with args.table.open(encoding="utf-8-sig", newline="") as file:
    rows = [*csv.DictReader(file)]
if len(rows) < 20 or not {"text", "label"} <= rows[0].keys():
    parser.error("the table needs the columns text and label, and at least 20 rows")
classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)
prepare = fnn.models.preprocessor(args.model)
arrays = prepare([row["text"] for row in rows])
train, test = fnn.data.split((arrays, labels), 0.2)
data = fnn.data.Batches(train, 16, shuffle=True, drop_last=True)


def objective(model, batch):
    logits, labels = model(**batch[0]), batch[1]
    return {"loss": fnn.losses.cross_entropy(logits, labels), "f1": fnn.metrics.f1(logits, labels)}


model, params, _ = fnn.models.pretrained(args.model, classes=len(classes))
optimizer = optax.adamw(optax.linear_schedule(1e-4, 0, args.epochs * len(data)))
state = fnn.TrainState.create(model, optimizer, jax.random.key(0), params=params)
state, _ = fnn.fit(model, objective, optimizer, data, epochs=args.epochs, state=state)
print(f"F1 {fnn.evaluate(model, objective, state, fnn.data.Batches(test, 16))['f1']:.3f}")

fnn.models.save_pretrained(args.out, model, state.params)
prepare.save(args.out)
print(f"{args.out} holds a checkpoint whose classes are {classes.tolist()}")
