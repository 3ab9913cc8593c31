"""`tiffin batch`: its formats, and how it resumes."""

import asyncio
import csv
import datetime
import decimal
import gzip
import hashlib
import json
import random
import resource
import shutil
import sqlite3
import time
import zipfile
from contextlib import closing

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder

from benchmarks.servers import ROOT
from tests.jobs import echo_model, jsonl, read_jsonl, request_line, saved_rows, start
from tests.language import user
from tests.support import MARCO, RESNET, SMOL, SST2, close_to, eventually
from tiffin import cli
from tiffin.errors import Unloadable
from tiffin.jobs import in_flight
from tiffin.jobs.calls import INPUT_CUT, Answer, RouteCall, refusal
from tiffin.jobs.checkpoint import Checkpoint
from tiffin.jobs.fingerprint import Fingerprint
from tiffin.jobs.row_requests import RowRequestBuilder
from tiffin.jobs.sources import open_source


@pytest.fixture
def batch(tmp_path, capsys):
    """Runs the command in this process, and returns its exit code and what it said."""

    def run(source, output, *options, model=None):
        files = ["-i", tmp_path / source, "-o", tmp_path / output]
        code = cli.main(["batch", *map(str, ["--model", model or tmp_path / "model", *files, *options])])
        return code, capsys.readouterr().err

    echo_model(tmp_path / "model")
    return run


@pytest.fixture
def instant(monkeypatch):
    """Each row's answer is the body that it would send."""

    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        save([(at, call if isinstance(call, Answer) else Answer(200, call.body)) for at, call in rows])

    monkeypatch.setattr(cli, "Here", lambda _: answer)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_spreadsheet_through_a_classifier(batch, tmp_path):
    texts = ["I love it", '=HYPERLINK("x") is awful', "long " * 600]
    rows = "".join(f'-{at};"{text.replace(chr(34), 2 * chr(34))}"\r\n' for at, text in enumerate(texts, 1))
    (tmp_path / "in.csv").write_text(f"Reviews\r\n@id;Text\r\n{rows}4;a;b\r\n", encoding="utf-8-sig")
    code, said = batch("in.csv", "out.csv", "--parameters", '{"truncation": true}', model=SST2)
    *good, bad = table(tmp_path / "out.csv")
    wanted = transformers.pipeline("text-classification", SST2, device="cpu")(texts, truncation=True)
    assert [{"label": x["output.label"], "score": float(x["output.score"])} for x in good] == close_to(wanted)
    assert [(x["@id"], x["Text"][:3], x["truncated"]) for x in good] == [
        ("-1", "I l", ""),
        ("-2", "'=H", ""),
        ("-3", "lon", "input"),
    ]
    assert "line 6 of the CSV has 3 cells" in bad["error"]
    assert code == 1 and "4 rows: 3 answered, 1 failed, 1 truncated" in said


@pytest.mark.slow
def test_a_folder_of_images(batch, tmp_path):
    (folder := tmp_path / "photos" / "old").mkdir(parents=True)
    photo = next((ROOT / "tests/recorded/media").glob("*.jpg"))
    shutil.copy(photo, folder / "A.JPG")
    for name in ("broken.png", "notes.txt", "._A.JPG"):
        (folder.parent / name).write_text("x")
    code, said = batch("photos", "out.parquet", "--parameters", '{"top_k": 2}', model=RESNET)
    broken, good = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (code, broken["file"], good["file"], "Leaving out 1 files" in said) == (1, "broken.png", "old/A.JPG", True)
    assert good["output"] == close_to(transformers.pipeline(model=RESNET, device="cpu")(str(photo), top_k=2))
    assert "image" in broken["error"]


@pytest.mark.slow
def test_openais_lines_and_a_template(batch, tmp_path, smol_reference):
    chat = {"messages": user("Name a river."), "temperature": 0, "max_tokens": 6}
    lines = [
        request_line("a", "/v1/chat/completions", **chat),
        request_line("b", "/v1/chat/completions", stream=True, **chat),
    ]
    (tmp_path / "in.jsonl").write_text(jsonl([*lines, request_line("c", "/v1/other")]) + "{oops\n")
    assert batch("in.jsonl", "out.jsonl", model=SMOL)[0] == 1
    good, *bad = read_jsonl((tmp_path / "out.jsonl").read_text())
    wanted = smol_reference.text(chat["messages"], 6)
    assert (good["custom_id"], good["error"], good["response"]["status_code"]) == ("a", None, 200)
    assert good["response"]["body"]["choices"][0]["message"]["content"] == wanted
    for line, cause in zip(bad, ("cannot stream", "/v1/other", "line 4"), strict=True):
        assert (line["response"]["status_code"], line["response"]["body"], cause in line["error"]) == (400, None, True)

    (tmp_path / "in.csv").write_text("id,the thing\n1,river\n")
    options = ["--template", "Name a {the thing}.", "--chat", "--parameters", '{"max_new_tokens": 6}']
    assert batch("in.csv", "out.csv", *options, model=SMOL)[0] == 0
    assert table(tmp_path / "out.csv")[0]["output.generated_text"] == wanted


@pytest.mark.slow
def test_vllms_score_and_rerank_lines(batch, tmp_path):
    texts = ["Tea is a drink.", "Owls fly."]
    lines = [
        request_line("s", "/score", text_1="tea", text_2=texts),
        request_line("r", "/v2/rerank", query="tea", documents=texts),
    ]
    (tmp_path / "in.jsonl").write_text(jsonl(lines))
    assert batch("in.jsonl", "out.jsonl", model=MARCO)[0] == 0
    scored, ranked = (each["response"]["body"] for each in read_jsonl((tmp_path / "out.jsonl").read_text()))
    wanted = close_to(
        CrossEncoder(MARCO, device="cpu").predict([["tea", x] for x in texts], convert_to_tensor=True).sigmoid()
    )
    assert [x["score"] for x in scored["data"]] == wanted == [x["relevance_score"] for x in ranked["results"]]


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


def test_a_row_that_kills_the_model_fails_alone(batch, tmp_path):
    (tmp_path / "in.txt").write_text("a\ncrash\nbad\nb\n")
    assert batch("in.txt", "out.jsonl")[0] == 1
    a, crash, bad, b = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert (a["output"], b["output"], "died" in crash["error"], bad["output"]) == (
        {"echo": "a"},
        {"echo": "b"},
        True,
        None,
    )


def test_it_notices_changes_and_overwrites_only_its_own(batch, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('"a"\n')
    assert "not this job's output" in batch("in.jsonl", "in.jsonl", "--replace")[1]
    assert batch("in.jsonl", "out.jsonl")[0] == batch("in.jsonl", "out.jsonl")[0] == 0
    assert "the options changed" in batch("in.jsonl", "out.jsonl", "--chat")[1]
    (tmp_path / "model" / "model.pt").write_text("other weights")
    assert "the model or its settings changed" in batch("in.jsonl", "out.jsonl")[1]
    assert batch("in.jsonl", "out.jsonl", "--replace")[0] == 0
    source.write_text('"b"\n')
    assert "the input changed" in batch("in.jsonl", "out.jsonl")[1]
    assert batch("in.jsonl", "out.jsonl", "--replace", model=tmp_path / "typo")[0] == 2 and output.exists()
    assert batch("in.jsonl", "out.jsonl", "--replace")[0] == 0
    assert read_jsonl(output.read_text())[0]["output"] == {"echo": "b"}
    output.write_text("mine")
    assert (batch("in.jsonl", "out.jsonl", "--replace")[0], output.read_text()) == (2, "mine")


def test_a_baked_models_files_count_and_a_checkpoint_that_left_them_out_resumes(batch, tmp_path):
    (exports := tmp_path / "model" / ".tiffin").mkdir()
    (exports / "export").write_text("baked")
    (tmp_path / "in.txt").write_text("a")
    assert batch("in.txt", "out.jsonl")[0] == 0
    # As every stored fingerprint begins, in this order.
    settings = (
        "('custom', [('hf_default_pipeline_name', 'handler.py'), ('ignore_custom_handler', False), "
        "('api_inference_compat', False), ('default_content_type', ''), ('default_accept', ''), ('default_top_k', 5), "
        "('default_aggregation_strategy', 'simple'), ('default_num_inference_steps', None), "
        "('default_guidance_scale', None)])"
    )
    with closing(sqlite3.connect(tmp_path / "out.jsonl.tiffin" / "job.sqlite")) as sql, sql:
        sql.execute("REPLACE INTO facts VALUES ('model', ?)", [f'"{hashlib.sha256(settings.encode()).hexdigest()}"'])
    assert batch("in.txt", "out.jsonl")[0] == 0
    (tmp_path / "model" / "model.pt").write_text("other weights")
    assert "the model or its settings changed" in batch("in.txt", "out.jsonl")[1]


def test_an_input_that_changes_under_the_job_spoils_no_answer(batch, tmp_path, monkeypatch):
    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        changed.write_text("late")
        save([(at, Answer(200, b'"%s"' % call.body)) for at, call in rows])

    monkeypatch.setattr(cli, "Here", lambda _: answer)
    (tmp_path / "in").mkdir()
    for name in "01":
        (tmp_path / "in" / f"{name}.wav").write_text(name)
    changed = tmp_path / "in" / "0a.wav"
    assert batch("in", "out.csv")[0] == 0
    assert [(row["file"], row["output"]) for row in table(tmp_path / "out.csv")] == [("0.wav", "0"), ("1.wav", "1")]
    (tmp_path / "in.txt").write_text("a")
    for source, changed in (("in", tmp_path / "in" / "1.wav"), ("in.txt", tmp_path / "in.txt")):
        assert f"{changed} changed while" in batch(source, "out.jsonl")[1] and not saved_rows(tmp_path / "out.jsonl")


def test_cells_keep_their_indentation_and_messages_are_read(batch, instant, tmp_path):
    (tmp_path / "in.csv").write_text('code,messages\n    pass,"[{""role"": ""user"", ""content"": ""Hi""}]"\n')
    batch("in.csv", "out.jsonl")
    (row,) = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert (row["code"], row["output"]["inputs"]) == ("    pass", user("Hi"))


def test_format_1_resumes_and_a_later_one_is_left_alone(batch, instant, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    (folder := tmp_path / "out.jsonl.tiffin").mkdir()
    with closing(sqlite3.connect(folder / "job.sqlite")) as sql:
        sql.executescript("""
            PRAGMA application_id = 1415997038; PRAGMA user_version = 2;
            CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
            CREATE TABLE answers (row INTEGER PRIMARY KEY, status INTEGER, error TEXT, cuts INTEGER, body BLOB);
            INSERT INTO facts VALUES ('model', '"echo"'), ('options', '[[], null, false, {}, null]'),
                ('input', '"911169ddaaf146aff539f58c26c489af3b892dff0fe283c1c264c65ae5aa59a2"');
            INSERT INTO answers VALUES (1, 200, NULL, 2, CAST('"kept"' AS BLOB));
        """)
        assert "has format 2" in batch("in.txt", "out.jsonl")[1]
        sql.execute("PRAGMA user_version = 1")
    assert batch("in.txt", "out.jsonl")[0] == 0
    rows = read_jsonl((tmp_path / "out.jsonl").read_text())
    assert [(row["output"], row["truncated"]) for row in rows] == [({"inputs": "a"}, None), ("kept", "output")]


@pytest.mark.parametrize("after", [False, True])
def test_a_stop_just_before_or_after_the_output_is_named(batch, instant, tmp_path, monkeypatch, after):
    def stop(checkpoint):
        name_output(checkpoint) if after else None
        raise KeyboardInterrupt

    name_output = Checkpoint._name_output
    (tmp_path / "in.txt").write_text("a\nb\n")
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "_name_output", stop)
        assert batch("in.txt", "out.csv")[0] == 130
    assert (batch("in.txt", "out.csv")[0], len(table(tmp_path / "out.csv"))) == (0, 2)


def long_job(tmp_path, count, pause):
    """Its arguments, and the rows of an unbroken run."""
    texts = ["bad" if at % 97 == 5 else f"row {at}" + "." * (at % 50) for at in range(count)]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    common = ["--model", echo_model(tmp_path / "model"), "-i", tmp_path / "in.txt"]
    unbroken = start(*common, "-o", tmp_path / "unbroken.jsonl")
    assert (unbroken.communicate()[1] and unbroken.returncode) == 1
    wanted = (tmp_path / "unbroken.jsonl").read_text()
    assert [row["output"] for row in read_jsonl(wanted)] == [None if x == "bad" else {"echo": x} for x in texts]
    parameters = json.dumps({"pause": pause, "log": str(tmp_path / "log")})
    return [*common, "--parameters", parameters, "-o", tmp_path / "out.jsonl"], wanted


@pytest.mark.parametrize("kills", [5, pytest.param(30, marks=pytest.mark.slow)])
def test_killed_at_random_it_ends_as_an_unbroken_run(tmp_path, kills):
    count, rng, output = 300 * kills, random.Random(kills), tmp_path / "out.jsonl"
    arguments, wanted = long_job(tmp_path, count, 0.002)
    for point in sorted(rng.randrange(-count // 4, count) for _ in range(kills)):
        with start(*arguments) as job:
            eventually(lambda point=point, job=job: saved_rows(output) >= point or job.poll() is not None)
            time.sleep(rng.random() * (0.2 if point > 0 else 1.5))
            children = psutil.Process(job.pid).children(recursive=True) if job.poll() is None else []
            job.kill()
        assert not output.exists() or output.read_text() == wanted
        eventually(lambda gone=children: all(not x.is_running() or x.status() == "zombie" for x in gone))
    last = start(*arguments)
    last.communicate()
    assert (last.returncode, output.read_text()) == (1, wanted)
    assert len((tmp_path / "log").read_text().splitlines()) < 2 * count


def test_a_full_disk_and_a_second_job(tmp_path):
    arguments, wanted = long_job(tmp_path, 1500, 0)
    del arguments[4:6]
    for limit, kept in ((40_000, range(1500)), (len(wanted) - 1, [1500])):  # for the progress, then for the output
        job = start(*arguments, preexec_fn=lambda size=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
        assert ("the same command resumes" in job.communicate()[1], job.returncode) == (True, 2)
        assert saved_rows(tmp_path / "out.jsonl") in kept and not (tmp_path / "out.jsonl").exists()
    with FileLock(tmp_path / "out.jsonl.tiffin" / "lock"):
        assert "another job" in start(*arguments).communicate()[1]
    start(*arguments).communicate()
    assert (tmp_path / "out.jsonl").read_text() == wanted


@pytest.mark.slow
def test_ray_with_an_actor_that_dies(tmp_path):
    arguments, wanted = long_job(tmp_path, 3000, 0.01)
    job = start(*arguments, "--ray", "local", "--actors", min(2, psutil.cpu_count()))
    eventually(lambda: saved_rows(tmp_path / "out.jsonl") or job.poll() is not None, 300)
    runners = [x for x in psutil.Process(job.pid).children(recursive=True) if "tiffin.runner.main" in x.cmdline()]
    runners[0].parent().kill()
    assert saved_rows(tmp_path / "out.jsonl") < 2000
    said = job.communicate()[1]
    assert (job.returncode, (tmp_path / "out.jsonl").read_text()) == (1, wanted), said

    (tmp_path / "model" / "handler.py").write_text("raise OSError('no weights')")
    job = start(*arguments, "--ray", "local", "--replace")
    assert ("no weights" in job.communicate()[1], job.returncode) == (True, 2)


def answering(monkeypatch, answers):
    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        save([(at, answers[at]) for at, _ in rows])

    monkeypatch.setattr(cli, "Here", lambda _: answer)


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


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def sheet_rows(path):
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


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


def test_a_model_that_has_loaded_is_waited_for_again(monkeypatch):
    monkeypatch.setattr(in_flight, "RETRY_SECONDS", 0)
    monkeypatch.setattr(in_flight, "LOAD_PATIENCE_SECONDS", 0.3)
    steps, saved = iter(["fail", "slow", "fail", "answer"]), []

    async def ask(_):
        if (step := next(steps)) == "fail":
            raise Unloadable("not yet")
        await asyncio.sleep(0.35 * (step == "slow"))
        return Answer(200, b"1")

    async def save(answers):
        saved.extend(answer.status for _, answer in answers)

    asyncio.run(in_flight.InFlightRows(ask, save, 1).run(enumerate([RouteCall("/", b"{}")] * 2)))
    assert saved == [200, 200]


def test_the_jobs_of_the_last_release_open_whole(batch, tmp_path, monkeypatch):
    """The commit fbf41f7 wrote them, and was stopped when it had saved the middle three rows of the second."""
    shutil.copytree(ROOT / "tests/recorded/release_jobs", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ANSWERED_BY", "now")
    finished = (tmp_path / "finished.jsonl").read_text()
    for name in ("finished.jsonl", "unfinished.jsonl"):
        code, said = batch("in.csv", name, "--parameters", '{"n": 1}')
        assert (code, "5 rows: 4 answered, 1 failed" in said) == (1, True), said
    assert (tmp_path / "finished.jsonl").read_text() == finished
    wanted = read_jsonl(finished)
    wanted[0]["output"]["by"] = wanted[4]["output"]["by"] = "now"
    assert read_jsonl((tmp_path / "unfinished.jsonl").read_text()) == wanted


def test_a_job_whose_input_is_now_refused_gives_its_finished_rows(batch, tmp_path):
    """The commit fbf41f7 took the bad byte as one row's error, and was killed while it asked the second row."""
    shutil.copytree(ROOT / "tests/recorded/release_jobs", tmp_path, dirs_exist_ok=True)
    stored = (journal := tmp_path / "stranded.jsonl.tiffin" / "job.sqlite").read_bytes()
    code, said = batch("bad_byte.csv", "stranded.jsonl")
    assert (code, "(line 4)" in said, "3 rows" in said, "--export FILE" in said) == (2, True, True, True)
    export = ["bad_byte.csv", "stranded.jsonl", "--export"]
    assert batch(*export, tmp_path / "done.jsonl")[0] == 0
    assert [(x["row"], x["output"], bool(x["error"])) for x in read_jsonl((tmp_path / "done.jsonl").read_text())] == [
        (1, {"echo": "one"}, False),
        (3, None, True),
        (4, {"echo": "Zoë"}, False),
    ]
    assert all("is taken" in batch(*export, tmp_path / name)[1] for name in ("bad_byte.csv", "stranded.jsonl"))
    assert "no unfinished job" in batch("in.csv", "finished.jsonl", "--export", tmp_path / "none.csv")[1]
    assert journal.read_bytes() == stored


@pytest.mark.parametrize("joint", ['\ufeff"id","text"\n', "\ufeff\n"])
def test_answers_that_were_numbered_otherwise_are_not_given_to_other_rows(batch, instant, tmp_path, joint):
    """The commit fbf41f7 counted the joint as a row, and stored no numbering."""
    (tmp_path / "in.csv").write_text(f'"id","text"\n1,a\n{joint}2,b\n')
    assert batch("in.csv", "out.csv")[0] == batch("in.csv", "out.csv")[0] == 0
    (tmp_path / "out.csv").unlink()
    with closing(sqlite3.connect(tmp_path / "out.csv.tiffin" / "job.sqlite")) as sql, sql:
        sql.execute("DELETE FROM facts WHERE name = 'numbering'")
        sql.execute("INSERT INTO answers VALUES (1, 200, NULL, 0, CAST('1' AS BLOB))")
    code, said = batch("in.csv", "out.csv")
    assert (code, "the numbering changed" in said, "--export FILE" in said) == (2, True, True)
