"""Modules that run another module under a transform, and leave its paths as they are."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from fnn.core.context import Context, Params
from fnn.core.effects import binding_of, commit, lend
from fnn.core.emissions import Source
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, as_layer, bind_and_run
from fnn.core.taps import Stack, Tap, Taps

# From (parameters, context, arguments) to (result, context, the tapped and the emitted values).
Pure: TypeAlias = Callable[..., tuple[Any, Context, list[Any]]]
Transform: TypeAlias = Callable[[Pure, Params, Context], tuple[Any, Context, list[Any]]]


class Wrapper(Module):
    """Declares the arrays of `layer` as its own. `layer` is bound anew inside the transform."""

    _fnn_wraps = True

    def __init__(self, layer: Module) -> None:
        if not isinstance(layer, Module):
            raise ArgumentError(f"expected an instance of fnn.Module; got {layer!r}")
        self.layer = layer

    def _through(self, transform: Transform, fn: Callable[..., Any], copies: int = 0) -> Any:
        """Have `transform` run `fn(bound_layer, *arguments)`, as a pure function.

        `copies` is the length of the axis that it adds to the outputs of layers, if it adds one.
        """
        binding = binding_of(self)
        outer = binding.frame.taps
        names: list[Tap] = []
        sources: list[Source] = []

        def emitting(bound: Module, *args: Any) -> tuple[Any, list[tuple[Source, Any]]]:
            return fn(bound, *args), binding_of(bound).frame.emissions.take()

        def pure(params: Params, ctx: Context, *args: Any) -> tuple[Any, Context, list[Any]]:
            taps = outer and Taps(outer.wanted)
            run = functools.partial(bind_and_run, self.layer, params, ctx, taps=taps, outer=binding)
            (result, emitted), ctx = run(lambda bound: emitting(bound, *args))
            sources[:] = [source for source, _ in emitted]
            names[:] = taps.seen if taps else ()
            if outer and taps:
                outer.hidden |= taps.hidden
            return result, ctx, [*(tap.output for tap in names), *(value for _, value in emitted)]

        result, ctx, outputs = transform(pure, *lend(self))
        commit(self, ctx)
        for source, value in zip(sources, outputs[len(names) :], strict=True):
            binding.frame.emissions.add(source, value, binding.frame.in_transform())
        stack = (Stack(object(), copies),) if copies else ()
        for tap, output in zip(names, outputs, strict=False):
            wrapped = tap.wrapped or tap.path == binding.full_path
            if outer:
                outer.add(tap._replace(output=output, stacks=stack + tap.stacks, wrapped=wrapped))
        return result


class ForwardingWrapper(Wrapper):
    """A wrapper whose `__call__`, and any other method of `layer`, go through `_around`."""

    def _around(self, fn: Callable[[Any], Any]) -> Any:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped layer.

        Args:
            args, kwargs: Passed on to the layer's `__call__`.

        Returns:
            What the layer returns.
        """
        return self._around(lambda layer: layer(*args, **kwargs))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name == "layer":
                raise AttributeError(name)
            attribute = getattr(self.layer, name)
            if not (self._fnn_binding and inspect.ismethod(attribute)):
                return attribute

            def method(self: ForwardingWrapper, /, *args: Any, **kwargs: Any) -> Any:
                return self._around(lambda layer: getattr(layer, name)(*args, **kwargs))

            return functools.partial(as_layer(method), self)
