"""These test which server may show a stored file, and which may go on with a batch."""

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
from tests.helpers.batches import stored_batch
from tests.helpers.jobs import jsonl, read_jsonl, request_line
from tiffin.config.settings import Settings
from tiffin.errors import NotFound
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
    """Serves the routes alone, with the key's own check left out."""
    app = build_app(settings := Settings(tiffin_api_key=key), ROUTES)
    app.state.gateway = SimpleNamespace(settings=settings, own_client=None, admission=SimpleNamespace(stopping=False))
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


@pytest.mark.parametrize(
    ("change", "goes_on"),
    [
        ("", True),
        ("another revision", False),
        ("fetched later", False),
        ("any task", False),
        ("custom code", False),
        ("Pooling", False),
        ("Router Normalize", False),
    ],
)
def test_a_batch_of_format_1_goes_on_only_where_its_model_is_beyond_doubt(tmp_path, change, goes_on):
    (folder := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    if change in ("another revision", "custom code"):
        (folder / "handler.py" if change == "custom code" else folder.parent / "def").touch()
    modules = change.split() if change.istitle() else ["Normalize"]  # The others' vectors have changed since.
    (folder / "modules.json").write_text(json.dumps([{"type": f"sentence_transformers.models.{x}"} for x in modules]))
    identities = Identities(lambda _: Settings(hf_model_id="a/b"))

    async def ask(_, model):
        return await identities.of(model, {"model_dir": str(folder), "task": "sentence-embeddings"})

    async def status():
        return Status("a/b", 1, 64, 0)

    gateway = SimpleNamespace(model=SimpleNamespace(call=ask), poller=SimpleNamespace(known_status=status))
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


def test_format_1_opens_and_old_files_are_swept(tmp_path, monkeypatch):
    kept, read, stray = (f"file-{digit * 32}" for digit in "012")
    (tmp_path / "content").mkdir()
    for name in (kept, read, stray, "notes.txt"):
        (tmp_path / "content" / name).touch()
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as sql:
        sql.executescript(f"""
            PRAGMA application_id = 1415997038; PRAGMA user_version = 1;
            CREATE TABLE objects (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, kind TEXT,
                keep_until INTEGER, shown TEXT, private TEXT);
            INSERT INTO objects VALUES (1, '{kept}', 'file', {storing.now() + 60}, '{{"id": "{kept}"}}', '{{}}'),
                (2, '{read}', 'file', 0, '{{}}', '{{}}'),
                (3, 'b', 'batch', NULL, '{{"input_file_id": "{read}"}}', '{{}}');
        """)
    store = storing.Store(tmp_path)
    store.sweep()
    assert store.get("file", kept) == {"id": kept} and store.path(stray).exists()
    later = storing.now() + 2 * storing.DAY
    monkeypatch.setattr(storing, "now", lambda: later)
    store.sweep()
    assert {path.name for path in (tmp_path / "content").iterdir()} == {read, "notes.txt"}
    with pytest.raises(NotFound):
        store.get("file", kept)


def test_a_batch_is_not_expired_by_a_server_that_saw_it_before_another_validated_it(tmp_path):
    async def finish():
        batches = Batches(None, storing.Store(tmp_path))
        await batches.close()
        name = stored_batch(batches.store)
        with closing(Journal(tmp_path)) as journal:
            return batches._finish(name, journal)["status"]

    assert asyncio.run(finish()) == "in_progress"
