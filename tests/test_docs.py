import builtins
import collections.abc
import inspect
import re
import shlex
import typing

import numpy as np
import pytest
from PIL import Image

import fnn
from docs import reference
from fnn.cli import config, schema
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    python("-c", code_of(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


def test_the_readme_and_the_site_list_every_page():
    readme, index = (ROOT / "README.md").read_text(), (ROOT / "docs/index.md").read_text()
    names = {page.stem for page in (ROOT / "docs").glob("*.md")} - {"index"}
    assert set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\.md\)", readme, re.M)) == names
    assert names <= set(index.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_are_valid(page, tmp_path):
    for text in re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.S | re.M):
        (tmp_path / "config.toml").write_text(text)
        config.read(tmp_path / "config.toml")


@pytest.mark.slow
def test_the_commands_on_users_files_run(tmp_path):
    """Those of the README and of the page on data, each page in a folder of its own."""
    rng = np.random.default_rng(0)
    for page in (ROOT / "README.md", ROOT / "docs/data.md"):
        (folder := tmp_path / page.stem).mkdir()
        for name in ("houses.csv", "new-houses.csv"):
            (folder / name).write_text("rooms,price\n" + "".join(f"{i},{i}.5\n" for i in range(9)))
        for name in ("pets.csv", "new-pets.csv"):
            (folder / name).write_text("name,weight,kind\n" + "Tom,4,cat\nRex,30,dog\n" * 5)
        for name in ("new.jpg", *(f"photos/{i % 2}/{i}.png" for i in range(6))):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (9, 9), np.uint8)).save(folder / name)
        np.save(folder / "x.npy", rng.normal(size=(9, 2)))
        np.save(folder / "y.npy", rng.normal(size=9))
        commands = re.findall(r"^fnn .*", code_of(page, "sh"), re.M)
        assert commands
        for command in commands:
            words = shlex.split(command, comments=True)
            python("-m", *words, *["--set=train.epochs=1"] * (words[1] == "train"), cwd=folder)


def test_every_config_key_is_documented():
    text, keys = (ROOT / "docs/cli.md").read_text(), schema.keys()
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in text] == []


@pytest.mark.slow
def test_a_run_is_served_by_a_process_without_jax(tmp_path):
    text = (ROOT / "docs/shipping.md").read_text()
    for command in re.findall(r"^fnn (?!.*int8).*", text, re.M):
        python(
            "-m", *command.split(), *["--set=train.epochs=1"] * ("train" in command), cwd=tmp_path
        )
    (code,) = re.findall(r"^```py\n(.*?)^```", text, re.S | re.M)
    hidden = "import sys; sys.modules.update(jax=None, fnn=None, onnx=None)\n"
    assert python("-c", hidden + code, cwd=tmp_path).stdout == "1\n"


def test_the_reference_shows_annotations_and_defaults_as_written():
    def scale(params: fnn.Params, /, *only: fnn.Selector, by: "float" = 2**-3) -> fnn.Params: ...

    written = reference.written(scale)
    assert written.arguments == "(params, /, *only, by=2 ** (-3))"
    assert written.types == {"params": "fnn.Params", "*only": "fnn.Selector", "by": "float"}
    assert written.result == "fnn.Params"


def test_the_reference_puts_a_type_beside_each_argument_and_the_result():
    docstring = """Adds.

Args:
    a, b: Two terms,
        in any order.

Returns:
    The sum: a number.

>>> add(1, 2)"""
    written = reference.Written(types={"a": "int", "b": "float", "c": "bool"}, result="float")
    shown = " ".join(reference.with_types(docstring, written).replace("\\ ", "").split())
    assert shown == (
        "Adds. :Parameters: * **a** (int), **b** (float) -- Two terms, in any order. "
        "* **c** (bool) :Returns: float -- The sum: a number. >>> add(1, 2)"
    )


def test_the_reference_shows_a_shared_constructor_under_each_class():
    arguments = inspect.cleandoc(fnn.nn.Conv1d.__init__.__doc__).split("Args:")[1]
    for kind in (fnn.nn.Conv1d, fnn.nn.Conv2d):
        assert arguments in reference.class_docstring(kind)
        assert reference.written(kind).types["window"] == "Sizes"
    for kind in (fnn.Module, fnn.nn.Identity, fnn.Interrupted):
        assert reference.class_docstring(kind).split() == kind.__doc__.split()


def test_the_reference_explains_every_name_in_an_annotation():
    items = [item for m in reference.MODULES for item in reference.exported(m).values()]
    for kind in [*filter(reference.is_class, items)]:
        members = inspect.getmembers_static(kind)
        public = [each for name, each in members if re.match("__call__|(?!_|tree_)", name)]
        items += [getattr(each, "fget", getattr(each, "__func__", each)) for each in public]
    callables = [i for i in items if reference.is_class(i) or inspect.isfunction(i)]
    signatures = map(reference.written, filter(reference.is_ours, callables))
    annotations = " ".join(text for s in signatures for text in (*s.types.values(), s.result))
    names = {word for word in reference.WORD.findall(annotations) if word.isidentifier()}
    standard = {*vars(builtins), *typing.__all__, *collections.abc.__all__, "Path"}
    assert names - standard - {*reference.CLASSES, *reference.MEANINGS} == set(), "see types.toml"
