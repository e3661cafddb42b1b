"""Parameters that a layer sees through a module. `fnn.parametrize` makes such layers."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from fnn.core import fields
from fnn.core.declarations import Declaration, Param
from fnn.core.paths import check_leaves, flatten, join


class Site(NamedTuple):
    """The path of such a parameter, the `module` that it goes through, and that module's path."""

    path: str
    module: Any
    home: str
    declaration: Declaration

    def own(self, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Those of a model's `arrays` that are the module's, by their paths from it."""
        above = f"{self.home}/"
        return {p.removeprefix(above): x for p, x in arrays.items() if p.startswith(above)}

    def for_each_copy(self, fn: Any, stored: jax.Array) -> Any:
        """`fn`, mapped over the axes that any `Repeat` has added to `stored`."""
        for _ in range(stored.ndim - len(self.declaration.shape)):
            fn = jax.vmap(fn)
        return fn


def attribute_for(name: str) -> str:
    """Where a layer keeps the module of its parameter `name`."""
    return f"{name.replace('/', '_')}_parametrization"


def sites(module: Any, path: str = "") -> Iterator[Site]:
    for name in module._fnn_settings.parametrized:
        home = attribute_for(name)
        declaration = module._fnn_declared[name]
        yield Site(join(path, name), vars(module)[home], join(path, home), declaration)
    for names, item in fields.walk(vars(module)):
        if fields.is_module(item):
            yield from sites(item, path if module._fnn_wraps else join(path, *names))


def inverted(site: Site, weight: jax.Array) -> dict[str, jax.Array]:
    """By path, the parameters from which the layer gets `weight`, if the module can tell."""
    if not hasattr(site.module, "invert"):
        return {}
    expected = {p: d for p, d in site.module._fnn_declared.items() if isinstance(d, Param)}
    invert = site.for_each_copy(functools.partial(_invert, site, expected), weight)
    arrays: dict[str, jax.Array] = invert(weight)
    return arrays


def _invert(site: Site, expected: dict[str, Param], weight: jax.Array) -> dict[str, jax.Array]:
    stored, params = site.module.invert(weight)
    found = {"": stored, **flatten(params)}
    problem = f"what {type(site.module).__name__}.invert returns does not fit"
    check_leaves({"": weight, **expected}, found, problem)
    own = {join(site.home, p): found[p].astype(item.dtype) for p, item in expected.items()}
    return {site.path: stored.astype(weight.dtype), **own}
