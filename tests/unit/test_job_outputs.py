"""`tiffin batch` carries each row's own columns into its output unchanged."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers.jobs import jsonl, read_jsonl, request_line, sheet_rows, table
from tiffin import cli
from tiffin.jobs.calls import INPUT_CUT, Answer, refusal
from tiffin.jobs.fingerprint import Fingerprint


def test_a_rows_own_columns_are_kept(batch, instant, tmp_path, monkeypatch):
    own = pa.table({
        "text": ["a", None], "output": pa.array([1, 2], pa.int8()), "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.10"), None], "tags": [["x"], []],
    })  # fmt: skip
    pq.write_table(own, tmp_path / "in.parquet")
    assert batch("in.parquet", "out.parquet")[0] == batch("in.parquet", "out.jsonl")[0] == 1
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.select(own.column_names).equals(own)
    assert written["tiffin_output"].to_pylist() == [{"inputs": "a"}, None]
    first = read_jsonl((tmp_path / "out.jsonl").read_text())[0]
    assert (first["day"], first["price"]) == ("2024-02-01", "1.10")

    monkeypatch.setattr("tiffin.jobs.sinks._GROUP_ROWS", 1)
    rows = [
        {"inputs": "a", "b": True, "id": 2**70, "n": 2**60 + 1, "o": {}},
        {"inputs": ["b"], "id": "x", "n": 0.5, "late": 1, "b": 1.5},
    ]
    (tmp_path / "in.jsonl").write_text(jsonl(rows))
    assert batch("in.jsonl", "mixed.parquet")[0] == batch("in.jsonl", "mixed.jsonl")[0] == 0
    mixed = pq.read_table(tmp_path / "mixed.parquet").to_pydict()
    assert (mixed["id"], mixed["n"], mixed["late"]) == ([str(2**70), "x"], [str(2**60 + 1), "0.5"], [None, 1])
    assert mixed["b"] == ["true", "1.5"]
    assert read_jsonl((tmp_path / "mixed.jsonl").read_text())[0].items() >= rows[0].items()


def answering(monkeypatch, answers):
    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        save([(at, answers[at]) for at, _ in rows])

    monkeypatch.setattr(cli, "LocalAnswerer", lambda _: answer)


def test_a_wide_csv_is_carried_whole(batch, instant, tmp_path):
    row = {f"measurement_{at}": f"+47 555 {at}" for at in range(6000)} | {"text": "-Xk3f9"}
    (tmp_path / "in.csv").write_text(",".join(row) + "\n" + ",".join(row.values()))
    assert batch("in.csv", "out.csv")[0] == 0
    assert table(tmp_path / "out.csv") == [row | {"output.inputs": "-Xk3f9", "error": "", "truncated": ""}]


def test_parquets_columns_are_carried_exactly(batch, instant, tmp_path, monkeypatch):
    monkeypatch.setattr("tiffin.jobs.sinks._GROUP_ROWS", 50)
    nanoseconds, times = [3600123456789, 1] * 40, ["01:00:00.123456789", "00:00:00.000000001"]
    own = pa.table({
        "text": ["a", "b"] * 40, "time": pa.array(nanoseconds, pa.time64("ns")),
        "times": pa.array([[{"at": x}] for x in nanoseconds], pa.list_(pa.struct({"at": pa.time64("ns")}))),
        "stamp": pa.array(nanoseconds, pa.timestamp("ns", "UTC")), "span": pa.array(nanoseconds, pa.duration("ns")),
        "nothing": pa.nulls(80), "kind": pa.array(["x", "y"] * 40).dictionary_encode(), "n": range(80),
        "far": [float("inf"), None] * 40, "map": pa.array([{"a": 1}] * 80, pa.map_(pa.string(), pa.int8())),
    })  # fmt: skip
    pq.write_table(own, tmp_path / "in.parquet")
    assert {batch("in.parquet", f"out.{kind}")[0] for kind in ("parquet", "jsonl", "csv", "xlsx")} == {0}
    assert (
        pq.read_table(tmp_path / "out.parquet").select(own.column_names).equals(pq.read_table(tmp_path / "in.parquet"))
    )
    lines, rows = read_jsonl((tmp_path / "out.jsonl").read_text()), table(tmp_path / "out.csv")
    for written in (lines, rows, sheet_rows(tmp_path / "out.xlsx")):
        assert [row["time"] for row in written[:2]] == times
        assert written[0]["stamp"] == "1970-01-01T01:00:00.123456789+00:00"
    assert [row["far"] for row in lines[:2]] == ["Infinity", None]
    assert (lines[0]["times"], [row["far"] for row in rows[:2]]) == ([{"at": times[0]}], ["Infinity", ""])


def test_numbers_that_json_or_a_float_cannot_hold_are_not_lost(batch, instant, tmp_path):
    own = '"a": NaN, "b": [-Infinity], "c": 12345678901234567890.125, "d": 1e999, "e": 0.10000000000000001'
    (tmp_path / "in.jsonl").write_text(line := f'{{"inputs": NaN, "text": "tea", {own}}}')
    (tmp_path / "in.json").write_text(f"[{line}]")
    exact = {"c": decimal.Decimal("12345678901234567890.125"), "d": decimal.Decimal("1e999")}
    for name in ("in.json", "in.jsonl"):
        assert {batch(name, f"{name}.{kind}")[0] for kind in ("jsonl", "csv", "xlsx", "parquet")} == {0}
        row = json.loads((tmp_path / f"{name}.jsonl").read_text(), parse_float=decimal.Decimal)
        assert row.items() >= {"a": "NaN", "b": ["-Infinity"], "output": {"inputs": "tea"}, **exact}.items()
    for (row,) in (table(tmp_path / "in.jsonl.csv"), sheet_rows(tmp_path / "in.jsonl.xlsx")):
        assert (row["a"], row["b"], str(row["e"])) == ("NaN", '["-Infinity"]', "0.1")
        assert {name: decimal.Decimal(row[name]) for name in exact} == exact
    (row,) = pq.read_table(tmp_path / "in.jsonl.parquet").to_pylist()
    assert (str(row["a"]), row["b"], row["e"]) == ("nan", [float("-inf")], 0.1)
    assert {name: decimal.Decimal(row[name]) for name in exact} == exact


def test_an_openai_line_shows_its_cut_and_keeps_its_own_fields(batch, tmp_path, monkeypatch):
    answering(monkeypatch, [Answer(200, b"{}", cuts=INPUT_CUT), Answer(200, b"{}")])
    (tmp_path / "in.jsonl").write_text(jsonl(request_line(x, "/v1/embeddings", input="a") | {"id": 7} for x in "ab"))
    assert batch("in.jsonl", "out.jsonl")[0] == 0
    lines = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert [(x["custom_id"], x["truncated"], x["input_id"]) for x in lines] == [("a", "input", 7), ("b", None, 7)]


def test_the_summary_says_how_to_cut_long_rows(batch, tmp_path, monkeypatch):
    answering(monkeypatch, [refusal("a bad row"), refusal("too long; set truncation, or TIFFIN_AUTO_TRUNCATE=1")])
    (tmp_path / "in.txt").write_text("a\nb\n")
    last = batch("in.txt", "out.csv")[1].splitlines()[-1]
    assert all(
        x in last for x in ("1 of the rows", "TIFFIN_AUTO_TRUNCATE=1", """--parameters '{"truncation": true}'""")
    )
