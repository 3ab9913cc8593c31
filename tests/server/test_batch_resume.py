"""`tiffin batch` resumes after a kill or a full disk, and notices what has changed."""

import hashlib
import json
import os
import random
import resource
import shutil
import sqlite3
import time
from contextlib import closing

import psutil
import pytest
from filelock import FileLock

from benchmarks.servers import ROOT
from tests.helpers.jobs import echo_model, jsonl, read_jsonl, saved_rows, start
from tests.support import eventually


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
    # Every stored fingerprint begins with these, in this order.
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


def long_job(tmp_path, count, pause):
    """Returns the job's arguments, and the rows of an unbroken run."""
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
    for limit, kept in (
        (40_000, range(1500)),
        (len(wanted) - 1, [1500]),
    ):  # First the progress has no room, then the output.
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


BATCH_MATES = """
import time

class EndpointHandler:
    def __init__(self, path): pass
    def __call__(self, body): return self.tiffin_batch([body])[0]
    def tiffin_batch(self, bodies):
        time.sleep(0.5)
        return [sorted({body["inputs"] // 256 for body in bodies})] * len(bodies)
"""


@pytest.mark.slow
def test_a_ray_actor_fills_a_batch_from_two_blocks(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "handler.py").write_text(BATCH_MATES)
    (tmp_path / "in.jsonl").write_text(jsonl({"inputs": number} for number in range(1024)))
    files = ("--model", tmp_path / "model", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    env = os.environ | {"TIFFIN_MAX_BATCH_SIZE": "100", "PYTHONWARNINGS": "always"}
    said = start(*files, "--ray", "local", env=env).communicate()[1]
    assert "ray_remote_args" not in said
    assert max(len(row["output"]) for row in read_jsonl((tmp_path / "out.jsonl").read_text())) > 1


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
