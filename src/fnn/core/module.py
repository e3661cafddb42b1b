"""Module, how it is frozen, and the public ways to call one."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, Protocol, Self, TypeVar

import jax
import numpy as np

from fnn.core import fields, parametrized, reprs
from fnn.core.binding import Binding
from fnn.core.calling import bind_and_run, cast_anew, declared, record, unbound
from fnn.core.context import Buffers, Context, Params
from fnn.core.declarations import Buffer, Declaration, Param, create_all, is_random
from fnn.core.dtypes import cast_floats
from fnn.core.errors import ArgumentError, DefinitionError, FrozenError
from fnn.core.keys import check_key
from fnn.core.paths import join, nest
from fnn.core.settings import Settings
from fnn.core.taps import Tap

__all__ = ["Module", "as_layer", "bind_and_run", "call", "declared", "predict"]

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
M = TypeVar("M", bound="Module")


class Model(Protocol[P, R_co]):
    """A Module, as a type checker sees its `__call__`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class Module:
    """The base class of layers and models. A module describes a network and holds no arrays.

    Assign child modules, parameters (`fnn.param`), buffers (`fnn.Buffer`) and settings in
    `__init__`, and compute in `__call__`, which takes the place of PyTorch's `forward`. Lists,
    tuples and dicts can hold children, and there is no need to call `super().__init__()`.

    Unlike in PyTorch, the arrays live outside the module. `init` creates the parameters as nested
    dicts, and you pass them to `apply` or `run`. For the length of that call, fnn makes a *bound*
    copy of the model, whose attributes are the arrays and whose layers can be called directly. The
    `self` of `__call__` is such a copy. Each layer and array has a *path* made of the attribute
    names that lead to it, such as `"hidden/weight"`.

    Once `__init__` returns, the module is frozen and its lists become tuples. It is then hashable,
    equal by value and picklable.

    A class declared as `class Norm(fnn.Module, keeps_precision=True)` gets its own parameters in
    the type in which they are stored, even where `fnn.with_precision` casts those of other layers.

    Raises:
        DefinitionError: An attribute is an array, is not hashable, or is named `init`,
            `init_buffers`, `apply` or `run`. It is also raised if one layer with arrays is held
            under two names, if the class defines `__eq__` or `__hash__`, or if a module with arrays
            is called directly without being bound.
        FrozenError: An attribute is set or deleted after `__init__` has returned.

    >>> class Net(fnn.Module):
    ...     def __init__(self, width):
    ...         self.hidden = fnn.nn.Linear(13, width)
    ...     def __call__(self, x):
    ...         return jax.nn.relu(self.hidden(x))
    >>> params = Net(32).init(jax.random.key(0))
    >>> Net(32).apply(params, jnp.ones((5, 13))).shape
    (5, 32)
    """

    # Slots keep fnn's own records out of vars(), which holds the user's attributes alone.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_fnn_binding",
        "_fnn_declared",
        "_fnn_identity",
        "_fnn_settings",
    )
    _fnn_binding: Binding | None
    _fnn_declared: dict[str, Declaration]
    _fnn_identity: tuple[int, object] | None
    _fnn_settings: Settings
    _fnn_wraps: ClassVar[bool] = False  # see core/wrapper.py
    _fnn_keeps_precision: ClassVar[bool] = False

    def __init_subclass__(cls, keeps_precision: bool | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if keeps_precision is not None:
            cls._fnn_keeps_precision = keeps_precision
        _refuse_custom_equality(cls)
        owner = next((base for base in cls.__mro__ if "__call__" in vars(base)), None)
        if owner and (owner is cls or not issubclass(owner, Module)):  # its own, or a mixin's
            cls.__call__ = as_layer(vars(owner)["__call__"])  # type: ignore[method-assign]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        # Class decorators, such as dataclass, add their methods after __init_subclass__ has run.
        _refuse_custom_equality(cls)
        if not hasattr(cls.__init__, "_fnn_freezes"):
            cls.__init__ = _freezing(cls.__init__)  # type: ignore[method-assign]
        self = super().__new__(cls)
        record(self, binding=None, identity=None, declared={}, settings=Settings())
        return self

    def __init__(self) -> None:
        pass

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def init(self, key: jax.Array, /) -> Params:
        """Create fresh parameters. No example input is needed.

        Each array depends only on `key` and on its own path, so adding a layer does not change the
        initial values of the others.

        Args:
            key: The source of randomness, such as `jax.random.key(0)`. The same key always gives
                the same parameters.

        Returns:
            Nested dicts of arrays that follow the attribute names, as in
            `params["hidden"]["weight"]`. Layers without parameters are left out.

        Raises:
            ArgumentError: `key` is not a single random key, or a parameter has a 64-bit type while
                JAX's `jax_enable_x64` setting is off.
            ShapeError: An initializer returned another shape than the declared one.

        >>> jax.tree.map(jnp.shape, fnn.nn.Linear(3, 2).init(jax.random.key(0)))
        {'bias': (2,), 'weight': (3, 2)}
        """
        arrays = create_all(declared(self, Param), check_key(key))
        for site in parametrized.sites(self):
            arrays |= parametrized.inverted(site, arrays[site.path])
        return nest(arrays)

    def init_buffers(self, /, key: jax.Array | None = None) -> Buffers:
        """Create fresh buffers, the state that is not trained, such as running statistics.

        Args:
            key: The source of randomness for buffers that start at random, as in `init`. Without
                it, such buffers are drawn from seed 0. That gives a warning, because a run with
                another seed did not train with those values.

        Returns:
            Nested dicts of arrays that follow the attribute names, or `{}` for a model without
            buffers.

        Raises:
            ArgumentError: `key` is not a single random key.
            ShapeError: An initializer returned another shape than the declared one.

        >>> jax.tree.map(jnp.shape, fnn.nn.BatchNorm(3).init_buffers())
        {'mean': (3,), 'var': (3,)}
        """
        if key is None and (
            drawn := [p for p, b in declared(self, Buffer).items() if is_random(b)]
        ):
            warnings.warn(
                f"the buffer {drawn[0]!r} is random, and is drawn from seed 0. Use the buffers "
                "that were trained with, state.buffers, or pass a key.",
                stacklevel=2,
            )
        key = jax.random.key(0) if key is None else check_key(key)
        return nest(create_all(declared(self, Buffer), key))

    def apply(self: Model[P, R], params: Params, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a model that has no buffers, in evaluation mode.

        This is a pure function, so it can be passed to `jax.jit` or differentiated with `jax.grad`.
        It is unrelated to PyTorch's `Module.apply`. Use `fnn.predict` for a model with buffers, and
        `run` for training mode.

        Args:
            params: The parameters, laid out as `init` returns them.
            args, kwargs: Passed on to the model's `__call__`.

        Returns:
            What `__call__` returns.

        Raises:
            ArgumentError: The model has buffers.
            TreeError: `params` has missing, extra or misshapen arrays.
            EffectError: A layer draws random numbers even in evaluation mode. Use `run` with a key.

        >>> params = {"weight": jnp.ones((3, 1)), "bias": jnp.zeros(1)}
        >>> fnn.nn.Linear(3, 1).apply(params, jnp.ones(3))
        Array([3.], dtype=float32)
        """
        if buffers := declared(self, Buffer):
            raise ArgumentError(
                f"{type(self).__name__} has buffers ({next(iter(buffers))}), which apply cannot "
                "take. Use fnn.predict(model, params, buffers, x)."
            )
        return predict(self, params, {}, *args, **kwargs)

    def run(
        self: Model[P, R], params: Params, ctx: Context, /, *args: P.args, **kwargs: P.kwargs
    ) -> tuple[R, Context]:
        """Call the model in training or evaluation mode, with a random key and buffers.

        Nothing is changed in place. Pass the returned Context to the next call, so that it sees the
        updated buffers and draws new random numbers.

        Args:
            params: The parameters, laid out as `init` returns them.
            ctx: The mode, the random key and the buffers of this call.
            args, kwargs: Passed on to the model's `__call__`.

        Returns:
            `(output, next_ctx)`, where `next_ctx` has the updated buffers and an advanced key.

        Raises:
            ArgumentError: `ctx` is not an `fnn.Context`.
            TreeError: `params` or `ctx.buffers` has missing, extra or misshapen arrays.
            EffectError: A layer draws random numbers, and `ctx` has no key.

        >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
        >>> y, ctx = fnn.nn.Dropout(0.5).run({}, ctx, jnp.ones(16))
        >>> set(y.tolist())
        {0.0, 2.0}
        """
        return bind_and_run(self, params, ctx, lambda bound: bound(*args, **kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        self._fnn_check_open(name)
        if name in ("init", "init_buffers", "apply", "run"):
            raise DefinitionError(f"an attribute named {name!r} would hide Module.{name}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._fnn_check_open(name)
        super().__delattr__(name)

    def _fnn_lift(self, declaration: Declaration) -> Declaration:
        return declaration

    def _fnn_check_open(self, name: str) -> None:
        if self._fnn_identity is not None:
            advice = "Keep changing state in an fnn.Buffer."
            if isinstance(vars(self).get(name), Buffer):
                advice = f"Write self.{name}.set(array)."
            raise FrozenError(
                f"cannot change {type(self).__name__}.{name}: a module is frozen once __init__ "
                f"returns. {advice}"
            )

    def __eq__(self, other: object) -> bool:
        # Bound copies of equal modules hold different arrays, and must not share a cached trace.
        if not isinstance(other, Module) or self._fnn_binding or other._fnn_binding:
            return self is other
        return self._fnn_identity == other._fnn_identity

    def __hash__(self) -> int:
        return id(self) if self._fnn_binding or not self._fnn_identity else self._fnn_identity[0]

    def __getstate__(self) -> dict[str, Any]:
        if self._fnn_binding:
            raise DefinitionError("a bound module lives for one call, and cannot be copied")
        return self._fnn_settings.added_to(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, settings = Settings.taken_from(state)
        vars(self).update(attributes)
        record(self, settings=settings)
        _freeze(self)

    def __repr__(self) -> str:
        return reprs.show(unbound(self))


def call(
    fn: Callable[Concatenate[M, P], R],
    model: M,
    params: Params,
    ctx: Context,
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> tuple[R, Context]:
    """Run any method or function of a model with its parameters, as `Module.run` runs `__call__`.

    `fn` gets the *bound* model, a temporary copy whose attributes are the arrays and whose layers
    can be called directly, as in PyTorch. Do not keep that copy after `fn` returns.

    Args:
        fn: Called as `fn(bound_model, *args, **kwargs)`. Take a method from its class, as in
            `Autoencoder.encode`, and not from the instance.
        model: The plain model, as it was constructed.
        params: The parameters, laid out as `model.init` returns them.
        ctx: The mode, the random key and the buffers of this call.
        args, kwargs: Passed on to `fn`.

    Returns:
        `(result, next_ctx)`, where `next_ctx` has the updated buffers and an advanced key.

    Raises:
        ArgumentError: `fn` was taken from the instance, as in `model.encode`, or `ctx` is not an
            `fnn.Context`.
        TreeError: `params` or `ctx.buffers` has missing, extra or misshapen arrays.
        EffectError: A layer draws random numbers, and `ctx` has no key.

    >>> model = fnn.nn.Linear(3, 2)
    >>> params = model.init(jax.random.key(0))
    >>> fnn.call(lambda m: m.weight.shape, model, params, fnn.Context(train=False))[0]
    (3, 2)
    """
    if getattr(fn, "__self__", None) is model:
        raise ArgumentError(f"pass the method from its class: {fn.__qualname__}")
    return bind_and_run(model, params, ctx, lambda bound: fn(bound, *args, **kwargs))


def predict(
    model: Model[P, R], params: Params, buffers: Buffers, /, *args: P.args, **kwargs: P.kwargs
) -> R:
    """Call any model in evaluation mode, whether it has buffers or not.

    This corresponds to PyTorch's `model.eval()` followed by `model(x)`. It is a pure function, and
    is not compiled unless you wrap it in `jax.jit`. For a whole dataset, use `fnn.predict_batches`.

    Args:
        model: The plain model, as it was constructed.
        params: The parameters, laid out as `model.init` returns them.
        buffers: The state that is not trained, such as `state.buffers` after `fnn.fit`. It is `{}`
            for a model without buffers.
        args, kwargs: Passed on to the model's `__call__`.

    Returns:
        What `__call__` returns. Any changes to the buffers are dropped.

    Raises:
        TreeError: `params` or `buffers` has missing, extra or misshapen arrays.
        EffectError: A layer draws random numbers even in evaluation mode. Use `Module.run` with a
            key.

    >>> model = fnn.nn.BatchNorm(3)
    >>> params, buffers = model.init(jax.random.key(0)), model.init_buffers()
    >>> fnn.predict(model, params, buffers, jnp.ones((5, 3))).shape
    (5, 3)
    """
    ctx = Context(train=False, buffers=buffers)
    output: R = bind_and_run(model, params, ctx, lambda bound: bound(*args, **kwargs))[0]
    return output


def _freeze(module: Module) -> None:
    attributes = fields.transform(vars(module), functools.partial(_check_item, module))
    vars(module).update(attributes)
    paths: dict[int, str] = {}
    found: dict[str, Declaration] = {}
    for path, item in _declarations(module):
        if (first := paths.setdefault(id(item), path)) != path or path in found:
            raise DefinitionError(
                f"{type(module).__name__} holds one array under both {first!r} and {path!r}. They "
                "look tied, but would be trained apart. To tie them, keep one attribute and use it "
                "twice in __call__; for separate weights, construct each on its own."
            )
        found[path] = item
    identity = (type(module), fields.identity(attributes), module._fnn_settings)
    record(module, identity=(hash(identity), identity), declared=found)


def _declarations(module: Module) -> Iterator[tuple[str, Declaration]]:
    for names, item in fields.walk(vars(module)):
        if isinstance(item, Module | Declaration) and any(not n or "/" in n for n in names):
            raise DefinitionError(f"a child's name cannot be empty or hold a '/'; got {names}")
        if isinstance(item, Declaration):
            yield join(*names), item
        elif isinstance(item, Module):
            for path, declaration in item._fnn_declared.items():
                full = path if module._fnn_wraps else join(*names, path)
                yield full, module._fnn_lift(declaration)


def _check_item(module: Module, path: str, item: Any) -> Any:
    where = f"{type(module).__name__}.{path}"
    if isinstance(item, jax.Array | np.ndarray):
        raise DefinitionError(
            f"{where} is an array, and a module holds none. Declare it with fnn.param or "
            "fnn.Buffer, or compute it in __call__."
        )
    if isinstance(item, Module) and (item._fnn_binding or item._fnn_identity is None):
        raise DefinitionError(f"{where} is a bound or unfinished module; a child must be neither")
    item = frozenset(item) if isinstance(item, set) else item
    try:
        hash(item)
    except TypeError as error:
        raise DefinitionError(f"{where} must be hashable ({error})") from None
    return item


def _refuse_custom_equality(cls: type[Module]) -> None:
    if cls.__eq__ is not Module.__eq__ or cls.__hash__ is not Module.__hash__:
        raise DefinitionError(
            f"{cls.__name__} defines __eq__ or __hash__, so JAX could run one layer with another's "
            "weights. Modules already compare by value; on a dataclass, pass eq=False."
        )


def _freezing(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_and_freeze(self: Module, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self).__init__ is init_and_freeze:  # and not a super().__init__()
            _freeze(self)

    init_and_freeze._fnn_freezes = True  # type: ignore[attr-defined]
    return init_and_freeze


def as_layer(method: Callable[Concatenate[M, P], R]) -> Callable[Concatenate[M, P], R]:
    """Decorate a method of a module, so that fnn treats a call of it like one of `__call__`.

    Its float arguments and results then follow `fnn.with_precision`, `fnn.capture` and
    `fnn.summary` see its result, and an error inside it names the layer. `__call__` itself needs no
    decorator.

    Args:
        method: A method of an `fnn.Module` that computes something, such as `encode`.

    Returns:
        A method with the same signature. From outside the model, run it with `fnn.call`.

    Raises:
        DefinitionError: The decorated method is called directly on a module that needs parameters
            or buffers and has not been given them by `apply`, `run` or `fnn.call`.

    >>> class Autoencoder(fnn.Module):
    ...     @fnn.as_layer
    ...     def encode(self, x):
    ...         return x.dtype.name
    >>> model = fnn.with_precision(Autoencoder(), compute=jnp.bfloat16)
    >>> fnn.call(Autoencoder.encode, model, {}, fnn.Context(train=False), jnp.ones(2))[0]
    'bfloat16'
    """

    @functools.wraps(method)
    def layer_call(self: M, /, *args: P.args, **kwargs: P.kwargs) -> R:
        binding = self._fnn_binding
        if binding is None:
            if self._fnn_declared:
                raise DefinitionError(
                    f"{type(self).__name__} was called without its parameters. Use "
                    "model.apply(params, x); inside a model, assign the layer in __init__."
                )
            return method(self, *args, **kwargs)
        if binding.running:  # super().__call__, or one method through another
            return method(self, *args, **kwargs)
        if binding.precision:
            self = cast_anew(self, binding)
            args = cast_floats(args, binding.precision.compute)
            kwargs = cast_floats(kwargs, binding.precision.compute)
        with binding.call():
            output = method(self, *args, **kwargs)
        if binding.own_precision:
            output = cast_floats(output, binding.own_precision.output)
        if binding.frame.taps:
            binding.frame.taps.add(Tap(binding.full_path, binding.label, output))
        return output

    return layer_call
