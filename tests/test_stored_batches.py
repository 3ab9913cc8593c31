"""Which server may show a stored file, and which may go on with a batch."""

import asyncio
import json
import os
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from benchmarks.servers import ROOT
from tests.jobs import echo_model, jsonl, read_jsonl, request_line
from tests.support import call, eventually, get, serving
from tests.test_batch_routes import create, ended, results, slow_lines
from tests.test_openai import client_of
from tiffin.config.settings import Settings
from tiffin.front.app import build_app
from tiffin.jobs import store as storing
from tiffin.jobs.batches import Batches
from tiffin.jobs.fingerprint import fingerprint
from tiffin.jobs.identity import Identities, obstacle
from tiffin.jobs.journal import Journal
from tiffin.jobs.routes import ROUTES
from tiffin.messages import Status

LINES = jsonl([request_line("a", "/predict", inputs=1)])


def files_of(folder, key=None, caller="127.0.0.1", name="localhost"):
    """The routes alone, with the key's own check left out."""
    app = build_app(settings := Settings(tiffin_api_key=key), ROUTES)
    app.state.gateway = SimpleNamespace(settings=settings, default=None, admission=SimpleNamespace(stopping=False))
    app.state.batches = SimpleNamespace(store=storing.Store(folder, key))
    return TestClient(app, f"http://{name}", client=(caller, 5000))


def upload(client):
    return client.post("/v1/files", data={"purpose": "batch"}, files={"file": LINES})


def listed(client):
    return [each["id"] for each in client.get("/v1/files").json()["data"]]


@pytest.mark.parametrize("caller", [{"caller": "192.0.2.7"}, {"name": "rebound.example"}])
def test_without_a_key_only_this_machine_reaches_the_files(tmp_path, caller):
    for answer in (upload(files_of(tmp_path, **caller)), files_of(tmp_path, **caller).get("/v1/batches")):
        assert answer.status_code == 403 and "TIFFIN_API_KEY" in answer.text
    assert upload(files_of(tmp_path, "key", **caller)).status_code == 200


def test_another_sites_page_cannot_upload_without_a_key(tmp_path):
    client = files_of(tmp_path)
    for origin, status in (("https://example.test", 403), ("null", 403), (str(client.base_url), 200)):
        client.headers["Origin"] = origin
        assert upload(client).status_code == status


def test_a_file_belongs_to_the_key_that_uploaded_it(tmp_path):
    clients = [files_of(tmp_path, key) for key in (None, "one", "two")]
    ids = [upload(client).json()["id"] for client in clients]
    assert list(map(listed, clients)) == [[each] for each in ids]
    for client in (clients[0], clients[2]):
        path = f"/v1/files/{ids[1]}"
        assert {x.status_code for x in (client.get(path), client.get(f"{path}/content"), client.delete(path))} == {404}
    assert clients[1].get(f"/v1/files/{ids[1]}/content").text == LINES


def test_a_truncated_index_is_named(tmp_path):
    upload(files_of(tmp_path))
    os.truncate(tmp_path / "index.sqlite", 5000)
    answer = files_of(tmp_path).get("/v1/files")
    assert answer.status_code == 503 and "index.sqlite" in answer.text


def test_the_store_of_the_last_release_opens_whole(tmp_path):
    """The commit fbf41f7 wrote it, and was killed when it had answered one line of its second batch."""
    folder = shutil.copytree(ROOT / "tests/recorded/release_store", tmp_path / "data")
    with closing(sqlite3.connect(folder / "index.sqlite")) as sql:
        stored = {name: json.loads(shown) for name, shown in sql.execute("SELECT id, shown FROM objects")}
    for client in (files_of(folder), files_of(folder, "key")):
        files, batches = (client.get(f"/v1/{kind}").json()["data"] for kind in ("files", "batches"))
        assert {each["id"]: each for each in files + batches} == stored
        assert [len(client.get(f"/v1/files/{x['id']}/content").content) for x in files] == [x["bytes"] for x in files]
    assert [each["status"] for each in batches] == ["in_progress", "completed"]

    with closing(sqlite3.connect(folder / "content" / batches[0]["id"] / "job.sqlite")) as sql:
        ((row,),) = sql.execute("SELECT row FROM answers")

    async def finish(name):
        worker = Batches(None, storing.Store(folder), works=False)
        worker.store.update(name, lambda _: {"status": "cancelling"})
        with closing(Journal(worker.store.path(name))) as journal:
            return worker._finish(name, journal)

    cancelled = asyncio.run(finish(batches[0]["id"]))
    kept, rest = (
        read_jsonl(client.get(f"/v1/files/{cancelled[f'{x}_file_id']}/content").text) for x in ("output", "error")
    )
    assert ([line["response"]["body"] for line in kept], len(rest)) == ([{"echo": row}], 11)


def as_format_1(folder):
    """Takes out what the release before did not store."""
    with closing(sqlite3.connect(folder / "index.sqlite")) as sql:
        sql.executescript("""
            ALTER TABLE objects DROP COLUMN owner; PRAGMA user_version = 1;
            UPDATE objects SET private = json_remove(private, '$.models');
        """)


def waits(client, batch):
    errors = client.batches.retrieve(batch.id).errors
    return errors and errors.data[0].message


@pytest.mark.slow
def test_a_batch_waits_for_the_model_that_accepted_it(tmp_path):
    for name in ("spam", "sentiment"):
        (tmp_path / name).mkdir()
        (echo_model(tmp_path / name / "model") / "labels.txt").write_text(name)

    def server_of(name):
        return serving("", HF_MODEL_DIR=str(tmp_path / name / "model"), TIFFIN_DATA_DIR=str(tmp_path / "data"))

    with server_of("spam") as server:
        client = client_of(server)
        batch = create(client, slow_lines(300), "/predict")
        eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        server.process.kill()
    with server_of("sentiment") as server:
        assert "other weights" in eventually(lambda: waits(client_of(server), batch))
        assert get(server, "/stats").json["items"] == 0
    with server_of("spam") as server:
        client = client_of(server)
        done = ended(client, batch)
        assert (done.status, done.errors, len(results(client, done.output_file_id))) == ("completed", None, 300)
        older = create(client, slow_lines(300), "/predict")
        eventually(lambda: client.batches.retrieve(older.id).request_counts.completed)
    as_format_1(tmp_path / "data")
    with server_of("spam") as server:
        client = client_of(server)
        assert "kept only the name" in eventually(lambda: waits(client, older))
        assert len(results(client, done.output_file_id)) == 300
        finished = client.batches.cancel(older.id).request_counts.completed
        assert len(results(client, ended(client, older).output_file_id)) >= finished > 0
        assert call(server, {"inputs": 1}).status == 200


@pytest.mark.parametrize(
    ("change", "goes_on"),
    [("", True), ("another revision", False), ("fetched later", False), ("any task", False), ("custom code", False)],
)
def test_a_batch_of_format_1_goes_on_only_where_its_model_is_beyond_doubt(tmp_path, change, goes_on):
    (folder := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    if change in ("another revision", "custom code"):
        (folder / "handler.py" if change == "custom code" else folder.parent / "def").touch()
    identities = Identities(Settings(hf_model_id="a/b"))

    async def ask(_, model):
        return await identities.of(model, {"model_dir": str(folder), "task": "sentence-embeddings"})

    async def status():
        return Status("a/b", 1, 64, 0)

    gateway = SimpleNamespace(model=SimpleNamespace(call=ask), watch=SimpleNamespace(known_status=status))
    batch = {"model": "a/b", "created_at": storing.now() - 60 * (change == "fetched later")}
    batch["endpoint"] = "/predict" if change == "any task" else "/v1/embeddings"
    assert (asyncio.run(obstacle(batch, {}, gateway)) is None) == goes_on


def test_an_adapters_base_is_part_of_its_fingerprint(tmp_path):
    for name in ("adapter", "base"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    alone = {"model_dir": str(tmp_path / "adapter"), "task": "text-generation"}
    first = fingerprint(described := alone | {"base_dir": str(tmp_path / "base")}, Settings())
    (tmp_path / "base" / "config.json").write_text('{"a": 1}')
    assert fingerprint(described, Settings()).digest != first.digest
    assert first.former == fingerprint(alone, Settings()).digest


def test_work_without_a_named_program_is_not_finished_by_one(tmp_path):
    for name in ("inference.py", "serve.py"):
        (tmp_path / name).write_text("")
    model = {"model_dir": str(tmp_path), "task": "custom"}
    plain, default, other = (
        fingerprint(model, Settings(sagemaker_program=x)) for x in (None, "inference.py", "serve.py")
    )
    assert default == plain and plain.digest not in other
