"""Train a character-level GPT on a UTF-8 text file, and sample from it."""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import fnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--depth", type=int, default=4)
args = parser.parse_args()

text = args.text.read_text(encoding="utf-8-sig")
if len(text) <= 20 * args.context:
    parser.error(f"the text needs more than {20 * args.context} characters")
alphabet, tokens = np.unique(list(text), return_inverse=True)


def windows(tokens):
    """Overlapping runs of tokens, and for each the run that is one token later."""
    runs = np.lib.stride_tricks.sliding_window_view(tokens, args.context + 1)[:: args.context // 4]
    return runs[:, :-1], runs[:, 1:]


split = len(tokens) * 9 // 10
data = fnn.data.Batches(windows(tokens[:split]), 16, shuffle=True, drop_last=True)
validation = fnn.data.Batches(windows(tokens[split:]), 16)

model = fnn.models.GPT2(
    len(alphabet), context=args.context, width=args.width, depth=args.depth, heads=4, dropout=0.1
)
schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, args.steps // 10, args.steps)
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(schedule, weight_decay=0.1, mask=fnn.optim.mask(["**/weight", "!**/norm*"])),
)
objective = fnn.supervised(fnn.losses.cross_entropy)
state, history = fnn.fit(
    model, objective, optimizer, data, max_steps=args.steps, validation=validation
)
print(f"validation loss {history[-1]['val_loss']:.3f}")

prompt, key = tokens[None, :8], jax.random.key(0)
sample = fnn.models.generate(
    model, state.params, prompt, args.context - 8, key=key, temperature=0.7, top_k=20
)
print(text[:8] + "".join(alphabet[np.asarray(sample[0])]))
