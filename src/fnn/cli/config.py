"""The config schema, and reading a config from TOML."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fnn.core.errors import ArgumentError, FileError, nearest
from fnn.parallel.cluster import Scheduler

BUNDLED = Path(__file__).with_name("configs")
MAX_BYTES = 2**16

Share = Annotated[float, Field(ge=0, lt=1)]

# The keys that only some optimizers take.
OPTIMIZER_KEYS = {
    "sgd": (),
    "momentum": ("momentum", "slot_dtype"),
    "nesterov": ("momentum", "slot_dtype"),
    "adagrad": ("eps", "initial_accumulator"),
    "adam": ("b1", "b2", "eps", "slot_dtype"),
    "adamw": ("b1", "b2", "eps", "slot_dtype"),
    "adam_v1": ("b1", "b2", "eps", "slot_dtype"),
}


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value


class Data(Section):
    name: Literal["mnist-sample", "mnist", "fashion-mnist", "housing", "line"]
    path: str | None = None
    standardize: bool = True

    @pydantic.model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is not None and self.name in ("mnist-sample", "line"):
            raise ValueError(f"{self.name} ships with fnn and takes no path; set data.name too")
        return self


class Model(Section):
    name: Literal["lenet", "linear"]


class Schedule(Section):
    name: Literal["polynomial"] = "polynomial"
    decay_steps: Annotated[float, Field(ge=1)]
    end: NonNegativeFloat = 1e-4
    power: NonNegativeFloat = 1.0
    cycle: bool = False


class Optimizer(Section):
    name: Literal["sgd", "momentum", "nesterov", "adagrad", "adam", "adamw", "adam_v1"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    schedule: Schedule | None = None
    momentum: Share | None = None
    b1: Share | None = None
    b2: Share | None = None
    eps: NonNegativeFloat | None = None
    initial_accumulator: PositiveFloat | None = None
    slot_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    weight_decay: NonNegativeFloat | None = None
    decay_only: str | list[str] | None = None
    clip_norm: PositiveFloat | None = None
    freeze: str | list[str] | None = None
    ema_decay: Share | None = None

    @pydantic.model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        special = {key for keys in OPTIMIZER_KEYS.values() for key in keys}
        for key in sorted(special - {*OPTIMIZER_KEYS[self.name]}):
            if getattr(self, key) is not None:
                users = ", ".join(name for name, keys in OPTIMIZER_KEYS.items() if key in keys)
                raise ValueError(f"{key} has no effect on {self.name}; it is for {users}")
        if self.decay_only is not None and self.weight_decay is None:
            raise ValueError("decay_only needs weight_decay")
        return self


class Train(Section):
    epochs: PositiveInt = 1
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 64
    microbatches: PositiveInt = 1
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    shuffle: bool = True
    patience: PositiveInt | None = None
    checkpoint_every: PositiveInt | None = None
    max_to_keep: PositiveInt = 5
    keep_best: bool = False


class Parallel(Section):
    placement: Literal["one_device", "data_parallel", "fully_sharded"] | None = None
    devices: str | None = None
    scheduler: Scheduler | None = None


class Config(Section):
    data: Data
    model: Model
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    parallel: Parallel = Parallel()


def locate(name: str) -> Path:
    """The TOML file that `name` stands for: a path, or a bundled config."""
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}
    if Path(name).is_file():
        return Path(name)
    if name not in bundled:
        raise FileError(f"{name} is neither a file nor a bundled config ({', '.join(bundled)})")
    return bundled[name]


def read(path: Path, settings: Sequence[str] = ()) -> Config:
    """Read and check a config, after applying `settings` of the form KEY=VALUE."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"a config may have at most {MAX_BYTES:,} bytes")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise FileError(f"cannot read {path}: it is nested too deeply") from None
    except ValueError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    _anchor_data_path(table, path.parent)
    for setting in settings:
        _apply(table, setting)
    _anchor_data_path(table, Path.cwd())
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


def _anchor_data_path(table: dict[str, Any], folder: Path) -> None:
    if isinstance(data := table.get("data"), dict) and isinstance(data.get("path"), str):
        data["path"] = str((folder / Path(data["path"]).expanduser()).resolve())


def _apply(table: dict[str, Any], setting: str) -> None:
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals or not key:
        raise ArgumentError(f"--set takes KEY=VALUE, such as train.epochs=3; got {setting!r}")
    *parents, name = key.split(".")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise ArgumentError(f"cannot set {key}: {parent} is a value, not a table")
    if not text:
        table[name] = None
    elif text[0] in "[{\"'":
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            raise ArgumentError(f"cannot set {key}: {text} is not a TOML value") from None
    else:
        table[name] = text  # the schema converts it to the key's type


def _keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """The type of every key."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field.annotation
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, Section):
                keys |= _keys(option, f"{prefix}{name}.")
    return keys


def _explain(error: Any) -> str:
    key, keys = ".".join(map(str, error["loc"])), _keys()
    if error["type"] == "extra_forbidden":
        namesakes = [known for known in keys if known.endswith(f".{error['loc'][-1]}")]
        return f"unknown config key {key!r}. Did you mean {nearest(key, namesakes or keys)}?"
    if error["type"] == "missing":
        return f"the config needs the key {key!r}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    message = f"{key} is {error['input']!r:.80}, but {error['msg'].removeprefix('Input ')}"
    if error["type"] == "literal_error":
        options = error["ctx"]["expected"].split("'")[1::2]
        message += f". Did you mean {nearest(str(error['input']).lower()[:80], options)}?"
    return message
