"""Walking a tree of modules, and making changed copies of it."""

import dataclasses
import glob
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar, cast

from fnn.core import fields
from fnn.core.calling import unbound
from fnn.core.declarations import Declaration, Param
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, declared
from fnn.core.paths import MayBeEmpty, Selector, choose, join

M = TypeVar("M", bound=Module)


def children(module: Module) -> Iterator[tuple[str, Module]]:
    """The modules right below `module`, with their relative paths. A wrapped one's is empty."""
    for names, item in fields.walk(vars(module)):
        if isinstance(item, Module):
            yield "" if module._fnn_wraps else join(*names), item


def modules(model: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """`model` and every module below it, parents first."""
    declared(model, Param)  # which checks that it is a module
    yield path, model
    for name, child in children(unbound(model)):
        yield from modules(child, join(path, name))


def own_declarations(module: Module) -> dict[str, Declaration]:
    """The parameters and buffers that are no child's."""
    items = fields.walk(vars(module))
    return {join(*names): item for names, item in items if isinstance(item, Declaration)}


def paths_of(model: Module, *kinds: type[Module], negated: bool = False) -> list[str]:
    """Find the layers of certain classes in a model, as a selector.

    Args:
        model: The model to search, to any depth. If it is itself of such a class, its path is
            `"**"`.
        *kinds: The module classes to look for. Their subclasses count too.
        negated: Begin each path with `!`, so that it takes the layer out of a selection.

    Returns:
        The paths of those layers, parents first. If there are none, the list is empty, and is not
        a valid selector on its own.

    Raises:
        ArgumentError: No class is given, or one is not a subclass of `fnn.Module`.

    >>> block = fnn.nn.TransformerBlock(8, 2)
    >>> fnn.paths_of(block, fnn.nn.LayerNorm)
    ['norm1', 'norm2']
    >>> decayed = ["!**/bias", *fnn.paths_of(block, fnn.nn.LayerNorm, negated=True)]
    >>> optimizer = optax.adamw(1e-3, weight_decay=0.1, mask=fnn.optim.mask(decayed))
    """
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, Module) for kind in kinds):
        raise ArgumentError(f"expected classes, such as fnn.nn.LayerNorm; got {kinds!r:.80}")
    globs: dict[str, str] = {}
    for path, layer in modules(model):
        if isinstance(layer, kinds):
            kind = str if declared(layer, Param) else MayBeEmpty
            globs.setdefault(path, kind("!" * negated + (glob.escape(path) or "**")))
    return [*globs.values()]


def subtrees(model: Module, selector: Selector | None) -> set[str]:
    """The paths of the outermost layers that `selector` picks whole. None picks the model."""
    if selector is None:
        return {""}
    paths = [*dict.fromkeys(path for path, _ in modules(model) if path)]
    chosen = set(choose(paths, selector))
    whole = chosen - {parent for path in paths if path not in chosen for parent in _parents(path)}
    return {path for path in whole if whole.isdisjoint(_parents(path))}


def rebuilt(
    module: Module, attributes: Mapping[str, Any], kind: Any = None, **settings: Any
) -> Any:
    """A copy of `module` with other attributes, class or settings, made without an `__init__`."""
    kind = kind or type(module)
    copy = kind.__new__(kind)
    copy.__setstate__(dataclasses.replace(module._fnn_settings, **settings).added_to(attributes))
    return copy


def rewrite(module: Module, fn: Callable[[str, Module], Module | None], path: str = "") -> Any:
    """A copy with `fn(path, layer)` in each layer's place. Where that is None, go deeper."""
    if (result := fn(path, module)) is not None:
        return result

    def visit(name: str, item: Any) -> Any:
        if not isinstance(item, Module):
            return item
        return rewrite(item, fn, path if module._fnn_wraps else join(path, name))

    return rebuilt(module, fields.transform(vars(unbound(module)), visit))


def rewrite_upwards(model: M, fn: Callable[[str, Module], Module], path: str = "") -> M:
    """A copy with `fn(path, layer)` in each layer's place, children first."""

    def visit(name: str, item: Any) -> Any:
        if not isinstance(item, Module):
            return item
        return rewrite_upwards(item, fn, path if model._fnn_wraps else join(path, name))

    return cast(M, fn(path, rebuilt(model, fields.transform(vars(unbound(model)), visit))))


def rewrite_at(model: M, paths: Collection[str], fn: Callable[[Module], Module]) -> M:
    result: M = rewrite(model, lambda path, layer: fn(layer) if path in paths else None)
    return result


def _parents(path: str) -> list[str]:
    return [path[:i] for i, character in enumerate(path) if character == "/"]
