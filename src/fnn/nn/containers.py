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
    """Calls its layers in order, each on the output of the one before.

    A layer is a module, or any function of one argument. `net[0]` or `net["name"]` gives one layer,
    and `len(net)` their number. Slices are not supported.

    Args:
        *layers: Layers whose parameters are under the paths `0`, `1` and so on. These paths change
            when a layer is inserted, and saved weights then no longer match.
        **named: Layers whose parameters are under their names, which do not change when a layer is
            inserted. They run after the positional layers, in the order given.

    Raises:
        ArgumentError: A layer is not callable, or is a class instead of an instance, or a name is
            already taken.
        DefinitionError: A layer is named `init`, `init_buffers`, `apply` or `run`, or the same
            instance of a module with parameters is given twice.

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
        """Passes `x` through every layer.

        Args:
            x: Whatever the first layer takes.

        Returns:
            The output of the last layer, or `x` if there are no layers.
        """
        for name in self._order:
            x = self[name](x)
        return x

    def __getitem__(self, index: int | str) -> Any:
        """A layer, by position or by name."""
        if isinstance(index, slice):
            raise ArgumentError(
                "a Sequential takes a position or a name, and no slice. For a part of it, write "
                "fnn.nn.Sequential(*list(net)[start:stop]), which numbers the layers anew."
            )
        return vars(self)[index if isinstance(index, str) else self._order[index]]

    def __len__(self) -> int:
        return len(self._order)


class Remat(ForwardingWrapper):
    """Saves memory by recomputing a layer's intermediate values in the backward pass.

    This is gradient checkpointing, as in `torch.utils.checkpoint`. The wrapper is called as `layer`
    is, and has its methods. The paths and initial values of the parameters, the dropout masks and
    the buffers are the same as without the wrapper.

    Args:
        layer: The module to recompute.
        policy: Which intermediate values to keep after all, as one of `jax.checkpoint_policies`.
            For example, `dots_saveable` keeps the results of matrix products. By default only the
            layer's inputs are kept.

    Raises:
        ArgumentError: `layer` is not a module.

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
    """Runs `count` copies of a layer in a row, each on the output of the one before.

    The copies run in a compiled loop, `jax.lax.scan`, so the compile time does not grow with
    `count`. Each copy has its own parameters and buffers, and draws its own random keys. The arrays
    have the paths that they have in `layer`, and are stacked along a new first axis of size
    `count`.

    Args:
        layer: The module to repeat. Its output must have the same shape and type as its first
            argument.
        count: The number of copies.

    Raises:
        ArgumentError: `layer` is not a module, or `count` is not a positive integer.

    >>> tower = fnn.nn.Repeat(fnn.nn.Linear(4, 4), 12)
    >>> params = tower.init(jax.random.key(0))
    >>> params["weight"].shape, tower.apply(params, jnp.ones(4)).shape
    ((12, 4, 4), (4,))
    """

    def __init__(self, layer: Module, count: int) -> None:
        super().__init__(layer)
        self.count = check_int("count", count)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Computes `x = layer(x, *args, **kwargs)` with each copy in turn.

        Args:
            x: The first copy's input: an array, or a tuple or dict of arrays.
            *args: Further arguments. Every copy gets the same ones.
            **kwargs: Keyword arguments, such as a mask, which every copy gets too.

        Returns:
            The last copy's output, with the shapes and types of `x`.

        Raises:
            ShapeError: The layer's output differs from its input in structure, shape or type.
        """
        return self.scan(lambda layer, x, _: (layer(x, *args, **kwargs), None), x)[0]

    @as_layer
    def scan(
        self, fn: Callable[[Any, Tree, Tree], tuple[Tree, Tree]], carry: Tree, xs: Tree = None
    ) -> tuple[Tree, Tree]:
        """Loops over the copies with a function of your own, as `jax.lax.scan` does.

        Use it to call another method of the layer, to give each copy an input of its own, such as
        its cache, or to collect an output from each.

        Args:
            fn: Called as `fn(layer, carry, x)`, where `layer` is one copy with its parameters in
                place and `x` is that copy's slice of `xs`. It returns `(carry, y)`.
            carry: The arrays that are passed from each copy to the next.
            xs: An array, or a tuple or dict of arrays, whose first axis has the size `count`. If it
                is None, so is each `x`.

        Returns:
            The last carry, and every `y` stacked along a new first axis of size `count`.

        Raises:
            ShapeError: `fn` returns a carry that differs from the one it was given in structure,
                shape or type.

        >>> def every_output(tower, x):
        ...     return tower.scan(lambda layer, x, _: (layer(x),) * 2, x)[1]
        >>> tower = fnn.nn.Repeat(fnn.nn.Linear(4, 4), 3)
        >>> params, ctx = tower.init(jax.random.key(0)), fnn.Context(train=False)
        >>> fnn.call(every_output, tower, params, ctx, jnp.ones(4))[0].shape
        (3, 4)
        """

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
