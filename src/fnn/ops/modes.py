"""Which forms the operations take while they are traced."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
from jax import lax

from fnn.ops import native
from fnn.stock import only_stock_primitives

P = ParamSpec("P")
T = TypeVar("T")
# Stands in for a formula. It is given that formula, and then its arguments.
Form: TypeAlias = Callable[..., jax.Array]

_kernels = jax.make_user_context(None)
_forms = jax.make_user_context(())


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Trace fnn's layers and operations to stock JAX primitives only.

    It is for tools that go through a traced program (a jaxpr) and have no rule for fnn's own
    primitives, such as `jax.experimental.jet` and `checkify`'s float checks. Results differ by
    rounding, and in that a NaN loss of weight zero makes the gradient NaN. It holds for the current
    thread, and a jitted function is traced once inside it and once outside.

    Yields:
        Nothing. It is used in a `with` statement, or as a decorator.

    >>> x, w = jnp.ones((1, 5, 2)), jnp.ones((3, 2, 4))
    >>> with fnn.ops.plain():
    ...     text = str(jax.make_jaxpr(fnn.ops.conv)(x, w))
    >>> "conv_general_dilated" in text
    True
    """
    with only_stock_primitives(True):
        yield


def replaceable(formula: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """Mark an operation that an exporter may know as a whole, and give a form of its own."""

    @functools.wraps(formula)
    def operation(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        form: Form | None = dict(_forms.value).get(operation)
        return form(formula, *args, **kwargs) if form else formula(*args, **kwargs)

    return operation


@contextlib.contextmanager
def replaced(forms: Mapping[Callable[..., Any], Form]) -> Iterator[None]:
    """Trace these `replaceable` operations in other forms."""
    with _forms(tuple(forms.items())):
        yield


def is_tuned() -> bool:
    """Whether to trace forms that are tuned for the CPU."""
    device = jax.config.jax_default_device or jax.default_backend()
    return not only_stock_primitives.value and getattr(device, "platform", device) == "cpu"


def by_platform(on_cpu: Callable[..., T], plain: Callable[..., T], *inputs: Any) -> T:
    """`on_cpu` in a program for the CPU. What is traced there may yet be lowered for another."""
    if not is_tuned():
        return plain(*inputs)
    chosen: T = lax.platform_dependent(*inputs, cpu=on_cpu, default=plain)
    return chosen


@dataclasses.dataclass(frozen=True)
class Mode:
    """The settings under which an operation was traced. It is differentiated and lowered later.

    `kernels` is an instruction set, or "" for none.
    """

    kernels: str
    precision: Any
    x64: bool

    @classmethod
    def current(cls) -> "Mode":
        kernels = native.choice().name if _kernels.value is None else _kernels.value
        return cls(
            kernels or "", jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            _kernels(self.kernels),
            jax.default_matmul_precision(self.precision),
            jax.enable_x64(self.x64),
        ):
            yield
