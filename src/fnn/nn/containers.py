"""Layers made of other layers."""

from collections.abc import Callable
from typing import Any

from fnn.core.errors import ArgumentError
from fnn.core.module import Module


class Sequential(Module):
    """Calls its layers in order. A layer is a Module, or any function of one argument.

    Positional layers get the paths "0", "1" and so on, which change when one is inserted. Named
    layers keep their paths, and so their saved weights. They run after the positional ones.

    >>> net = fnn.nn.Sequential(fc=fnn.nn.Linear(4, 8), act=jax.nn.relu, out=fnn.nn.Linear(8, 2))
    >>> list(net.init(jax.random.key(0))), net[-1].out_features
    (['fc', 'out'], 2)
    """

    def __init__(self, /, *layers: Callable[..., Any], **named: Callable[..., Any]) -> None:
        items = [*((str(i), layer) for i, layer in enumerate(layers)), *named.items()]
        for name, layer in items:
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(
                    f"layer {name} must be a Module instance or a function; got {layer!r}"
                )
            if name in vars(self) or name == "_order":
                raise ArgumentError(f"the layer name {name!r} is taken")
            setattr(self, name, layer)
        self._order = tuple(name for name, _ in items)

    def __call__(self, x: Any) -> Any:
        for name in self._order:
            x = self[name](x)
        return x

    def __getitem__(self, index: int | str) -> Any:
        """A layer, by position or by name."""
        return vars(self)[index if isinstance(index, str) else self._order[index]]

    def __len__(self) -> int:
        return len(self._order)
