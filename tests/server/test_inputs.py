"""A real server gets inputs that break other servers."""

import codecs
import json
import select

import pytest
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from tests.helpers.servers import call, call_all, frozen, get, in_progress, metric, receive, send
from tests.support import MINILM, SST2, close_to, eventually

GOOD, BAD = "A warm, funny story from Zürich.", "Dull and far too long."
BODY = json.dumps({"inputs": GOOD}, ensure_ascii=False).encode()


@pytest.fixture(scope="module")
def reference():
    return pipeline("text-classification", SST2, device="cpu")


def computed(server):
    return metric(server, "tiffin_batch_items_sum")


def test_a_bad_request_harms_none_of_its_neighbours(classifier, reference):
    texts = [f"Film {number} was {'very ' * number}{'good' if number % 2 else 'bad'}." for number in range(15)]
    inputs = [*texts[:7], {"a": 1}, *texts[7:]]
    with frozen(classifier):
        connections = [send(classifier, {"inputs": each}) for each in inputs]
        eventually(lambda: in_progress(classifier) == 16)
    answers = list(map(receive, connections))
    refused = answers.pop(7)
    assert refused.status == 400
    assert "the keys 'a'" in refused.json["error"]
    assert [answer.json for answer in answers] == close_to([reference(text) for text in texts])
    assert max(int(answer.headers["X-Batch-Size"]) for answer in answers) > 1


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Type": "application/json;charset=utf-8"}, BODY),
        ({"Content-Type": 'Application/JSON; Charset="UTF-8"'}, BODY),
        ({"Content-Type": "application/json"}, codecs.BOM_UTF8 + BODY),
        ({"Content-Type": "application/json"}, BODY.decode().encode("utf-16")),
        ({}, BODY),
        ({"Content-Type": "application/x-www-form-urlencoded"}, BODY),
        ({"Content-Type": "text/plain;charset=UTF-8"}, BODY),
        ({"Accept": "application/json, text/plain, */*"}, BODY),
        ({"Accept": "text/html, */*;q=0.8"}, BODY),
    ],
)
def test_json_as_clients_really_send_it(classifier, reference, headers, body):
    answer = call(classifier, body, "/predict", headers)
    assert answer.json == close_to(reference(GOOD))
    assert answer.headers["Content-Type"] == "application/json"


def test_an_accept_that_cannot_be_met_is_refused_before_the_model_runs(classifier):
    with frozen(classifier):
        answer = call(classifier, BODY, headers={"Accept": "image/png"})
    assert answer.status == 406
    assert "application/json" in answer.json["error"]


@pytest.mark.parametrize(
    ("query", "parameters", "meant"),
    [
        ("", None, {}),
        ("?top_k=2", None, {"top_k": 2}),
        ("?top_k=2", {"function_to_apply": "none"}, {"top_k": 2, "function_to_apply": "none"}),
        ("?top_k=2", {"top_k": 1}, {"top_k": 1}),
        ("?truncation=true&max_length=4", {"user": "me"}, {"truncation": True, "max_length": 4}),
    ],
)
def test_parameters_come_from_the_body_and_the_query(classifier, reference, query, parameters, meant):
    body = {"inputs": GOOD, "parameters": parameters, "options": {"wait_for_model": True}}
    assert call(classifier, body, "/" + query).json == close_to(reference(GOOD, **meant))


@pytest.mark.parametrize(
    ("query", "parameters", "words"),
    [
        ("", {"topk": 2}, ["'topk'", "top_k"]),
        ("", {"aggregation_strategy": "foo"}, ["'aggregation_strategy'", "function_to_apply"]),
        ("", {"function_to_apply": "foo"}, ["'function_to_apply'", "softmax"]),
        ("?temperature=0.7", None, ["'temperature'", "top_k"]),  # A classifier has none, so it is not ignored.
    ],
)
def test_a_wrong_parameter_is_named_with_what_is_allowed(classifier, query, parameters, words):
    answer = call(classifier, {"inputs": GOOD, "parameters": parameters}, "/" + query)
    assert answer.status == 400
    assert all(word in answer.json["error"] for word in words)


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/csv", f'id,inputs\r\n1,"{GOOD}"\r\n2,{BAD}\r\n'),
        ("text/plain", f"{GOOD}\n{BAD}\n"),
        ("application/jsonlines", f'{{"inputs": "{GOOD}"}}\n{{"inputs": "{BAD}"}}\n'),
        ("application/x-ndjson", f'"{GOOD}"\n{{"text": "{BAD}"}}'),
    ],
)
def test_rows_get_a_result_each(classifier, reference, content_type, body):
    answer = call(classifier, body.encode(), headers={"Content-Type": content_type})
    assert answer.json == close_to(reference([GOOD, BAD]))


HUGE = "x" * 100_000


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": {HUGE: HUGE}},
        {"inputs": [[HUGE]]},
        {"inputs": "a", "parameters": {HUGE: 1}},
        {"inputs": "a", "parameters": {"top_k": HUGE}},
        {"inputs": "a", "parameters": HUGE},
        {"input": HUGE},
        [HUGE],
        HUGE.encode(),
        b'{"inputs": "\\ud83d' + HUGE.encode() + b'"}',
        b'{"inputs": ' + b"[" * 900 + b"]" * 900 + b"}",
        b'{"inputs": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
        b"",
    ],
    ids=range(12),
)
def test_a_wrong_input_is_not_echoed(classifier, body):
    answer = call(classifier, body)
    assert answer.status == 400
    assert 0 < len(answer.json["error"]) < 500


def test_limits_and_types_have_their_statuses(classifier):
    assert call(classifier, b"", headers={"Content-Length": str(10**9)}).status == 413
    assert call(classifier, {"inputs": [""] * 100_001}).status == 413
    assert call(classifier, b"\x89PNG", headers={"Content-Type": "image/png"}).status == 415
    assert call(classifier, b"\x80\x04N.", headers={"Content-Type": "application/vnd.bentoml+pickle"}).status == 415


def test_an_unknown_route_or_method_is_named(classifier):
    assert get(classifier, "/predict")[::2] == (405, b"""{"error":"there is no route for GET '/predict'"}""")
    answer = call(classifier, {}, "/v1/nothing")
    assert (answer.status, answer.json["error"]["type"]) == (404, "invalid_request_error")


def test_health_answers_while_32_clients_wait(classifier):
    with frozen(classifier):
        connections = [send(classifier, BODY) for _ in range(32)]
        eventually(lambda: in_progress(classifier) == 32)
        for path in ("/", "/health"):
            assert get(classifier, path)[::2] == (200, b"Ok")
        assert get(classifier, "/readyz").status == 200
    assert {receive(connection).status for connection in connections} == {200}


@pytest.mark.parametrize(
    "bodies",
    [
        [{"inputs": ["great film " * 250] * 25}],
        [{"inputs": "great film " * 250}] * 25,
        [{"inputs": "great film " * 150}] * 25,
    ],
    ids=["one list", "heavy requests", "light requests"],
)
def test_the_work_of_a_caller_who_leaves_is_dropped(classifier, bodies):
    before = computed(classifier)
    with frozen(classifier):
        connections = [send(classifier, body) for body in bodies]
        eventually(lambda: in_progress(classifier) == len(bodies))
        for connection in connections:
            connection.close()
        eventually(lambda: in_progress(classifier) == 0)
    # Any work that was left would take turns with these.
    assert {
        answer.status for answer in call_all(classifier, [{"inputs": "great film " * n} for n in (150, 250) * 3], 1)
    } == {200}
    assert computed(classifier) - before - 6 <= 4
    assert "Traceback" not in classifier.log


def test_a_short_request_overtakes_a_list_of_2000(embedder):
    before = computed(embedder)
    long = send(
        embedder, {"inputs": [f"Sentence {number} tells of a quiet day by the river." for number in range(2000)]}
    )
    eventually(lambda: computed(embedder) > before)
    assert call(embedder, {"inputs": "Hello"}).status == 200
    assert computed(embedder) - before < 1000
    assert not select.select([long.sock], [], [], 0)[0]
    assert len(receive(long).json["embeddings"]) == 2000


def test_a_prompt_that_is_read_many_times_makes_a_request_heavy(embedder):
    calls = metric(embedder, "bentoml_service_adaptive_batch_size_sum")
    assert call(embedder, {"inputs": ["ok"] * 16, "parameters": {"prompt": "a long prompt " * 20}}).status == 200
    assert call(embedder, {"inputs": ["ok"] * 16}).status == 200
    assert metric(embedder, "bentoml_service_adaptive_batch_size_sum") == calls + 1


def test_a_long_text_is_cut_and_flagged_or_refused(classifier, reference):
    text = "great film " * 400
    answer = call(classifier, {"inputs": [text, GOOD], "parameters": {"truncation": True}})
    assert answer.json == close_to(reference([text, GOOD], truncation=True))
    assert (answer.json[0]["label"], answer.headers["X-Truncated"]) == ("POSITIVE", "1")
    assert "X-Truncated" not in call(classifier, BODY).headers
    refused = call(classifier, {"inputs": text})
    assert refused.status == 400
    assert "512 tokens" in refused.json["error"]


def test_a_bare_pair_is_answered(classifier, reference):
    pair = {"text": "How was it?", "text_pair": BAD}
    assert call(classifier, {"inputs": pair}).json == close_to(reference(pair))


def test_embedding_parameters_are_honoured(embedder):
    options = {"truncate_dim": 16, "prompt": "query: "}
    wanted = SentenceTransformer(MINILM, device="cpu").encode(GOOD, normalize_embeddings=True, **options)
    answer = call(embedder, {"inputs": GOOD, "parameters": {**options, "normalize": True}})
    assert answer.json == close_to({"embeddings": wanted})


def test_ranking_honours_top_k(several):
    inputs = {"query": "what do pandas eat", "texts": ["It opened in 1932.", "Pandas eat bamboo.", "Blue."]}
    assert [each["index"] for each in call(several, {"inputs": inputs}, "/models/reranker?top_k=1").json] == [1]


def test_callers_who_leave_a_batch_that_others_still_wait_for_cost_nothing(classifier):
    before = computed(classifier)
    with frozen(classifier):
        connections = [send(classifier, {"inputs": "great film " * 150}) for _ in range(40)]
        eventually(lambda: in_progress(classifier) == 40)
        calls = metric(classifier, "bentoml_service_request_total", "/withdraw")
        for connection in connections[:-1]:
            connection.close()
        eventually(lambda: in_progress(classifier) == 1)
        eventually(lambda: metric(classifier, "bentoml_service_request_total", "/withdraw") > calls)
    assert receive(connections[-1]).status == 200
    assert computed(classifier) - before <= 2
