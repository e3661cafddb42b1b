import contextlib
import json
import random

import jax
import jax.numpy as jnp
import pytest

import fnn
from fnn.cli import config, recipes, schema
from tests.optim.test_optimizers import descend
from tests.support import arrays, assert_close

MINIMAL = '[data]\nname = "housing"\npath = "tables/h.csv"\n[model]\nname = "linear"\n'


def optimizer(*settings):
    chosen = config.read(config.locate("mnist"), [f"optimizer.{text}" for text in settings])
    return recipes.optimizer(chosen.optimizer)


def test_a_config_saved_on_windows_reads_and_its_path_is_relative_to_it(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode())
    assert config.read(tmp_path / "c.toml").data.path == str(tmp_path / "tables/h.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MINIMAL.encode("utf-16"), "not UTF-8"),
        (b"[data\n", "line 1"),
        (b"", "needs the key 'data'"),
        (b"a = " + b"[" * 30_000, "nested"),
        (b"a." * 30_000 + b"a = 1", "nested"),
        (f"{MINIMAL}args.a = {'[' * 20}{']' * 20}".encode(), "nested more than 16"),
        (b'[data]\npath = "C:\\tables\\new"', "single quotes"),
        (b"#" * 2**17, "at most"),
        (f"{MINIMAL}[train]\nepochs = true".encode(), "train.epochs: cannot be true"),
        (f"{MINIMAL}[trian]\nepochs = 1".encode(), "Did you mean 'train'"),
    ],
    ids=[
        "utf-16",
        "syntax",
        "empty",
        "nested",
        "dotted",
        "deep",
        "backslash",
        "large",
        "boolean",
        "section",
    ],
)
def test_a_bad_config_names_the_cause(content, message, tmp_path):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises((OSError, ValueError), match=message):
        config.read(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("topic", "case", "settings"),
    [
        ("tf_optimizers", "sgd", ["name=sgd"]),
        ("tf_optimizers", "momentum", ["name=momentum"]),
        ("tf_optimizers", "nesterov", ["name=nesterov", "momentum=0.9"]),
        ("tf_optimizers", "adagrad_custom", ["name=adagrad", "initial_accumulator=1", "eps=0"]),
        ("tf_optimizers", "adam_custom", ["name=adam_v1", "b1=0.8", "b2=0.99", "eps=1e-3"]),
        ("paddle_adam", "adam_tiny", ["name=adam", "learning_rate=1e-3"]),
        ("paddle_adam", "adam_tiny", ["name=adamw", "learning_rate=1e-3", "weight_decay=0"]),
    ],
)
def test_named_optimizers_match_their_originals(topic, case, settings):
    ref = arrays(topic, case)
    params, _ = descend(optimizer("learning_rate=0.01", *settings), ref["p0"], ref["grads"])
    assert_close(params, ref.get("params@paddle3", ref["params"]), 1e-4)


@pytest.mark.parametrize("name", ["momentum", "adam", "adamw", "adam_v1"])
def test_slots_can_be_half_precision(name):
    state = optimizer(f"name={name}", "slot_dtype=bfloat16").init(jnp.ones(3))
    assert next(leaf for leaf in jax.tree.leaves(state) if leaf.ndim).dtype == jnp.bfloat16


def test_any_setting_gives_its_value_or_an_error_of_fnn():
    rng, path, keys = random.Random(0), config.locate("mnist"), [*schema.keys()]
    pieces = [*"[]{}\"'=.,~\0\n\\ ", "1", "-", "e9", "true", "nan", "é", "a:b", "~x/", "mlp"]
    for _ in range(1500):
        key = rng.choice(keys) + rng.choice(["", "", "", ".x", "."])
        with contextlib.suppress(fnn.Error):
            config.read(path, [f"{key}={''.join(rng.choices(pieces, k=rng.randrange(4)))}"])
    for value in ([1, [2.5, "a=b"]], 7, -1e-9, True, "x.y"):
        chosen = config.read(path, [f" model.args.a = {json.dumps(value)}"])
        assert chosen.model.args == {"a": value}


def test_clipping_decay_freezing_and_a_schedule_combine():
    chosen = optimizer(
        *("name=sgd", "learning_rate=1", "clip_norm=1", "weight_decay=0.5", "decay_only=a"),
        *("freeze=['c']", "schedule.decay_steps=2", "schedule.end=0"),
    )
    grads = {"a": jnp.array([3.0, 0]), "b": jnp.array([4.0, 0]), "c": jnp.array([9.0, 9])}
    params, _ = descend(chosen, dict.fromkeys("abc", jnp.float32(2)), grads)
    expected = {"a": [0.4, 0.4 - 0.5 * 0.2], "b": [1.2, 1.2], "c": [2, 2]}
    assert_close(params, {name: jnp.array(values) for name, values in expected.items()})
