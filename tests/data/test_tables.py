import numpy as np
import pytest

import fnn
from fnn.data.tables import read_columns


def read(text, tmp_path, encoding="utf-8"):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return read_columns(tmp_path / "table.csv", ["a", "b"]).tolist()


def test_the_housing_table_has_its_known_least_squares_error():
    x, y = (np.float64(np.concatenate(part)) for part in zip(*fnn.data.housing(), strict=True))
    residual = np.linalg.lstsq(np.c_[x, np.ones(506)], y)[1]
    assert residual.item() / 506 == pytest.approx(21.895, abs=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n-3,4e2\n",
        "\ufeffa,b\r\n1.5,2\r\n-3,400",
        "a,b\r1.5,2\r-3,400\r",
        "a;b\n1,5;2\n-3;400\n;\n",
        'a,b\n"1,5",2\n-3,400\n',
        "Prices, 2024\n\nB \t A\tnote\n2\t1.5\tx, y\n\n400\t-3\n",
        'id, "a", "b",\n0, 1.5, 2,\n1, -3, 400,\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(text, tmp_path):
    assert read(text, tmp_path) == [[1.5, 2], [-3, 400]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,\n", "line 4, column b: expected a number, found ''"),
        ("a,b\nnan,2\n", "line 2, column a: expected a number, found 'nan'"),
        ('a,b\n"1,234",2\n', "may be decimal or mark thousands"),
        ("a;b\n1,5;2.000\n", "may be decimal or mark thousands"),
        ("a,b\n1,5,2\n", "line 2 has 3 cells"),
        ("a,b\n1e99,2\n", "too large"),
        ("a,c\n1,2\n", "lacks the columns b$"),
        ("1,2\n", "lacks the columns a, b"),
        ("a,b,A\n1,2,3\n", "a twice"),
        ("a,b\n", "no rows"),
    ],
)
def test_anything_else_names_the_cause(text, message, tmp_path):
    with pytest.raises(OSError, match=message):
        read(text, tmp_path)


def test_another_encoding_says_how_to_save(tmp_path):
    with pytest.raises(OSError, match="CSV UTF-8"):
        read("a,b\n1,2\n", tmp_path, "utf-16")
