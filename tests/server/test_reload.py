"""The list of models and the prompts change under a running server."""

import asyncio
import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.helpers.jobs import jsonl, read_jsonl, request_line
from tests.helpers.puppet import calls, puppet
from tests.helpers.servers import call, get, processes, serving
from tests.support import SMOL, eventually
from tiffin.config.settings import Settings
from tiffin.front.app import build_app
from tiffin.front.client.transport import InProcess
from tiffin.front.gateway import Gateway
from tiffin.front.model_paths import ModelPaths
from tiffin.host.pool import Pool
from tiffin.jobs.batches import Batches
from tiffin.jobs.identity import Identities
from tiffin.jobs.routes import ROUTES
from tiffin.jobs.store import Store


def asynchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 120)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def write(path, models):
    path.write_text(json.dumps({name: {"HF_MODEL_DIR": str(folder)} for name, folder in models.items()}))


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr("tiffin.config.watched_file.POLL_SECONDS", 0.02)
    monkeypatch.setattr("tiffin.host.pool._RETIRE_SECONDS", 0)


@asynccontextmanager
async def served(folder, **models):
    """Yields a client of the real front and pool. Its `change` returns once the front has the new list."""
    write(path := folder / "models.json", models)
    settings = Settings(tiffin_models=str(path), idle_timeout=0.2)
    app, pool = build_app(settings, ROUTES), Pool(settings, 0, lambda *_: None, pytest.fail)
    identities = Identities(lambda key: pool.entry(key).settings)

    async def identity(model):
        return await identities.of(model, await pool.describe(model))

    async def change(**models):
        before = list((await gateway.poller.known_status()).keys.values())
        write(path, models)
        await until(lambda: list(gateway.poller.status.keys.values()) != before)

    pool.identity = identity
    gateway = app.state.gateway = Gateway(InProcess(pool), settings)
    app.state.batches = Batches(app, Store(folder / "data"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(ModelPaths(app, app)), base_url="http://localhost")
    client.change, client.pool, client.gateway = change, pool, gateway
    try:
        yield client
    finally:
        await app.state.batches.close()
        await gateway.close()
        await pool.close()


async def answerer(client, path, inputs="x", **more):
    answer = await client.post(path, json={"inputs": inputs, **more})
    return answer.json().get("model", answer.status_code)


async def start_batch(client, bodies, endpoint="/predict", prefix=""):
    lines = jsonl([request_line(str(at), endpoint, **body) for at, body in enumerate(bodies)])
    file = await client.post("/v1/files", data={"purpose": "batch"}, files={"file": lines})
    return await client.post(f"{prefix}/v1/batches", json={"input_file_id": file.json()["id"], "endpoint": endpoint})


async def batch_once(client, created, condition):
    while not condition(batch := (await client.get(f"/v1/batches/{created.json()['id']}")).json()):
        await asyncio.sleep(0.02)
    return batch


async def answerers(client, created):
    batch = await batch_once(client, created, lambda batch: batch["status"] == "completed")
    lines = read_jsonl((await client.get(f"/v1/files/{batch['output_file_id']}/content")).text)
    return [line["response"]["body"]["model"] for line in lines]


@asynchronous
async def test_a_replaced_model_finishes_what_was_accepted_for_it(tmp_path):
    old, gone, new = (puppet(tmp_path / name) for name in ("old", "gone", "new"))
    uploading, may_end = asyncio.Event(), asyncio.Event()

    async def slow_body():
        uploading.set()
        yield b'{"inputs": '
        await may_end.wait()
        yield b'"late"}'

    async with served(tmp_path, main=old, other=gone) as client:
        busy = [asyncio.create_task(answerer(client, path, "busy", until="go")) for path in ("/", "/models/other")]
        await until(lambda: "busy" in calls(old) and "busy" in calls(gone))
        late = asyncio.create_task(client.post("/", content=slow_body()))
        await uploading.wait()
        await client.change(main=new)
        assert (await answerer(client, "/models/other"), (await client.get("/info")).json()["models"].keys()) == (
            404,
            {"main"},
        )
        assert await answerer(client, "/models/main") == "new"
        assert (await client.get("/models/main/info")).json()["model_dir"] == str(new)
        for folder in (old, gone):
            (folder / "go").touch()
        may_end.set()
        assert [*await asyncio.gather(*busy), (await late).json()["model"]] == ["old", "gone", "old"]
        await until(lambda: [host.state for host in client.pool._hosts.values()].count("loaded") == 1)
        assert (await answerer(client, "/"), calls(new).count("load")) == ("new", 1)


@pytest.mark.slow
@asynchronous
async def test_a_batch_keeps_its_model_through_reloads(tmp_path, monkeypatch):
    monkeypatch.setattr("tiffin.config.settings._DEFAULT_BATCH_SIZE", 2)  # One row is in flight at a time.
    first, second = puppet(tmp_path / "first"), puppet(tmp_path / "second", batched=True)
    rows = [{"inputs": "row", "until": "go.log"}] * 3  # A log is no part of a model's identity.
    async with served(tmp_path, a=first, b=second) as client:
        running, queued = [await start_batch(client, rows) for _ in range(2)]
        under_path = await start_batch(client, [{"inputs": "x"}], prefix="/models/b")
        await until(lambda: "row" in calls(first))
        await client.change(b=second, a=second)
        (first / "go.log").touch()
        assert await answerers(client, running) == ["first"] * 3
        waiting = await batch_once(client, queued, lambda batch: batch["errors"])
        assert "this server's a has other weights" in waiting["errors"]["data"][0]["message"]
        assert await answerers(client, under_path) == ["second"]
        await client.change(b=second, a=first)
        assert (await answerers(client, queued), await answerer(client, "/")) == (["first"] * 3, "second")


def outline(folder, architecture, **files):
    """Makes a model's folder with no weights, which therefore cannot be loaded."""
    folder.mkdir()
    for name, value in {"config": {"architectures": [architecture]}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


@asynchronous
async def test_several_models_that_can_answer_are_listed_and_none_is_loaded(tmp_path):
    models = {name: outline(tmp_path / name, "BertModel", modules=[]) for name in ("e1", "e2")}
    models = {"own": puppet(tmp_path / "own"), "broken": tmp_path / "nothing", **models}
    async with served(tmp_path, **models) as client:
        for refused in (
            await client.post("/tokenize", json={"inputs": "a"}),
            await client.post("/v1/embeddings", json={"input": "a"}),
            await start_batch(client, [{"input": "a"}], "/v1/embeddings"),
        ):
            assert (refused.status_code, "several can answer it (e1, e2)" in refused.text) == (400, True)
        assert set((await client.get("/info")).json()["models"].values()) == {"unloaded"}

        await client.change(own=models["own"], broken=models["broken"], e2=models["e2"])
        assert (await client.gateway.client_that_answers(["sentence-embeddings"])).name == "e2"
        await client.change(broken=models["broken"], e2=models["e2"])
        assert (await client.gateway.client_that_answers(["sentence-embeddings"])).name == "broken"


@asynchronous
async def test_each_chat_protocol_lists_the_models_that_can_answer(tmp_path):
    chats = {x: outline(tmp_path / x, "LlamaForCausalLM", tokenizer_config={"chat_template": "x"}) for x in "ab"}
    said = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies = {
        **dict.fromkeys(("/v1/chat/completions", "/v1/messages"), said | {"max_tokens": 1}),
        **dict.fromkeys(("/v1/messages/count_tokens", "/tokenize"), said),
        **{key: {"input": "Hi"} for key in ("/v1/responses", "/v1/responses/input_tokens")},
    }
    async with served(tmp_path, base=outline(tmp_path / "base", "LlamaForCausalLM"), **chats) as client:
        for path, body in bodies.items():
            refused = await client.post(path, json=body)
            assert (refused.status_code, "several can answer it (a, b)" in refused.text) == (400, True), path


@pytest.mark.slow
def test_a_language_model_loads_beside_a_prompts_file_that_was_refused(tmp_path):
    def spoil(text, times):
        path.write_text(text)
        eventually(lambda: server.log.count("stays in use") == times)

    def generated():
        answer = call(server, {"messages": [{"role": "user", "content": "Hi"}]}, "/v2/models/short/infer")
        return answer.json["output"]["usage"]["completion_tokens"]

    (path := tmp_path / "prompts.yaml").write_text("short: {default_config: {max_new_tokens: 1}}")
    with serving("", TIFFIN_MODELS=SMOL, TIFFIN_PROMPTS=str(path)) as server:
        spoil("short: {default_config: {max_new_token: 2}}", 1)
        assert "short.default_config: unknown parameter 'max_new_token'" in server.log
        spoil("short: [", 2)
        assert generated() == 1
        path.write_text("short: {default_config: {max_new_tokens: 2}}")
        eventually(lambda: generated() == 2)


@pytest.mark.slow
def test_two_workers_and_two_fronts_follow_a_config_map_and_lose_no_request(tmp_path):
    a, b = puppet(tmp_path / "a"), puppet(tmp_path / "b")
    versions, done = iter(range(100)), threading.Event()

    def swap(models, prompt):
        """Replaces the link to the files' folder, as Kubernetes does."""
        (folder := tmp_path / f"..{next(versions)}").mkdir()
        write(folder / "models.json", models)
        (folder / "prompts.yaml").write_text(prompt)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").replace(tmp_path / "..data")

    def keep_asking():
        answers = []
        while not done.is_set():
            answers += [call(server, {"inputs": "x"}, path) for path in ("/", "/models/main")]
        return answers

    def prompts():
        return {call(server, {}, "/v2/models/none/infer").json["error"].split()[-1] for _ in range(20)}

    swap({"main": a}, "one: {}")
    for name in ("models.json", "prompts.yaml"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    env = {"TIFFIN_MODELS": str(tmp_path / "models.json"), "TIFFIN_PROMPTS": str(tmp_path / "prompts.yaml")}
    with serving("", **env, WORKERS="2", TIFFIN_FRONT_WORKERS="2") as server, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            eventually(lambda: "x" in calls(a))
            swap({"main": b}, "two: {}")
            eventually(lambda: "x" in calls(b) and prompts() == {"two"})
            swap({"added": a, "main": b}, "two: {}")
            eventually(lambda: get(server, "/info").json["model_id"] == "added")
            swap({}, "two: [")
            eventually(lambda: server.log.count("stays in use") == 2)
        finally:
            done.set()
        assert {answer.status for caller in callers for answer in caller.result()} == {200}
        assert (server.log.count("stays in use"), prompts()) == (2, {"two"})

        for worker in (killed := processes(server, "model")):
            worker.kill()
        eventually(lambda: not set(killed) & set(processes(server, "model")) and get(server, "/stats").status == 200)
        assert [call(server, {"inputs": "x"}, path).json["model"] for path in ("/", "/models/main")] == ["a", "b"]
