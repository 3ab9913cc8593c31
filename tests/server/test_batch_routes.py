"""OpenAI's client uses /v1/files and /v1/batches."""

import asyncio
import sqlite3
from contextlib import closing

import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.helpers.batches import EMBEDDINGS, create, ended, results, slow_lines, stored_batch
from tests.helpers.completions import user
from tests.helpers.jobs import echo_model, jsonl, request_line
from tests.helpers.openai_client import client_of
from tests.helpers.servers import KEY, call, get, processes, serving
from tests.support import MINILM, close_to, eventually
from tiffin.config.settings import Settings
from tiffin.jobs import store as storing
from tiffin.jobs.batches import Batches
from tiffin.jobs.local import LocalModel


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
    reference = SentenceTransformer(MINILM, device="cpu")
    assert vectors == close_to(reference.encode(texts))
    tokens = sum(map(len, reference.tokenizer(texts)["input_ids"]))
    assert (batch.usage.input_tokens, batch.usage.output_tokens, batch.usage.total_tokens) == (tokens, 0, tokens)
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
        create(client, b"x", "/v1/moderations")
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

    lines = [
        request_line(str(at), "/v1/responses", input=x, temperature=0, max_output_tokens=5)
        for at, x in enumerate(chats)
    ]
    same = ended(client, create(client, lines, "/v1/responses"))
    bodies = [line["response"]["body"] for line in results(client, same.output_file_id)]
    assert [body["output"][0]["content"][0]["text"] for body in bodies] == said
    read, written = (sum(body["usage"][name] for body in bodies) for name in ("input_tokens", "output_tokens"))
    assert {(x.usage.input_tokens, x.usage.output_tokens) for x in (batch, same)} == {(read, written)}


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


@pytest.mark.slow
def test_two_servers_share_a_data_folder(tmp_path):
    model, env = echo_model(tmp_path / "model"), {"TIFFIN_DATA_DIR": str(tmp_path / "data"), "TIFFIN_API_KEY": KEY}
    lines = slow_lines(400)
    with serving(model, **env) as one, serving(model, **env) as two:
        first, second = (client_of(each).with_options(api_key=KEY) for each in (one, two))
        file = first.files.create(file=jsonl(lines).encode(), purpose="batch")
        assert [each.id for each in second.files.list()] == [file.id]
        assert second.files.content(file.id).text == jsonl(lines)
        batch = second.batches.create(input_file_id=file.id, endpoint="/predict", completion_window="24h")
        eventually(lambda: first.batches.retrieve(batch.id).request_counts.completed > 20)

        one.headers = two.headers = {"X-API-Key": KEY}
        (worker,) = (each for each in (one, two) if get(each, "/stats").json["items"])
        for process in [worker.process, *processes(worker, "front")]:
            process.kill()
        survivor = second if worker is one else first
        assert survivor.batches.retrieve(batch.id).status == "in_progress"
        answers = results(survivor, ended(survivor, batch).output_file_id)
        assert [line["response"]["body"] for line in answers] == [{"echo": at} for at in range(400)]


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
