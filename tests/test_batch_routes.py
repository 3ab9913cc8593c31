"""/v1/files and /v1/batches, with the real client."""

import asyncio
import sqlite3
from contextlib import closing

import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.jobs import echo_model, jsonl, read_jsonl, request_line
from tests.language import user
from tests.support import MINILM, call, close_to, eventually, processes, serving
from tests.test_openai import client_of
from tiffin.config.settings import Settings
from tiffin.errors import NotFound, Unloadable
from tiffin.jobs import in_flight
from tiffin.jobs import store as storing
from tiffin.jobs.batches import Batches
from tiffin.jobs.calls import Answer, RouteCall
from tiffin.jobs.journal import Journal
from tiffin.jobs.local import LocalModel

EMBEDDINGS = "/v1/embeddings"


def create(client, content, endpoint=EMBEDDINGS, **options):
    data = content if isinstance(content, bytes) else jsonl(content).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def ended(client, batch):
    eventually(lambda: client.batches.retrieve(batch.id).status not in storing.OPEN)
    return client.batches.retrieve(batch.id)


def results(client, file_id):
    return read_jsonl(client.files.content(file_id).text) if file_id else []


def slow_lines(count, pause=0.02):
    return [request_line(str(at), "/predict", inputs=at, parameters={"pause": pause}) for at in range(count)]


def test_a_batch_from_upload_to_results(embedder):
    client, texts = client_of(embedder), [f"text {at} " * (at % 7 + 1) for at in range(150)]
    lines = [request_line(f"n{at}", EMBEDDINGS, model="any", input=text) for at, text in enumerate(texts)]
    made = create(client, [*lines, request_line("bad", EMBEDDINGS, input=5)], metadata={"a": "b"})
    assert (made.status, made.metadata) == ("validating", {"a": "b"})
    batch = ended(client, made)
    assert (batch.status, batch.request_counts.to_dict()) == (
        "completed",
        {"total": 151, "completed": 150, "failed": 1},
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    good, (bad,) = results(client, batch.output_file_id), results(client, batch.error_file_id)
    assert [line["custom_id"] for line in good] == [line["custom_id"] for line in lines]
    vectors = [line["response"]["body"]["data"][0]["embedding"] for line in good]
    assert vectors == close_to(SentenceTransformer(MINILM, device="cpu").encode(texts))
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)
    assert "input must be" in bad["response"]["body"]["error"]["message"]

    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.bytes) == ("batch_output", len(client.files.content(output.id).content))
    assert batch.input_file_id not in [each.id for each in client.files.list(purpose="batch_output")]
    with pytest.raises(openai.BadRequestError, match="completed cannot be cancelled"):
        client.batches.cancel(batch.id)
    assert client.files.delete(output.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.content(output.id)


def test_files_that_fail_validation_and_the_list(embedder):
    client, line = client_of(embedder), request_line("a", EMBEDDINGS, input="x")
    cases = [
        (jsonl([line, line]).encode() + b"\n{oops", [("duplicate_custom_id", 2), ("invalid_json_line", 4)]),
        ([{**line, "url": "/v1/completions"}, {"body": {}}], [("mismatched_endpoint", 1), ("invalid_request", 2)]),
        (b"\n", [("empty_file", None)]),
        (b"\0\1", [("invalid_file", None)]),
    ]
    made = [create(client, content) for content, _ in cases]
    for batch, (_, wanted) in zip(made, cases, strict=True):
        failed = ended(client, batch)
        assert (failed.status, [(each.code, each.line) for each in failed.errors.data]) == ("failed", wanted)
    assert [each.id for each in client.batches.list(limit=3)][:4] == [each.id for each in reversed(made)]
    assert ended(client, create(client, jsonl([line]).encode("utf-16"))).status == "completed"


def test_files_can_be_deleted_while_they_are_listed(embedder):
    client = client_of(embedder)
    made = {client.files.create(file=b"x", purpose="batch").id for _ in range(5)}
    assert {client.files.delete(each.id).id for each in client.files.list(limit=2)} >= made


def test_refusals(embedder):
    client = client_of(embedder)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.files.create(file=b"x", purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="endpoint must be"):
        create(client, b"x", "/v1/responses")
    with pytest.raises(openai.NotFoundError):
        client.batches.create(input_file_id="../index.sqlite", endpoint=EMBEDDINGS, completion_window="24h")
    with pytest.raises(openai.NotFoundError):
        client.batches.cancel("batch_none")
    headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(1 << 30)}
    assert call(embedder, b"", "/v1/files", headers).status == 413


@pytest.mark.slow
def test_a_chat_batch(chat_server, smol_reference):
    client, chats = client_of(chat_server), [user("Name a river."), user("Name a bird.")]
    lines = [
        request_line(str(at), "/v1/chat/completions", messages=x, temperature=0, max_tokens=5)
        for at, x in enumerate(chats)
    ]
    batch = ended(client, create(client, lines, "/v1/chat/completions"))
    said = [
        line["response"]["body"]["choices"][0]["message"]["content"] for line in results(client, batch.output_file_id)
    ]
    assert said == [smol_reference.text(chat, 5) for chat in chats]


@pytest.mark.slow
def test_a_kill_a_cancel_and_an_expiry(tmp_path):
    model, env = echo_model(tmp_path / "model"), {"TIFFIN_DATA_DIR": str(tmp_path / "data")}
    with serving(model, **env) as server:
        client = client_of(server)
        first, second, third = (create(client, slow_lines(300), "/predict") for _ in range(3))
        eventually(lambda: client.batches.retrieve(first.id).request_counts.completed > 20)
        assert call(server, {"inputs": "me"}).json == {"echo": "me"}
        with pytest.raises(openai.BadRequestError, match="is reading this file"):
            client.files.delete(first.input_file_id)
        assert (before := client.batches.retrieve(first.id).request_counts.completed) < 300
        for process in [server.process, *processes(server, "front")]:
            process.kill()

    with closing(sqlite3.connect(tmp_path / "data" / "index.sqlite")) as sql, sql:
        sql.execute("UPDATE objects SET shown = json_set(shown, '$.expires_at', 0) WHERE id = ?", (third.id,))
    with serving(model, **env) as server:
        client = client_of(server)
        assert client.batches.retrieve(first.id).request_counts.completed >= before
        lines = results(client, ended(client, first).output_file_id)
        assert [line["response"]["body"] for line in lines] == [{"echo": at} for at in range(300)]

        eventually(lambda: client.batches.retrieve(second.id).request_counts.completed)
        assert client.batches.cancel(second.id).status == "cancelling"
        for batch, status in ((second, "cancelled"), (third, "expired")):
            batch = ended(client, batch)
            good, rest = results(client, batch.output_file_id), results(client, batch.error_file_id)
            assert (batch.status, {line["error"]["code"] for line in rest}) == (status, {f"batch_{status}"})
            assert sorted(int(line["custom_id"]) for line in good + rest) == list(range(300))
            assert len(good) == batch.request_counts.completed
    assert not list((tmp_path / "data" / "content").glob("batch_*"))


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


def test_a_batch_whose_journal_is_broken_holds_up_no_other(tmp_path):
    store = storing.Store(tmp_path / "data")

    async def serve():
        model = LocalModel(Settings(hf_model_dir=echo_model(tmp_path / "model")))
        broken, sound = stored_batch(store), stored_batch(store)
        store.path(broken).mkdir()
        (store.path(broken) / "job.sqlite").write_bytes(b"not a database" * 100)
        model._pool.identity = lambda model: asyncio.sleep(0, {"digest": "same"})
        batches = Batches(model._app, store)
        while store.get("batch", sound)["status"] != "completed":
            await asyncio.sleep(0.05)
        await batches.close()
        await model.close()
        return store.get("batch", broken)["status"]

    assert asyncio.run(asyncio.wait_for(serve(), 60)) == "in_progress"


def stored_batch(store):
    store.room()
    (path := store.path(storing.new_id("file"))).write_text(jsonl(slow_lines(1)))
    store.add_file(store.file_object(path.name, "in.jsonl", "batch", 3600))
    batch = {"id": storing.new_id("batch"), "status": "in_progress", "model": "model", "input_file_id": path.name}
    batch |= {
        "object": "batch",
        "expires_at": storing.now() + 3600,
        "request_counts": {"total": 1, "completed": 0, "failed": 0},
    }
    store.add_batch(batch, {"output_seconds": 3600, "models": {"model": "same"}})
    return batch["id"]


def test_rows_for_a_model_that_never_loads_fail_in_the_end(monkeypatch):
    monkeypatch.setattr(in_flight, "LOAD_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(in_flight, "RETRY_SECONDS", 0.01)
    saved = {}

    async def ask(call):
        if call.body == b"broken":
            raise Unloadable("the weights are broken")
        return Answer(200, call.body)

    async def save(answers):
        saved.update(answers)

    asyncio.run(in_flight.InFlightRows(ask, save, 1).run(enumerate(RouteCall("/", body) for body in (b"broken", b"1"))))
    assert saved == {0: Answer(503, b"null", "the weights are broken"), 1: Answer(200, b"1")}
