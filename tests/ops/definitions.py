"""A convolution by its definition, in float64."""

import numpy as np


def output_shape(x, w, stride, padding, dilation, groups):
    spans = (np.array(w.shape[:-2]) - 1) * dilation + 1
    return len(x), *(x.shape[1:-1] + np.sum(padding, 1) - spans) // stride + 1, w.shape[-1]


def by_definition(x, w, dy, stride, padding, dilation, groups):
    """The output, and the gradients of `x` and `w` if that of the output is `dy`."""
    padded, w, dy = np.pad(np.float64(x), [(0, 0), *padding, (0, 0)]), np.float64(w), np.float64(dy)
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    inputs, outputs, rows = w.shape[-2], w.shape[-1] // groups, range(x.ndim - 1)
    for *cell, group in np.ndindex(*w.shape[:-2], groups):
        start, out = np.multiply(cell, dilation), slice(group * outputs, (group + 1) * outputs)
        spatial = map(slice, start, start + np.multiply(dy.shape[1:-1], stride), stride)
        read = np.s_[:, *spatial, group * inputs : (group + 1) * inputs]
        y[..., out] += np.tensordot(padded[read], w[*cell, :, out], 1)
        dx[read] += np.tensordot(dy[..., out], w[*cell, :, out].T, 1)
        dw[*cell, :, out] = np.tensordot(padded[read], dy[..., out], (rows, rows))
    inside = (slice(lo, lo + n) for (lo, _), n in zip(padding, x.shape[1:-1], strict=True))
    return y, dx[:, *inside], dw


def swapped(w, groups):
    """The weight of the convolution that goes the other way."""
    return np.concatenate([group.swapaxes(-1, -2) for group in np.split(w, groups, -1)], -1)
