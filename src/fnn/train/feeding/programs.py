"""Compiled functions that are never stale, and that a long sweep does not pile up.

`jax.jit` finds a compilation by the function's identity, and so misses a change in what the
function reads. Here each call of `fit` traces anew, and finds the compilation by the trace.
"""

import collections
import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.paths import Tree
from fnn.parallel.devices import sharding_of
from fnn.train.feeding.traces import Identity, identify

MAX_RESIDENT_STEPS = 4096
# Programs kept for later calls. A call keeps all of its own besides.
_KEPT = 16

_programs: collections.OrderedDict[Hashable, "Program"] = collections.OrderedDict()


class Program:
    """A trace of `fn(fixed, carry, batch) -> (carry, row)`. Running it uses up `carry`.

    Attributes:
        carry, row: The shapes of the results.
        steady: Whether `carry` keeps its types, as `many` needs.
        pace: The steps that fit in a dispatch, as last measured.
    """

    def __init__(self, fn: Callable[..., Any], given: Tree, results: Tree) -> None:
        self.carry, self.row = results
        self.steady = signature(given) == signature(self.carry)
        self.pace = 1
        shape = self.row

        def many(
            fixed: Tree, carry: Tree, arrays: Tree, order: Any, bounds: jax.Array, size: int
        ) -> tuple[Tree, jax.Array]:
            """The steps on batches `bounds[0]` to `bounds[1]` of `arrays`, and a row for each."""

            def body(i: jax.Array, loop: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
                carry, row = fn(fixed, loop[0], _batch(arrays, order, i * size, size))
                return carry, lax.dynamic_update_index_in_dim(loop[1], row.values, i - bounds[0], 0)

            rows = jnp.zeros((MAX_RESIDENT_STEPS, *shape.values.shape), shape.values.dtype)
            # The bounds are traced, so every stretch runs the same code and gives the same bits.
            return lax.fori_loop(bounds[0], bounds[1], body, (carry, rows))

        self.one = jax.jit(fn, donate_argnums=(1,) if self.steady else ())
        self.many = jax.jit(many, static_argnums=5, donate_argnums=1)


def trace(fn: Callable[..., Any], *arguments: Tree) -> tuple[Program, Identity]:
    """`fn` as it is now, on `(fixed, carry, batch)`. It shares an equal trace's compilations."""
    if jax.config.jax_disable_jit:  # someone is debugging, and wants `fn` itself to run
        return Program(fn, arguments[1], fn(*arguments)), Identity(None, None)
    jaxpr, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*arguments)
    identity, structure = identify(jaxpr), jax.tree.structure(results)
    key = identity, jax.tree.structure(arguments), structure
    # It is compiled on first use, by when the user may have written to an array that it holds.
    constants = [
        x if isinstance(x, jax.Array | jax.Ref) else copy.deepcopy(x) for x in jaxpr.consts
    ]

    def step(*args: Tree) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(structure, leaves)

    _programs[key] = program = _programs.pop(key, None) or Program(step, arguments[1], results)
    while len(_programs) > _KEPT:
        _programs.popitem(last=False)
    return program, Identity((identity.equations, structure), identity.opaque)


def run_once(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`fn(tree)`, compiled, for a function that holds code of the user's."""
    program, _ = trace(lambda fixed, carry, _: (carry, fn(fixed)), tree, (), ())
    return program.one(tree, (), ())[1]


def run(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`fn(tree)`, compiled, for a function of fnn's own that reads nothing else."""
    return _jitted(fn, signature(tree))(tree)


def signature(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((x.shape, x.dtype, getattr(x, "weak_type", False)) for x in leaves)


def shapes(tree: Tree) -> Tree:
    """The types and placements of `tree`, which hold no memory."""

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind, sharding = jax.typeof(leaf), sharding_of(leaf)
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, weak_type=kind.weak_type, sharding=sharding
        )

    return jax.tree.map(shape, tree)


@functools.lru_cache(maxsize=2 * _KEPT)
def _jitted(fn: Callable[[Tree], Tree], _: Hashable) -> Callable[[Tree], Tree]:
    # A function of its own, with which JAX drops the compilation.
    return jax.jit(functools.partial(fn))


def _batch(arrays: Tree, order: jax.Array | None, start: jax.Array, size: int) -> Tree:
    if order is None:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), arrays)
    rows = lax.dynamic_slice_in_dim(order, start, size)
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), arrays)
