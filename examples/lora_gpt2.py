"""Adapt distilgpt2 to a text file with LoRA, save the adapters, merge them, and generate.

Needs the `tokenizers` package, 1.0 or later.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--out", type=Path, default=Path("runs/lora.safetensors"))
args = parser.parse_args()

tokenizer = Tokenizer.from_pretrained("distilbert/distilgpt2").compile()
tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids)
runs = tokens[: len(tokens) - len(tokens) % (args.length + 1)].reshape(-1, args.length + 1)
data = fnn.data.Batches((runs[:, :-1], runs[:, 1:]), 2, shuffle=True, drop_last=True)

key = jax.random.key(0)
model, params, _ = fnn.models.pretrained("distilbert/distilgpt2")
model, params = fnn.add_lora(model, params, ["**/query", "**/value"], key, rank=8, alpha=16)
optimizer = fnn.optim.freeze(optax.adam(3e-3), "!**/lora_*")
objective = fnn.supervised(fnn.losses.cross_entropy)

state = fnn.TrainState.create(model, optimizer, key, params=params)
probe = [next(data.epoch(0))]
before = fnn.evaluate(model, objective, state, probe)["loss"]
state, _ = fnn.fit(model, objective, optimizer, data, max_steps=args.steps, state=state)
after = fnn.evaluate(model, objective, state, probe)["loss"]
print(f"loss on a training batch: {before:.3f} before, {after:.3f} after")
fnn.save(args.out, state.params, only="**/lora_*")

model, params = fnn.merge_lora(model, state.params)
continuation = fnn.models.generate(model, params, tokens[None, :8], 20)
print(tokenizer.decode([*tokens[:8].tolist(), *continuation[0].tolist()]))
