"""Layers made of other layers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from fnn.checks.arguments import check_int
from fnn.core.context import Context, Params
from fnn.core.declarations import Declaration, Initializer, stacked_axes
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree, describe
from fnn.core.wrapper import ForwardingWrapper, Pure, Wrapper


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


class Remat(ForwardingWrapper):
    """`layer`, recomputed in the backward pass to save memory. See `jax.checkpoint` for `policy`.

    Paths, initial values, dropout masks and buffers are those of `layer` itself.

    >>> list(fnn.nn.Remat(fnn.nn.Linear(4, 4)).init(jax.random.key(0)))
    ['weight', 'bias']
    """

    def __init__(self, layer: Module, *, policy: Callable[..., bool] | None = None) -> None:
        super().__init__(layer)
        self.policy = policy

    def _around(self, fn: Callable[[Any], Any]) -> Any:
        return self._through(
            lambda pure, *state: jax.checkpoint(pure, policy=self.policy)(*state), fn
        )


class Repeat(Wrapper):
    """`count` copies of `layer` in a row, as a scan, so that depth costs no compile time.

    Each copy has its own parameters and buffers, stacked on a new first axis under the paths of
    `layer`, and draws its own keys. Further arguments go to every copy.

    >>> tower = fnn.nn.Repeat(fnn.nn.Linear(4, 4), 12)
    >>> params = tower.init(jax.random.key(0))
    >>> params["weight"].shape, tower.apply(params, jnp.ones(4)).shape
    ((12, 4, 4), (4,))
    """

    def __init__(self, layer: Module, count: int) -> None:
        super().__init__(layer)
        self.count = check_int("count", count)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.scan(lambda layer, x, _: (layer(x, *args, **kwargs), None), x)[0]

    @as_layer
    def scan(
        self, fn: Callable[[Any, Tree, Tree], tuple[Tree, Tree]], carry: Tree, xs: Tree = None
    ) -> tuple[Tree, Tree]:
        """`jax.lax.scan` over the copies, with `fn(layer, carry, x) -> (carry, y)`."""

        def scanned(pure: Pure, params: Params, ctx: Context) -> tuple[Any, Context, list[Any]]:
            def body(loop: Tree, own: Tree) -> tuple[Tree, Tree]:
                (key, before), (params, buffers, x) = loop, own
                given = Context(train=ctx.train, key=key, buffers=buffers)
                (after, y), taken, taps = pure(params, given, before, x)
                takes, gives = jax.tree.map(describe, (before, after))
                if takes != gives:
                    raise ShapeError(
                        f"a repeated layer must return what it takes, {takes}; got {gives}"
                    )
                return (taken.key, after), (y, taken.buffers, taps)

            stacks = params, ctx.buffers, xs
            (key, last), (ys, buffers, taps) = jax.lax.scan(
                body, (ctx.key, carry), stacks, self.count
            )
            return (last, ys), Context(train=ctx.train, key=key, buffers=buffers), taps

        result: tuple[Tree, Tree] = self._through(scanned, fn, self.count)
        return result

    def _fnn_lift(self, declaration: Declaration) -> Declaration:
        shape = (self.count, *declaration.shape)
        return type(declaration)(shape, _Stacked(declaration.init), dtype=declaration.dtype)


@dataclasses.dataclass(frozen=True)
class _Stacked:
    init: Initializer

    @property
    def stacked_axes(self) -> int:
        return 1 + stacked_axes(self.init)

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.vmap(lambda key: self.init(key, shape[1:], dtype))(
            jax.random.split(key, shape[0])
        )
