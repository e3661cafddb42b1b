"""The keys of a config, and the values that they take."""

import re
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fnn.cli.architectures import BY_NAME
from fnn.core.errors import suggestion
from fnn.data.dataset import Task
from fnn.parallel.cluster import Scheduler

Share = Annotated[float, Field(ge=0, lt=1)]

_CODE = re.compile(r"\w+(\.\w+)*:\w+")

# The keys that only some kinds of data take.
_DATA_KEYS: dict[str, tuple[str, ...]] = {
    "table": (
        *("target", "features", "ignore", "task", "validation", "seed"),
        *("categories", "missing", "encoding", "decimal", "day_first"),
    ),
    "images": ("shape", "validation", "seed", "stream"),
    "arrays": ("inputs", "target", "target_path", "task", "validation", "seed"),
    **dict.fromkeys(("mnist-sample", "mnist", "fashion-mnist", "housing", "line"), ()),
}
# The keys that only some optimizers take.
OPTIMIZER_KEYS: dict[str, tuple[str, ...]] = {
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
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and annotation not in (bool, bool | None):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value


def _check_apply(section: "Data | Optimizer", own: dict[str, tuple[str, ...]]) -> None:
    """Refuse a key that only sections of another name take."""
    for key in sorted({key for names in own.values() for key in names} - {*own[section.name]}):
        if getattr(section, key) is not None:
            users = ", ".join(name for name, taken in own.items() if key in taken)
            raise ValueError(f"{key} has no effect on {section.name}; it is for {users}")


class Data(Section):
    name: Literal[
        "table", "images", "arrays", "mnist-sample", "mnist", "fashion-mnist", "housing", "line"
    ]
    path: str | None = None
    target: str | None = None
    features: str | list[str] | None = None
    ignore: str | list[str] | None = None
    inputs: str | None = None
    target_path: str | None = None
    task: Task | None = None
    shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    validation: Share | None = None
    seed: NonNegativeInt | None = None
    crop: Annotated[NonNegativeInt, Field(le=1024)] = 0
    flip: bool = False
    standardize: bool = True
    categories: str | list[str] | None = None
    missing: str | list[str] | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    clip: PositiveFloat | None = None
    stream: bool | None = None
    on_device: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.path is not None and self.name in ("mnist-sample", "line"):
            raise ValueError(f"{self.name} ships with fnn and takes no path; set data.name too")
        _check_apply(self, _DATA_KEYS)
        if _DATA_KEYS[self.name] and self.path is None:
            raise ValueError(f"{self.name} needs data.path, as in --data PATH")
        if self.name == "table" and self.target is None:
            raise ValueError("name the column to predict, as in --target price (data.target)")
        if self.name == "arrays" and self.target is None and self.target_path is None:
            raise ValueError("set data.target to an array of the .npz file, or data.target_path")
        return self


class Model(Section):
    name: str | None = None
    args: dict[str, Any] | None = None
    ensemble: Annotated[PositiveInt, Field(le=64)] | None = None
    pretrained: str | None = None
    freeze_backbone: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if (self.name is None) == (self.pretrained is None):
            raise ValueError("it needs either model.name or model.pretrained")
        if self.pretrained and (self.args or (self.ensemble or 1) > 1):
            raise ValueError("a pretrained model takes no args and no ensemble")
        if self.freeze_backbone and not self.pretrained:
            raise ValueError("freeze_backbone needs model.pretrained")
        return self

    @pydantic.field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is not None and name not in BY_NAME and not _CODE.fullmatch(name):
            raise ValueError(
                f"{name!r:.80} is none of {', '.join(BY_NAME)}, nor package.module:Class."
                + suggestion(name, BY_NAME)
            )
        return name


class Schedule(Section):
    name: Literal["polynomial", "cosine"] = "polynomial"
    decay_steps: Annotated[float, Field(ge=1)] | None = None
    end: NonNegativeFloat | None = None
    power: NonNegativeFloat = 1.0
    cycle: bool = False
    warmup_steps: NonNegativeInt | None = None

    @pydantic.model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if self.name == "cosine" and (self.power != 1 or self.cycle):
            raise ValueError("power and cycle have no effect on cosine; they are for polynomial")
        return self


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
    backbone_rate_factor: PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        _check_apply(self, OPTIMIZER_KEYS)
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
    validate_every: PositiveInt | None = None
    patience: PositiveInt | None = None
    checkpoint_every: PositiveInt | None = None
    max_to_keep: PositiveInt = 5
    keep_best: bool = False
    objective: str | None = None
    tensorboard: bool = False
    use_best: bool | None = None
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    deterministic: bool | None = None
    tf32: bool | None = None

    @pydantic.field_validator("objective")
    @classmethod
    def _check_objective(cls, name: str | None) -> str | None:
        if name is not None and not _CODE.fullmatch(name):
            raise ValueError(f"expected package.module:function; got {name!r:.80}")
        return name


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

    @property
    def is_cross_validated(self) -> bool:
        """Whether each copy of an ensemble holds out a fold, in place of one share for all."""
        is_split = bool(_DATA_KEYS[self.data.name])
        return is_split and (self.model.ensemble or 1) > 1 and self.data.validation is None

    @pydantic.model_validator(mode="after")
    def _check_validation(self) -> Self:
        train, model = self.train, self.model
        if self.data.validation == 0 and (train.patience or train.keep_best or train.use_best):
            raise ValueError(
                "train.patience, train.keep_best and train.use_best need data.validation above 0"
            )
        if train.objective and (train.class_weights or (model.ensemble or 1) > 1):
            raise ValueError(
                "your own objective takes no train.class_weights and no model.ensemble"
            )
        if model.pretrained and (self.data.name != "images" or self.data.shape):
            raise ValueError(
                "model.pretrained needs data.name 'images', and sets data.shape itself"
            )
        if self.optimizer.backbone_rate_factor and (model.freeze_backbone or not model.pretrained):
            raise ValueError(
                "optimizer.backbone_rate_factor needs a pretrained model that is not frozen"
            )
        return self


def with_decay_steps(config: Config, steps: float | None) -> Config:
    """`config`, whose schedule takes so many steps unless it says otherwise."""
    if (schedule := config.optimizer.schedule) is None or schedule.decay_steps:
        return config
    schedule = schedule.model_copy(update={"decay_steps": steps})
    optimizer = config.optimizer.model_copy(update={"schedule": schedule})
    return config.model_copy(update={"optimizer": optimizer})


def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """The type of every key."""
    types = {}
    for name, field in section.model_fields.items():
        types[prefix + name] = field.annotation
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, Section):
                types |= keys(option, f"{prefix}{name}.")
    return types
