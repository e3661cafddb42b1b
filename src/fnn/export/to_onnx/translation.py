"""Going through a jaxpr, and giving each equation to the rule for its primitive."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import onnx_ir as ir
from jax.extend.core import Literal, jaxprs_in_params

from fnn.core.errors import ArgumentError
from fnn.core.keys import is_key
from fnn.core.paths import join
from fnn.export.to_onnx.arrays import Array, Order, Unsupported
from fnn.export.to_onnx.graph import SMALL, Graph
from fnn.ops.windows import is_free

# Called with a Step, the operands, and the primitive's parameters by keyword.
Rule: TypeAlias = Callable[..., Array | Sequence[Array]]
RULES: dict[str, Rule] = {}
_LOOPS = "scan", "while"


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, translate))
        return translate

    return register


@dataclasses.dataclass(frozen=True)
class Step:
    """What a rule knows of its equation: the `primitive`, and the shapes and types of `results`.

    `layers` has the name of the class of each of the model's layers, by path.
    """

    graph: Graph
    layers: Mapping[str, str]
    layer: str = ""
    primitive: str = ""
    results: Sequence[Any] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.results[0].shape)

    @property
    def dtype(self) -> Any:
        return self.results[0].dtype

    def result(self, value: ir.Value, order: Order | None = None, index: int = 0) -> Array:
        """`value`, as one of the results."""
        shape, dtype = self.results[index].shape, self.results[index].dtype
        return Array(self.graph, value, range(len(shape)) if order is None else order, shape, dtype)

    def trace(self, fn: Callable[..., Any], *operands: Array) -> list[Array]:
        """Translate a JAX function of the operands, which is made of simpler primitives."""
        specs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        return self.inline(jax.jit(fn).trace(*specs).lojax.jaxpr, *operands)

    def inline(self, closed: Any, *operands: Any, constants: Sequence[Any] = ()) -> list[Array]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", constants)
        given = [*map(self._constant, constants), *operands]
        arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> Any:
            dtype = atom.aval.dtype
            if isinstance(atom, Literal):
                return self._constant(np.asarray(atom.val).astype(dtype))
            return arrays[atom]

        for equation in jaxpr.eqns:
            step = dataclasses.replace(
                self,
                layer=self._layer_of(str(equation.source_info.name_stack)),
                primitive=equation.primitive.name,
                results=[var.aval for var in equation.outvars],
            )
            self.graph.layer = step.layer
            try:
                results = step._translate(equation, [*map(read, equation.invars)])
            except Unsupported as error:
                raise step._refusal(error) from None
            arrays.update(zip(equation.outvars, results, strict=True))
        self.graph.layer = self.layer
        return [*map(read, jaxpr.outvars)]

    def _translate(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        if all(0 in result.shape for result in self.results):  # or none, as of a debugging print
            return [self._empty(result) for result in self.results]
        keyed = any(map(is_key, [*operands, *self.results]))
        is_call = self.primitive not in _LOOPS and any(jaxprs_in_params(equation.params))
        needs_jax = self.primitive not in RULES or (keyed and not is_call)
        is_constant = self._is_constant(equation, operands)
        if is_constant and (needs_jax or self.primitive in _LOOPS):
            return self._computed(equation, operands)
        if needs_jax:
            raise Unsupported("random numbers" if keyed else "it")
        found = RULES[self.primitive](self, *operands, **equation.params)
        results = [found] if isinstance(found, Array) else found
        if is_constant and not is_call and any(y.contents is None for y in results):
            stored = sum(x.contents.size for x in operands)
            if sum(result.size for result in self.results) <= stored + SMALL:
                return self._computed(equation, operands)
        return results

    def _computed(self, equation: Any, operands: list[Any]) -> list[Any]:
        given = [x if is_key(x) else _contents(x) for x in operands]
        results = equation.primitive.bind(*given, **equation.params)
        return [*map(self._constant, jax.tree.leaves(results))]

    def _is_constant(self, equation: Any, operands: list[Any]) -> bool:
        """Then it needs no rule, since JAX can compute it now."""
        if equation.effects or _has_free_size(equation):
            return False
        return all(is_key(x) or x.contents is not None for x in operands)

    def _constant(self, array: Any) -> Any:
        return array if is_key(array) else Array.of(self.graph, array)

    def _empty(self, result: Any) -> Array:
        zero = Array.of(self.graph, np.zeros((), result.dtype))
        return zero.broadcast(result.shape, ())

    def _layer_of(self, scopes: str) -> str:
        """A layer's scope is its name in its parent. Others, such as `vmap(...)`, are skipped."""
        layer = path = self.layer
        for name in scopes.replace("(", "/").replace(")", "/").split("/"):
            longer = join(path, name)
            if longer in self.layers:
                layer = path = longer
            elif any(known.startswith(f"{longer}/") for known in self.layers):
                path = longer
        return layer

    def _refusal(self, error: Unsupported) -> ArgumentError:
        kind = self.layers[self.layer]
        return ArgumentError(
            f"cannot export JAX's primitive {self.primitive!r} to ONNX: there is no form for "
            f"{error}. Compute this in another way, or export a program with fnn.export.inference.",
            layer=f"{self.layer} ({kind})" if self.layer else kind,
        )


def _has_free_size(equation: Any) -> bool:
    sizes = [n for var in (*equation.invars, *equation.outvars) for n in var.aval.shape]
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return is_free(*sizes, *equation.params.values()) or any(map(_has_free_size, inner))


def _contents(x: Array) -> Any:
    compact = x.compact(range(x.ndim)).const_value
    assert compact is not None
    return np.broadcast_to(compact.numpy(), x.shape).astype(x.dtype)
