"""The bundled configs' choices give way to settings that they would not go with."""

from collections.abc import Mapping
from typing import Any

# Each of these is a config's values without one of its choices. None unsets a key.
_PLAIN_MLP = dict.fromkeys(("model.args", "model.ensemble", "data.clip"))
_NO_STOPPING = dict.fromkeys(("train.patience", "train.use_best"))
_FIXED_LENGTH = {
    "table": _NO_STOPPING | {"train.epochs": 50},
    "images": _NO_STOPPING | {"train.epochs": 20},
}
_FINE_TUNING = dict.fromkeys(("model.name", "data.shape")) | {
    "optimizer.learning_rate": 3e-3,
    "train.epochs": 30,
    "train.patience": 3,
    "train.max_to_keep": 1,
}


def adjustments(name: str, changed: Mapping[str, Any], *, first_format: bool) -> dict[str, Any]:
    """The values that the config `name` takes, given the keys that the user has `changed`.

    A run folder of the `first_format` began without an ensemble or early stopping.
    """
    if name not in _FIXED_LENGTH:
        return {}
    values: dict[str, Any] = {}
    if first_format or changed.keys() & {"model.name", "train.objective", "data.name"}:
        values |= _PLAIN_MLP
    if "model.pretrained" in changed:
        values |= _FINE_TUNING
    if first_format or _is_zero(changed.get("data.validation")):
        values |= _FIXED_LENGTH[name]
    return values


def _is_zero(value: Any) -> bool:
    try:
        return float(value) == 0
    except (TypeError, ValueError):  # which the schema reports
        return False
