"""One server has the operator's controls turned on, and several models behind it."""

import json
import re
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from benchmarks.servers import Server
from tests.helpers.collector import collecting
from tests.helpers.puppet import calls, puppet
from tests.helpers.servers import KEY, call, get, metric, processes, receive, send, serving
from tests.support import MINILM, SST2, T5, close_to, eventually

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def collector():
    with collecting() as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder, collector):
    models = {name: {"HF_MODEL_DIR": str(puppet(folder / name))} for name in ("first", "discards", "broken", "slows")}
    models["discards"]["DISCARD_LEFT"] = "yes"
    (folder / "broken" / "broken").touch()
    (folder / "models.json").write_text(json.dumps({**models, MINILM: None}))
    env = {
        "TIFFIN_MODELS": str(folder / "models.json"),
        "TIFFIN_API_KEY": KEY,
        "TIFFIN_CORS_ORIGINS": ORIGIN + "/",
        "TIFFIN_LOG_FORMAT": "json",
        "TIFFIN_MAX_QUEUE": "4",
        "TIFFIN_MAX_QUEUE_MB": "1",
        "ENABLE_TASK_ROUTE": "1",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_TRACES_SAMPLER_ARG": "0",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    with Server(env) as started:
        started.wait_until_ready(timeout=120)
        started.headers = {"Authorization": f"Bearer {KEY}"}
        yield started


def logged(server, request_id):
    entries = (json.loads(line) for line in server.log.splitlines() if line.startswith("{") and line.endswith("}"))
    return [entry for entry in entries if entry.get("request_id") == request_id]


def test_models_load_on_demand_and_an_unlisted_one_never(server, embedder):
    assert processes(server, "runner") == []
    client = openai.OpenAI(base_url=server.url + "/v1", api_key=KEY, max_retries=0)
    assert [each.id for each in client.models.list()] == ["first", "discards", "broken", "slows", MINILM]
    assert call(server, {"inputs": "a"}).json["model"] == "first"
    assert call(server, {"inputs": "a"}, "/models/discards").json["model"] == "discards"
    wanted, made = call(embedder, {"inputs": "tea"}).json, client.embeddings.create(model=MINILM, input="tea")
    assert (made.model, made.data[0].embedding) == (MINILM, close_to(wanted["embeddings"]))
    assert call(server, {"inputs": "tea"}, f"/models/{MINILM}").json == close_to(wanted)

    assert call(server, {"inputs": "a"}, f"/models/{SST2}").status == 404
    with pytest.raises(openai.NotFoundError, match="there is no model 'gpt-4'"):
        client.chat.completions.create(model="gpt-4", messages=[{"role": "user", "content": "hi"}])
    broken = call(server, {"inputs": "a"}, "/models/broken")
    assert (broken.status, "the weights are broken" in broken.json["error"]) == (503, True)
    states = get(server, "/info").json["models"]
    assert ([states[name] for name in ("first", "slows", MINILM)], get(server, "/health").status) == (
        ["loaded", "unloaded", "loaded"],
        200,
    )
    assert len(processes(server, "runner")) == 3


def test_callers_who_leave_during_a_first_load_give_up_their_places(server, folder):
    (slow := folder / "slows" / "slow").touch()
    leavers = [send(server, {"inputs": "leaver"}, "/models/slows") for _ in range(4)]
    eventually(lambda: metric(server, "inf_accepting") == 0)
    for leaver in leavers:
        leaver.close()
    eventually(lambda: metric(server, "inf_queue_size") == 0, timeout=20)
    stayer = send(server, {"inputs": "stayer"}, "/models/slows")
    slow.unlink()
    assert (receive(stayer).json["echo"], "leaver" in calls(folder / "slows")) == ("stayer", False)


def test_a_task_that_the_loaded_model_can_answer_takes_no_copy(server, embedder):
    for task, inputs in (
        ("feature-extraction", "a"),
        ("sentence-similarity", {"source_sentence": "a", "sentences": ["a"]}),
    ):
        answer = call(server, {"inputs": inputs}, f"/models/{MINILM}/pipeline/{task}").json
        assert answer == close_to(call(embedder, {"inputs": "a"}).json if inputs == "a" else {"similarities": [1.0]})
    assert call(server, {"inputs": "a"}, "/pipeline/anything").json["model"] == "first"
    assert call(server, {"inputs": "a"}, f"/models/{MINILM}/pipeline/a%20b").status == 404
    assert call(embedder, {"inputs": "a"}, "/pipeline/feature-extraction").status == 404


def test_the_key_guards_all_but_the_probes(server):
    for path in ("/", "/health", "/livez", "/readyz", "/healthz"):
        assert httpx.get(server.url + path).status_code == 200
    for path in ("/info", "/metrics", "/docs.json", "/schema.json", "/v1/files", "/nothing", "/health/", "//health"):
        assert httpx.get(server.url + path).status_code == 401
    for header in ({}, {"Authorization": "Bearer"}, {"Authorization": KEY}, {"X-API-Key": KEY[:-1]}):
        refused = httpx.post(server.url, json={"inputs": "a"}, headers=header)
        assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
    for header in ({"Authorization": f"bearer  {KEY}"}, {"Authorization": "Bearer other", "X-API-Key": KEY}):
        assert httpx.post(server.url, json={"inputs": "a"}, headers=header).status_code == 200
    with pytest.raises(openai.AuthenticationError, match="needs its API key"):
        openai.OpenAI(base_url=server.url + "/v1", api_key="wrong").models.list()


def test_the_model_service_listens_on_no_port(server):
    assert [
        x
        for x in processes(server, "model")[0].net_connections()
        if x.status == psutil.CONN_LISTEN and x.laddr.port != urlsplit(server.url).port
    ] == []
    for api in ("predict_heavy", "status", "stream", "withdraw"):
        assert call(server, {}, f"/{api}").status == 404


def test_cors_is_for_listed_origins(server, embedder):
    def preflight(url, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return httpx.options(url, headers={"Origin": origin, **asked}).headers.get("Access-Control-Allow-Origin")

    assert [preflight(server.url, ORIGIN), preflight(server.url, "https://other.example")] == [ORIGIN, None]
    assert preflight(embedder.url, ORIGIN) is None
    assert (
        "X-Request-Id"
        in call(server, {"inputs": "a"}, headers={"Origin": ORIGIN}).headers["Access-Control-Expose-Headers"]
    )


def test_a_full_queue_refuses_before_the_body_and_the_gauges_show_it(server, folder):
    def gauges():
        return [
            metric(server, f"inf_{name}") for name in ("accepting", "auto_frozen", "queue_size", "batch_current_size")
        ]

    held = [send(server, {"inputs": str(at), "until": "room"}) for at in range(4)]
    eventually(lambda: gauges() == [0, 0, 3, 1])
    refused = call(server, b"", headers={"Content-Length": "100"})
    assert (refused.status, refused.headers["Retry-After"], get(server, "/health").status) == (503, "1", 200)
    (folder / "first" / "room").touch()
    assert [receive(each).json["echo"] for each in held] == list("0123")
    assert gauges() == [1, 0, 0, 0]

    large = send(server, {"inputs": "large", "until": "bytes", "padding": "x" * 900_000})
    eventually(lambda: "large" in calls(folder / "first"))
    statuses = [call(server, b"{", headers={"Content-Length": str(size)}).status for size in (100_000, 2_000_000)]
    assert [*statuses, call(server, {"inputs": "small"}, "/models/discards").status] == [503, 413, 200]
    (folder / "first" / "bytes").touch()
    assert receive(large).status == 200


@pytest.mark.parametrize(("model", "status", "runs"), [("first", 200, 1), ("discards", 204, 0)])
def test_custom_code_runs_for_a_caller_who_has_left_unless_it_is_to_discard(server, folder, model, status, runs):
    path = f"/models/{model}"
    ahead = send(server, {"inputs": "ahead", "until": "left"}, path)
    eventually(lambda: "ahead" in calls(folder / model))
    leaver = send(server, {"inputs": "leaver"}, path, {"X-Request-Id": f"leaver-{model}"})
    eventually(lambda: metric(server, "inf_queue_size") + metric(server, "inf_batch_current_size") == 2)
    leaver.close()
    if not runs:
        eventually(lambda: logged(server, f"leaver-{model}"))
    get(server, "/stats")  # By its answer, both services have seen the caller leave.
    (folder / model / "left").touch()
    assert (receive(ahead).status, call(server, {"inputs": "behind"}, path).status) == (200, 200)
    assert eventually(lambda: logged(server, f"leaver-{model}"))[0]["status"] == status
    assert calls(folder / model).count("leaver") == runs


def test_one_id_joins_the_answer_and_every_process_log_and_no_secret_gets_there(server):
    answer = call(server, {"inputs": "my private text", "refuse": True}, f"/?key={KEY}&q=private")
    assert (answer.status, answer.json) == (400, {"error": "ValueError: cannot read my private text"})
    entries = eventually(
        lambda: logged(server, answer.headers["X-Request-Id"])[1:] and logged(server, answer.headers["X-Request-Id"])
    )
    assert [(each["component"], each.get("status")) for each in entries] == [
        ("runner:1", None),
        ("entry_service:Front:1", 400),
    ]
    assert "handler.py" in entries[0]["message"]

    odd = call(server, path=f"/{KEY}%0Aforged", headers={"X-Request-Id": "a b"})
    assert len(odd.headers["X-Request-Id"]) == 32
    assert eventually(lambda: logged(server, odd.headers["X-Request-Id"]))[0]["path"] == "/***\\nforged"
    assert "private" not in server.log and KEY not in server.log
    assert [line for line in server.log.splitlines() if not line.startswith("{")] == []


def test_an_access_line_has_the_model_the_tokens_and_a_refusals_reason(server):
    def line(body, path, **headers):
        request_id = call(server, body, path, headers).headers["X-Request-Id"]
        entry = eventually(lambda: [each for each in logged(server, request_id) if "status" in each])[0]
        return {name: entry[name] for name in ("model", "input_tokens", "output_tokens", "reason") if name in entry}

    assert line({"inputs": "green tea"}, "/embed") == {"model": MINILM, "input_tokens": 4, "output_tokens": 0}
    assert line({"inputs": "a secret", "refuse": True}, "/") == {"model": "first", "reason": "ValueError"}
    assert line({}, f"/models/{MINILM}/embed") == {"model": MINILM, "reason": "the field 'inputs' is required"}
    assert line({"inputs": "a", "model": "a\nsecret"}, "/embed")["reason"].startswith("there is no model '...' here")
    assert line({}, "/", Authorization="")["reason"].startswith("this server needs its API key")


def test_health_under_a_models_path_is_that_models(server):
    def health_after_a_request(name):
        call(server, {"inputs": "a"}, f"/models/{name}")
        return get(server, f"/models/{name}/health").status

    eventually(lambda: health_after_a_request("broken") == 503)
    assert (health_after_a_request("first"), get(server, "/health").status) == (200, 200)


def test_one_trace_crosses_both_services(server, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01", "X-Request-Id": "traced"}
    assert call(server, {"inputs": "a"}, headers=headers).status == 200
    eventually(lambda: len(collector.spans) >= 2)
    front, model = (dict(collector.spans)[name] for name in ("Front", "Model"))
    assert (front.trace_id.hex(), front.parent_span_id.hex()) == (trace, parent)
    assert (model.trace_id, model.parent_span_id, len(collector.spans)) == (front.trace_id, front.span_id, 2)
    assert logged(server, "traced")[0]["trace_id"] == trace


def test_callers_cannot_make_metrics_without_end(server):
    with httpx.Client(base_url=server.url) as client:
        assert {client.get(f"/probe-{at}").status_code for at in range(300)} == {401}
    assert call(server, {"inputs": "a"}, "/predict").status == 200
    assert metric(server, "bentoml_service_request_total", 'endpoint="other"') >= 100
    assert metric(server, "bentoml_service_request_total", 'endpoint="/predict"') == 1
    assert call(server, {"inputs": "a"}, "/models/first/score").status == 200
    assert metric(server, "bentoml_service_request_total", 'endpoint="/models/first/score"') == 1
    assert call(server, {"inputs": "a"}, "/models/unlisted/score").status == 404
    labels = re.findall(r'[{,]model="([^"]*)"', get(server, "/metrics").body.decode())
    assert "first" in labels and set(labels) <= {"", *get(server, "/info").json["models"]}


@pytest.mark.slow
def test_a_deadline_the_guard_and_idle_unload(tmp_path):
    model = puppet(tmp_path / "model")
    env = {"LATENCY_GUARD_ENABLED": "true", "LATENCY_FREEZE_SECONDS": "600", "LATENCY_WARMUP_REQUESTS": "3"}
    with serving(model, **env, TIFFIN_REQUEST_TIMEOUT="4", TIMEOUT="1", UNLOAD_IDLE="1", IDLE_TIMEOUT="0.5") as server:
        assert calls(model) == []
        late = call(server, {"inputs": "late", "until": "never"})
        assert (late.status, "TIFFIN_REQUEST_TIMEOUT" in late.json["error"]) == (504, True)
        eventually(lambda: not processes(server, "runner"))
        assert (get(server, "/health").status, get(server, "/readyz").status) == (200, 200)

        for seconds in (0.02, 0.02, 0.02, 2):
            assert call(server, {"inputs": "a", "sleep": seconds}).status == 200
        refused = call(server, b"", headers={"Content-Length": "100"})
        assert (refused.status, 500 < int(refused.headers["Retry-After"]) <= 600) == (503, True)
        assert (metric(server, "inf_accepting"), metric(server, "inf_auto_frozen")) == (0, 1)
        assert get(server, "/health").status == 200


@pytest.mark.slow
def test_task_copies_are_bounded_and_the_least_recently_used_goes():
    with serving(T5, HF_TASK="summarization", ENABLE_TASK_ROUTE="1") as server:

        def ask(task):
            return call(server, {"inputs": "Thank you."}, f"/pipeline/{task}")

        own = processes(server, "runner")
        assert ask("translation_en_to_de").json == [
            {"translation_text": "Vielen Dank."}
        ]  # transformers 4.57 says the same.
        for task in ("translation_en_to_fr", "translation_en_to_ro", "translation_en_to_de", "text2text-generation"):
            assert ask(task).status == 200
        assert len(processes(server, "runner")) == 4 and own[0] in processes(server, "runner")
        assert [line.split()[-1] for line in server.log.splitlines() if "Unloaded" in line] == ["translation_en_to_fr"]
        refused = ask("juggling")
        assert (refused.status, "is not supported" in refused.json["error"]) == (400, True)
