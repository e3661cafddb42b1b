"""Hand-written backward passes that, unlike `jax.custom_vjp`, keep forward mode and `vmap`.

The tangent is one opaque primitive. Transposing it runs the hand-written pass, and anything else
that JAX may ask of it falls back on differentiating the plain form.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir

Arrays: TypeAlias = Sequence[jax.Array]


def stored(x: jax.Array) -> jax.Array:
    """Keep XLA from computing `x` anew inside each of its uses, or from folding it into them."""
    held: jax.Array = jax.lax.optimization_barrier(x)
    return held


@dataclasses.dataclass(frozen=True)
class Passes:
    """One function of some arrays, three ways.

    `plain(*inputs)` gives the outputs. `forward(*inputs)` gives them too, and other arrays to save.
    `backward(inputs, saved, cotangents)` gives a gradient for each input; XLA drops unused ones.
    """

    plain: Callable[..., Arrays]
    forward: Callable[..., tuple[Arrays, Arrays]]
    backward: Callable[[Arrays, Arrays, Arrays], Arrays]

    def __call__(self, *inputs: jax.Array) -> Arrays:
        # Under shard_map, a gradient may need a sum over devices that only JAX's own rules add.
        if jax.sharding.get_abstract_mesh().manual_axes:
            return self.plain(*inputs)
        outputs: Arrays = _apply(self, *inputs)
        return outputs


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(passes: Passes, *inputs: jax.Array) -> Arrays:
    return list(passes.forward(*inputs)[0])


@functools.partial(_apply.defjvp, symbolic_zeros=True)
def _apply_jvp(passes: Passes, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    outputs, saved = passes.forward(*inputs)
    live = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero))
    types = tuple(jax.typeof(output).to_tangent_aval() for output in outputs)
    operands = *inputs, *saved, *(tangents[i] for i in live)
    rule = _Rule(passes, len(inputs), live, types)
    return list(outputs), list(_tangent().bind(*operands, rule=rule))


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The primitive's operands are `count` inputs, the saved arrays, and the `live` tangents."""

    passes: Passes
    count: int
    live: tuple[int, ...]
    types: tuple[Any, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        def of_live(*live: jax.Array) -> list[jax.Array]:
            given = dict(zip(self.live, live, strict=True))
            return list(self.passes.plain(*(given.get(i, operands[i]) for i in range(self.count))))

        primals = tuple(operands[i] for i in self.live)
        return list(jax.jvp(of_live, primals, operands[-len(self.live) :])[1])


def _evaluate(*operands: jax.Array, rule: _Rule) -> Arrays:
    return rule(*operands)


def _transpose(cotangents: Arrays, *operands: Any, rule: _Rule) -> list[jax.Array | None]:
    known, tangents = operands[: -len(rule.live)], operands[-len(rule.live) :]
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    grads = rule.passes.backward(known[: rule.count], known[rule.count :], cotangents)
    wanted = zip(rule.live, map(ad.is_undefined_primal, tangents), strict=True)
    return [None] * len(known) + [grads[i] if linear else None for i, linear in wanted]


def _jvp(operands: Arrays, tangents: Arrays, *, rule: _Rule) -> Any:
    return jax.jvp(rule, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    operands: Arrays, axes: Sequence[int | None], *, rule: _Rule
) -> tuple[Arrays, list[int]]:
    return jax.vmap(rule, tuple(axes))(*operands), [0] * len(rule.types)


@functools.cache
def _tangent() -> Any:
    from jax.extend.core import Primitive  # slow to import

    tangent = Primitive("fnn_tangent")
    tangent.multiple_results = True
    tangent.def_impl(_evaluate)
    tangent.def_abstract_eval(lambda *_, rule: rule.types)
    mlir.register_lowering(tangent, mlir.lower_fun(_evaluate))
    ad.primitive_transposes[tangent] = _transpose
    ad.primitive_jvps[tangent] = _jvp
    batching.primitive_batchers[tangent] = _batch
    return tangent
