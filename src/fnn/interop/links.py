"""Which tensor of PyTorch's each array is. Layouts follow from layers' types, names from paths."""

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fnn import nn
from fnn.core.errors import ArgumentError, suggestion
from fnn.core.module import Module
from fnn.core.paths import join
from fnn.core.rewriting import children, own_declarations
from fnn.interop import conventions
from fnn.interop.conventions import Layout, TorchConvention
from fnn.nn.convolution import Conv, ConvTranspose
from fnn.nn.normalization import Norm


class _Scope(NamedTuple):
    """A convention, and the shown path and the template of the layer that it is for."""

    convention: TorchConvention
    shown: str
    template: str


@dataclasses.dataclass(frozen=True)
class Link:
    """One array, or its slice `index` inside Repeat, and the tensor that it is (a part of)."""

    path: str
    index: tuple[int, ...]
    shape: tuple[int, ...]
    name: str
    layout: Layout
    axis: int  # of the tensor, along which parts that share its name are joined

    @property
    def torch_shape(self) -> tuple[int, ...]:
        return self.layout(np.empty(self.shape, "V0")).shape


def link_tensors(
    model: Module, names: Mapping[str, str] | None, flattened: Mapping[str, int] | None
) -> dict[str, list[Link]]:
    """The arrays that make up each tensor, by its name."""
    given = _Scope(TorchConvention(names=names or {}, flattened=flattened or {}), "", "{}")
    walker = _Walker()
    groups: dict[str, list[Link]] = {}
    for link in walker.links(model, "", "", (), "{}", [given]):
        groups.setdefault(link.name, []).append(link)
    for pattern in (*(names or ()), *(flattened or ())):
        if not any(_match(pattern, path) for path in walker.visited):
            raise ArgumentError(f"no layer is at {pattern!r}.{suggestion(pattern, walker.visited)}")
    return groups


def joined_shape(links: list[Link]) -> tuple[int, ...]:
    shape, axis = list(links[0].torch_shape), links[0].axis
    for link in links[1:]:
        shape[axis] += link.torch_shape[axis]
    return tuple(shape)


def _match(pattern: str, path: str) -> re.Match[str] | None:
    return re.fullmatch(re.escape(pattern).replace(r"\*", "([^/]+)"), path)


def _lookup(scopes: list[_Scope], field: str, shown: str) -> list[tuple[_Scope, Any, Any]]:
    """The entries for `shown`, with their scopes and wildcards. The first one holds."""
    found = []
    for scope in scopes:
        entries = [*getattr(scope.convention, field).items()]
        for pattern, value in reversed(entries) if field == "names" else entries:
            if match := _match(pattern, shown.removeprefix(scope.shown).lstrip("/")):
                found.append((scope, value, match.groups()))
    return found


def _checked(layout: Layout, shape: tuple[int, ...], shown: str) -> Layout:
    positions = np.arange(math.prod(shape))
    if not np.array_equal(np.sort(layout(positions.reshape(shape)), None), positions):
        raise ArgumentError(f"the layout of {shown} must move each element, and change none")
    return layout


class _Walker:
    """Goes through a model in order. `shown` is a path in which Repeat's copies are numbered."""

    def __init__(self) -> None:
        self.visited: set[str] = set()
        self._has_weights = False
        self._channels: int | None = None  # of the last convolution, until a Linear follows it
        self._maps: dict[int, int] = {}  # the channels of those known to be flattened, by size
        self._flat_input = False  # whether a Flatten has come before any layer with weights

    def links(
        self,
        module: Module,
        path: str,
        shown: str,
        index: tuple[int, ...],
        template: str,
        scopes: list[_Scope],
    ) -> Iterator[Link]:
        """`template` is PyTorch's name, with "{}" for the rest. `scopes` come outermost first."""
        template = self._renamed(scopes, shown, ".{}") or template
        own = [*filter(None, [conventions.declared_by(module)]), *conventions.built_in(module)]
        scopes = [*scopes, *(_Scope(convention, shown, template) for convention in own)]
        self._flat_input |= isinstance(module, nn.Flatten) and not self._has_weights
        if isinstance(module, nn.Repeat):
            for i in range(module.count):
                inner = template.replace("{}", f"{i}.{{}}")
                yield from self.links(
                    module.layer, path, join(shown, str(i)), (*index, i), inner, scopes
                )
            return
        for key, item in own_declarations(module).items():
            name = template.replace("{}", key.replace("/", "."))
            # PyTorch's attention fuses its biases even where it cannot fuse its weights.
            name = re.sub(r"\b[qkv]_proj_bias$", "in_proj_bias", name)
            name = self._renamed(scopes, join(shown, key), "") or name
            layout, axis = self._layout(module, key, shown, scopes)
            for _, declared_layout, _ in _lookup(scopes, "layouts", join(shown, key))[:1]:
                layout, axis = _checked(declared_layout, item.shape, join(shown, key)), 0
            yield Link(join(path, key), index, item.shape, name, layout, axis)
        for key, child in children(module):
            inner = template.replace("{}", key.replace("/", ".") + ".{}" if key else "{}")
            yield from self.links(child, join(path, key), join(shown, key), index, inner, scopes)

    def _renamed(self, scopes: list[_Scope], shown: str, suffix: str) -> str | None:
        self.visited.add(shown)
        for scope, name, wildcards in _lookup(scopes, "names", shown)[:1]:
            for part in wildcards:
                name = name.replace("*", part, 1)
            return scope.template.replace(
                "{}", name if "{}" in name else (name + suffix).lstrip(".")
            )
        return None

    def _layout(
        self, module: Module, key: str, shown: str, scopes: list[_Scope]
    ) -> tuple[Layout, int]:
        self._has_weights = True
        if isinstance(module, Norm | nn.PReLU):
            features = module.features if isinstance(module, Norm) else module.channels
            channels = self._flattened(features, shown, scopes, certain=False)
            return lambda w: w.reshape(-1, channels).T.reshape(w.shape), 0
        if key == "weight" and isinstance(module, Conv):
            self._channels, groups = module.out_channels, module.groups
            if not isinstance(module, ConvTranspose):
                return lambda w: np.moveaxis(w, (-1, -2), (0, 1)), 0

            def transposed(w: NDArray[Any]) -> NDArray[Any]:
                w = np.moveaxis(
                    w.reshape(*w.shape[:-1], groups, w.shape[-1] // groups), (-2, -3, -1), (0, 1, 2)
                )
                return w.reshape(groups * w.shape[1], *w.shape[2:])

            return transposed, 0
        if key != "weight" or not isinstance(module, nn.Linear):
            return lambda w: w, 0
        inputs, out, channels = (
            module.in_features,
            module.out_features,
            self._flattened(module.in_features, shown, scopes, certain=True),
        )
        self._channels, self._flat_input = None, False

        stated = (scope.convention.linear_in_out for scope in reversed(scopes))
        in_out = next((value for value in stated if value is not None), False)

        def dense(w: NDArray[Any]) -> NDArray[Any]:
            w = w.reshape(inputs // channels, channels, out).swapaxes(0, 1).reshape(inputs, out)
            return w if in_out else w.T

        return dense, int(in_out)

    def _flattened(self, inputs: int, shown: str, scopes: list[_Scope], certain: bool) -> int:
        """The channels of a layer's inputs. If `certain`, doubt after a convolution raises."""
        for _, channels, _ in _lookup(scopes, "flattened", shown)[:1]:
            if channels < 1 or inputs % channels:
                raise ArgumentError(f"{shown} has {inputs} inputs, not maps of {channels} channels")
            self._maps[inputs] = channels
            return int(channels)
        before = self._channels or 1
        follows = inputs > before > 1 and inputs % before == 0
        colours = 3 if self._flat_input and inputs > 3 and inputs % 3 == 0 else 1
        likely = before if follows else self._maps.get(inputs, colours)
        if likely > 1:
            message = (
                f"{shown} may take flattened feature maps, which PyTorch orders differently. Pass "
                f"flattened={{{shown!r}: {likely}}} if it does, and {{{shown!r}: 1}} if not."
            )
            if follows and certain:
                raise ArgumentError(message)
            warnings.warn(message, stacklevel=1)
        return 1
