"""One JAX primitive for every operation that has a kernel.

The form is picked when the primitive is lowered, since only then are the platform and the devices
known, and whether the program is for export. All of JAX's other rules defer to the operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from fnn.ops import native
from fnn.ops.modes import Mode, by_platform, is_tuned
from fnn.stock import only_stock_primitives

Arrays: TypeAlias = Sequence[jax.Array]
# None stands for a tangent that is zero, or for an input that is being transposed.
Gaps: TypeAlias = Sequence[jax.Array | None]
# Shapes with dtypes.
Types: TypeAlias = Sequence[Any]
# `fnn.ops.native.call`, for the library in use.
Kernel: TypeAlias = Callable[..., list[jax.Array]]

# A loop over a mapped axis pays once a slice has an array of so many elements.
_LEAST_SLICE = 2**12
_KERNEL_TYPES = jnp.float32, bool, jnp.uint32  # the last for the words of a key


@dataclasses.dataclass(frozen=True)
class Operation:
    """A function of some arrays in several forms, which differ by rounding alone."""

    # The inputs that hold examples along `example_axis`, as all outputs then do.
    per_example: ClassVar[tuple[int, ...]] = ()
    example_axis: ClassVar[int] = 0

    def plain(self, *inputs: jax.Array) -> Arrays:
        """The formula, in stock primitives. Accelerators get this one."""
        raise NotImplementedError

    def on_cpu(self, *inputs: jax.Array) -> Arrays:
        """What XLA runs best on the CPU."""
        return self.plain(*inputs)

    def has_gpu_form(self) -> bool:
        return False

    def on_gpu(self, mesh: AbstractMesh, *inputs: jax.Array) -> Arrays:
        """For NVIDIA's GPUs, unless the program is exported. `mesh` holds all of its devices."""
        return self.plain(*inputs)

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        """For float32 arrays that are not empty."""
        raise NotImplementedError

    def has_kernel(self, *inputs: Any) -> bool:
        return True

    def results(self, *inputs: Any) -> Types:
        return tuple(_plain.trace(self, *inputs).jaxpr.out_avals)

    def jvp(self, inputs: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        live = [i for i, tangent in enumerate(tangents) if tangent is not None]
        varied = of_some(self._stock, inputs, live)
        pair: tuple[Arrays, Gaps] = jax.jvp(varied, pick(inputs, live), pick(tangents, live))
        return pair

    def transpose(self, inputs: Gaps, cotangents: Arrays) -> Gaps:
        """The cotangents of the inputs that are None, in which the operation is linear."""
        raise NotImplementedError(f"{self} is not linear")

    def run(self, *inputs: jax.Array) -> Arrays:
        for_gpu = self.has_gpu_form() and not only_stock_primitives.value
        if _has_typed_sharding(inputs):
            is_bound = for_gpu and _vary_alike(inputs)
        else:
            is_bound = for_gpu or is_tuned()
        return self.bind(*inputs) if is_bound else self._stock(*inputs)

    def _stock(self, *inputs: jax.Array) -> Arrays:
        plain, on_cpu = (functools.partial(form, self) for form in (_plain, _on_cpu))
        outputs: Arrays = by_platform(on_cpu, plain, *inputs)
        return outputs

    def bind(self, *inputs: jax.Array) -> Arrays:
        """As one equation of the trace."""
        outputs: Arrays = _primitive().bind(*inputs, operation=self, mode=Mode.current())
        return outputs


@dataclasses.dataclass(frozen=True)
class _Mapped(Operation):
    """`operation` under `jax.vmap`, over the first axis of the `mapped` inputs."""

    operation: Operation
    mapped: tuple[int, ...]

    def plain(self, *inputs: jax.Array) -> Arrays:
        return list(jax.vmap(self.operation.plain, self._axes(inputs))(*inputs))

    def on_cpu(self, *inputs: jax.Array) -> Arrays:
        return list(jax.vmap(self.operation.on_cpu, self._axes(inputs))(*inputs))

    def has_gpu_form(self) -> bool:
        return self.operation.has_gpu_form()

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        one = functools.partial(self.operation.native, kernel, [*map(_slice, results)])
        each = of_some(one, inputs, self.mapped)
        return list(lax.map(lambda slices: each(*slices), pick(inputs, self.mapped)))

    def has_kernel(self, *inputs: Any) -> bool:
        slices = [_slice(x) if i in self.mapped else x for i, x in enumerate(inputs)]
        return self.operation.has_kernel(*slices) and any(
            x.size >= _LEAST_SLICE for x in (*slices, *map(_slice, self.results(*inputs)))
        )

    def jvp(self, inputs: Arrays, tangents: Gaps) -> tuple[Arrays, Gaps]:
        axes = self._axes(inputs)
        return jax.vmap(self.operation.jvp, (axes, axes))(tuple(inputs), tuple(tangents))

    def transpose(self, inputs: Gaps, cotangents: Arrays) -> Gaps:
        each = jax.vmap(self.operation.transpose, (self._axes(inputs), 0))
        grads = enumerate(each(tuple(inputs), cotangents))
        return [g if g is None or i in self.mapped else g.sum(0) for i, g in grads]

    def _axes(self, inputs: Gaps) -> tuple[int | None, ...]:
        return tuple(0 if i in self.mapped else None for i in range(len(inputs)))


def pick(values: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[i] for i in places)


def of_some(
    fn: Callable[..., Arrays], inputs: Arrays, places: Sequence[int]
) -> Callable[..., Arrays]:
    """`fn` as a function of the inputs at `places`."""

    def varied(*some: jax.Array) -> Arrays:
        given = dict(zip(places, some, strict=True))
        return list(fn(*(given.get(i, x) for i, x in enumerate(inputs))))

    return varied


def stored(x: jax.Array) -> jax.Array:
    """Keep XLA from computing `x` anew inside each of its uses, or from folding it into them."""
    held: jax.Array = lax.optimization_barrier(x)
    return held


@functools.partial(jax.jit, static_argnums=0)
def _plain(operation: Operation, *inputs: jax.Array) -> Arrays:
    return list(operation.plain(*inputs))


@functools.partial(jax.jit, static_argnums=0)
def _on_cpu(operation: Operation, *inputs: jax.Array) -> Arrays:
    return list(operation.on_cpu(*inputs))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(operation: Operation, mode: Mode, *inputs: jax.Array) -> Any:
    return _primitive().bind(*inputs, operation=operation, mode=mode)


def _has_typed_sharding(inputs: Arrays) -> bool:
    """Then a gradient may need a sum over devices, which only JAX's own rules add."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in inputs)]
    return any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes)


def _vary_alike(inputs: Arrays) -> bool:
    """Whether this is `jax.shard_map`'s code for one device, and no gradient needs a sum."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in inputs]
    floats = (own for own, x in zip(axes, inputs, strict=True) if x.dtype != bool)
    is_local: bool = jax.sharding.get_abstract_mesh().are_all_axes_manual
    return is_local and all(own >= other for own in floats for other in axes)


def _slice(x: Any) -> Any:
    return jax.core.ShapedArray(x.shape[1:], x.dtype)


def _evaluate(*inputs: jax.Array, operation: Operation, mode: Mode) -> Any:
    with jax.disable_jit(False), mode.entered():
        return _compiled(operation, mode, *inputs)


def _results(*inputs: Any, operation: Operation, mode: Mode) -> Types:
    with mode.entered():
        return operation.results(*inputs)


def _lower(ctx: Any, *operands: Any, operation: Operation, mode: Mode, platform: str) -> Any:
    module, inputs = ctx.module_context, ctx.avals_in
    is_portable = module.lowering_parameters.for_export
    devices = getattr(module.axis_context, "num_devices", None)
    form: Callable[..., Arrays] = operation.on_cpu if platform == "cpu" else operation.plain
    if platform == "cuda" and operation.has_gpu_form() and not is_portable:
        form = functools.partial(operation.on_gpu, _mesh(inputs, devices))
    elif (
        platform == "cpu"
        and mode.kernels
        and not is_portable
        and devices == 1
        and all(x.size and x.dtype in _KERNEL_TYPES for x in (*inputs, *ctx.avals_out))
        and operation.has_kernel(*inputs)
    ):
        kernel = functools.partial(native.call, mode.kernels)
        form = functools.partial(operation.native, kernel, ctx.avals_out)
    with mode.entered():
        return mlir.lower_fun(form)(ctx, *operands)


def _mesh(inputs: Types, devices: int | None) -> AbstractMesh:
    meshes = jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in inputs)
    unnamed = AbstractMesh((devices or 1,), ("devices",), (jax.sharding.AxisType.Auto,))
    return next((mesh for mesh in meshes if not mesh.empty), unnamed)


def _jvp(inputs: Arrays, tangents: Any, *, operation: Operation, mode: Mode) -> Any:
    given = [None if type(t) is ad.Zero or t.dtype == jax.float0 else t for t in tangents]
    with mode.entered():
        if any(tangent is not None for tangent in given):
            outputs, found = operation.jvp(inputs, given)
        else:
            outputs = operation.run(*inputs)
            found = [None] * len(outputs)
    pairs = zip(outputs, found, strict=True)
    return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t for y, t in pairs]


def _transpose(cotangents: Any, *operands: Any, operation: Operation, mode: Mode) -> Gaps:
    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    with mode.entered():
        return operation.transpose(known, [*map(ad.instantiate_zeros, cotangents)])


def _batch(inputs: Arrays, axes: Sequence[Any], *, operation: Operation, mode: Mode) -> Any:
    mapped = tuple(i for i, axis in enumerate(axes) if axis is not None)
    inputs = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(inputs, axes, strict=True)]
    with mode.entered():
        if {*mapped} <= {*operation.per_example} and not _has_typed_sharding(inputs):
            outputs = _as_more_examples(operation, inputs, mapped)
            return outputs, [operation.example_axis] * len(outputs)
        outputs = _Mapped(operation, mapped).run(*inputs)
    return outputs, [0] * len(outputs)


def _as_more_examples(operation: Operation, inputs: Arrays, mapped: Sequence[int]) -> Arrays:
    axis, count, inputs = operation.example_axis, inputs[mapped[0]].shape[0], list(inputs)
    for i in operation.per_example:
        x = inputs[i]
        inputs[i] = jnp.moveaxis(x, 0, axis) if i in mapped else jnp.expand_dims(x, axis)
    both = count, inputs[operation.per_example[0]].shape[axis + 1]
    for i in operation.per_example:
        shape = inputs[i].shape
        whole = jnp.broadcast_to(inputs[i], (*shape[:axis], *both, *shape[axis + 2 :]))
        inputs[i] = lax.collapse(whole, axis, axis + 2)
    return [y.reshape(*y.shape[:axis], *both, *y.shape[axis + 1 :]) for y in operation.run(*inputs)]


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive  # slow to import

    primitive = Primitive("fnn_operation")
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(_results)
    mlir.register_lowering(primitive, functools.partial(_lower, platform="other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform=platform), platform)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive
