"""Everything that changes during training."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from fnn.core.context import Buffers, Params
from fnn.core.declarations import Buffer, Param, is_random
from fnn.core.dtypes import to_array
from fnn.core.errors import ArgumentError
from fnn.core.keys import check_key, fold
from fnn.core.module import Module, declared
from fnn.core.paths import Tree, check_leaves, flatten, join, refill
from fnn.core.rewriting import modules
from fnn.optim.arguments import extended
from fnn.optim.averaging import warn_unless_last
from fnn.optim.search import holds
from fnn.optim.stacks import warn_of_stacks
from fnn.parallel.placement import Placement, check_placement, group_of, put_whole
from fnn.train.step import loss_scaling, programs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """Everything that changes during training, which PyTorch keeps in the model and optimizer.

    Make one with `create`, or get one from `fnn.fit`. It is an immutable pytree (a container of
    arrays that JAX can look into), so it can pass through `jax.jit` and be saved with `fnn.save`.
    Each training step returns a new one.

    Args:
        step: The number of training steps so far, as an integer scalar.
        params: The trained arrays, laid out as `model.init` returns them.
        buffers: The model's arrays that are not trained, such as running statistics.
        opt_state: The optax optimizer's state, such as Adam's moments. For a model that computes in
            float16, it also holds the loss scale.
        key: The random key of the run. It stays the same, and each step derives its own key from
            this one and `step`.

    >>> state = fnn.TrainState.create(fnn.nn.Linear(13, 1), optax.sgd(0.1), jax.random.key(0))
    >>> state
    TrainState(step=0, 14 parameters, 0 buffer values)
    """

    step: jax.Array
    params: Params
    buffers: Buffers
    opt_state: Tree
    key: jax.Array

    @classmethod
    def create(
        cls,
        model: Module,
        optimizer: optax.GradientTransformation,
        key: jax.Array,
        *,
        params: Params | None = None,
        buffers: Buffers | None = None,
        placement: Placement | None = None,
    ) -> Self:
        """Make the state at step 0, with fresh or given parameters.

        Args:
            model: The plain model, as it was constructed.
            optimizer: The optax optimizer that will train this state, such as `optax.adam(1e-3)`.
            key: A random key, such as `jax.random.key(0)`. It determines the fresh arrays and the
                random numbers of training, such as dropout masks.
            params: The parameters to start from. The default is `model.init(key)`.
            buffers: The buffers to start from. The default is `model.init_buffers(key)`. If only
                `params` is given, there is a warning when a buffer is random, or is in a layer that
                `fnn.evaluating` holds, where its statistics would never be learned.
            placement: The devices to put the state on, from `fnn.parallel`. Each device computes
                only its own parts.

        Returns:
            A state with those arrays and a fresh optimizer state.

        Raises:
            ArgumentError: `optimizer` is not an optax optimizer, or `key` is not a single random
                key.
            TreeError: `params` or `buffers` has missing, extra or misshapen arrays.
        """
        if placement is not None:

            def build(given: Tree) -> Any:
                state = cls.create(model, optimizer, given[0], params=given[1], buffers=given[2])
                return jax.lax.with_sharding_constraint(state, placement.shardings(state))

            check_placement(placement)
            group_of(placement).check_same((check_key(key), buffers), "the key or the buffers")
            key, buffers = put_whole(placement, (key, buffers))
            params = placement.put(params) if params else params
            state: Self = programs.run_once(build, (key, params, buffers))
            return state
        expected, name = declared(model, Param), type(model).__name__
        if not hasattr(optimizer, "update"):
            raise ArgumentError(
                f"expected an optimizer such as optax.adam(1e-3); got {optimizer!r}"
            )
        if buffers is None and params is not None:
            _warn_of_fresh_buffers(model)
        buffers = model.init_buffers(key) if buffers is None else buffers
        params = model.init(key) if params is None else params
        check_leaves(expected, flatten(params), f"the parameters do not fit {name}")
        check_leaves(declared(model, Buffer), flatten(buffers), f"the buffers do not fit {name}")
        params, buffers = _strong((params, buffers))
        opt_state = _compiled(functools.partial(initial_slots, model, optimizer), params)
        warn_of_stacks(model, opt_state)
        warn_unless_last(opt_state)
        return cls(jnp.int32(0), params, buffers, opt_state, fold(check_key(key), "/train"))

    def replace(self, **changes: Any) -> Self:
        """Make a copy with some fields changed, as in `state.replace(params=averaged)`.

        Args:
            **changes: The new values, by the names of their fields. They are not checked.

        Returns:
            A new state, which shares its other fields with this one.

        Raises:
            TypeError: A name is not that of a field.
        """
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        params, buffers = (
            sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(tree))
            for tree in (self.params, self.buffers)
        )
        return f"TrainState(step={self.step}, {params:,} parameters, {buffers:,} buffer values)"


def _warn_of_fresh_buffers(model: Module) -> None:
    held = [join(path, "*")[:-1] for path, m in modules(model) if m._fnn_settings.evaluating]
    for path, buffer in declared(model, Buffer).items():
        if path.startswith(tuple(held)):
            reason = "is in a layer held in evaluation mode, so it stays at its initial value"
        elif is_random(buffer):
            reason = "is drawn anew from this key"
        else:
            continue
        warnings.warn(
            f"params are given and buffers are not, and {path!r} {reason}. Pass the buffers that "
            "belong to these parameters or, if fresh ones are meant, model.init_buffers(key).",
            stacklevel=3,
        )
        return


def initial_slots(model: Module, optimizer: optax.GradientTransformation, params: Params) -> Tree:
    slots = _strong(optimizer.init(params))
    if holds(slots, optax.MonitorState):  # whose measurements appear only with the first update
        update = functools.partial(extended(optimizer).update, value=0.0)
        later = jax.eval_shape(update, params, slots, params)[1]
        slots = refill(jax.tree.map(jnp.zeros_like, later), flatten(slots))
    return loss_scaling.attach(model, slots)


def _compiled(init: Callable[[Params], Tree], params: Params) -> Tree:
    """Run eagerly, `init` would leave JAX with a compilation for each shape, for good."""
    leaves = jax.tree.leaves(params)
    # Eager zeros follow the placement of their parameter, and compiled ones do not.
    if leaves and not any(isinstance(x, jax.core.Tracer) or x.committed for x in leaves):
        with contextlib.suppress(jax.errors.JAXTypeError):  # it looks at the values
            return programs.run_once(init, params)
    return init(params)


def _strong(tree: Tree) -> Tree:
    """Arrays without weak types, which a step would drop, and so compile a second time."""
    arrays = jax.tree.map(lambda leaf: to_array(leaf, "the state"), tree)
    return jax.tree.map(lambda array: jnp.asarray(array, array.dtype), arrays)
