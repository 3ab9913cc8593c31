"""`tiffin batch` reads files as people save them, and refuses those that it cannot read."""

import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.completions import user
from tests.helpers.jobs import read_jsonl, table
from tiffin.jobs.row_requests import RowRequestBuilder
from tiffin.jobs.sources import open_source


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("in.txt", "Zoë, hi\r\n\r\nb".encode("utf-16"), []),
        ("in.txt", "Zoë, hi\rb\r".encode("cp1252"), ["--encoding", "windows-1252"]),
        ("in.TXT.gz", gzip.compress("Zoë, hi\nb\n".encode()), []),
        ("in.csv", 'Review,,Sale,\nid,text,n,day\n1,"Zoë, hi",2,3\n4,b,5,6\n'.encode(), []),
        ("in.csv", "inputs\nZoë, hi\nb\n".encode(), []),
        ("in.csv", "Reviews\ninputs\nZoë, hi\nb\n".encode(), []),
        ("in.csv", 'Exported,May\nFormat,text\n\nid,n,inputs\n1,2,"Zoë, hi"\n3,4,b\n'.encode(), []),
        ("in.tsv", 'n\tReview\n"1\tZoë, hi\n2\tb\n'.encode(), ["--column", "review"]),
        ("in.jsonl", '\ufeff"Zoë, hi"\n\n\ufeff{"text": "b", "x": NaN}'.encode(), []),
        ("in.json", json.dumps([{"prompt": "Zoë, hi"}, "b"], indent=2).encode(), []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(batch, instant, tmp_path, name, data, options):
    (tmp_path / name).write_bytes(data)
    assert batch(name, "out.jsonl", *options)[0] == 0
    assert [row["output"] for row in read_jsonl((tmp_path / "out.jsonl").read_text())] == [
        {"inputs": "Zoë, hi"},
        {"inputs": "b"},
    ]


@given(
    rows=st.lists(st.tuples(*[st.text("a,;\"\n'é=", min_size=1).filter(str.strip)] * 2), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_is_read_as_it_was_written(tmp_path_factory, rows, delimiter, encoding):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([("note", "inputs"), *rows])
    assert [
        tuple(row.columns.values()) for row in open_source(path, None, RowRequestBuilder().column_sets).rows()
    ] == rows


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.csv", b"a,b\n1,2\n", "--column"),
        ("in.csv", b'inputs,b\n1,2\n"3,4\n', "unclosed quote"),
        ("in.csv", b"id,type\n1,link\n2,text\n3,link\n", "--column"),
        ("in.json", b'{"text": {"0": "a", "1": "b"}}', "records"),
        ("in.jsonl", b'{"a": 1}\n', "no value for inputs"),
        ("in.txt", "é".encode("cp1252"), "--encoding"),
        ("in.txt", b"\n", "no rows"),
        ("in.txt.gz", b"plain", "gzip"),
        ("in.parquet", b"plain", "Parquet"),
        ("in.xls", b"PK", "must end in"),
        ("in.xlsx", b"PK", "workbook"),
        ("in.txt", b"good\nbad \xff\n", "(line 2)"),
        ("in.csv", b"id,review,tags\n1,Great film,video|text|en\n2,Awful,video|audio|fr", "'id', 'review', 'tags'"),
        ("in.csv", b"by,review,tags\nAda,Great,video;text;en\nBo,Awful,photo;audio;fr", "'by', 'review', 'tags'"),
        ("in.csv", b"Ada,Great film,video|text|en\nBo,Awful,video|audio|fr", "columns are"),
        ("in.csv", b"tags\nvideo|text|en\nvideo|audio|fr", "columns are"),
        ("in.csv", b"review\nGreat, text, really\nAwful", "columns are"),
        ("in.csv", b"by,review\nAda,Great, text\nBo,Awful", "'by', 'review'"),
        ("in.csv", b",kind\na,text\nb,link", "'kind'"),
        ("in.csv", b"1,text\n2,link", "columns are"),
        ("in.csv", b"good\nbad\nInputs\nfine", "columns are 'good'"),
        ("in.csv", b"Messages\n\nid,text\n1,good", "columns are 'id', 'text'"),
        ("in.csv", b"2024,text\ninputs,Fine, really\nbad,bad", "columns are '2024', 'text'"),
    ],
)
def test_an_unusable_input_is_refused_before_any_work(batch, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    code, said = batch(name, "out.jsonl")
    assert (code, cause in said, list(tmp_path.glob("out*"))) == (2, True, [])


@pytest.mark.parametrize("encoding", ["klingon", "base64", "rot13"])
def test_only_a_text_encoding_is_taken(batch, tmp_path, encoding):
    (tmp_path / "in.txt").write_text("abcd")
    code, said = batch("in.txt", "out.jsonl", "--encoding", encoding)
    assert (code, "is not a text encoding" in said) == (2, True)


def test_cells_keep_their_indentation_and_messages_are_read(batch, instant, tmp_path):
    (tmp_path / "in.csv").write_text('code,messages\n    pass,"[{""role"": ""user"", ""content"": ""Hi""}]"\n')
    batch("in.csv", "out.jsonl")
    (row,) = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert (row["code"], row["output"]["inputs"]) == ("    pass", user("Hi"))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("in.csv", "id,text\n1,good\n2,\n3,  \n", []),
        ("in.csv", "id,prompt,text\n1,good,x\n2,,x\n3, ,x\n", []),
        ("in.csv", "question,context\nWho?,Ada\n,Ada\nWho?,\n", []),
        ("in.csv", "id,a,b\n1,,good\n2,,\n3, ,\n", ["--template", "Sum up: {a} {b}"]),
        ("in.jsonl", '"good"\n""\n{"text": " "}\n', ["--chat"]),
    ],
)
def test_an_empty_cell_is_its_rows_error(batch, instant, tmp_path, name, text, options):
    (tmp_path / name).write_text(text)
    code, said = batch(name, "out.csv", *options)
    assert [row["error"].endswith("is empty") for row in table(tmp_path / "out.csv")] == [False, True, True]
    assert (code, "1 answered, 2 failed" in said) == (1, True)
