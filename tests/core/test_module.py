import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.support import (
    KEY,
    Counter,
    Custom,
    assert_close,
    assert_identical,
    normal,
    python,
    stateful_net,
    training,
)


def test_a_model_is_a_pure_function_of_nested_dicts():
    net = Custom(
        lambda m, x: jax.nn.relu(m.hidden(x)) * m.scale,
        hidden=nn.Linear(3, 2, bias_init=fnn.init.Normal()),
        scale=fnn.param((2,), fnn.init.Constant(3.0)),
    )
    params, x = net.init(KEY), normal(5, 3)
    w, b = (np.float64(params["hidden"][name]) for name in ("weight", "bias"))
    assert_close(jax.jit(net.apply)(params, x), np.maximum(x @ w + b, 0) * 3)
    grads = jax.grad(lambda p: net.apply(p, x).sum())(params)
    assert_close(grads["hidden"]["bias"], 3.0 * (x @ w + b > 0).sum(0))


def test_keywords_named_like_framework_settings_reach_the_user():
    net = Custom(lambda m, **kwargs: kwargs)
    given = {"key": 1, "state": 2, "params": 3, "ctx": 4, "train": 5, "model": 6}
    assert net.apply({}, **given) == net.run({}, fnn.Context(train=True), **given)[0] == given


def test_call_runs_another_method():
    class Coder(fnn.Module):
        def __init__(self):
            self.gain = fnn.param((), fnn.init.Constant(4.0))

        def decode(self, x, *, shift):
            return x * self.gain + shift

    model, ctx = Coder(), fnn.Context(train=False)
    assert fnn.call(Coder.decode, model, model.init(KEY), ctx, 2.0, shift=1.0)[0] == 9
    with pytest.raises(ValueError, match=r"from its class.*Coder.decode"):
        fnn.call(model.decode, model, model.init(KEY), ctx, 2.0)


def test_a_module_is_frozen_once_the_outermost_init_returns():
    class Wider(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.sizes = [1, 2]
            self.sizes.append(3)
            self.table = {"a": 1}

    layer = Wider()
    assert layer.sizes == (1, 2, 3)
    with pytest.raises(AttributeError, match="frozen"):
        layer.sizes = ()
    with pytest.raises(AttributeError, match="frozen"):
        del layer.bias
    with pytest.raises(TypeError):
        layer.table["a"] = 2
    with pytest.raises(AttributeError, match="Buffer"):
        Custom(lambda m: setattr(m, "calls", 1)).apply({})


def test_modules_compare_hash_pickle_and_copy_by_value():
    net = stateful_net()
    for twin in (stateful_net(), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert twin == net
        assert hash(twin) == hash(net)
        assert_identical(twin.init(KEY), net.init(KEY))
    assert nn.Linear(2, 3) != nn.Linear(2, 3, weight_init=fnn.init.Normal())
    assert nn.ReLU() != nn.Tanh()
    assert Custom(None, n=1) != Custom(None, n=1.0)


@pytest.mark.slow
def test_a_pickle_from_another_process_hashes_like_a_local_module():
    code = "import fnn, pickle; print(pickle.dumps(fnn.models.LeNet()).hex())"
    model = pickle.loads(bytes.fromhex(python("-c", code).stdout))
    assert {model: 1}[fnn.models.LeNet()] == 1


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(x[0] < 9, f, f, x)],
    ids=["jit", "checkpoint", "cond"],
)
def test_equal_layers_do_not_share_a_cached_trace(transform):
    net = Custom(
        lambda m, x: (transform(m.a)(x), transform(m.b)(x)), a=nn.Linear(2, 2), b=nn.Linear(2, 2)
    )
    x = jnp.ones(2)
    for seed in (0, 1):
        params = net.init(jax.random.key(seed))
        assert_close(net.apply(params, x), tuple(params[n]["weight"].sum(0) for n in "ab"))


@pytest.mark.parametrize("method", ["__eq__", "__hash__"])
def test_custom_equality_is_refused(method):
    with pytest.raises(TypeError, match="__eq__ or __hash__"):
        type("Bad", (fnn.Module,), {method: lambda *_: 1})


def test_a_dataclass_module_needs_eq_false():
    def define(**options):
        @dataclasses.dataclass(**options)
        class Net(fnn.Module):
            width: int

            def __post_init__(self):
                self.fc = nn.Linear(self.width, 1)

        return Net

    with pytest.raises(TypeError, match="eq=False"):
        define()(3)
    assert define(eq=False)(3).init(KEY)["fc"]["weight"].shape == (3, 1)


def test_weights_that_look_tied_raise_with_both_paths():
    layer, weight = nn.Linear(2, 2), fnn.param((2,), fnn.init.Normal())
    with pytest.raises(TypeError, match=r"'a/weight' and 'b/weight'.*To tie"):
        Custom(None, a=layer, b=layer)
    with pytest.raises(TypeError, match="'blocks/0/weight' and 'blocks/1/weight'"):
        Custom(None, blocks=[layer] * 2)
    with pytest.raises(TypeError, match="'a/0/weight' and 'b/x/weight'"):
        Custom(None, a=nn.Sequential(layer), b={"x": layer})
    with pytest.raises(TypeError, match="'a' and 'b'"):
        Custom(None, a=weight, b=weight)
    assert len(nn.Sequential(*[nn.ReLU()] * 2)) == 2


def test_calling_a_child_twice_or_reading_its_weight_ties_it():
    net = Custom(lambda m, x: m.fc(m.fc(x)) @ m.fc.weight, fc=nn.Linear(1, 1, bias=False))
    grads = jax.grad(lambda p: net.apply(p, jnp.ones(1))[0])(
        {"fc": {"weight": jnp.full((1, 1), 2.0)}}
    )
    assert grads["fc"]["weight"] == 3 * 2.0**2


def test_adding_a_layer_leaves_the_other_parameters_alone():
    small = nn.Sequential(a=nn.Linear(3, 3), z=nn.Linear(3, 3)).init(KEY)
    large = nn.Sequential(a=nn.Linear(3, 3), m=nn.Linear(3, 3), z=nn.Linear(3, 3)).init(KEY)
    assert_identical({name: large[name] for name in small}, small)
    assert not np.array_equal(small["a"]["weight"], small["z"]["weight"])


def test_a_parameters_key_is_a_digest_of_its_length_prefixed_path():
    def words(key, shape, dtype):
        return jax.random.key_data(key)

    def keyed():
        return fnn.param((2,), words, dtype=jnp.uint32)

    params = Custom(None, ab={"c": keyed()}, a={"bc": keyed()}).init(KEY)
    # printf '\x02\0\0\0ab\x01\0\0\0c' | b2sum -l 64
    first, second = np.frombuffer(bytes.fromhex("f798052e5fb10633"), "<u4")
    expected = jax.random.fold_in(jax.random.fold_in(KEY, first), second)
    assert_identical(params["ab"]["c"], jax.random.key_data(expected))
    assert not np.array_equal(params["ab"]["c"], params["a"]["bc"])


def test_containers_hold_children_and_empty_ones_leave_no_dict():
    net = Custom(
        lambda m, x: m.table["fc"](m.pair[0][0](m.list[1](x))),
        list=[nn.ReLU(), nn.Linear(1, 2, bias=False)],
        pair=((nn.Linear(2, 3, bias=False),), 7),
        table={"act": nn.Tanh(), "fc": nn.Linear(3, 4, bias=False)},
        drop=nn.Dropout(0.5),
    )
    assert jax.tree.map(jnp.shape, net.init(KEY)) == {
        "list": {"1": {"weight": (1, 2)}},
        "pair": {"0": {"0": {"weight": (2, 3)}}},
        "table": {"fc": {"weight": (3, 4)}},
    }
    assert net.init_buffers() == {}
    assert net.apply(net.init(KEY), jnp.ones(1)).shape == (4,)


def test_equality_includes_the_order_of_children():
    a, b = nn.ReLU(), nn.Tanh()
    assert nn.Sequential(a=a, b=b) != nn.Sequential(b=b, a=a)
    assert Custom(None, d={"a": a, "b": b}) != Custom(None, d={"b": b, "a": a})


def test_plain_callables_serve_as_layers_and_initializers():
    net = nn.Sequential(nn.Linear(2, 2, weight_init=jax.nn.initializers.ones), jax.nn.relu)
    assert_close(
        net.apply(net.init(KEY), jnp.array([[1.0, 2], [-3, 1]])), np.array([[3, 3], [0, 0]])
    )


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"mask": np.ones(2)}, "Custom.mask is an array"),
        ({"masks": [jnp.ones(2)]}, "Custom.masks/0 is an array"),
        ({"data": bytearray()}, "hashable"),
        ({"init": nn.ReLU()}, "hide Module.init"),
        ({"table": {"a/b": nn.ReLU()}}, "'/'"),
    ],
)
def test_attributes_that_cannot_work_are_refused(attributes, message):
    with pytest.raises(TypeError, match=message):
        Custom(None, **attributes)


def test_foreign_weights_list_every_missing_extra_and_misshapen_path():
    net = nn.Sequential(a=nn.Linear(2, 3), b=nn.Linear(3, 1, bias=False))
    params = nn.Sequential(a=nn.Linear(2, 4, bias=False), c=nn.Linear(4, 1)).init(KEY)
    with pytest.raises(ValueError, match="do not fit Sequential") as caught:
        net.apply(params, jnp.ones(2))
    for line in (
        "missing: a/bias float32[3]",
        "missing: b/weight",
        "extra: c/bias",
        "extra: c/weight",
        "a/weight should be float32[2,3], is float32[2,4]",
    ):
        assert line in str(caught.value)


def test_apply_with_buffers_names_predict():
    with pytest.raises(ValueError, match=r"norm/mean.*fnn.predict"):
        stateful_net().apply(stateful_net().init(KEY), jnp.ones((2, 4)))
    with pytest.raises(ValueError, match="init_buffers"):
        Counter().run({}, fnn.Context(train=True), 0)


def test_a_layer_called_without_parameters_says_how():
    with pytest.raises(TypeError, match=r"model.apply\(params, x\)"):
        nn.Linear(2, 2)(jnp.ones(2))
    with pytest.raises(RuntimeError, match="assign the layer in __init__"):
        Custom(lambda m, x: nn.Dropout(0.5)(x)).apply({}, jnp.ones(2))
    with pytest.raises(ValueError, match=r"jax.random.key\(0\)"):
        nn.Linear(2, 2).init(0)


def test_errors_from_elsewhere_name_the_innermost_layer():
    net = Custom(lambda m: m.blocks[0](), blocks=[Custom(lambda m: 1 / 0)])
    with pytest.raises(ZeroDivisionError) as caught:
        net.apply({})
    assert caught.value.__notes__ == ["in layer blocks/0 (Custom)"]


def test_a_context_needs_its_mode_and_is_an_immutable_pytree():
    with pytest.raises(TypeError, match="train"):
        fnn.Context(key=KEY)
    with pytest.raises(ValueError, match="True or False"):
        fnn.Context(train=jnp.array(True))
    ctx = training(Counter())
    with pytest.raises(dataclasses.FrozenInstanceError):
        ctx.train = False
    assert len(jax.tree.leaves(ctx)) == 2
    assert jax.jit(lambda ctx: ctx)(ctx).train is True


def test_a_repr_gives_the_settings_that_are_not_defaults():
    net = fnn.nn.Sequential(fnn.nn.Conv2d(1, 4, 3, stride=2), jax.nn.relu, out=fnn.nn.Flatten())
    assert repr(net) == (
        "Sequential(Conv2d(in_channels=1, out_channels=4, window=(3, 3), stride=(2, 2)), relu, "
        "out=Flatten())"
    )


def test_the_repr_of_a_large_model_fits_a_screen():
    assert "12 x TransformerBlock(" in repr(fnn.models.GPT2())
    for model in (fnn.models.GPT2(), fnn.models.ResNet(50)):
        assert 5 < len(repr(model).splitlines()) <= 40
