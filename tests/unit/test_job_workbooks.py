"""`tiffin batch` reads and writes Excel workbooks."""

import datetime
import zipfile

import openpyxl
import pyarrow.parquet as pq
import pytest

from tests.helpers.jobs import jsonl, read_jsonl, sheet_rows, table


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_is_read_and_written(batch, instant, tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [
        ["Reviews"],
        [],
        ["id", "Text", "zip", "day"],
        ["007", "Zoë", 123, day.date()],
        [],
        [2, 10],
        [3, "#N/A"],
        [4],
    ]
    book = workbook(tmp_path / "in.xlsx", Notes=[["Made in May"]], Reviews=rows)
    book["Reviews"]["C4"].number_format = "00000"
    book.save(tmp_path / "in.xlsx")
    assert {batch("in.xlsx", f"out.{kind}")[0] for kind in ("xlsx", "csv", "jsonl", "parquet")} == {1}
    assert [list(row.values())[:6] for row in sheet_rows(tmp_path / "out.xlsx")] == [
        ["007", "Zoë", 123, day, "Zoë", None],
        [2, 10, None, None, "10", None],
        [3, "#N/A", None, None, None, "the row's 'text' is empty"],
        [4, None, None, None, None, "the row's 'text' is empty"],
    ]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"].number_format == "00000"
    assert list(table(tmp_path / "out.csv")[0].values())[:4] == ["007", "Zoë", "00123", "2024-02-01"]


@pytest.mark.parametrize("group_rows", [1, 2])
def test_a_sheets_mixed_dates_are_text_in_parquet(batch, instant, tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr("tiffin.jobs.sinks._GROUP_ROWS", group_rows)
    day = datetime.date(2024, 2, 1)
    rows = [["text", "a", "b"], ["x", day, day], ["y", 5, datetime.datetime(2024, 2, 1, 9)]]
    workbook(tmp_path / "in.xlsx", Rows=rows)
    assert batch("in.xlsx", "out.parquet")[0] == 0
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (written["a"], written["b"]) == (["2024-02-01", "5"], ["2024-02-01", "2024-02-01T09:00:00"])


def test_a_doubtful_workbook_is_refused(batch, instant, tmp_path):
    workbook(tmp_path / "in.xlsx", May=[["text"], ["a"]], June=[["text", "n"], ["b", "=1+1"]], July=[["by", "review"]])
    assert "'May', 'June' have rows; --sheet" in batch("in.xlsx", "out.csv")[1]
    assert "B2 has no saved result" in batch("in.xlsx", "out.csv", "--sheet", "June")[1]
    assert "columns are 'by', 'review'" in batch("in.xlsx", "out.csv", "--sheet", "July")[1]
    assert "no sheet 'April'" in batch("in.xlsx", "out.csv", "--sheet", "April")[1]
    assert batch("in.xlsx", "out.csv", "--sheet", "May")[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(b"tea", b"a" * 5_000_000, "inflates"), (b'<row r="2"', b'<row r="2000000000"', "1048576 rows")],
    ids=["text", "row"],
)
def test_a_small_workbook_that_is_huge_inside_is_refused(batch, tmp_path, old, new, cause):
    workbook(tmp_path / "plain.xlsx", Rows=[["text"], ["tea"]])
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "in.xlsx", "w") as huge:
        for name in plain.namelist():
            huge.writestr(name, plain.read(name).replace(old, new), zipfile.ZIP_DEFLATED)
    code, said = batch("in.xlsx", "out.csv")
    assert (code, cause in said) == (2, True)


def test_text_stays_text_in_a_workbook(batch, instant, tmp_path):
    texts = {"=name": "=1+1", "a": "#N/A", "b": "007", "c": " x\r\n\x1b ", "d": "_x000D_", "text": "tea"}
    row, long = texts | {"n": 0.1 + 0.2, "yes": True, "id": 2**60 + 1}, "🎉" * 20_000 + "end"
    (tmp_path / "in.jsonl").write_text(jsonl([row | {"long": long}]))
    assert batch("in.jsonl", "out.xlsx")[0] == batch("out.xlsx", "back.jsonl")[0] == 0
    with zipfile.ZipFile(tmp_path / "out.xlsx") as file:
        written = file.read("xl/worksheets/sheet1.xml")
    assert b"<f>" not in written and b't="e"' not in written
    (back,) = read_jsonl((tmp_path / "back.jsonl").read_text())
    assert back.items() >= (row | {"id": str(2**60 + 1)}).items()
    assert back["long"] + back["long (2)"] == long
