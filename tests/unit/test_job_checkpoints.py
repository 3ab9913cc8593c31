"""A job's checkpoint never gives an answer to the wrong row."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from benchmarks.servers import ROOT
from tests.helpers.jobs import read_jsonl, saved_rows, table
from tiffin import cli
from tiffin.jobs.calls import Answer
from tiffin.jobs.checkpoint import Checkpoint
from tiffin.jobs.fingerprint import Fingerprint


def test_an_input_that_changes_under_the_job_spoils_no_answer(batch, tmp_path, monkeypatch):
    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        changed.write_text("late")
        save([(at, Answer(200, b'"%s"' % call.body)) for at, call in rows])

    monkeypatch.setattr(cli, "LocalAnswerer", lambda _: answer)
    (tmp_path / "in").mkdir()
    for name in "01":
        (tmp_path / "in" / f"{name}.wav").write_text(name)
    changed = tmp_path / "in" / "0a.wav"
    assert batch("in", "out.csv")[0] == 0
    assert [(row["file"], row["output"]) for row in table(tmp_path / "out.csv")] == [("0.wav", "0"), ("1.wav", "1")]
    (tmp_path / "in.txt").write_text("a")
    for source, changed in (("in", tmp_path / "in" / "1.wav"), ("in.txt", tmp_path / "in.txt")):
        assert f"{changed} changed while" in batch(source, "out.jsonl")[1] and not saved_rows(tmp_path / "out.jsonl")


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


@pytest.mark.parametrize("has_new_length", [False, True])
def test_openai_lines_do_not_go_on_with_vectors_of_another_length(batch, tmp_path, monkeypatch, has_new_length):
    def answer(rows, loaded, save):
        loaded(models.pop())
        save([(next(rows)[0], Answer(200, b"{}"))])
        if models:
            raise KeyboardInterrupt

    models = [Fingerprint("echo", has_new_length=has_new_length), Fingerprint("echo")]
    monkeypatch.setattr(cli, "LocalAnswerer", lambda _: answer)
    (tmp_path / "in.jsonl").write_text('{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}\n' * 2)
    assert batch("in.jsonl", "out.jsonl")[0] == 130
    code, said = batch("in.jsonl", "out.jsonl")
    assert (code, "the length of vectors changed" in said) == (2 * has_new_length, has_new_length)
