"""What the result of a function depends on."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval


def depends(fn: Callable[[Any], Any], argument: Any) -> bool:
    """Whether the result of `fn` can depend on the values in `argument`."""
    return any(used_leaves(fn, argument))


def used_leaves(fn: Callable[[Any], Any], argument: Any) -> list[bool]:
    """For each leaf of `argument`, whether the result of `fn` can depend on its values."""
    try:
        traced = jax.make_jaxpr(fn)(argument)
    except jax.errors.JAXTypeError:  # it looks at them
        return [True] * len(jax.tree.leaves(argument))
    used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[1]
    return used[len(used) - len(traced.in_avals) :]
