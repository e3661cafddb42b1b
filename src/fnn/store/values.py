"""Small Python values as JSON text, which come back with the same types. No code is loaded.

JSON's own scalars and lists stand for themselves. Anything else is an object whose one key says
what it is.
"""

import base64
import collections
import copy
import dataclasses
import enum
import json
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.keys import is_key

# The text lies in a checkpoint's header, which safetensors limits to 100 MB.
MAX_BYTES = 2**25

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_BASES: tuple[Any, ...] = tuple, list, dict, str, int, float, bytes


def dumps(value: Any, what: str, *, classes: bool = True) -> str:
    """`what` names the value in errors.

    Without `classes`, an instance of one is saved as the built-in value that it equals, or refused.
    """
    try:
        text = json.dumps(_encode(value if classes else _built_in(value)), separators=(",", ":"))
    except (TypeError, RecursionError) as error:
        raise ArgumentError(
            f"cannot save {what}: {error}. Use numbers, text, bytes, arrays, and lists, tuples, "
            "sets and dicts of them."
        ) from None
    if len(text) > MAX_BYTES:
        raise ArgumentError(f"cannot save {what}: it takes more than {MAX_BYTES >> 20} MiB")
    return text


def loads(text: str, like: Any = None) -> Any:
    """A value of a class of the user's own takes its class from such a value in `like`."""
    return _decode(json.loads(text), {type(node).__qualname__: node for node in _nodes(like)})


def holds_classes(text: str) -> bool:
    """Whether `loads` may have a use for `like`."""
    return '{"class":' in text


def _built_in(value: Any) -> Any:
    if value is None or isinstance(value, bool | np.ndarray | np.generic | jax.Array):
        return value
    if isinstance(value, dict):
        return {_built_in(key): _built_in(item) for key, item in value.items()}
    if isinstance(value, str):
        return str.__str__(value)
    for base in (list, tuple, set, frozenset):
        if isinstance(value, base):
            return base(map(_built_in, value))
    if isinstance(value, int | float | bytes):
        return _contents(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [*map(_encode, value)]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [*map(_encode, value)]}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [[_encode(key), _encode(item)] for key, item in value.items()]}
    if kind is collections.deque:
        return {"deque": [_encode([*value]), value.maxlen]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, jax.Array) and is_key(value):
        return {"key": [_encode(jax.random.key_data(value)), str(jax.random.key_impl(value))]}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value)
    return {"class": [kind.__qualname__, _encode(_contents(value))]}


def _encode_array(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.hasobject or array.dtype.names or isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"it holds an array that is not plain, of {array.dtype}")
    dtype = array.dtype.str if array.dtype.type.__module__ == "numpy" else array.dtype.name
    if np.dtype(dtype) != array.dtype:
        raise TypeError(f"it holds an array of {array.dtype}")
    kind = "scalar" if isinstance(value, np.generic) else "array"
    fields = [dtype, [*array.shape], _encode(array.tobytes())]
    return {"jax" if isinstance(value, jax.Array) else kind: fields}


def _contents(value: Any) -> Any:
    """What a named tuple, dataclass, enum or subclass of a built-in holds, as built-ins."""
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for base in _BASES:
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _decode(node: Any, examples: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, examples) for item in node]
    if not isinstance(node, dict):
        return node
    [(kind, fields)] = node.items()
    fields = _decode(fields, examples)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](fields)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(fields))
    match kind:
        case "deque":
            return collections.deque(*fields)
        case "bytes":
            return base64.b64decode(fields)
        case "key":
            return jax.random.wrap_key_data(fields[0], impl=fields[1])
        case "class":
            return _rebuild(fields[0], fields[1], examples)
    array = np.frombuffer(fields[2], fields[0]).reshape(fields[1]).copy()
    if kind == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jnp.asarray(array)
    return array[()] if kind == "scalar" else array


def _rebuild(name: str, contents: Any, examples: dict[str, Any]) -> Any:
    if name not in examples:
        warnings.warn(
            f"a saved state held a {name}, which comes back as a {type(contents).__name__}: a "
            f"checkpoint holds no classes, and the present state has no {name} to take it from",
            stacklevel=1,
        )
        return contents
    example = examples[name]
    if isinstance(example, enum.Enum) or not isinstance(contents, dict):
        return getattr(example, "_make", type(example))(contents)
    result = copy.copy(example)
    if dataclasses.is_dataclass(example):
        for field, value in contents.items():
            object.__setattr__(result, field, value)
    else:
        result.clear()
        for key, value in contents.items():
            result[key] = value
    return result


def _nodes(value: Any) -> Iterator[Any]:
    yield value
    if dataclasses.is_dataclass(value):
        value = _contents(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        for item in value:
            yield from _nodes(item)
