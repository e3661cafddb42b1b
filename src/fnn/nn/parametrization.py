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
    """Make layers see each selected parameter through a module, such as weight normalization.

    This is the counterpart of PyTorch's `register_parametrization`. The parameter keeps its path,
    and its layer keeps its class. The module's own arrays are stored beside the parameter, as in
    `fc/weight_parametrization/scale`. The module computes in at least float32. It runs once in each
    call of the model, or once in each call of the `fnn.nn.Repeat` or `fnn.nn.Remat` that it is in.

    Args:
        model: A model, or a single layer. It is not changed.
        selector: A glob over parameter paths, such as `"**/weight"`, or a list of globs, as in
            `fnn.select`.
        through: A module that maps an array to another of the same shape, or a function that makes
            such a module from the parameter's shape, as the classes `fnn.nn.WeightNorm` and
            `fnn.nn.SpectralNorm` do. Wrap a plain function of the weight in `fnn.nn.Sequential`.
            The module may have a method `invert(weight)`, which returns the array to store and the
            module's own parameters. `init` and `fnn.init_parametrizations` then use it, so that the
            layer starts with the weight that it would have had.

    Returns:
        The parametrized model. Its `init` gives fresh parameters, `fnn.init_parametrizations`
        converts trained ones to it, and `fnn.merge_parametrizations` goes back to the plain model.

    Raises:
        ArgumentError: A glob matches no parameter, a selected parameter is parametrized already, or
            `through` does not give a module.
        ShapeError: During a call of the model, the module returns another shape than it was given.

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
                    f"{join(path, name)} has a parametrization already. Merge it first, or write "
                    "one module that does both."
                )
            added[attribute_for(name)] = _made(through, join(path, name), declaration)
        names = (*layer._fnn_settings.parametrized, *own)
        changed: Module = rebuilt(layer, vars(layer) | added, parametrized=names)
        return changed

    return rewrite_upwards(model, change)


def init_parametrizations(
    model: Module,
    params: Params,
    buffers: Buffers,
    key: jax.Array | None = None,
    *,
    only: Selector | None = None,
) -> tuple[Params, Buffers]:
    """Convert the arrays of a plain model into those of its `fnn.parametrize` version.

    With weight normalization, and with any other module that has `invert`, the model's output stays
    as it was. Spectral normalization changes it. A parameter whose module already has its arrays in
    `params` or `buffers` is left as it is.

    Args:
        model: The model that `fnn.parametrize` returned.
        params, buffers: The arrays of the model from before `fnn.parametrize`.
        key: A random key. It is needed if a module has arrays that start at random.
        only: Selects the parameters that are still plain, with globs as in `fnn.select`. A module
            that has `invert` but no arrays leaves no sign of having been unfolded. This argument is
            therefore required if the model has several parametrizations and one is of that kind.
            Pass `"**"` if all the parameters are plain.

    Returns:
        `(params, buffers)` for `model`, including the arrays of the parametrizing modules.

    Raises:
        ArgumentError: The model has no parametrization, or `key` or `only` is needed and missing.
        TreeError: `params` and `buffers` do not fit the model.

    >>> plain = fnn.nn.Linear(3, 2)
    >>> model = fnn.parametrize(plain, "weight", fnn.nn.WeightNorm)
    >>> params, buffers = fnn.init_parametrizations(model, plain.init(jax.random.key(0)), {})
    >>> sorted(params)
    ['bias', 'weight', 'weight_parametrization']
    """
    arrays, expected = to_arrays(flatten(params) | flatten(buffers)), declared(model, Declaration)
    fresh = [site for site in _sites(model) if not site.own(arrays)]
    if only is not None:
        chosen = choose([site.path for site in _sites(model)], only)
        fresh = [site for site in fresh if site.path in chosen]
    elif len(_sites(model)) > 1 and (unsure := [*filter(_leaves_no_trace, fresh)]):
        raise ArgumentError(
            f"{unsure[0].path} may be converted already, since its module has no arrays. Pass "
            "only= with the parameters that are still plain: '**' for all."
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


def merge_parametrizations(model: M, params: Params, buffers: Buffers) -> tuple[M, Params, Buffers]:
    """Remove a model's parametrizations, and store the weights that they compute.

    This is the counterpart of PyTorch's `remove_parametrizations`.

    Args:
        model: A model that `fnn.parametrize` returned, or one that contains such layers.
        params, buffers: The arrays of that model, including those of the parametrizing modules.

    Returns:
        `(model, params, buffers)` without any parametrization. They give the same output as before
        in evaluation mode.

    Raises:
        ArgumentError: The model has no parametrization.
        TreeError: `params` and `buffers` do not fit the model.

    >>> model = fnn.parametrize(fnn.nn.Linear(3, 2), "weight", fnn.nn.SpectralNorm)
    >>> params, buffers = model.init(jax.random.key(0)), model.init_buffers()
    >>> model, params, buffers = fnn.merge_parametrizations(model, params, buffers)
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
