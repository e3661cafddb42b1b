"""What optax lacks, as optax transformations and schedules."""

from fnn.optim.adam import adam_v1
from fnn.optim.averaging import averaged, ema
from fnn.optim.grouping import groups
from fnn.optim.plateaus import observe, on_validation
from fnn.optim.rates import get_learning_rate, polynomial_decay, set_learning_rate
from fnn.optim.selection import freeze, mask
from fnn.optim.stacks import freeze_copies, per_copy

__all__ = [
    "adam_v1",
    "averaged",
    "ema",
    "freeze",
    "freeze_copies",
    "get_learning_rate",
    "groups",
    "mask",
    "observe",
    "on_validation",
    "per_copy",
    "polynomial_decay",
    "set_learning_rate",
]
