"""Optimizers on the stacked copies of a `Repeat`."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnn.checks.arguments import check_int
from fnn.core.declarations import Param, stacked_axes
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, declared
from fnn.core.paths import Selector, Tree, choose, flatten, refill
from fnn.optim.arguments import extended, translated
from fnn.optim.averaging import is_ema
from fnn.optim.search import find
from fnn.optim.selection import still

# The states of optimizers that go by shapes or norms. LAMB's and LARS's cannot be told from others.
_SHAPE_AWARE = {
    optax.contrib.MuonState: "Muon",
    optax.contrib.GaLoreState: "GaLore",
    optax.FactoredState: "Adafactor",
    optax.ScaleBySM3State: "SM3",
    optax.ScaleByNovogradState: "NovoGrad",
}


def per_copy(
    model: Module, optimizer: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that it sees each copy in an `fnn.nn.Repeat` as a separate parameter.

    `Repeat` stacks the parameters of its copies on a first axis. Muon would therefore take the
    stacked biases for a matrix, and LAMB would take one norm over all layers. With this wrapper,
    any optimizer does what it would do if the layers were written out. Optimizers that work element
    by element, such as Adam, do not need it.

    Args:
        model: The model that is trained, which tells which parameters are stacked.
        optimizer: Any optax transformation. It sees the stack at `path` as a list of arrays, with
            the paths `path/0`, `path/1` and so on.

    Returns:
        An optax optimizer that takes and updates the stacked parameters.

    >>> tower = fnn.nn.Repeat(fnn.nn.Linear(1, 1, bias=False), 2)
    >>> optimizer = fnn.optim.per_copy(tower, optax.clip_by_block_rms(1.0))
    >>> params = grads = {"weight": jnp.array([0.5, 4.0]).reshape(2, 1, 1)}
    >>> optimizer.update(grads, optimizer.init(params))[0]["weight"].ravel()
    Array([0.5, 1. ], dtype=float32)
    """
    inner, depths = extended(optimizer), _depths(model)

    def apart(tree: Tree) -> Tree:
        return refill(tree, {p: _unstack(x, depths.get(p, 0)) for p, x in flatten(tree).items()})

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        def together(tree: Tree) -> Tree:
            return jax.tree.map(lambda _, copies: _stack(copies), grads, tree)

        extra = translated(extra, apart, together)
        updates, state = inner.update(apart(grads), state, apart(params), **extra)
        return together(updates), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(apart(params)), update)


def freeze_copies(
    model: Module,
    optimizer: optax.GradientTransformation,
    selector: Selector,
    copies: Iterable[int],
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that it leaves some copies in an `fnn.nn.Repeat` exactly as they are.

    `Repeat` stacks its copies in one array for each parameter, which `fnn.optim.freeze` could only
    freeze whole. The frozen copies get no optimizer state, such as Adam's moments.

    Args:
        model: The model that is trained, which tells which parameters are stacked.
        optimizer: The optax optimizer, which sees the stacks without the frozen copies. It may
            include `fnn.optim.per_copy`, but `fnn.optim.ema` must go outside this function.
        selector: Picks stacked parameters with globs, as in `fnn.select`. It is usually the path of
            the `Repeat`.
        copies: The indices of the copies to freeze. Negative ones count from the end.

    Returns:
        An optax optimizer for all the parameters, whose updates are zero for the frozen copies.

    Raises:
        ArgumentError: A glob matches nothing, or a selected parameter is in no `Repeat` or has no
            such copy. The result's `init` raises it if the wrappers are nested in the wrong order,
            or if two `freeze_copies` select the same parameter.

    >>> model = fnn.nn.Sequential(blocks=fnn.nn.Repeat(fnn.nn.Linear(1, 1), 3))
    >>> optimizer = fnn.optim.freeze_copies(model, optax.sgd(0.5), "blocks", range(2))
    >>> params = grads = jax.tree.map(jnp.ones_like, model.init(jax.random.key(0)))
    >>> updates, _ = optimizer.update(grads, optimizer.init(params))
    >>> optax.apply_updates(params, updates)["blocks"]["bias"].ravel()
    Array([1. , 1. , 0.5], dtype=float32)
    """
    inner, params, depths = extended(optimizer), declared(model, Param), _depths(model)
    copies, rows = [*copies], {}
    for path in choose(params, selector):
        if path not in depths:
            raise ArgumentError(f"{path} is in no Repeat; fnn.optim.freeze takes whole parameters")
        count = params[path].shape[0]
        if beyond := [copy for copy in copies if check_int("a copy", copy, -count) >= count]:
            raise ArgumentError(f"{path} has {count} copies, and none numbered {beyond[0]}")
        rows[path] = np.delete(np.arange(count), copies)

    def trained(tree: Tree) -> Tree:
        leaves = flatten(tree)
        for path in (path for path in leaves if path.rpartition("/")[0] in rows):
            raise ArgumentError(f"{path} is a single copy; put freeze_copies outside per_copy")
        for path in (p for p in rows.keys() & leaves.keys() if leaves[p].shape != params[p].shape):
            raise ArgumentError(f"{path} has lost copies already; name all in one freeze_copies")
        return refill(tree, {p: x[rows[p]] for p, x in leaves.items() if p in rows})

    def into(whole: Tree, part: Tree) -> Tree:
        old, new = flatten(whole), flatten(part)
        for path in rows.keys() & new.keys():
            new[path] = jnp.asarray(old[path], new[path].dtype).at[rows[path]].set(new[path])
        return refill(whole, new)

    def init(params: Tree) -> Tree:
        if find(state := inner.init(trained(params)), is_ema):
            raise ArgumentError("put fnn.optim.ema outside freeze_copies, to average whole stacks")
        return state

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        extra = translated(extra, trained, lambda part: into(params, part))
        updates, state = inner.update(trained(grads), state, trained(params), **extra)
        return into(still(grads), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def warn_of_stacks(model: Module, opt_state: Tree) -> None:
    """Warn if an optimizer that goes by shapes or norms was given whole stacks."""
    depths = _depths(model)
    for node in find(opt_state, lambda node: type(node) in _SHAPE_AWARE) if depths else ():
        held = {path.partition("/")[2] for path in flatten(node)}
        wrong = held & depths.keys()
        if isinstance(node, optax.contrib.MuonState):
            wrong = _mistaken_by_muon(model, node, wrong)
        if wrong:
            warnings.warn(
                f"{_SHAPE_AWARE[type(node)]} takes a Repeat's stack of copies, such as "
                f"{min(wrong)}, for one parameter. Use fnn.optim.per_copy(model, optimizer).",
                stacklevel=3,
            )


def _mistaken_by_muon(model: Module, state: Any, held: set[str]) -> set[str]:
    """Muon is right if it was told the axes: it then holds stacked matrices, and no bias."""
    params = declared(model, Param)
    matrices = {p for p, depth in _depths(model).items() if len(params[p].shape) - depth > 1}
    marks = jax.tree.map(_is_masked, state.mu, is_leaf=_is_masked)
    passed_over = {path for path, masked in flatten(marks).items() if masked} & matrices
    return held - matrices if held else passed_over


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _depths(model: Module) -> dict[str, int]:
    found = {path: stacked_axes(param.init) for path, param in declared(model, Param).items()}
    return {path: depth for path, depth in found.items() if depth}


def _unstack(array: Any, depth: int) -> Tree:
    return [_unstack(copy, depth - 1) for copy in jnp.unstack(array)] if depth else array


def _stack(copies: Tree) -> Any:
    return jnp.stack([*map(_stack, copies)]) if isinstance(copies, list) else copies
