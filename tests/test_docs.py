import re
import shlex

import numpy as np
import pytest
from PIL import Image

from fnn.cli import config, schema
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path):
    python("-c", code_of(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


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
        for command in re.findall(r"^fnn .*", page.read_text(), re.M):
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
