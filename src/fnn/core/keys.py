"""Random keys derived from names. Seeds reproduce only while this derivation stays as it is."""

import hashlib
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.paths import describe


def fold(key: jax.Array, *names: str) -> jax.Array:
    """Fold a 64-bit digest of `names` into `key`. Lengths keep ("ab", "c") from ("a", "bc")."""
    message = b"".join(struct.pack("<I", len(name)) + name for name in map(str.encode, names))
    for word in struct.unpack("<II", hashlib.blake2b(message, digest_size=8).digest()):
        key = jax.random.fold_in(key, np.uint32(word))
    return key


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def check_key(key: jax.Array) -> jax.Array:
    """`key` itself, if it is a single key: a typed one, or a `PRNGKey`'s raw words."""
    raw = not is_key(key) and getattr(key, "dtype", None) == np.uint32 and key.ndim == 1
    if not (raw or (is_key(key) and key.ndim == 0)):
        raise ArgumentError(f"expected one key, such as jax.random.key(0); got {describe(key)}")
    return key
