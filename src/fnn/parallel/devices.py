"""Finding devices by name, and putting one array on them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError
from fnn.core.keys import is_key
from fnn.core.paths import Tree

Devices: TypeAlias = str | Sequence[Any] | None

_HINTS = {
    "gpu": " If this machine has one, install fnn's cuda extra, or cuda12 for a driver below 580.",
    "tpu": " If this machine has one, install fnn's tpu extra.",
}


def find(devices: Devices, *, local: bool = False) -> list[Any]:
    """The devices that `"gpu"`, `"gpu:0,1"` or a list stands for. None is the default platform."""
    if not isinstance(devices, str | None):
        found = list(devices) if isinstance(devices, Sequence) else [devices]
        if not all(isinstance(d, jax.Device) for d in found) or not 0 < len(found) == len({*found}):
            raise ArgumentError(
                f"expected a name such as 'gpu' or 'gpu:0,1', or distinct devices; got {devices!r}"
            )
        return found
    platform, colon, numbers = (devices or "").lower().partition(":")
    try:
        found = (
            jax.local_devices(backend=platform or None) if local else jax.devices(platform or None)
        )
    except RuntimeError as error:
        hint = _HINTS.get("gpu" if platform == "cuda" else platform, "")
        raise ArgumentError(
            f"there is no {platform!r} device; JAX is on {jax.default_backend()!r}.{hint}"
        ) from error
    if not colon:
        return found
    numbered = {str(i): device for i, device in enumerate(found)}
    if not {*numbers.split(",")} <= numbered.keys():
        raise ArgumentError(f"there is no {devices!r}; they are numbered 0 to {len(found) - 1}")
    return find([numbered[number] for number in numbers.split(",")])


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_global(leaf: Any) -> bool:
    """Whether other processes hold a part or a copy of `leaf`."""
    sharding = sharding_of(leaf)
    return sharding is not None and not sharding.is_fully_addressable


def is_scattered(leaf: Any) -> bool:
    """Whether `leaf` is in parts, over several processes."""
    return is_global(leaf) and not leaf.sharding.is_fully_replicated


def sharding_of(leaf: Any) -> NamedSharding | None:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    on_devices = isinstance(sharding, NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.Mesh
    )
    return sharding if on_devices else None


def put(leaf: Any, sharding: Sharding) -> jax.Array:
    """`leaf` under `sharding`. Of an array on the host, only this process's parts are read."""
    if is_key(leaf):
        return jax.random.wrap_key_data(
            put(jax.random.key_data(leaf), sharding), impl=jax.random.key_impl(leaf)
        )
    if is_global(leaf) or (isinstance(leaf, jax.Array) and sharding.is_fully_addressable):
        moved: jax.Array = jax.device_put(leaf, sharding)
        return moved
    array = np.asanyarray(leaf)
    return assemble(array.shape, sharding, array.__getitem__)


def assemble(shape: tuple[int, ...], sharding: Sharding, read: Callable[[Any], Any]) -> jax.Array:
    def part(index: Any) -> Any:
        # A copy, since a CPU device would otherwise share memory that its owner may yet change.
        return check_integers("an array", np.array(read(index)))

    return jax.make_array_from_callback(shape, sharding, part)


def to_local(leaf: Any) -> Any:
    """All of a global array, in this process. Every process must call it."""
    if not is_global(leaf):
        return leaf
    if is_key(leaf):
        words = to_local(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    return np.asarray(jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec())))


def localized(tree: Tree) -> Tree:
    """`tree` as JAX arrays that this process can work on alone, without jit."""
    return jax.tree.map(lambda leaf: jax.numpy.asarray(to_local(leaf)), tree)
