import pytest

import fnn

PATHS = ["bias", "body/0/bias", "body/0/weight", "body/1/weight", "body2/weight"]
TREE = {"bias": 0, "body": [{"bias": 0, "weight": 0}, {"weight": 0}], "body2": {"weight": 0}}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("**", [0, 1, 2, 3, 4]),
        ("bias", [0]),
        ("**/bias", [0, 1]),
        ("body/**", [1, 2, 3]),
        ("body", [1, 2, 3]),
        ("body*/weight", [4]),
        ("body/*/weight", [2, 3]),
        ("body/**/**/w*", [2, 3]),
        ("body/[1-9]", [3]),
        ("!body", [0, 4]),
        (["body", "!**/weight", "body/1"], [1, 3]),
    ],
)
def test_a_selector_picks_these_paths(selector, expected):
    mask = fnn.core.paths.flatten(fnn.select(TREE, selector))
    assert [path for path in PATHS if mask[path]] == [PATHS[i] for i in expected]


@pytest.mark.parametrize("selector", ["bdy/0/bias", ["bias", "body/0/bais"], "!body/0/bais"])
def test_a_typo_raises_with_the_nearest_paths(selector):
    with pytest.raises(ValueError, match="matches no path. Did you mean 'body/0/bias'"):
        fnn.select(TREE, selector)


@pytest.mark.parametrize("selector", [[], None, 3, "", "!**"])
def test_a_selector_that_picks_nothing_raises(selector):
    with pytest.raises(ValueError, match="selector"):
        fnn.select(TREE, selector)
