"""Adapt SmolLM2 to a text file with LoRA, save the adapters, merge them, and generate.

Needs the `pretrained` extra.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--out", type=Path, default=Path("runs/lora.safetensors"))
args = parser.parse_args()

prepare, text = fnn.models.preprocessor(args.model), args.text.read_text(encoding="utf-8-sig")
tokens = np.array(prepare.encode(text, length=len(text.encode()) + 2)[0])  # room for all of it
runs = tokens[: len(tokens) - len(tokens) % (args.length + 1)].reshape(-1, args.length + 1)
data = fnn.data.Batches((runs[:, :-1], runs[:, 1:]), 2, shuffle=True, drop_last=True)

key = jax.random.key(0)
model, params, _ = fnn.models.pretrained(args.model, repeat=True)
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
continuation = fnn.models.generate(model, params, tokens[None, :8], 20, stop=prepare.stop)
print(prepare.decode([*tokens[:8], *continuation[0].tolist()]))
