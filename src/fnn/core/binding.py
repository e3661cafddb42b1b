"""The bookkeeping of one call: whose key is whose, and where an effect is allowed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.dtypes import Precision, cast_floats, narrowed, to_array
from fnn.core.emissions import Emissions
from fnn.core.errors import EffectError, Error, ShapeError
from fnn.core.keys import check_key, fold
from fnn.core.paths import describe, join
from fnn.core.taps import Taps, trace_state

_BOUNDARY = """\
inside a JAX transform (scan, cond, checkpoint, jit, vmap) that began within the model, where \
the effect would be repeated or lost. Pass the state through the transform:

    p, ctx = fnn.unbind(self.block)
    y, ctx = jax.checkpoint(self.block.run)(p, ctx, x)   # in a scan, carry ctx
    fnn.commit(self.block, ctx)"""


class Frame:
    """What the modules of one call share. `outer` is the bound module that `run` was called on."""

    def __init__(
        self,
        key: jax.Array | None,
        buffers: dict[str, jax.Array],
        outer: "Binding | None",
        taps: Taps | None,
        step: jax.typing.ArrayLike | None,
    ) -> None:
        self.key = key
        self.step: jax.typing.ArrayLike | None = (
            outer.frame.step if step is None and outer else step
        )
        self.buffers = buffers
        self.outer = outer
        self.taps: Taps | None = taps or (outer.frame.taps if outer else None)
        self.emissions = Emissions()
        self.open = True
        self.derived: Mapping[str, jax.Array] = {}  # parametrized weights that are given, by path
        self.called = False
        self.loans: dict[Binding, jax.Array | None] = {}
        self.cached_reads: set[str] = set()
        self._trace = trace_state()

    def in_transform(self) -> bool:
        return trace_state() != self._trace


class Binding:
    """One module's place in a call.

    Its key derives from its parent's and its own name, and advances each time the module is called
    again. `run` treats its root the same way, so a block draws the same numbers whether it is
    called directly or through `unbind` and `run`.
    """

    _key: jax.Array | None
    _advances: int
    _draws: int
    _used: bool
    _adopted: bool

    def __init__(
        self, module: Any, frame: Frame, parent: "Binding | None", name: str, train: bool
    ) -> None:
        self.module = module
        self.frame = frame
        self.parent = parent
        self.name = name
        self.train = train and not module._fnn_settings.evaluating
        self.own_precision: Precision | None = module._fnn_settings.precision
        if self.own_precision:
            self.own_precision.check_available()
        above = parent or frame.outer
        self.precision: Precision | None = self.own_precision or (
            above.precision if above else None
        )
        self.running = False
        self.path: str = join(parent.path, name) if parent else ""
        self.params: dict[str, jax.Array] = {}
        self.derived: dict[str, jax.Array] = {}  # what the layer sees of parametrized ones
        self.first_emission = 0  # of the call that is running
        self._children: list[Binding] = []
        self._restart(None)
        if parent:
            parent._children.append(self)

    @property
    def full_path(self) -> str:
        """The path from the outermost model, across `unbind`."""
        return join(self.frame.outer.full_path, self.path) if self.frame.outer else self.path

    @property
    def label(self) -> str:
        kind = type(self.module).__name__
        return f"{self.full_path} ({kind})" if self.full_path else kind

    def lineage(self) -> Iterator["Binding"]:
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def all_derived(self) -> dict[str, jax.Array]:
        """The parametrized weights at and below this module, by their paths from it."""
        found = {**self.derived}
        for child in self._children:
            found |= {join(child.name, path): x for path, x in child.all_derived().items()}
        return found

    def parameter(self, name: str) -> jax.Array:
        """One of the module's own parameters, in the type that it computes in."""
        array = self.derived.get(name, self.params[name])
        if self.precision and not self.module._fnn_keeps_precision:
            array = cast_floats(array, self.precision.compute)
        return array

    def check_effect(self, effect: str) -> None:
        if not self.frame.open:
            problem = "after its call had returned; a bound module must not outlive the call"
        elif self.frame.in_transform():
            problem = _BOUNDARY
        elif any(binding in self.frame.loans for binding in self.lineage()):
            problem = "between fnn.unbind and fnn.commit; commit first, or go through run"
        else:
            return
        raise EffectError(f"{effect} {problem}", layer=self.label)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """One call of the module. An error that passes through is told which layer it is from."""
        self.enter()
        self.running, self.first_emission = True, len(self.frame.emissions.values)
        try:
            with jax.named_scope(self.name or type(self.module).__name__):
                yield
        except Error as error:
            error.layer = error.layer or self.label
            raise
        except Exception as error:
            if not any(note.startswith("in layer ") for note in getattr(error, "__notes__", ())):
                error.add_note(f"in layer {self.label}")
                for hint in _hints(error):
                    error.add_note(hint)
            raise
        finally:
            self.running = False

    def rewind(self) -> None:
        """Go back to the keys of the first call, which parametrizations have run before."""
        self._restart(None)
        self.frame.called = False
        self.frame.emissions.early = len(self.frame.emissions.values)

    def enter(self) -> None:
        """Begin a call of this module, on a key that no earlier call has used."""
        if self._used:
            self._advance()
        self._mark_used()
        self.frame.called = True

    def finish(self) -> None:
        """Leave the root on a key for the next call. One that it adopted last is that already."""
        if self._used or not self._adopted:
            self._advance()

    def key(self) -> jax.Array | None:
        if self._key is None:
            source = self.parent.key() if self.parent else self.frame.key
            if source is None:
                return None
            self._key = check_key(source)
            if self.parent:
                self._key = fold(source, self.name)
        # Deferred until now, so that calls that draw nothing add nothing to the trace.
        for _ in range(self._advances):
            self._key = fold(self._key, "/next")
        self._advances = 0
        return self._key

    def adopt(self, key: jax.Array) -> None:
        """Go on from the key that `run` returned."""
        self._restart(check_key(key))
        self._adopted = True

    def draw(self) -> jax.Array:
        self.check_effect("drew a random key")
        key = self.key()
        if key is None:
            outer = self.frame.outer
            while outer and outer.frame.key is None:
                outer = outer.frame.outer
            if outer and outer.frame.loans.get(outer, True) is None:
                raise EffectError(f"drew a random key {_BOUNDARY}", layer=self.label)
            raise EffectError(
                "needs a random key, and the Context has none. "
                f"Use run with fnn.Context(train={self.train}, key=jax.random.key(0)).",
                layer=self.label,
            )
        self._mark_used()
        self._draws += 1
        return fold(key, "/draw", str(self._draws))

    def read(self, name: str) -> jax.Array:
        path = join(self.path, name)
        if self.frame.in_transform():
            self.frame.cached_reads.add(path)
        return self.frame.buffers[path]

    def write(self, name: str, value: jax.typing.ArrayLike) -> None:
        self.check_effect(f"wrote the buffer {name!r}")
        path, new = join(self.path, name), to_array(value, f"the buffer {name!r}")
        if path in self.frame.cached_reads:
            raise EffectError(
                f"wrote the buffer {name!r} after a JAX transform had read it. JAX may reuse that "
                "trace with the old value. Read .value outside the transform and pass it in.",
                layer=self.label,
            )
        old = self.frame.buffers[path]
        truncates = jnp.issubdtype(new.dtype, jnp.inexact) > jnp.issubdtype(old.dtype, jnp.inexact)
        if new.shape != old.shape or truncates:
            raise ShapeError(
                f"the buffer {name!r} is {describe(old)}; got {describe(new)}", layer=self.label
            )
        self.frame.buffers[path] = jax.lax.stop_gradient(
            narrowed(new, old.dtype, f"the buffer {name!r}")
        )

    def _advance(self) -> None:
        self._restart(self._key, self._advances + 1)

    def _mark_used(self) -> None:
        for binding in self.lineage():
            binding._used = True

    def _restart(self, key: jax.Array | None, advances: int = 0) -> None:
        self._key, self._advances, self._draws = key, advances, 0
        self._used = self._adopted = False
        for child in self._children:
            child._restart(None)


def _hints(error: Exception) -> Iterator[str]:
    """What to write in place of a habit from PyTorch."""
    if isinstance(error, AttributeError) and error.name == "training":
        yield "A module has no mode of its own. Ask fnn.is_training(self)."
    if isinstance(error, TypeError | AttributeError) and "BoundBuffer" in str(error):
        yield "A Buffer is not an array. Read it with .value, and write it with .set(array)."
