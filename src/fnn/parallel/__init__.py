"""Placements on devices, per-replica code, and clusters of processes."""

from fnn.parallel.cluster import initialize
from fnn.parallel.placement import (
    Placement,
    data_parallel,
    fully_sharded,
    one_device,
    tensor_parallel,
)
from fnn.parallel.replicas import aggregate

__all__ = [
    "Placement",
    "aggregate",
    "data_parallel",
    "fully_sharded",
    "initialize",
    "one_device",
    "tensor_parallel",
]
