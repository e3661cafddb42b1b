"""A mixture-of-experts language model on a text file, with a balancing loss that warms up."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn
from fnn import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=96)
parser.add_argument("--balance", type=float, default=0.1, help="the balancing loss's weight")
args = parser.parse_args()
EXPERTS, DEPTH, WARM_UP = 4, 2, max(args.steps // 10, 1)


class Experts(fnn.Module):
    """Each token takes its likeliest expert's output. For brevity, every expert sees all tokens."""

    def __init__(self, width):
        self.router = nn.Linear(width, EXPERTS)
        self.experts = [fnn.models.MLP([width, 2 * width, width]) for _ in range(EXPERTS)]

    def __call__(self, x):
        chances = jax.nn.softmax(self.router(x))
        chosen = jax.nn.one_hot(chances.argmax(-1), EXPERTS)
        load = chosen.mean((0, 1))
        fnn.emit(self, "load", load)
        fnn.emit(self, "imbalance", EXPERTS * load @ chances.mean((0, 1)))  # 1 if all are even
        outputs = jnp.stack([expert(x) for expert in self.experts], -1)
        return (outputs * (chosen * chances)[..., None, :]).sum(-1)


class Block(fnn.Module):
    def __init__(self, width):
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.attention = nn.MultiHeadAttention(width, 4, causal=True, rotary_base=10_000)
        self.mixture = Experts(width)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mixture(self.norm2(x))


def objective(model, batch):
    tokens, targets = batch
    logits = model(tokens)
    # Repeat stacks what its copies emit, so these have a row for each block.
    (imbalance,) = fnn.emitted(model, "imbalance").values()
    (load,) = fnn.emitted(model, "load").values()
    weight = args.balance * jnp.minimum(fnn.global_step(model) / WARM_UP, 1)
    return {
        "loss": fnn.losses.cross_entropy(logits, targets) + weight * imbalance.mean(),
        "perplexity": fnn.metrics.perplexity(logits, targets),
        "busiest": load.max(),
    }


def windows(tokens):
    runs = np.lib.stride_tricks.sliding_window_view(tokens, args.context + 1)[:: args.context // 4]
    return runs[:, :-1], runs[:, 1:]


text = args.text.read_text(encoding="utf-8-sig")
if len(text) <= 20 * args.context:
    parser.error(f"the text needs more than {20 * args.context} characters")
alphabet, tokens = np.unique(list(text), return_inverse=True)
split = len(tokens) * 9 // 10
data = fnn.data.Batches(windows(tokens[:split]), 16, shuffle=True, drop_last=True)
validation = fnn.data.Batches(windows(tokens[split:]), 16)

model = nn.Sequential(
    embedding=nn.Embedding(len(alphabet), args.width),
    blocks=nn.Repeat(Block(args.width), DEPTH),
    norm=nn.RMSNorm(args.width),
    head=nn.Linear(args.width, len(alphabet)),
)
rate = optax.warmup_cosine_decay_schedule(0, 3e-3, WARM_UP, args.steps + 1)
decayed = ["**/weight", *fnn.paths_of(model, nn.RMSNorm, negated=True)]
optimizer = optax.adamw(rate, weight_decay=0.1, mask=fnn.optim.mask(decayed))
_, history = fnn.fit(model, objective, optimizer, data, max_steps=args.steps, validation=validation)
print(f"perplexity {history[-1]['val_perplexity']:.3f}")
print(f"the busiest expert takes {history[-1]['val_busiest']:.3f} of its block's tokens")
