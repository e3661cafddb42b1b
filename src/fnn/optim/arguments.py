"""Passing an update's extra arguments on to an inner optimizer."""

from collections.abc import Callable
from typing import Any

import optax

from fnn.core.paths import Tree


def extended(optimizer: Any) -> Any:
    """`optimizer`, taking extra arguments. Optax's own wrapper would drop those of `MultiSteps`."""
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer
    return optax.with_extra_args_support(optimizer)


def translated(
    extra: dict[str, Any], inward: Callable[[Tree], Tree], outward: Callable[[Tree], Tree]
) -> dict[str, Any]:
    """`inward` gives a tree the inner optimizer's form, and `outward` takes it back."""

    def of_inner(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda params, *args, **kwargs: fn(outward(params), *args, **kwargs)

    result = dict(extra)
    for name in {"value_fn", "obj_fn"} & extra.keys():
        result[name] = of_inner(extra[name])
    if "grad" in extra:
        result["grad"] = inward(extra["grad"])
    if "grad_fn" in extra:
        result["grad_fn"] = lambda *args: inward(of_inner(extra["grad_fn"])(*args))
    return result
