import csv
import io

import duckdb
import numpy as np
import pytest

import fnn
from fnn.data.digits import BUNDLED
from fnn.data.tables import read_columns


def read(text, tmp_path, encoding="utf-8"):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return read_columns(tmp_path / "table.csv", ["a", "b"])[0].tolist()


def test_the_housing_table_has_its_known_least_squares_error():
    x, y = (np.float64(np.concatenate(part)) for part in zip(*fnn.data.housing(), strict=True))
    residual = np.linalg.lstsq(np.c_[x, np.ones(506)], y)[1]
    assert residual.item() / 506 == pytest.approx(21.895, abs=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n-3,4e2\n",
        "\ufeffa,b\r\n1.5,2\r\n-3,400",
        "a,b\r\n1.5,2\n  \n-3,400\r",
        "a,b\r1.5,2\r-3,400\r",
        "a;b\n1,5;2\n-3;400\n;\n",
        "a;b\n1.500;2.0\n-3;400\n",
        'a,b\n"1,5",2\n-3,400\n',
        "a,b\n150%,$2\n(300%), $ 400.00\n",
        "a;b\n1,50 €;2\n−3,00 €;400\n",
        '"Unit\nprice";"a, too";a;b\n0;0;1,5;2\n0;0;-3;400\n',
        "Prices, 2024\n\nB \t A\tnote\n2\t1.5\tx, y\n\n400\t-3\t\n",
        'id, "a", "b",\n0, 1.5, 2,\n1, -3, 400,\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(text, tmp_path):
    assert read(text, tmp_path) == [[1.5, 2], [-3, 400]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\na,b\n1,2\n\n3,\n", "row 5, column 'b' is empty"),
        ("a,b\nnan,2\n", "row 2, column 'a' has 'nan', which is not a number"),
        ("a,b\n1,2020_01\n", "'2020_01', which is not a number"),
        ("a\tb\n1,234\t2\n", "may be decimal or mark thousands"),
        ("a;b\n1,5;2.25\n", "'1,5', with a decimal comma, but row 2, column 'b' has '2.25'"),
        ('a,b\n"1,5",2.125\n', "with a decimal comma, but"),
        ("a,b\n5%,1\n7,1\n", "row 3, column 'a' has '7', while other cells are in %"),
        ("a,b\n$5,1\n€7,1\n$6,1\n", "row 3, column 'a' has '€7', while other cells are in"),
        ("a;b\n950;2\n1.300;3\n", "row 3, column 'a' has '1.300', whose point may be decimal"),
        ("Title\na,b\n\n1,5,2\n", "row 4 has more cells than the header's 2"),
        ("a,b,c\n1,2\n", "row 2 has fewer cells"),
        ('a,b,c\n1,2,"x\n3,4,y\n', "row 2 has a quote that is not closed"),
        ('a,b,c\n1,2,x\n1,2,"x\n3,4,y', "row 3 has a quote that is not closed"),
        ('a,b,c\n1,2,"x\n3,4,"y\n5,6,z\n', "row 2 has a quote that is not closed"),
        ("a,b\n1e99,2\n", "too large"),
        ("a,bb\n1,2\n", "lacks 'b'. Did you mean 'bb'"),
        ("a,other\n1,2\n", "lacks 'b'. It has 'a', 'other'"),
        ("1,2\n", "lacks 'a', 'b'"),
        ("a,b,a\n1,2,3\n", "'a' twice"),
        ("", "is empty"),
        ("PK\x03\x04", "workbook"),
        pytest.param("a,b" + ",c" * 5000, "at most 4,096 columns", id="wide"),
        ("a,b\n", "no rows"),
    ],
)
def test_anything_else_names_the_cause(text, message, tmp_path):
    with pytest.raises(OSError, match=message):
        read(text, tmp_path)


def test_another_encoding_says_how_to_save(tmp_path):
    with pytest.raises(OSError, match="CSV UTF-8"):
        read("a,b\n1,2\n", tmp_path, "utf-16")


def table(text, tmp_path, target="y", **options):
    (tmp_path / "t[1]*.csv").write_text(text)
    return fnn.data.read_table(tmp_path / "t[1]*.csv", target, **options)


def test_the_housing_table_reads_alike_however_it_is_saved(tmp_path):
    clean = (BUNDLED / "housing.csv").read_text()
    numbers = np.loadtxt(BUNDLED / "housing.csv", np.float32, delimiter=",", skiprows=1)
    european = clean.replace(",", ";").replace(".", ",")
    for text in [
        clean.replace(",", "\t"),
        clean.lower().replace("\n", "\n\n"),
        "\ufeffMEDV;;\r\nBoston, 1978\r\n\r\n" + european.replace("\n", "\r\n") + ";;;\r\n",
        "sep=;\n" + european,
    ]:
        read = table(text, tmp_path, "Medv")
        assert np.array_equal(np.c_[read.arrays], numbers)
        assert (len(read.columns), read.classes) == (13, None)
    duckdb.read_csv(str(BUNDLED / "housing.csv")).write_parquet(str(tmp_path / "h.parquet"))
    assert np.array_equal(
        np.c_[fnn.data.read_table(tmp_path / "h.parquet", "medv").arrays], numbers
    )


def test_an_accent_is_the_same_in_either_unicode_form(tmp_path):
    rows = "x,e\u0301\n1,caf\u00e9\n2,cafe\u0301\n3,tea\n"
    (tmp_path / "t.csv").write_text(rows, "utf-8")
    read = fnn.data.read_table(tmp_path / "t.csv", "\u00e9")
    assert (read.targets.tolist(), read.classes) == ([0, 0, 1], ("caf\u00e9", "tea"))


def test_random_tables_in_random_dialects_read_back(tmp_path):
    rng = np.random.default_rng(0)
    labels = ["a, b", 'say "x"', "é;|", "two\nlines", "#1", "NULL", "O'Neil"]
    for _ in range(25):
        x = np.float32(rng.normal(size=(8, rng.integers(1, 4))) * 10.0 ** rng.integers(-9, 9))
        y, point = [*labels[:2], *rng.choice(labels, 6)], rng.choice([*".,"])
        writer = csv.writer(
            text := io.StringIO(),
            delimiter=rng.choice([*",;\t|"]),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=int(rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
        )
        writer.writerows([["A title"], []][: rng.integers(3)])
        writer.writerow(["Y", *(f"size {i}" for i in range(x.shape[1]))])
        for label, row in zip(y, x.tolist(), strict=True):
            writer.writerow([label, *(repr(value).replace(".", point) for value in row)])
        read = table(text.getvalue(), tmp_path)
        assert np.array_equal(read.inputs, x)
        assert [read.classes[i] for i in read.targets] == y


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ("10 2 2.0 10", None, ("2", "10")),
        ("10 2 2 10", "regression", None),
        ("1 2 3 4", None, None),
        ("1 2 3 4", "classification", ("1", "2", "3", "4")),
        ("0.5 1 1 0.5", None, None),
        ("1 2 x", "classification", ("1", "2", "x")),
        ("16777216 16777217", "classification", ("16777216", "16777217")),
    ],
)
def test_what_a_target_stands_for(values, task, classes, tmp_path):
    text = "x,y\n" + "".join(f"0,{value}\n" for value in values.split())
    assert table(text, tmp_path, task=task).classes == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n0,1.5\n0,2.5\n0,n.a\n", "row 4, column 'y' has 'n.a'"),
        ("x,y\n0,\n1,NA\n", "none of its rows has a value for 'y'"),
        ("x,y\n0,cat\n0,Cat\n", "both 'Cat' and 'cat'"),
        ("x,y\n0,cat\n0, cat\n", "at least two classes"),
        ("name,y\nAnn,1\nBob,2\n", "'name' is an identifier"),
        ("y\n1\n", "no column of features"),
        pytest.param("x,y\n" + "".join(f"0,{i % 30}\n" for i in range(300)), "set task", id="30"),
    ],
)
def test_a_doubtful_target_or_feature_names_the_cause(text, message, tmp_path):
    with pytest.raises(fnn.Error, match=message):
        table(text, tmp_path)


def test_columns_are_chosen_by_name_and_an_unnamed_index_is_left_out(tmp_path):
    text = ",a,b,note,y\n0,1,2,x,0.5\n"
    assert table(text, tmp_path, features=["B", "a"]).inputs.tolist() == [[2, 1]]
    with pytest.warns(UserWarning, match="column 1 .* has no name"):
        assert table(text, tmp_path, ignore="note").columns == ("a", "b")


def test_spoilt_quantities_do_not_become_classes(tmp_path):
    text = "x,y\n" + "".join(f"{i},{i % 90} kg\n" for i in range(180))
    with pytest.raises(OSError, match="not a number.*data.task for a target of classes"):
        table(text, tmp_path)
    assert table(text, tmp_path, task="classification").classes


def test_an_exponent_does_not_make_a_row_look_like_the_header(tmp_path):
    assert len(table("0,1,y\n1,2,n\n3,1e-05,y\n5,6,n\n", tmp_path).inputs) == 3


def test_a_column_that_float32_blurs_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'time' varies so little"):
        table("time,y\n1700000000,0.5\n1700000060,0.7\n", tmp_path)
