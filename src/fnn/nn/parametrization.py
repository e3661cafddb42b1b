"""Putting a module between a parameter and its layer, and folding it back in."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from fnn.core import parametrized
from fnn.core.context import Buffers, Params
from fnn.core.declarations import Buffer, Declaration, Param, create_all, is_random
from fnn.core.dtypes import to_arrays, widened
from fnn.core.errors import ArgumentError
from fnn.core.keys import check_key
from fnn.core.module import Module, declared, predict
from fnn.core.parametrized import Site, attribute_for
from fnn.core.paths import Selector, check_leaves, choose, flatten, join, nest
from fnn.core.rewriting import own_declarations, rebuilt, rewrite_upwards

M = TypeVar("M", bound=Module)


def parametrize(
    model: M, selector: Selector, through: Module | Callable[[tuple[int, ...]], Module]
) -> M:
    """`model`, in which layers see each selected parameter as `through(parameter)`.

    The parameter keeps its path, and its layer keeps its class. The module's own arrays are beside
    it, as in `fc/weight_parametrization/scale`. It runs in at least float32, once in each call of
    the model, or of a `Repeat` or `Remat` that it is in. `init` gives fresh parameters,
    `fnn.unfold` adapts trained ones, and `fnn.fold` goes back to the plain model.

    Args:
        model: A model, or a single layer.
        selector: Picks parameters, such as `"**/weight"`.
        through: A module from an array to one of its shape, or a function from the parameter's
            shape to such a module, as `fnn.nn.WeightNorm` and `fnn.nn.SpectralNorm` are. If the
            module has `invert(weight) -> (stored, its own params)`, then `init` and `fnn.unfold`
            use that, so that the layer starts with the weight that it would have had.

    >>> layer = fnn.parametrize(fnn.nn.Linear(3, 2), "weight", fnn.nn.WeightNorm)
    >>> layer.init(jax.random.key(0))["weight_parametrization"]["scale"].shape
    (2,)
    >>> causal = fnn.parametrize(fnn.nn.Linear(4, 4), "weight", fnn.nn.Sequential(jnp.triu))
    """
    homes = tuple(f"{site.home}/" for site in parametrized.sites(model))
    paths = {*choose([p for p in declared(model, Param) if not p.startswith(homes)], selector)}

    def change(path: str, layer: Module) -> Module:
        own = {n: d for n, d in own_declarations(layer).items() if join(path, n) in paths}
        added = {}
        for name, declaration in own.items():
            if attribute_for(name) in vars(layer):
                raise ArgumentError(
                    f"{join(path, name)} has a parametrization already. Fold it first, or write "
                    "one module that does both."
                )
            added[attribute_for(name)] = _made(through, join(path, name), declaration)
        names = (*layer._fnn_settings.parametrized, *own)
        changed: Module = rebuilt(layer, vars(layer) | added, parametrized=names)
        return changed

    return rewrite_upwards(model, change)


def unfold(
    model: Module,
    params: Params,
    buffers: Buffers,
    key: jax.Array | None = None,
    *,
    only: Selector | None = None,
) -> tuple[Params, Buffers]:
    """The arrays for a `model` from `fnn.parametrize`, made from those of the plain model.

    Under weight norm, and any module with `invert`, the output stays as it was. Spectral norm
    changes it. A parameter whose module has its arrays in `params` already is left as it is.

    Args:
        model: The parametrized model.
        params, buffers: Those from before `fnn.parametrize`.
        key: Is needed if a module has random initial values.
        only: The parameters that are still plain. It is needed where a module has `invert` and no
            arrays, and there are several parametrizations, of which some may be unfolded already.

    >>> plain = fnn.nn.Linear(3, 2)
    >>> model = fnn.parametrize(plain, "weight", fnn.nn.WeightNorm)
    >>> params, buffers = fnn.unfold(model, plain.init(jax.random.key(0)), {})
    """
    arrays, expected = to_arrays(flatten(params) | flatten(buffers)), declared(model, Declaration)
    fresh = [site for site in _sites(model) if not site.own(arrays)]
    if only is not None:
        chosen = choose([site.path for site in _sites(model)], only)
        fresh = [site for site in fresh if site.path in chosen]
    elif len(_sites(model)) > 1 and (unsure := [*filter(_leaves_no_trace, fresh)]):
        raise ArgumentError(
            f"{unsure[0].path} may be unfolded already, since its module has no arrays. Pass only= "
            "with the parameters that are still plain: '**' for all."
        )
    homes = tuple(f"{site.home}/" for site in fresh)
    _check(model, {p: d for p, d in expected.items() if not p.startswith(homes)}, arrays)
    for site in fresh:
        arrays |= parametrized.inverted(site, arrays[site.path])
    missing = {path: item for path, item in expected.items() if path not in arrays}
    if key is None and (drawn := [path for path, item in missing.items() if is_random(item)]):
        raise ArgumentError(f"{drawn[0]} starts at random; pass a key")
    arrays |= create_all(missing, jax.random.key(0) if key is None else check_key(key))
    return _split(model, arrays)


def fold(model: M, params: Params, buffers: Buffers) -> tuple[M, Params, Buffers]:
    """The plain model, with the arrays that give the same output in evaluation mode.

    Args:
        model: A model from `fnn.parametrize`, or with such layers.
        params, buffers: Its arrays.

    >>> model = fnn.parametrize(fnn.nn.Linear(3, 2), "weight", fnn.nn.SpectralNorm)
    >>> params, buffers = model.init(jax.random.key(0)), model.init_buffers()
    >>> model, params, buffers = fnn.fold(model, params, buffers)
    >>> model == fnn.nn.Linear(3, 2), round(float(jnp.linalg.norm(params["weight"], 2)), 3)
    (True, 1.0)
    """
    arrays = to_arrays(flatten(params) | flatten(buffers))
    _check(model, declared(model, Declaration), arrays)
    found = _sites(model)
    homes = tuple(f"{site.home}/" for site in found)
    for site in (site for site in found if not site.path.startswith(homes)):
        weight = site.for_each_copy(functools.partial(_weight, site.module), arrays[site.path])
        arrays[site.path] = weight(arrays[site.path], site.own(arrays))

    def change(path: str, layer: Module) -> Module:
        added = {*map(attribute_for, layer._fnn_settings.parametrized)}
        attributes = {name: item for name, item in vars(layer).items() if name not in added}
        changed: Module = rebuilt(layer, attributes, parametrized=())
        return changed

    plain = rewrite_upwards(model, change)
    return plain, *_split(plain, arrays)


def _made(through: Any, path: str, declaration: Declaration) -> Module:
    try:
        module = (
            copy.deepcopy(through) if isinstance(through, Module) else through(declaration.shape)
        )
        if not isinstance(module, Module):
            raise ArgumentError(f"expected an fnn.Module; got {module!r:.80}")
    except Exception as error:
        error.add_note(
            f"while making the parametrization of {path} from its shape. A function of the weight "
            "goes in as fnn.nn.Sequential(function)."
        )
        raise
    return module


def _leaves_no_trace(site: Site) -> bool:
    return hasattr(site.module, "invert") and not declared(site.module, Declaration)


def _weight(module: Module, stored: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
    weight: jax.Array = predict(module, *_split(module, own), widened(stored))
    return weight.astype(stored.dtype)


def _sites(model: Module) -> list[Site]:
    if not (found := [*parametrized.sites(model)]):
        raise ArgumentError("this model has no parametrization; pass what fnn.parametrize returned")
    return found


def _check(model: Module, expected: dict[str, Declaration], arrays: dict[str, jax.Array]) -> None:
    check_leaves(expected, arrays, f"the parameters and buffers do not fit {type(model).__name__}")


def _split(model: Module, arrays: dict[str, jax.Array]) -> tuple[Params, Buffers]:
    params, buffers = (nest({p: arrays[p] for p in declared(model, k)}) for k in (Param, Buffer))
    return params, buffers
