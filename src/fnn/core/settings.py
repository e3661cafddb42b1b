"""What `fnn.evaluating`, `fnn.with_precision` and `fnn.parametrize` have set on a module."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from fnn.core.dtypes import Precision

# In a pickle, the settings lie among the attributes under these names.
_PICKLED = {f"_fnn_{name}": name for name in ("evaluating", "precision", "parametrized")}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The first two hold for the module and all below it, unless a part has its own precision.

    `parametrized` names those of its own parameters that it sees through a module.
    """

    evaluating: bool = False
    precision: Precision | None = None
    parametrized: tuple[str, ...] = ()

    def added_to(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: getattr(self, field) for key, field in _PICKLED.items()}
        return {**attributes, **{key: value for key, value in own.items() if value}}

    @classmethod
    def taken_from(cls, state: Mapping[str, Any]) -> tuple[dict[str, Any], Self]:
        attributes = {key: value for key, value in state.items() if key not in _PICKLED}
        return attributes, cls(**{_PICKLED[key]: state[key] for key in state.keys() & _PICKLED})

    def __str__(self) -> str:
        parts = ["evaluating"] if self.evaluating else []
        return ", ".join([*parts, str(self.precision)] if self.precision else parts)
