"""An fnn model as a child of a Flax model. The classes are made late, as Flax is imported."""

import functools
from typing import Any

import jax

from fnn.core.context import Context
from fnn.core.declarations import Buffer
from fnn.core.module import Module, declared
from fnn.interop.versions import import_nnx


def to_linen(model: Module, *, name: str | None = None) -> Any:
    """Wrap an fnn model as a Flax Linen module.

    Its parameters go into the collection `"params"` and its buffers into `"batch_stats"`, both
    under the key `"model"`. In training it takes its random keys from the `"dropout"` stream, and a
    model with buffers needs `mutable=["batch_stats"]`.

    Args:
        model: The model, without weights. Linen's `init` draws them.
        name: The module's name inside a Linen parent. By default Linen chooses one.

    Returns:
        A `linen.Module` that takes the model's inputs and a required keyword `train`.

    >>> module = fnn.interop.to_linen(fnn.nn.Linear(3, 2))
    >>> variables = module.init(jax.random.key(0), jnp.ones(3), train=False)
    >>> variables["params"]["model"]["weight"].shape
    (3, 2)
    """
    return _linen_class()(model, name=name)


def to_nnx(model: Module, *, rngs: Any) -> Any:
    """Wrap an fnn model as a Flax NNX module, with newly initialized weights.

    The module starts in training mode, and follows NNX's `train()` and `eval()`.

    Args:
        model: The model, without weights.
        rngs: An `nnx.Rngs`. Its `params` stream initializes the weights, and its `dropout` stream
            supplies the random keys in training.

    Returns:
        An `nnx.Module` that takes the model's inputs. Its attributes `params` and `buffers` hold
        nested dicts of `nnx.Param` and `nnx.BatchStat`.

    Raises:
        MissingExtraError: The installed NNX cannot be imported under this version of JAX.

    >>> from flax import nnx  # doctest: +SKIP
    >>> module = fnn.interop.to_nnx(fnn.nn.Linear(3, 2), rngs=nnx.Rngs(0))  # doctest: +SKIP
    >>> module(jnp.ones((5, 3))).shape  # doctest: +SKIP
    (5, 2)
    """
    return _nnx_class()(model, rngs)


@functools.cache
def _linen_class() -> Any:
    from flax import linen

    class FnnModel(linen.Module):
        model: Module

        def _fresh_buffers(self) -> Any:
            return self.model.init_buffers(self.make_rng("params"))

        @linen.compact
        def __call__(self, /, *args: Any, train: bool, **kwargs: Any) -> Any:
            params = self.param("model", self.model.init)
            held = None
            if declared(self.model, Buffer):
                held = self.variable("batch_stats", "model", self._fresh_buffers)
            key = self.make_rng("dropout") if self.has_rng("dropout") else None
            if key is None and self.is_initializing():
                key = self.make_rng("params")
            ctx = Context(train=train, key=key, buffers=held.value if held else {})
            output, ctx = self.model.run(params, ctx, *args, **kwargs)
            if held and train and not self.is_initializing():
                held.value = ctx.buffers
            return output

    return FnnModel


@functools.cache
def _nnx_class() -> Any:
    nnx = import_nnx()

    def values(tree: Any) -> Any:
        return jax.tree.map(lambda variable: variable[...], tree, is_leaf=is_variable)

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    class FnnModel(nnx.Module):  # type: ignore[misc, name-defined]
        def __init__(self, model: Module, rngs: Any) -> None:
            self.model = model
            self.params = nnx.data(jax.tree.map(nnx.Param, model.init(key := rngs.params())))
            self.buffers = nnx.data(jax.tree.map(nnx.BatchStat, model.init_buffers(key)))
            self.rngs = rngs.dropout.fork()
            self.deterministic = False  # NNX's train() and eval() set this

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            train = not self.deterministic
            key = self.rngs() if train else None
            ctx = Context(train=train, key=key, buffers=values(self.buffers))
            output, ctx = self.model.run(values(self.params), ctx, *args, **kwargs)
            if train:
                jax.tree.map(
                    lambda v, new: v.set_value(new), self.buffers, ctx.buffers, is_leaf=is_variable
                )
            return output

    return FnnModel
