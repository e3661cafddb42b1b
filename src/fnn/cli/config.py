"""Reading a config from TOML and the command line."""

import contextlib
import copy
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from fnn.cli import bundled, schema
from fnn.cli.schema import Config
from fnn.core.errors import ArgumentError, FileError, suggestion
from fnn.files import local

BUNDLED = Path(__file__).with_name("configs")
MAX_BYTES = 2**16
MAX_DEPTH = 16
# The parser's time and memory grow with the square of the parts of a dotted key.
_MAX_DOTS = 256
_NOT_DATA = "If it is data, use: fnn train --data FILE --target COLUMN"


def locate(name: str) -> Path:
    """The TOML file that `name` stands for: a path, or a bundled config."""
    names = {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}
    if (path := local(name)).is_file():
        return path
    if name not in names:
        raise FileError(
            f"{name} is neither a file nor a bundled config ({', '.join(names)})."
            + (
                " To train on a folder of images, pass --data."
                if path.is_dir()
                else suggestion(name, names)
            )
        )
    return names[name]


def read(path: Path, settings: Sequence[str] = (), *, first_format: bool = False) -> Config:
    """Read and check a config, after applying `settings` of the form KEY=VALUE.

    With `first_format`, a bundled config is as it was for run folders of that format.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"a config may have at most {MAX_BYTES:,} bytes")
        table = _parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        hint = "" if path.suffix.lower() == ".toml" else f". {_NOT_DATA}"
        raise FileError(f"cannot read {path}: {error}{hint}") from None
    _anchor_paths(table, path.parent)
    if path.parent == BUNDLED:
        _adjust(table, path.stem, settings, first_format)
    for setting in settings:
        _apply(table, setting)
    _anchor_paths(table, Path.cwd())
    try:
        return Config.model_validate(table)
    except pydantic.ValidationError as error:
        raise ArgumentError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def flat(table: dict[str, Any]) -> dict[str, Any]:
    """The values of nested tables by dotted key."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        inner = flat(value) if isinstance(value, dict) else {"": value}
        values |= {f"{key}.{rest}".rstrip("."): item for rest, item in inner.items()}
    return values


def _parse(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if any(line.count(".") > _MAX_DOTS for line in text.splitlines()):
        raise ValueError(f"it is nested too deeply: a line may have at most {_MAX_DOTS} dots")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH + 1):
        level = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for items in level for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return table


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    for key in ("path", "target_path"):
        if isinstance(data := table.get("data"), dict) and isinstance(data.get(key), str):
            if not data[key].isprintable():
                raise ArgumentError(
                    f"data.{key} is {data[key]!r}, with a control character; in TOML, put a path "
                    "that has backslashes in single quotes"
                )
            data[key] = os.path.realpath(folder / local(data[key]))
    name = model.get("pretrained") if isinstance(model := table.get("model"), dict) else None
    if isinstance(name, str) and name.isprintable() and os.path.isdir(folder / local(name)):  # noqa: PTH112
        table["model"]["pretrained"] = os.path.realpath(folder / local(name))


def _adjust(table: dict[str, Any], name: str, settings: Sequence[str], first_format: bool) -> None:
    before, after = flat(table), copy.deepcopy(table)
    for setting in settings:
        _apply(after, setting)
    changed = {key: value for key, value in flat(after).items() if value != before.get(key)}
    for key, value in bundled.adjustments(name, changed, first_format=first_format).items():
        section, field = key.split(".")
        table[section].pop(field, None)
        if value is not None:
            table[section][field] = value


def _apply(table: dict[str, Any], setting: str) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key or key.count(".") > MAX_DEPTH:
        raise ArgumentError(f"--set takes KEY=VALUE, such as train.epochs=3; got {setting!r:.80}")
    *parents, name = key.split(".")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise ArgumentError(f"cannot set {key}: {parent} is a value, not a table")
    if not text and "args" in parents:
        table.pop(name, None)
    elif not text:
        table[name] = None
    elif text[0] in "[{\"'":
        try:
            table[name] = _parse(f"value = {text}")["value"]
        except ValueError:
            raise ArgumentError(
                f"cannot set {key}: {text:.80} is not a TOML value. Write a list of names as "
                f"""--set '{key}=["a", "b"]'"""
            ) from None
    else:
        table[name] = text  # the schema converts it to the key's type
        if "args" in parents:  # which it does not know for a model's arguments
            with contextlib.suppress(ValueError):
                table[name] = _parse(f"value = {text}")["value"]


def _explain(error: Any) -> str:
    key, keys = ".".join(map(str, error["loc"])), schema.keys()
    if error["type"] == "extra_forbidden":
        name = "learning_rate" if error["loc"][-1] == "lr" else str(error["loc"][-1])
        namesakes = [known for known in keys if known.endswith(f".{name}")]
        hint = (
            suggestion(name, namesakes) or suggestion(key, keys) or " docs/cli.md lists the keys."
        )
        return f"unknown config key {key!r}.{hint}"
    if error["type"] == "missing":
        return f"the config needs the key {key!r}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    message = f"{key} is {error['input']!r:.80}, but {error['msg'].removeprefix('Input ')}"
    if error["type"] == "literal_error":
        options = error["ctx"]["expected"].split("'")[1::2]
        message += "." + suggestion(str(error["input"]), options)
    return message
