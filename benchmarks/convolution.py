"""A sweep over random convolutions, forward and backward: `python -m benchmarks.convolution`.

It times fnn beside XLA's own convolution, and measures the error against float64. `--forms` times
the kernels' direct and Winograd forms too, which sets the rule in `kernels/convolution/choice.cc`.
Seeds 0 to 3 are for tuning.
"""

import argparse
import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import fnn
from fnn.ops.convolution.contractions import Convolution
from fnn.ops.windows import Windows
from tests.ops.definitions import by_definition, swapped

SIZES = {
    1: [16, 50, 128, 500, 4000],
    2: [4, 7, 8, 12, 14, 16, 28, 32, 56, 64],
    3: [4, 8, 12, 16, 24],
}


@dataclasses.dataclass
class Problem:
    x: tuple[int, ...]
    w: tuple[int, ...]
    transposed: bool
    options: dict[str, int]

    def convolve(self, x, w):
        return (fnn.ops.conv_transpose if self.transposed else fnn.ops.conv)(x, w, **self.options)

    def plain(self, x, w):
        with fnn.ops.plain():
            return self.convolve(x, w)

    def forced(self, algorithm, x, w):
        windows = Windows.over(x.shape, w.shape[:-2], 1, self.options["padding"])
        return Convolution(windows, 1, algorithm).of(x, w)


def random_problem(rng, for_winograd):
    """Shapes as networks have them, of 10 million to 1 billion multiplications."""

    def among(*choices):
        return int(rng.choice(choices))

    while True:
        rank, batch = among(1, 2, 2, 2, 3), among(1, 4, 8, 16, 32, 64)
        size, window = among(*SIZES[rank]), among(1, 2, 3, 3, 3, 4, 5, 5, 7)
        channels = among(1, 3, 8, 16, 20, 32, 48, 64, 128, 256)
        out, groups = among(1, 3, 8, 16, 24, 32, 50, 64, 128, 256), among(*[1] * 8, 2, channels)
        out, transposed = channels if 1 < groups == channels else out, rng.random() < 0.25
        stride, dilation = among(1, 1, 1, 2), among(*[1] * 7, 2)
        span = (window - 1) * dilation + 1
        fits = (rank, groups, stride, dilation, transposed) == (2, 1, 1, 1, False)
        if for_winograd and not (fits and window in (3, 5)):
            continue
        if channels % groups or out % groups or size < span:
            continue
        x, w = (batch, *[size] * rank, channels), (*[window] * rank, channels // groups, out)
        work = batch * (size if transposed else size / stride) ** rank * np.prod(w)
        if 1e7 <= work * (8 if groups > 2 else 1) <= 1e9:
            options = {"stride": stride, "dilation": dilation, "groups": groups}
            return Problem(x, w, transposed, options | {"padding": (span - 1) // 2 * among(0, 1)})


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
    deadline = time.perf_counter() + 0.1 * len(functions)
    while len(times["auto"]) < 2 or time.perf_counter() < deadline:
        for name, function in functions.items():
            start = time.perf_counter()
            jax.block_until_ready(function(*operands))
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}


def error_against_float64(problem, results, x, w, dy):
    """The worst of the output's and both gradients', each relative to its largest value."""
    rank, groups = len(problem.x) - 2, problem.options["groups"]
    options = {name: [problem.options[name]] * rank for name in ("stride", "dilation")}
    options |= {"padding": [(problem.options["padding"],) * 2] * rank, "groups": groups}
    if problem.transposed:
        y, dx, dw = by_definition(dy, swapped(w, groups), x, **options)
        expected = y, swapped(dw, groups), dx
    else:
        y, dx, dw = by_definition(x, w, dy, **options)
        expected = dx, dw, y
    return max(
        abs(np.asarray(a) - b).max() / abs(b).max() for a, b in zip(results, expected, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--forms", action="store_true")
    options, summary = parser.parse_args(), []
    rng = np.random.default_rng(options.seed)
    for _ in range(options.count):
        problem = random_problem(rng, options.forms)
        inputs = [rng.standard_normal(shape, "f4") for shape in (problem.x, problem.w)]
        inputs.append(rng.standard_normal(jax.eval_shape(problem.convolve, *inputs).shape, "f4"))
        convs, operands = {"auto": problem.convolve}, jax.device_put(inputs)
        if options.forms:
            convs |= {
                name: functools.partial(problem.forced, name) for name in ("direct", "winograd")
            }
        else:
            convs["plain"] = problem.plain
        functions = {name: jax.jit(functools.partial(both_passes, f)) for name, f in convs.items()}
        if not options.forms:
            functions["two in scan"] = jax.jit(functools.partial(in_scan, problem.convolve))
        times = fastest(functions, operands)
        print(problem, *(f"{name} {1e3 * t:.2f} ms;" for name, t in times.items()), flush=True)
        if not options.forms:
            error = error_against_float64(problem, functions["auto"](*operands), *inputs)
            auto = times["auto"]
            summary.append((auto / times["plain"], times["two in scan"] / 2 / auto, error))
    if summary:
        ratio, scan, error = np.array(summary).T
        print(f"Over XLA's time: a median of {np.median(ratio):.2f}, at worst {ratio.max():.2f}.")
        print(f"In a scan, at worst {scan.max():.2f} times as long.")
        print(f"The error against float64 is at most {error.max():.1e}.")


if __name__ == "__main__":
    main()
