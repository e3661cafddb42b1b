"""Joining a cluster of processes."""

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import jax

from fnn.checks.arguments import check_choice, check_int
from fnn.core.errors import ArgumentError, ClusterError

Scheduler: TypeAlias = Literal["slurm", "ompi", "gcetpu", "gketpu"]

VARIABLES = ("FNN_COORDINATOR", "FNN_PROCESSES", "FNN_PROCESS_INDEX")


def initialize(
    coordinator: str | None = None,
    processes: int | None = None,
    index: int | None = None,
    *,
    scheduler: Scheduler | None = None,
    local_devices: Sequence[int] | None = None,
    bind: str | None = None,
    timeout: int | None = None,
) -> None:
    """Join a cluster. Call it in every process, before anything else uses JAX.

    Args:
        coordinator: The `host:port` at which process 0 listens, or else `$FNN_COORDINATOR`.
        processes: How many there are, or else `$FNN_PROCESSES`.
        index: This one's number from 0, or else `$FNN_PROCESS_INDEX`.
        scheduler: Where to look up those of the three that are not given. Nothing is detected
            without it.
        local_devices: The GPUs of this host that this process takes.
        bind: The address to listen on, or else `$FNN_BIND`, or else `coordinator`. If a scheduler
            names the coordinator, the default is every interface.
        timeout: Seconds of silence after which a process counts as dead and the others exit, or
            else `$FNN_TIMEOUT`, or else 100. At the start and the end they wait three times that.

    Raises:
        ArgumentError: One of the first three is missing or out of range, and there is no scheduler.
        ClusterError: JAX is in use already, the scheduler's variables are not set, or mutual TLS is
            configured and this version of JAX lacks it.

    >>> fnn.parallel.initialize("10.0.0.1:1234", processes=2, index=0)  # doctest: +SKIP
    >>> placement = fnn.parallel.data_parallel()  # over the devices of all processes
    """
    coordinator = coordinator or os.environ.get("FNN_COORDINATOR") or None
    processes, index = (
        _number("FNN_PROCESSES", processes, 1),
        _number("FNN_PROCESS_INDEX", index, 0),
    )
    seconds = _number("FNN_TIMEOUT", timeout, 1) or 100
    given = dict(zip(VARIABLES, (coordinator, processes, index), strict=True))
    if scheduler is not None:
        check_choice("scheduler", scheduler, get_args(Scheduler))
    elif missing := [name for name, value in given.items() if value is None]:
        raise ArgumentError(f"to join a cluster, set {' and '.join(missing)}, or name a scheduler")
    if coordinator and not coordinator.rpartition(":")[2].isdecimal():
        raise ArgumentError(f"the coordinator must be given as host:port; got {coordinator!r}")
    if index is not None and processes is not None and index >= processes:
        raise ArgumentError(f"{processes} processes are numbered 0 to {processes - 1}; got {index}")
    if os.environ.get("JAX_MTLS_CERT_FILE") and not hasattr(jax.config, "jax_mtls_cert_file"):
        raise ClusterError(
            f"JAX_MTLS_CERT_FILE is set, but JAX {jax.__version__} has no mutual TLS and would "
            "leave the coordinator's port open. Upgrade JAX, or unset it."
        )
    # That service takes SIGTERM for itself, and the process would then never stop on it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            index,
            local_devices,
            cluster_detection_method=scheduler or "deactivate",
            coordinator_bind_address=bind or os.environ.get("FNN_BIND") or coordinator,
            initialization_timeout=3 * seconds,
            heartbeat_timeout_seconds=seconds,
            shutdown_timeout_seconds=3 * seconds,
        )
    except (RuntimeError, ValueError, KeyError) as error:
        raise ClusterError(f"could not join the cluster: {error}") from error


def _number(variable: str, value: int | None, minimum: int) -> int | None:
    if value is not None:
        return check_int(variable.removeprefix("FNN_").lower(), value, minimum)
    text = os.environ.get(variable, "").strip()
    return check_int(variable, int(text) if text.isdecimal() else text, minimum) if text else None
