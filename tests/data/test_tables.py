import gzip
import traceback

import duckdb
import numpy as np
import pytest

from fedq_common.data import database
from support.reading import read, read_together, refusal, values

CLEAN = "age,dose,smokes,state\n34,1.5,true,well\n51,-0.25,false,ill\n47,2,false,well\n"
EXPECTED = {"x": [[34, 1.5, 1], [51, -0.25, 0], [47, 2, 0]], "y": [1, 0, 1]}


def each_line(change):
    return "".join(f"{change(row, line)}\n" for row, line in enumerate(CLEAN.splitlines()))


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n,\n"),
    "title": f'Trial 7,,,\n"state of\nall, 2024"\n\n{CLEAN}',
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "padding": each_line(lambda _, line: f" {line.replace(',', ' , ')}\u00a0"),
    "quotes": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "padded quotes": CLEAN.replace(",ill", ',  "ill"'),
    "pandas index": each_line(lambda row, line: f"{row - 1 if row else ''},{line}"),
    "pandas index read back": each_line(lambda row, line: f"{row or 'Unnamed: 0'},{line}"),
    "empty last columns": CLEAN.replace("\n", ",,\n"),
    "spreadsheet spelling": CLEAN.replace("true", "TRUE").replace("-", "\N{MINUS SIGN}"),
}


@pytest.fixture
def csv(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def parquet(tmp_path):
    def write(query):
        with duckdb.connect() as connection:
            connection.sql(query).write_parquet(str(tmp_path / "data.parquet"))
        return tmp_path / "data.parquet"

    return write


@pytest.mark.parametrize("how", SAVED)
def test_a_csv_as_people_save_it_gives_the_same_examples(csv, how):
    layout, (table,) = read_together([csv(SAVED[how])], label="state")

    assert (layout.features, layout.classes) == (["age", "dose", "smokes"], ["ill", "well"])
    assert values(table) == EXPECTED


def test_odd_file_and_column_names_are_only_names(csv):
    csv("not,this\n1,2\n", "a1'.TSV.GZ")
    odd = 'a"); DROP --'
    text = CLEAN.replace("state", '"a""); DROP --"').replace("dose", "AGE")

    assert values(read(csv(gzip.compress(text.encode()), "a[1]*'.TSV.GZ"), label=odd)) == EXPECTED


def test_features_pick_and_order_the_columns_and_weights_are_none_of_them(csv):
    path = csv('name,a,b,w,y,name\n"Doe,\nJo",1,2,0.5,3.0,\nAl,4,5,2,6,x\n')

    table = read(path, label="y", sample_weight="w", features=["b", "a"])

    assert values(table) == {"x": [[2, 1], [5, 4]], "y": [3, 6], "w": [0.5, 2]}
    assert (table.columns["x"].dtype, table.columns["y"].dtype) == (np.int64, np.int64)


@pytest.mark.parametrize(
    ("cells", "keys", "classes", "y"),
    [
        (["TRUE", "true "], {}, ["false", "true"], [1, 1]),
        (["0,5", "2"], {}, None, [0.5, 2]),
        (["7.0", "3+"], {"classes": ["3+", "7"]}, ["3+", "7"], [1, 0]),
        (["NA", "EU"], {"classes": ["EU", "NA"]}, ["EU", "NA"], [1, 0]),
        (["y", "n"], {"classes": ["n", "y"]}, ["n", "y"], [1, 0]),
        (["1.234", "1.234,5"], {"decimal": ","}, None, [1234, 1234.5]),
        (["1.234", "1,234.5"], {"decimal": "."}, None, [1.234, 1234.5]),
        (["1,234", "0,125"], {}, None, [1.234, 0.125]),
    ],
)
def test_labels_of_every_kind(csv, cells, keys, classes, y):
    path = csv("a;y\n" + "".join(f"1;{cell}\n" for cell in cells))

    layout, (table,) = read_together([path], label="y", **keys)

    assert (layout.classes, values(table)["y"]) == (classes, y)


def test_a_long_file_is_read_in_order_and_a_late_fault_has_its_row(csv, monkeypatch):
    monkeypatch.setattr(database, "_CELLS_PER_BLOCK", 1000)
    text = "a,y\n" + "".join(f"{row},{row % 3}\n" for row in range(5000))

    x = read(csv(text + "0.5,0\n"), label="y").columns["x"]

    assert x.ravel().tolist() == [*range(5000), 0.5]
    assert "row 5001 below the header: an empty cell" in str(refusal(csv(text + ",0"), label="y"))


def test_lines_within_quotes_are_never_taken_for_rows(csv):
    note = "\r\n".join(["1,2,0"] * 500)
    text = "a,note,y\r\n" + "".join(f'{row},"{note}",1\r\n' for row in range(3000))

    table = read(csv(text), label="y", features=["a"])

    assert table.columns["x"].ravel().tolist() == list(range(3000))


# 4711 and "secret" stand for private values.
@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("a,y\n1,0\n,4711\n", {}, "column 'a', row 2 below the header: an empty cell"),
        ("a,y\n1,0\nNA,4711\n", {}, "column 'a', row 2 below the header: a mark for a missing"),
        ("a,y\n1,0\ninf,4711\n", {}, "column 'a', row 2 below the header: a NaN or an infinity"),
        ("a,b,y\n1,secret,0\n", {}, 'set categorical = ["b"]'),
        ("a,y\n4711_2,0\n", {}, "column 'a', row 1 below the header: a number that is not plain"),
        ("a,y\n1,$4711\n", {}, "column 'y', row 1 below the header: a number that is not plain"),
        ("a,y\n1,secret\n4711,\n", {}, "column 'y', row 2 below the header: no label"),
        ("a,y\n1,secret\n2,NA\n", {}, "row 2 below the header: a mark for a missing label"),
        ("a,y\n1,4711\n2,secret\n", {}, "row 2 below the header: a mix of numbers and text"),
        ("a,y\n1,secret\n", {"classes": ["b"]}, "a label that `classes` does not list"),
        ("a,w,y\n1,-4711,0\n", {"sample_weight": "w"}, "row 1 below the header: a negative"),
        ('a,y\n"4,711",0\n', {}, 'a "," that may mark decimals or thousands; set `decimal`'),
        ("a;y\n4.711;0\n", {}, 'a "." that may mark decimals or thousands'),
        ("a;y\n4711.5;0\n1,5;0\n", {}, "row 2 below the header: a comma, while other numbers"),
        ("a;y\n4711.5;0\n", {"decimal": ","}, "a number that is not plain"),
        ("a,b,y\n1,2,0\n\n4711,0\n1,2,0\n", {}, "line 4 has fewer cells than the header"),
        ("a,y\n1,0\n4711,5,0\n", {}, "line 3 has more cells than the header"),
        ("a,y\n4711,5,0\n1,5,0\n", {}, "line 2 does not have as many cells as the header"),
        ('a,y\n1,b\n2,"secret\n3,b\n4,b\n', {}, "line 3 has a quotation mark that is not closed"),
        ('a,y\n1,b\n"4711,b\n3,b\n4,b\n', {}, "line 3 has a quotation mark that is not closed"),
        ('a,y\n1,b\n2,"secret\n' + "3,b\n" * 50_000, {}, "line 3 has a quotation mark that"),
        ("a,y\n1,secret\na,y\n2,b\n", {}, "the header is repeated or missing"),
        ("4711,0\na,y\n2,1\n", {}, "line 1 looks like an example, but lies above the header"),
        ("4711,secret,0\n1,b,1\n", {}, "has no header with the column 'y'"),
        ("4711,2.5,y\n1,3,n\n", {}, "has no header with the column 'y'"),
        ("4711,secret,y\n1,b,y\n", {}, "the header is repeated or missing"),
        ("a,a,y\n4711,2,0\n", {}, "has 2 columns named 'a'"),
        ("a,,y\n1,4711,0\n", {}, "column 2 has values but no name"),
        ("a,y\n4711,0\n", {"features": ["b"]}, "has no column 'b'"),
        ("a,y\n4711,0\n", {"features": ["a", "y"]}, "the column 'y' is named twice"),
        ("a,y\n4711,0\n", {"label": None}, "`label` must name its column of labels"),
        ("", {}, "is empty"),
        ("a,y\n1,secret\n".encode("utf-16"), {}, "not UTF-8"),
        ("a,y\n1,secret\n".encode("utf-16-le"), {}, "not UTF-8"),
        ("a,y\n1,secreté\n".encode("cp1252"), {}, "not UTF-8"),
        (b"a,y\n" + b"1,b\n" * 5000 + b"1,secret\xe9\n", {}, "line 5002 is not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_faulty_csv_is_explained_without_quoting_it(csv, content, keys, message):
    error = refusal(path := csv(content), **{"label": "y"} | keys)

    assert message in str(error)
    assert str(path) in str(error)
    error.__notes__ = []
    told = "".join(traceback.format_exception(error)).replace(str(path), "")
    assert not any(private in told for private in ("secret", "4711", "4,711", "4.711"))


def test_a_gzipped_csv_that_is_cut_short_is_refused(csv):
    packed = gzip.compress(b"a,y\n" + b"".join(b"%d,0\n" % row for row in range(50_000)))

    error = refusal(csv(packed[:-999], "data.csv.gz"), label="y")

    assert "cut short" in str(error) or "fewer cells" in str(error)  # By DuckDB's version.


def test_parquet_gives_the_same_examples_as_csv(parquet):
    path = parquet(
        "SELECT age::UTINYINT AS age, dose::DECIMAL(5, 2) AS dose, smokes, state, "
        "7 AS __index_level_0__ FROM (VALUES (34, 1.5, true, 'well'), (51, -0.25, false, 'ill '), "
        "(47, 2, false, 'well')) AS t(age, dose, smokes, state)"
    )

    assert values(read(path, label="state")) == EXPECTED


def test_parquet_lists_are_laid_side_by_side(parquet):
    path = parquet(
        "SELECT {'a': 1, 'b': [2]} AS skipped, [[i, 1], [2, 3]] AS grid, 9 AS z, [i, 0.5] AS y "
        "FROM range(2) AS t(i)"
    )

    assert values(read(path, label="y", features=["z", "grid"])) == {
        "x": [[9, 0, 1, 2, 3], [9, 1, 1, 2, 3]],
        "y": [[0, 0.5], [1, 0.5]],
    }


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("nullif(i, 2)", "column 'a', row 3 below the header: an empty cell"),
        ("if(i = 2, NULL, [1, 2])", "column 'a', row 3 below the header: an empty cell"),
        ("DATE '2020-01-02'", "column 'a', row 1 below the header: text in place of a number"),
        ("range(i + 1)", "column 'a', row 3 below the header: a list of another length"),
        ("range(least(i, 1) + 1)", "a list has another length in row 2"),
    ],
)
def test_an_unsuitable_parquet_column_is_explained(parquet, column, message):
    path = parquet(f"SELECT {column} AS a, 0 AS y FROM range(3) AS t(i)")

    assert message in str(refusal(path, label="y"))
