"""A sweep over random convolutions, forward and backward: `python -m benchmarks.convolution`.

With `--all` it times every lowering, which is where the rule in `fnn.ops.convolution.choose` comes
from (seeds 0 to 3). Without, it checks "auto" against XLA's own convolution, on another seed.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import fnn
from fnn.ops import conv_direct, conv_transformed, convolution
from fnn.ops.windows import Windows


def random_problem(rng):
    """Shapes as networks have them, of 10 million to 1 billion multiplications."""
    while True:
        batch, size = (
            rng.choice([4, 8, 16, 32, 64]),
            rng.choice([4, 7, 8, 12, 14, 16, 28, 32, 56, 64]),
        )
        channels = rng.choice([1, 3, 8, 16, 20, 32, 48, 64, 128, 256])
        out, window = (
            rng.choice([8, 16, 24, 32, 50, 64, 128, 256]),
            rng.choice([1, 2, 3, 3, 3, 5, 5, 7]),
        )
        stride, groups = rng.choice([1, 1, 1, 2]), rng.choice([1] * 8 + [2, channels])
        padding, out = window // 2 * rng.integers(2), channels if 1 < groups == channels else out
        if channels % groups or out % groups or size < window:
            continue
        x, w = (
            map(int, (batch, size, size, channels)),
            map(int, (window, window, channels // groups, out)),
        )
        x, w = tuple(x), tuple(w)
        windows = Windows.over(x, w[:2], int(stride), int(padding))
        work = batch * np.prod(windows.output) * np.prod(w) * (8 if groups > 2 else 1)
        if 1e7 <= work <= 1e9:
            return x, w, windows


def both_passes(conv, x, w, dy):
    y, backward = jax.vjp(conv, x, w)
    return *backward(dy), y


def in_scan(conv, *operands):
    """Two steps, each of which feeds the next."""

    def step(operands, _):
        return jax.tree.map(jnp.negative, both_passes(conv, *operands)), None

    return jax.lax.scan(step, operands, length=2)[0]


def fastest(functions, operands):
    """The least time of each function, taken in turns, since noise only ever adds."""
    times = {name: [] for name in functions}
    for function in functions.values():
        jax.block_until_ready(function(*operands))
    deadline = time.perf_counter() + 0.5 * len(functions)
    while len(times["plain"]) < 2 or time.perf_counter() < deadline:
        for name, function in functions.items():
            start = time.perf_counter()
            jax.block_until_ready(function(*operands))
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}


def error_against_float64(results, operands, windows):
    """Of the output and both gradients, against NumPy, a cell of the window at a time."""
    (dx, dw, y), (x, w, dy) = (jax.tree.map(np.float64, tree) for tree in (results, operands))
    groups, worst = x.shape[-1] // w.shape[2], 0.0
    padded, want = np.pad(x, [(0, 0), *windows.padding, (0, 0)]), [0, np.zeros_like(w), 0 * y]
    want[0], (rows, columns), stride = np.zeros_like(padded), windows.output, windows.stride[0]
    for i, j, g in np.ndindex(*windows.window, groups):
        inputs, outputs = (slice(g * n, (g + 1) * n) for n in (w.shape[2], w.shape[3] // groups))
        cells = np.s_[:, i : i + stride * rows : stride, j : j + stride * columns : stride, inputs]
        want[0][cells] += np.tensordot(dy[..., outputs], w[i, j, :, outputs].T, 1)
        want[1][i, j, :, outputs] = np.tensordot(padded[cells], dy[..., outputs], [(0, 1, 2)] * 2)
        want[2][..., outputs] += np.tensordot(padded[cells], w[i, j, :, outputs], 1)
    edge = windows.padding[0][0]
    want[0] = want[0][:, edge : edge + x.shape[1], edge : edge + x.shape[2]]
    for got, expected in zip((dx, dw, y), want, strict=True):
        worst = max(worst, abs(got - expected).max() / abs(expected).max())
    return worst


def candidates(x, w, windows):
    found = [conv_direct.canonical] if x[-1] // w[2] <= 2 else [conv_direct.depthwise]
    if np.prod([x[0], *windows.output, windows.cells, x[-1]]) < 3e7 and x[-1] // w[2] <= 2:
        found.append(conv_direct.unfolded)
    if x[-1] == w[2] and windows.cells > 1:
        found += [conv_transformed.banded] * (x[2] * x[3] <= 128)
        found += [conv_transformed.spectral] * (x[1] <= 32 and x[3] * w[3] <= 2**14)
        found += [conv_transformed.winograd] * (w[0] <= 3 and windows.stride[0] == 1)
    return {lowering.__name__: functools.partial(lowering, windows=windows) for lowering in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--all", action="store_true")
    options, summary = parser.parse_args(), []
    rng = np.random.default_rng(options.seed)
    for _ in range(options.count):
        x, w, windows = random_problem(rng)
        operands = [
            jnp.asarray(rng.normal(size=s), "f4") for s in (x, w, (x[0], *windows.output, w[3]))
        ]
        settings = {"stride": windows.stride, "padding": windows.padding, "groups": x[3] // w[2]}
        convs = {"plain": functools.partial(conv_direct.plain, windows=windows)}
        convs |= (
            candidates(x, w, windows)
            if options.all
            else {"auto": functools.partial(fnn.ops.conv, **settings)}
        )
        functions = {
            name: jax.jit(functools.partial(both_passes, conv)) for name, conv in convs.items()
        }
        if not options.all:
            functions["two in scan"] = jax.jit(functools.partial(in_scan, convs["auto"]))
        times = fastest(functions, operands)
        chosen = convolution.choose(x, w, jnp.float32, windows, "auto").__name__
        ratios = " ".join(
            f"{name} {t / times['plain']:.2f}" for name, t in times.items() if name != "plain"
        )
        print(x, w, f"stride {windows.stride[0]} pad {windows.padding[0][0]}:", end=" ")
        print(f"plain {1e3 * times['plain']:.1f} ms; {ratios}; chose {chosen}", flush=True)
        if not options.all:
            error = error_against_float64(functions["auto"](*operands), operands, windows)
            print(f"    error {error:.1e}")
            summary.append(
                (times["auto"] / times["plain"], times["two in scan"] / 2 / times["auto"], error)
            )
    if summary:
        ratio, scan, error = np.array(summary).T
        print(f"auto over plain: median {np.median(ratio):.2f}, worst {ratio.max():.2f}", end=", ")
        print(
            f"{(ratio > 1.15).sum()} above 1.15. In a scan: at worst {scan.max():.2f} times",
            end=" ",
        )
        print(f"as slow. Error against float64: at worst {error.max():.1e}.")


if __name__ == "__main__":
    main()
