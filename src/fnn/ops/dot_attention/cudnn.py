"""cuDNN's fused attention, on arrays of `(batch, length, heads, size)`.

It is told the number of real keys in each example, where JAX would turn a mask into a bias as large
as the scores. It has no forward mode, so it is only ever the lowered form of an operation.
"""

import concurrent.futures
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from fnn.ops.dot_attention import formula
from fnn.ops.dot_attention.formula import Scores
from fnn.ops.masks import Band

MAX_BATCH = 2**16 - 1  # along an axis of CUDA's grid
# cuDNN's backward pass has given NaN for a last tile of keys that is not full, unless told lengths.
_TILE = 128
# Half precision errs by under a hundredth of the norm.
_TRIAL_TOLERANCE = 0.05


def gpus() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def capability() -> float:
    return min((float(gpu.compute_capability) for gpu in gpus()), default=0.0)


def unmet(q: jax.Array, band: Band) -> str | None:
    """The first of cuDNN's documented conditions that does not hold."""
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"an NVIDIA GPU, and bfloat16 or float16; got {q.dtype}"
    if (gpu := capability()) < 8:
        return "an NVIDIA GPU of the Ampere generation or later"
    size, most = q.shape[-1], 256 if 9 <= gpu < 10 else 128
    if size % 8 or size > most:
        return f"a head size that is a multiple of 8, and on this GPU at most {most}; got {size}"
    if band.window and not band.causal:
        return "causal=True for a window"
    return None


def is_worthwhile(q: jax.Array, k: jax.Array, allowed: Scores, band: Band) -> bool:
    """Whether to use cuDNN unasked. The first time, that kind of call is tried out."""
    if unmet(q, band) or not (allowed is None or _is_of_keys(allowed)):
        return False
    if min(q.shape[-3], k.shape[-3]) < 2 or not q.size:
        return False
    sharers = q.shape[-2] // k.shape[-2]
    band = Band(band.causal, band.window and _TILE // 2)
    return _passes_trial(q.dtype, q.shape[-1], sharers, allowed is not None, band)


def over(
    mesh: AbstractMesh, q: jax.Array, k: jax.Array, v: jax.Array, allowed: Scores, band: Band
) -> jax.Array:
    """`attend` on each device's share: of the batch along the first axis, and else of the heads.

    JAX's own rule for cuDNN refuses some shardings, and does not split the lengths with the batch.
    """
    if mesh.are_all_axes_manual:
        return attend(q, k, v, allowed, band)
    left = {"batch": q.shape[0], "heads": k.shape[2]}
    axes: dict[str, str | None] = {}
    for name, size in mesh.shape.items():
        choices = ("heads", "batch") if axes else ("batch", "heads")
        axes[name] = next((choice for choice in choices if left[choice] % size == 0), None)
        if choice := axes[name]:
            left[choice] //= size
    batch, heads = (tuple(name for name in axes if axes[name] == kind) or None for kind in left)
    rows, mask = jax.P(batch, None, heads), None
    if allowed is not None:
        mask = jax.P(batch if len(allowed) > 1 else None, heads if allowed.shape[1] > 1 else None)
    each = jax.shard_map(
        functools.partial(attend, band=band),
        mesh=mesh,
        in_specs=(rows, rows, rows, mask),
        out_specs=rows,
        check_vma=False,
    )
    y: jax.Array = each(q, k, v, allowed)
    return y


def attend(q: jax.Array, k: jax.Array, v: jax.Array, allowed: Scores, band: Band) -> jax.Array:
    if allowed is None:
        whole = jnp.full(len(k), k.shape[1], jnp.int32)
        if q.shape[1] % 2 or k.shape[1] % 2:
            return _with_lengths(q, k, v, band, whole, None)
        return _call(q, k, v, band, key_value_seq_lengths=whole if k.shape[1] % _TILE else None)
    if not _is_of_keys(allowed):
        return _with_bias(q, k, v, band.within(allowed, jnp.arange(q.shape[1]), k.shape[1]))
    real = jnp.broadcast_to(allowed[:, 0, 0], k.shape[:2])
    if not band.causal:
        order = jnp.argsort(~real, -1, stable=True)
        return _with_lengths(q, _taken(k, order), _taken(v, order), band, real.sum(-1), None)
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(-1)
    y: jax.Array = lax.cond(
        (runs <= 1).all(),
        lambda: _from_first_real(q, k, v, real, band),
        lambda: formula.attend(q, k, v, allowed, None, band),  # lengths cannot describe gaps
    )
    return y


def _is_of_keys(allowed: jax.Array) -> bool:
    return allowed.shape[-3:-1] == (1, 1)


def _from_first_real(
    q: jax.Array, k: jax.Array, v: jax.Array, real: jax.Array, band: Band
) -> jax.Array:
    """Causal attention, with each example rotated so that any padding on its left comes last."""
    length, first, keys = real.shape[1], real.argmax(-1), real.sum(-1)
    seeing = length - first
    if band.window:
        seeing = jnp.minimum(seeing, keys + band.window - 1)
    places = jnp.arange(length)
    q, k, v = (_taken(x, (places + first[:, None]) % length) for x in (q, k, v))
    return _taken(_with_lengths(q, k, v, band, keys, seeing), (places - first[:, None]) % length)


def _with_lengths(
    q: jax.Array, k: jax.Array, v: jax.Array, band: Band, keys: jax.Array, queries: jax.Array | None
) -> jax.Array:
    """Whatever cuDNN leaves beyond the lengths, in the result or a gradient, is selected away."""
    length = q.shape[1]
    queries = jnp.where(keys == 0, 0, length if queries is None else queries)
    q, k, v = (_padded(x, 2) for x in (q, k, v))  # JAX differentiates no call of an odd length
    y = _call(
        _first(q, queries),
        _first(k, keys),
        _first(v, keys),
        band,
        query_seq_lengths=jnp.maximum(queries, 1).astype(jnp.int32),
        key_value_seq_lengths=jnp.maximum(keys, 1).astype(jnp.int32),
    )
    return _first(y, queries)[:, :length]


def _with_bias(q: jax.Array, k: jax.Array, v: jax.Array, allowed: Any) -> jax.Array:
    """Padded to whole tiles, since cuDNN takes no bias of an odd length."""
    queries, keys = q.shape[1], k.shape[1]
    allowed = jnp.broadcast_to(allowed, (*allowed.shape[:2], queries, keys))
    allowed = jnp.pad(allowed, [(0, 0), (0, 0), (0, -queries % _TILE), (0, -keys % _TILE)])
    q, k, v = (_padded(x, _TILE) for x in (q, k, v))
    blind = ~allowed.any(-1, keepdims=True)
    y = _call(q, k, v, Band(), mask=allowed | blind)
    return jnp.where(blind.swapaxes(1, 2), 0, y)[:, :queries]


def _call(q: jax.Array, k: jax.Array, v: jax.Array, band: Band, **options: Any) -> jax.Array:
    window = (band.window - 1, 0) if band.window else None
    y: jax.Array = jax.nn.dot_product_attention(
        q, k, v, is_causal=band.causal, local_window_size=window, implementation="cudnn", **options
    )
    return y


def _padded(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), (0, 0), (0, 0)])


def _taken(x: jax.Array, order: jax.Array) -> jax.Array:
    examples = jnp.arange(len(x))[:, None]
    return x.at[examples, order].get(unique_indices=True, mode="promise_in_bounds")


def _first(x: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.where((jnp.arange(x.shape[1]) < counts[:, None])[..., None, None], x, 0)


@functools.cache
def _passes_trial(*kind: Any) -> bool:
    """Some releases of cuDNN refuse, on some GPUs or under some flags, what its manual allows."""
    try:
        # A new thread is outside the caller's trace, mesh and settings.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            error = thread.submit(_trial, *kind).result()
        problem = None if error <= _TRIAL_TOLERANCE else f"its result is off by {error:.0%}"
    except Exception as refusal:
        problem = str(refusal).partition("\n")[0] or type(refusal).__name__
    if problem:
        warnings.warn(f"attention runs without cuDNN, and is slower: {problem}", stacklevel=1)
    return not problem


def _trial(dtype: Any, size: int, sharers: int, masked: bool, band: Band) -> float:
    """cuDNN's largest relative error, in the result and the gradients, on padded examples."""
    rng, length = np.random.default_rng(0), _TILE + 10
    q, k, v, dy = (
        rng.normal(size=(3, length, heads, size)).astype(dtype)
        for heads in (2 * sharers, 2, 2, 2 * sharers)
    )
    places = np.arange(length)
    allowed = np.array([places >= 0, places >= 20, places < 50])[:, None, None] if masked else None

    def results(fn: Any, *qkv: jax.Array) -> list[jax.Array]:
        y, back = jax.vjp(fn, *qkv)
        return [x.astype(jnp.float32) for x in (y, *back(dy.astype(y.dtype)))]

    @jax.jit
    def error(allowed: Scores, *qkv: jax.Array) -> jax.Array:
        fused = results(functools.partial(attend, allowed=allowed, band=band), *qkv)
        stock = functools.partial(formula.attend, allowed=allowed, kept=None, band=band)
        pairs = zip(fused, results(stock, *(x.astype(jnp.float32) for x in qkv)), strict=True)
        return jnp.array([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()

    with jax.default_device(gpus()[0]):
        return float(error(allowed, q, k, v))
