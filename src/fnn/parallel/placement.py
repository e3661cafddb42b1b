"""Where the state and the batches of a run live. A placement changes no result beyond rounding."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from fnn.checks.arguments import check_int
from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree, choose, flatten, refill
from fnn.parallel import devices as arrays
from fnn.parallel.devices import Devices
from fnn.parallel.group import Group

Rules: TypeAlias = Mapping[str, PartitionSpec]


@dataclasses.dataclass(frozen=True, init=False)
class Placement:
    """Which devices a run uses, and how its batches and its state are divided among them.

    Pass one to `fnn.fit` or `fnn.make_step`. The model's code stays the same, and so do the results
    apart from rounding. `one_device`, `data_parallel`, `fully_sharded` and `tensor_parallel` make
    the usual placements, so you need this constructor only for a mesh of your own.

    Args:
        mesh: A `jax.sharding.Mesh`, which is a grid of devices with named axes. Each batch is split
            over its axis `"data"`.
        rules: From globs over parameter paths to partition specs. A spec names the mesh axis that
            splits each axis of the array, so `jax.P(None, "model")` splits a matrix's columns over
            `"model"`. A rule also covers the parameter's slots, which are the optimizer's arrays
            for it, such as Adam's moments. The last rule that matches wins, and a parameter without
            one is whole on each device.
        fully_sharded: Also split each parameter and slot over `"data"`. That uses its longest axis
            that no rule splits and that divides evenly. An array without such an axis is not split.

    Raises:
        ArgumentError: The mesh has no axis `"data"`, a rule is not a `jax.P` over the mesh's axes,
            or the mesh has the devices of neither every process nor this process alone.

    >>> mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    >>> placement = fnn.parallel.Placement(mesh, {"weight": jax.P(None, "model")})
    >>> params = placement.put({"weight": np.ones((3, 8))})
    >>> params["weight"].shape, params["weight"].addressable_shards[0].data.shape
    ((3, 8), (3, 4))
    """

    mesh: Mesh
    _rules: tuple[tuple[str, PartitionSpec], ...]
    _fully_sharded: bool

    def __init__(self, mesh: Mesh, rules: Rules | None = None, *, fully_sharded: bool = False):
        if "data" not in mesh.axis_names:
            raise ArgumentError(f"the mesh needs an axis named 'data'; it has {mesh.axis_names}")
        if len({d.process_index for d in mesh.devices.flat}) < jax.process_count() and any(
            d.process_index != jax.process_index() for d in mesh.devices.flat
        ):
            raise ArgumentError("a placement takes devices of every process, or of this one alone")
        for selector, spec in (rules or {}).items():
            if not (isinstance(spec, PartitionSpec) and {*_axes(spec)} <= {*mesh.axis_names}):
                raise ArgumentError(
                    f"the rule for {selector!r} must be a jax.P over {mesh.axis_names}, not {spec}"
                )
        # jax.make_mesh gives explicit axes, under which lookups and constraints raise.
        mesh = Mesh(mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.shape))
        vars(self).update(mesh=mesh, _rules=(*(rules or {}).items(),), _fully_sharded=fully_sharded)

    def shardings(self, state: Tree) -> Tree:
        """Work out how each array would be divided among the devices, without moving any.

        Args:
            state: A `TrainState`, of which only the parameters and the optimizer's state are ever
                split. Any other tree is taken to be parameters. Only the shapes are used.

        Returns:
            The same structure with a `jax.sharding.NamedSharding` in place of each array.

        Raises:
            ArgumentError: A rule matches no parameter.
            ShapeError: A rule names more axes than its parameter has, or splits one unevenly.
        """
        is_state = hasattr(state, "opt_state") and hasattr(state, "params")
        params = flatten(state.params if is_state else state)
        ruled = {path: spec for selector, spec in self._rules for path in choose(params, selector)}

        def sharding(path: str, shape: tuple[int, ...]) -> NamedSharding:
            if is_state and not path.startswith(("params/", "opt_state/")):
                return replicated(self)
            # A slot has the shape of its parameter, and a path that ends in the parameter's.
            names = path.split("/")
            endings = ("/".join(names[i:]) for i in range(is_state, len(names)))
            owner = next((end for end in endings if end in params), None)
            alike = owner is not None and np.shape(params[owner]) == shape
            spec = ruled.get(str(owner), PartitionSpec()) if alike else PartitionSpec()
            return NamedSharding(self.mesh, self._fitted(spec, shape, str(owner)))

        return refill(state, {p: sharding(p, np.shape(x)) for p, x in flatten(state).items()})

    def put(self, state: Tree) -> Tree:
        """Move a state onto the devices, divided as `shardings` says.

        In a run of several processes, every process must call it with the same values.

        Args:
            state: A `TrainState`, or any other tree of arrays, which is taken to be parameters.

        Returns:
            The same structure on the devices. Each array keeps its full shape, however it is split.

        Raises:
            ArgumentError: A rule matches no parameter, the processes' values differ, or an array
                holds integers too large for JAX's 32 bits.
            ShapeError: A rule names more axes than its parameter has, or splits one unevenly.
        """
        for path, leaf in flatten(state).items():
            check_integers(path or "the state", leaf)
        group_of(self).check_same(state, "the state. Use the same seed and weights in each")
        return jax.tree.map(arrays.put, state, self.shardings(state))

    def put_batch(self, batch: Tree, rows: ArrayLike | None = None) -> Tree:
        """Move a batch onto the devices, with its rows split over the axis `"data"`.

        Every process passes the whole batch, and reads only the rows that its own devices need. If
        the rows do not divide evenly, each device gets all of them and the step splits them itself.

        Args:
            batch: An array, or a tuple or dict of arrays, with a row for each example.
            rows: The indices of the rows to take. With them, `batch` can be a whole dataset, even a
                memory-mapped one.

        Returns:
            The same structure on the devices. Each array has the shape of the whole batch.

        Raises:
            ArgumentError: The batch holds integers too large for JAX's 32 bits.
        """

        def place(leaf: Any) -> jax.Array:
            shape = np.shape(leaf) if rows is None else (np.size(rows), *leaf.shape[1:])
            even = shape and shape[0] % self.mesh.shape["data"] == 0
            sharding = _by_rows(self) if even else replicated(self)
            if rows is None:
                whole = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
                return arrays.put(check_integers("a batch", whole), sharding)
            return arrays.assemble(shape, sharding, lambda index: leaf[np.asarray(rows)[index[0]]])

        return jax.tree.map(place, batch)

    def put_share(self, share: Tree) -> Tree:
        """Assemble one batch from the rows that each process has loaded for itself.

        Use it where each process reads its own data, as with PyTorch's `DistributedSampler`.

        Args:
            share: This process's rows, as an array or a tuple or dict of arrays. Every process must
                pass the same number of rows.

        Returns:
            The same structure on the devices. Each array has the rows of all the processes.

        Raises:
            ArgumentError: The share holds integers too large for JAX's 32 bits.
            ShapeError: An array is a scalar, or its rows do not divide evenly among this process's
                devices along `"data"`.
        """

        def place(leaf: Any) -> Any:
            if not np.ndim(leaf) or len(leaf) % self.mesh.local_mesh.shape["data"]:
                raise ShapeError(
                    f"a share needs rows for each of {self.mesh.local_mesh.shape['data']} devices "
                    f"alike; got shape {np.shape(leaf)}"
                )
            rows = check_integers("a share", np.array(leaf))
            return jax.make_array_from_process_local_data(_by_rows(self), rows)

        return jax.tree.map(place, share)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh.shape.items())
        notes = [f"{self.mesh.devices.flat[0].platform}: {axes}"]
        notes += [f"{len(self._rules)} rules"] * bool(self._rules)
        return f"Placement({', '.join(notes + ['fully sharded'] * self._fully_sharded)})"

    def _fitted(self, spec: PartitionSpec, shape: tuple[int, ...], path: str) -> PartitionSpec:
        parts = [*spec, *[None] * (len(shape) - len(spec))]
        counts = [math.prod(self.mesh.shape[a] for a in _axes([part])) for part in parts]
        if len(parts) > len(shape) or any(n % k for n, k in zip(shape, counts, strict=True)):
            raise ShapeError(f"{spec} cannot split {path}, of shape {shape}, into {counts} parts")
        if self._fully_sharded and "data" not in _axes(spec):
            size = self.mesh.shape["data"]
            if free := [(n, i) for i, n in enumerate(shape) if parts[i] is None and n % size == 0]:
                parts[max(free)[1]] = "data"
        while parts and parts[-1] is None:  # as jit writes its results, so that it compiles once
            parts.pop()
        return PartitionSpec(*parts)


def one_device(device: Any = None) -> Placement:
    """Run on a single device of this process.

    Args:
        device: A name such as `"gpu:1"`, a `jax.Device`, or a platform such as `"gpu"` for its
            first device. By default it is the first device of JAX's default platform.

    Returns:
        A placement to pass to `fnn.fit` or `fnn.make_step`.

    Raises:
        ArgumentError: There is no such device, or `device` names several.

    >>> fnn.parallel.one_device("cpu")
    Placement(cpu: data=1)
    """
    found = arrays.find(device, local=True)
    if len(found) > 1 and not (isinstance(device, str | None) and ":" not in (device or "")):
        raise ArgumentError(f"expected one device; got {device!r}")
    return data_parallel(found[:1])


def data_parallel(devices: Devices = None) -> Placement:
    """Split each batch among the devices, each of which holds the whole state.

    It does the job of PyTorch's `DistributedDataParallel`, but one process can drive all its
    devices. The batch size is that of all the devices together, and the results are those of one
    device apart from rounding.

    Args:
        devices: A platform such as `"gpu"`, some of its devices as in `"gpu:0,1"`, or a list of
            `jax.Device`. By default it is every device of JAX's default platform, in every process.

    Returns:
        A placement to pass to `fnn.fit` or `fnn.make_step`.

    Raises:
        ArgumentError: A device is absent or is named twice.

    >>> fnn.parallel.data_parallel("cpu:0,1")
    Placement(cpu: data=2)
    """
    return Placement(Mesh(np.array(arrays.find(devices)), ("data",)))


def fully_sharded(devices: Devices = None) -> Placement:
    """Split each batch, the parameters and the optimizer's state among the devices.

    Like PyTorch's FSDP, it needs less memory on each device than `data_parallel`, and more
    communication. Each array is split along its longest axis that divides evenly by the number of
    devices. An array without such an axis, and every buffer, stays whole on each device.

    Args:
        devices: A platform such as `"gpu"`, some of its devices as in `"gpu:0,1"`, or a list of
            `jax.Device`. By default it is every device of JAX's default platform, in every process.

    Returns:
        A placement to pass to `fnn.fit` or `fnn.make_step`.

    Raises:
        ArgumentError: A device is absent or is named twice.

    >>> params = fnn.parallel.fully_sharded("cpu:0,1").put({"weight": np.ones((8, 3))})
    >>> [shard.data.shape for shard in params["weight"].addressable_shards]
    [(4, 3), (4, 3)]
    """
    return Placement(data_parallel(devices).mesh, fully_sharded=True)


def tensor_parallel(
    rules: Rules, devices: Devices = None, *, size: int | None = None, fully_sharded: bool = False
) -> Placement:
    """Split chosen parameters within groups of devices, and each batch among the groups.

    The devices form a grid. Its axis `"model"` runs within a group, and its axis `"data"` across
    the groups. JAX adds the communication that the layers need.

    Args:
        rules: From globs over parameter paths to partition specs. `jax.P(None, "model")` splits a
            matrix's columns within a group, and `jax.P("model")` its rows. A rule also covers the
            optimizer's arrays for that parameter. The last rule that matches wins, and a parameter
            without one is whole on each device.
        devices: A platform such as `"gpu"`, some of its devices as in `"gpu:0,1"`, or a list of
            `jax.Device`. By default it is every device of JAX's default platform, in every process.
        size: The number of devices in a group. By default all the devices form one group.
        fully_sharded: Also split the parameters and the optimizer's arrays among the groups.

    Returns:
        A placement to pass to `fnn.fit` or `fnn.make_step`.

    Raises:
        ArgumentError: `size` does not divide the number of devices, a device is absent or is named
            twice, or a rule is not a `jax.P` over `"data"` and `"model"`.

    >>> rules = {"**/up/weight": jax.P(None, "model"), "**/down/weight": jax.P("model")}
    >>> fnn.parallel.tensor_parallel(rules, "cpu:0,1,2,3", size=2)
    Placement(cpu: data=2, model=2, 2 rules)
    """
    found = arrays.find(devices)
    size = len(found) if size is None else check_int("size", size)
    if len(found) % size:
        raise ArgumentError(f"size={size} must divide the number of devices, {len(found)}")
    mesh = Mesh(np.array(found).reshape(-1, size), ("data", "model"))
    return Placement(mesh, rules, fully_sharded=fully_sharded)


def check_placement(placement: Placement | None) -> Placement | None:
    if placement is None and jax.process_count() > 1:
        raise ArgumentError(
            "in a cluster, pass a placement: fnn.parallel.data_parallel() to work together, or "
            "fnn.parallel.one_device() for each process to work alone"
        )
    if not isinstance(placement, Placement | None):
        raise ArgumentError(
            f"expected a placement such as fnn.parallel.data_parallel(); got {placement!r}"
        )
    return placement


def group_of(placement: Placement | None) -> Group:
    return Group(placement is not None and placement.mesh.is_multi_process)


def replicated(placement: Placement) -> NamedSharding:
    return NamedSharding(placement.mesh, PartitionSpec())


def put_whole(placement: Placement | None, tree: Tree) -> Tree:
    """All of `tree` on each device."""
    if placement is None:
        return jax.device_put(tree)
    return jax.tree.map(lambda leaf: arrays.put(leaf, replicated(placement)), tree)


def split_batch(placement: Placement | None, batch: Tree) -> Tree:
    """Inside jit, split the rows over the devices. XLA masks the rest where they do not divide."""
    if placement is None:
        return batch
    shardings = jax.tree.map(lambda x: (_by_rows if np.ndim(x) else replicated)(placement), batch)
    return jax.lax.with_sharding_constraint(batch, shardings)


def hold(placement: Placement | None, state: Tree) -> Tree:
    """Inside jit, keep a state in its shards."""
    if placement is None:
        return state
    return jax.lax.with_sharding_constraint(state, placement.shardings(state))


def _by_rows(placement: Placement) -> NamedSharding:
    return NamedSharding(placement.mesh, PartitionSpec("data"))


def _axes(spec: Any) -> list[str]:
    return jax.tree.leaves(list(spec))
