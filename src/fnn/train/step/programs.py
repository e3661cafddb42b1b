"""Compiled functions that are never stale, and that a long sweep does not pile up.

`jax.jit` finds a compilation by the function's identity, and so misses a change in what the
function reads. Here each call of `fit` traces anew, and finds the compilation by the trace.
"""

import collections
import copy
import functools
import importlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.paths import Tree
from fnn.parallel.devices import sharding_of
from fnn.train.step.traces import identify

_MAX_STEPS = 4096
# What the rows of one dispatch may take, which large tallies reach in fewer steps.
_ROWS_BYTES = 2**21
# XLA gathers small batches several times faster together than one by one inside the loop.
_GATHERED_BYTES = 2**18
# The steps whose programs are kept for later calls.
_KEPT = 16

_programs: weakref.WeakValueDictionary[Hashable, "Program"] = weakref.WeakValueDictionary()
# Under the first program of a step, its programs for all shapes. The last used comes last.
_kept: collections.OrderedDict["Program", set["Program"]] = collections.OrderedDict()


class Program:
    """A trace of `fn(fixed, carry, batch) -> (carry, row)`. Running it uses up `carry`.

    Attributes:
        one: Takes the arguments of `fn`.
        many: Takes `(fixed, carry, arrays, order, bounds, size)`; see `_many`.
        carry, row: The shapes of the results.
        steady: Whether `carry` keeps its types, as `many` needs.
        max_steps: The most steps that `many` takes at once.
        pace: The steps that fit in a dispatch, as last measured.
    """

    def __init__(self, fn: Callable[..., Any], given: Tree, results: Tree) -> None:
        self.carry, self.row = results
        self.steady = signature(given) == signature(self.carry)
        self.pace = 1
        self.one = jax.jit(fn, donate_argnums=(1,) if self.steady else ())
        row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.row))
        self.max_steps: int = min(max(_ROWS_BYTES // max(row_bytes, 1), 1), _MAX_STEPS)
        many = functools.partial(_many, fn, self.row, self.max_steps)
        self.many = jax.jit(many, static_argnums=5, donate_argnums=1)


def trace(
    fn: Callable[..., Any], *arguments: Tree, first: Program | None = None
) -> tuple[Program, Hashable]:
    """`fn` as it is now, on `(fixed, carry, batch)`. It shares an equal trace's compilations.

    Also returns a value that stays equal while `fn` computes the same. The program is kept as long
    as `first`, an earlier one of the same function.
    """
    if jax.config.jax_disable_jit:  # someone is debugging, and wants `fn` itself to run
        return Program(fn, arguments[1], fn(*arguments)), None
    jaxpr, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*arguments)
    identity, structure = identify(jaxpr), jax.tree.structure(results)
    key = identity, jax.tree.structure(arguments), structure
    if (program := _programs.get(key)) is None:
        program = _programs[key] = Program(_evaluating(jaxpr, structure), arguments[1], results)
    _kept.setdefault(first or program, set()).add(program)
    _kept.move_to_end(first or program)
    while len(_kept) > _KEPT:
        _kept.popitem(last=False)
    return program, (identity.equations, structure)


def run_once(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`fn(tree)`, compiled, for a function that holds code of the user's."""
    program, _ = trace(lambda fixed, carry, _: (carry, fn(fixed)), tree, (), ())
    return program.one(tree, (), ())[1]


def run(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`fn(tree)`, compiled, for a function of fnn's own that reads nothing else."""
    return _jitted(fn, signature(tree))(tree)


def load_extensions() -> None:
    """Importing these adds to the key of JAX's caches, so what ran before would compile again."""
    importlib.import_module("jax.extend.core")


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


def _evaluating(jaxpr: Any, structure: Any) -> Callable[..., Any]:
    # It is compiled on first use, by when the user may have written to an array that it holds. And
    # while JAX's own narrowed copy of a float64 array lives, every later trace gets that copy.
    constants = [
        x if isinstance(x, jax.Array | jax.Ref) else copy.deepcopy(x) for x in jaxpr.consts
    ]
    jaxpr = jaxpr.replace(consts=constants)

    def step(*arguments: Tree) -> Any:
        leaves = jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, leaves)

    return step


def _many(
    fn: Callable[..., Any],
    row: Any,
    max_steps: int,
    fixed: Tree,
    carry: Tree,
    arrays: Tree,
    order: jax.Array | None,
    bounds: jax.Array,
    size: int,
) -> Any:
    """The steps on batches `bounds[0]` to `bounds[1]` of `arrays`, and their rows, stacked.

    The bounds are traced, so every stretch runs the same code and gives the same bits.
    """

    def steps(batch: Callable[[jax.Array], Tree], first: Any, last: Any, loop: Tree) -> Any:
        def body(i: jax.Array, loop: Tree) -> Any:
            carry, row = fn(fixed, loop[0], batch(i))
            put = functools.partial(lax.dynamic_update_index_in_dim, index=i - begin, axis=0)
            return carry, jax.tree.map(put, loop[1], row)

        return lax.fori_loop(first, last, body, loop)

    begin, end = bounds
    loop = carry, jax.tree.map(lambda x: jnp.zeros((max_steps, *x.shape), x.dtype), row)
    if order is None:
        return steps(lambda i: _rows(arrays, i * size, size), begin, end, loop)
    batches, nbytes = len(order) // size, sum(x.nbytes for x in jax.tree.leaves(arrays))
    together = min(batches, _GATHERED_BYTES * batches // max(nbytes, 1))
    if together < 2:
        return steps(lambda i: _gather(arrays, _rows(order, i * size, size)), begin, end, loop)

    def group(number: jax.Array, loop: Tree) -> Any:
        first = begin + number * together
        start = jnp.minimum(first, batches - together)
        held = _gather(arrays, _rows(order, start * size, together * size))
        last = jnp.minimum(first + together, end)
        return steps(lambda i: _rows(held, (i - start) * size, size), first, last, loop)

    return lax.fori_loop(0, -((begin - end) // together), group, loop)


def _rows(arrays: Tree, start: jax.Array, count: int) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, count), arrays)


def _gather(arrays: Tree, rows: jax.Array) -> Tree:
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), arrays)
