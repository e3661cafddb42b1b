"""Categories, booleans, dates and gaps, in every format."""

import csv
import datetime
import gzip
import json
import warnings

import duckdb
import jax
import numpy as np
import openpyxl
import pytest

import fnn
from fnn.data import TableEncoder, read_table
from tests.support import assert_close

HEADER = ["kg", "fur", "indoor", "born", "kind"]
ROWS = [
    [4.5, "short", True, datetime.date(2020, 1, 31), "cat"],
    [None, "löng", False, datetime.date(2020, 2, 1), "dog"],
    [1200, None, True, None, "cat"],
    [8, "short", False, datetime.date(2020, 2, 14), "dog"],
]
FEATURES = ("kg", "kg is missing", "fur is missing", "fur=löng", "fur=short", "indoor", "born")
FEATURES += ("born is missing", "sin(born in its week)", "cos(born in its week)")
DAYS = np.array([18292, 18293, 18293, 18306])  # the third is the median
WEEK = np.exp(2j * np.pi * DAYS / 7) * [1, 1, 0, 1]
EXPECTED = np.c_[
    [4.5, 8, 1200, 8], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1], [1, 0, 1, 0],
    DAYS, [0, 0, 1, 0], WEEK.imag, WEEK.real,
]  # fmt: skip


def write_csv(path, spell=str, gap="", encoding="utf-8", **dialect):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding=encoding, newline="") as file:
        rows = ([gap if cell is None else spell(cell) for cell in row] for row in ROWS)
        csv.writer(file, **dialect).writerows([HEADER, *rows])
    return {} if encoding == "utf-8" else {"encoding": encoding}


def american(cell):
    if isinstance(cell, bool):
        return "Yes" if cell else "no"
    if isinstance(cell, datetime.date):
        return f"{cell.month}/{cell.day}/{cell.year}"
    return cell if isinstance(cell, str) else f"${cell:,.2f}"


def german(cell):
    if isinstance(cell, datetime.date):
        return f"{cell:%d.%m.%y}"
    return (
        str(cell)
        if isinstance(cell, str | bool)
        else f"{cell:,}".translate(str.maketrans(",.", ".,"))
    )


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet("Pets")
    for row in [["Pets, by kind"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]:
        sheet.append([None, *row])
    book.save(path)


def write_json(path):
    records = [{k: v for k, v in zip(HEADER, row, strict=True) if v is not None} for row in ROWS]
    lines = "\n".join(json.dumps(record, default=str) for record in records)
    path.write_text(lines if path.suffix == ".jsonl" else json.dumps(records, default=str))


def write_parquet(path):
    write_csv(source := path.with_suffix(".csv"))
    duckdb.read_csv(str(source)).write_parquet(str(path))


WAYS = {
    "t.csv": write_csv,
    "t.csv.gz": lambda path: write_csv(path, gap="NA"),
    "t.tsv": lambda path: write_csv(path, gap="?", delimiter="\t", encoding="utf-16"),
    "us.csv": lambda path: write_csv(path, american, " n/a "),
    "de.csv": lambda path: write_csv(path, german, delimiter=";", encoding="cp1252"),
    "named.csv": lambda path: write_csv(
        path, lambda x: f"{x:%d-%b-%Y}" if hasattr(x, "day") else x
    ),
    "t.xlsx": write_workbook,
    "t.json": write_json,
    "t.jsonl": write_json,
    "t.parquet": write_parquet,
}


@pytest.mark.parametrize("name", WAYS)
def test_every_format_gives_the_same_features(name, tmp_path):
    options = WAYS[name](tmp_path / name) or {}
    table = read_table(tmp_path / name, "kind", **options)
    assert (table.columns, table.classes) == (FEATURES, ("cat", "dog"))
    np.testing.assert_allclose(table.inputs, EXPECTED, atol=1e-5)
    assert table.targets.tolist() == [0, 1, 0, 1]


def read(text, tmp_path, **options):
    """The table, and what was warned of."""
    (tmp_path / "t.csv").write_text(text)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        table = read_table(tmp_path / "t.csv", "y", **options)
    return table, "\n".join(str(warning.message) for warning in said)


def test_an_encoder_is_saved_works_under_jit_and_reports_what_it_never_saw(tmp_path):
    write_csv(tmp_path / "train.csv")
    train = read_table(tmp_path / "train.csv", "kind")
    train.encoder.save(tmp_path / "encoder.json")
    encoder = TableEncoder.load(tmp_path / "encoder.json")
    assert encoder == train.encoder
    assert_close(jax.jit(encoder)(encoder.read(tmp_path / "train.csv")), EXPECTED, 1e-9)

    text = "born,Fur,indoor,kg,y\n2020-02-01,SHORT,1,3,dog\n\n2020-02-01,curly,,9e9,Dog\n"
    test, said = read(text, tmp_path, like=train)
    assert test.inputs[:, 2:6].tolist() == [[0, 0, 1, 1], [0, 0, 0, 0.5]]
    assert (test.targets.tolist(), test.classes) == ([1, 1], ("cat", "dog"))
    assert "row 4, column 'Fur' has 'curly': a category that was not learned" in said
    assert "row 4, column 'indoor' is empty: missing, which no training cell was" in said
    assert "'9e9': far beyond" in said
    with pytest.raises(OSError, match=r"lacks: \['fish'\]"):
        read(text.replace("Dog", "fish"), tmp_path, like=train)
    with pytest.raises(OSError, match="row 2, column 'indoor' has 'maybe', which is not a boolean"):
        read(text.replace(",1,", ",maybe,"), tmp_path, like=train)


def numbered(header, row, count=40):
    return header + "\n" + "".join(row(i) + "\n" for i in range(count))


def test_stray_words_are_refused_in_all_their_columns_at_once(tmp_path):
    def row(i):
        a, b = "ten" if i == 3 else i / 2, "unknown" if i % 3 == 1 else i / 4
        return f"{a},{b},{['2', '3', '4+'][i % 3]},0.5"

    with pytest.raises(
        OSError, match=r"(?s)2 columns.*row 5, column 'a' has 'ten'.*row 3, column 'b'"
    ):
        read(numbered("a,b,doors,y", row), tmp_path)
    table, _ = read(numbered("a,b,doors,y", row), tmp_path, missing=["Unknown", "ten"])
    assert table.columns[3:] == ("b is missing", "doors=2", "doors=3", "doors=4+")
    assert table.inputs[:, 3].sum() == 13


def test_row_numbers_identifiers_and_free_text_are_left_out_unless_asked_for(tmp_path):
    def row(i):
        return f"{i + i // 3 + 1},{7001 + i**2},Said {i},{1980 + i},{'ab'[i % 2]},,{i % 3}.5"

    text = numbered("n,CustomerId,note,year,group,unused,y", row)
    table, said = read(text, tmp_path)
    assert table.columns == ("year", "group=a", "group=b")
    assert all(f"left out {name} (" in said for name in ("n", "CustomerId", "note", "unused"))
    table, said = read(text, tmp_path, features=["n", "note"], categories="n")
    assert (table.inputs.shape, said) == ((40, 80), "")


def test_a_table_of_numbers_keeps_its_row_number_with_a_warning(tmp_path):
    table, said = read(numbered("rownames,x,y", lambda i: f"{i + 1},{i % 7},0.5"), tmp_path)
    assert table.columns == ("rownames", "x")
    assert "'rownames' looks like a row number" in said


def test_only_frequent_categories_get_a_column(tmp_path):
    table, _ = read(
        numbered("word,y", lambda i: f"w{i % 3 if i % 2 else i // 4},0.5", 2000), tmp_path
    )
    assert len(table.columns) == 100
    assert {"word=w0", "word=w1", "word=w2"} < {*table.columns}


@pytest.mark.parametrize(
    "last",
    [
        "Total,,1290\n\nSource: a census,,",
        "Sum:,50,1290",
        ",50,1290",
        ',,"$1,290"',
        "Total,50,1290\nMax,9.5,181.5",
        "all,50.0,1290\nAverage,5,129",
    ],
)
def test_totals_and_rows_without_a_target_are_dropped_and_counted(last, tmp_path):
    rows = numbered("name,area,y", lambda i: f"h{i},{i + 0.5},{100 + i * i}.5", 10)
    table, said = read(f"{rows}{last}\n", tmp_path, ignore="name")
    assert (len(table.inputs), "totals" in said) == (10, True)
    table, said = read("x,y\n1,male\n2,None\n3,NA\n4,male\n5,\n", tmp_path)
    assert (table.classes, "2 rows that have no 'y'" in said) == (("None", "male"), True)


def test_thousands_are_read_where_the_file_or_the_user_settles_them(tmp_path):
    for text, options in [
        ('x,y\n"132,500",1\n906,2\n', {}),
        ("x;y\n132.500;1,5\n906;2\n", {}),
        ("x;y\n$132,500;1\n$906;2\n", {}),
        ("x\ty\n132 500\t1\n906\t2\n", {}),
        ("x\ty\n1,32,500\t1\n906\t2\n", {}),
        ("x\ty\n132.500\t1\n906\t2\n", {"decimal": ","}),
    ]:
        table, said = read(text, tmp_path, **options)
        assert (table.inputs.tolist(), said) == ([[132_500], [906]], "")
    assert "column 'x' has '132.500', whose point is read as decimal" in read(text, tmp_path)[1]


def test_a_new_file_is_read_with_the_marks_and_units_of_training(tmp_path):
    train, _ = read("area\tshare\ty\n2.500\t1,5%\t1\n900\t20%\t2\n", tmp_path)
    test, said = read("area\tshare\ty\n2.500\t5\t1\n", tmp_path, like=train)
    assert (test.inputs[0, 0], "has '5': training had % there" in said) == (2500, True)
    (tmp_path / "t.json").write_text('[{"area": 1.125, "share": 0.1, "y": 1}]')
    assert read_table(tmp_path / "t.json", "y", decimal=",").inputs[0, 0] == 1.125
    table, _ = read('x,y\n"$ (1,234.00)",1\n $-  ,2\n-999.0,3\n$4,4\n', tmp_path, missing="-999")
    assert table.inputs.tolist() == [[-1234, 0], [0, 0], [0, 1], [4, 0]]


def test_labels_that_look_like_something_else(tmp_path):
    text = "y,x\nNA,Male\nEU,male\ny,x\nNA,Aa\n,aa\nEU,aa\nEU,male\naverage,aa\n"
    table, said = read(text, tmp_path, categories="y")
    assert (table.classes, table.columns) == (("EU", "NA", "average"), ("x=Aa", "x=aa", "x=male"))
    assert "row 4, which has the header again" in said


def test_times_and_short_years(tmp_path):
    text = "day,y\n1970-01-02 06:00 PM,1\n1970-01-02 12:00:00 AM,2\n1970-01-02T06:00:00Z,3\n"
    assert read(text, tmp_path)[0].inputs[:, 0].tolist() == [1.75, 1, 1.25]
    assert "'1/31/55', which is read as after 2039" in read("day,y\n1/31/55,1\n", tmp_path)[1]
    for day in "Jan 24", "24-01-15":
        assert read(f"day,y\n{day},1\n{day},2.5\n", tmp_path)[0].columns == (f"day={day}",)
    with pytest.raises(OSError, match="'05/13/2024', which is not a date"):
        read("day,y\n01/02/2024,1\n05/13/2024,2\n", tmp_path, day_first=True)


def test_a_date_that_can_be_read_in_two_ways_is_refused_until_it_is_settled(tmp_path):
    text = "day,y\n01/02/1970,0.5\n01/03/1970 18:00,1\n"
    with pytest.raises(OSError, match="row 2, column 'day' has '01/02/1970', in which the day or"):
        read(text, tmp_path)
    assert read(text, tmp_path, day_first=False)[0].inputs[:, 0].tolist() == [1, 2.75]
    train, _ = read(text + "13/01/1970,2\n", tmp_path)
    assert read(text, tmp_path, like=train)[0].inputs[:, 0].tolist() == [31, 59.75]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "x,y\né,1\n".encode("cp1252"), "data.encoding"),
        ("t.csv.gz", gzip.compress(b"x,y\n1,2\n" * 99, mtime=0)[:-9], "ended before"),
        ("t.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        ("t.json", b'{"x": {"0": 1}, "y": {"0": 2}}', "no list of records"),
        ("t.json", b'[{"x": 1, "y": 2}, {"x"', "JSON"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fnn.FileError, match=message):
        read_table(tmp_path / name, "y")
