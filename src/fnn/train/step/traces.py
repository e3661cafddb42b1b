"""Whether two traces are the same computation."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from fnn.core.keys import unwrap_key

# These say how to differentiate an equation, which no longer happens to a traced step. Each trace
# makes them anew.
_DERIVATIVE_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}


class Identity(NamedTuple):
    """All that a jaxpr computes with. `opaque` has what cannot be looked into: host callbacks."""

    equations: Hashable
    opaque: Hashable


def identify(jaxpr: Any) -> Identity:
    """Equal for two closed jaxprs only if their equations, options and constants all are."""
    reader = _Reader()
    return Identity(reader.jaxpr(jaxpr), tuple(reader.opaque))


class _Reader:
    def __init__(self) -> None:
        from jax.extend import core

        self.opaque: list[Hashable] = []
        self._core: Any = core
        self._read: dict[int, tuple[Any, Hashable]] = {}

    def jaxpr(self, closed: Any) -> Hashable:
        if id(closed) not in self._read:
            self._read[id(closed)] = closed, self._equations(closed)
        return self._read[id(closed)][1]

    def _equations(self, closed: Any) -> Hashable:
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers: dict[int, int] = {}

        def define(variables: Any) -> Hashable:
            for variable in variables:
                numbers[id(variable)] = len(numbers)
            return tuple(variable.aval for variable in variables)

        def use(atom: Any) -> Hashable:
            if isinstance(atom, self._core.Literal):
                return atom.aval, self._array(atom.val)
            return numbers[id(atom)]

        parts = [define([*jaxpr.constvars, *jaxpr.invars])]
        parts += map(self._array, getattr(closed, "consts", ()))
        for eqn in jaxpr.eqns:
            skipped = _DERIVATIVE_RULES.get(eqn.primitive.name, ())
            options = [(k, self._option(v)) for k, v in eqn.params.items() if k not in skipped]
            inputs = tuple(map(use, eqn.invars))
            parts.append((eqn.primitive, eqn.ctx, *options, inputs, define(eqn.outvars)))
        return *parts, *map(use, jaxpr.outvars)

    def _option(self, value: Any) -> Hashable:
        if isinstance(value, self._core.ClosedJaxpr | self._core.Jaxpr):
            return self.jaxpr(value)
        if isinstance(value, tuple | list):
            return type(value), *map(self._option, value)
        if isinstance(value, float | complex | np.ndarray | jax.Array):
            return self._array(value)
        try:
            hash(value)
        except TypeError:
            return self._set_aside(object())
        if callable(value):
            return self._set_aside(value)
        return id(type(value)), value

    def _array(self, value: Any) -> Hashable:
        if isinstance(value, jax.Ref):  # its contents are read when the step runs
            return self._set_aside(id(value))
        array = np.asarray(unwrap_key(value), order="C")
        data = array.reshape(-1).view(np.uint8).data
        return array.dtype, array.shape, xxhash.xxh3_128_digest(data)

    def _set_aside(self, value: Hashable) -> Hashable:
        self.opaque.append(value)
        return "opaque"
