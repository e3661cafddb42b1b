"""Generating with SmolLM2 and fine-tuning MiniLM, in turns with transformers on PyTorch."""

import os
import statistics
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
import optax
import torch
import transformers

import fnn
from benchmarks.workloads import TUNED_ALLOCATOR

SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
PROMPT, NEW, ROUNDS = 30, 64, 7
RNG = np.random.default_rng(0)


def race(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> float:
    """Prints the times after one call of each, and returns fnn's."""

    def seconds(fn: Callable[[], object]) -> float:
        start = time.perf_counter()
        fn()
        return time.perf_counter() - start

    first = seconds(ours), seconds(theirs)
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(b / a for a, b in pairs)
    print(
        f"{title}: fnn {own:.3f} s, transformers {other:.3f} s, "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
        f"first calls {first[0]:.1f} s and {first[1]:.1f} s"
    )
    return own


def bandwidth() -> float:
    """Bytes a second, in PyTorch's sum of 1 GiB on all threads."""
    array, times = torch.ones(2**28), []
    for _ in range(9):
        start = time.perf_counter()
        array.sum()
        times.append(time.perf_counter() - start)
    return array.nbytes / statistics.median(times)


def generation(batch: int) -> None:
    model, params, _ = fnn.models.pretrained(SMOL)
    twin = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompts = RNG.integers(100, 40_000, (batch, PROMPT))

    def ours() -> list[list[int]]:
        return fnn.models.generate(model, params, prompts, NEW).tolist()

    @torch.inference_mode()
    def theirs() -> list[list[int]]:
        given = torch.tensor(prompts)
        options = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None}
        return twin.generate(given, attention_mask=given * 0 + 1, **options)[:, PROMPT:].tolist()

    seconds = race(f"SmolLM2, batch {batch}, {PROMPT} + {NEW} tokens", ours, theirs)
    if ours() != theirs():
        sys.exit("the tokens differ")
    read = NEW * sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / seconds
    most = bandwidth()
    print(f"  {batch * NEW / seconds:.1f} tokens/s, at {read / most:.0%} of {most / 1e9:.1f} GB/s")


def fine_tuning(batch: int, length: int) -> None:
    model, params, _ = fnn.models.pretrained(MINILM, classes=2)
    twin = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM).train()
    tokens, labels = RNG.integers(1000, 30_000, (batch, length)), RNG.integers(0, 2, batch)
    mask = np.arange(length) < RNG.integers(length // 2, length + 1, (batch, 1))

    def objective(model: fnn.Module, batch: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        return {"loss": fnn.losses.cross_entropy(model(batch[0], mask=batch[1]), batch[2])}

    optimizer, fused = optax.adamw(2e-5), torch.optim.AdamW(twin.parameters(), 2e-5, fused=True)
    step = jax.jit(fnn.make_step(model, objective, optimizer), donate_argnums=0)
    state = fnn.TrainState.create(model, optimizer, jax.random.key(0), params=params)

    def ours() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, (tokens, mask, labels))[0])

    def theirs() -> None:
        fused.zero_grad()
        twin(
            torch.tensor(tokens), torch.tensor(mask * 1), labels=torch.tensor(labels)
        ).loss.backward()
        fused.step()

    race(f"MiniLM, a step with dropout on {batch} x {length} tokens", ours, theirs)


if not TUNED_ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | TUNED_ALLOCATOR)
torch.set_flush_denormal(True)
transformers.logging.set_verbosity_error()
generation(1)
generation(8)
fine_tuning(16, 128)
fine_tuning(32, 32)
