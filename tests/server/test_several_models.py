"""One server has several models: a request finds its own, and the metrics and the log say which that was."""

import json
import re
from collections import defaultdict

import httpx
import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.nn import Sigmoid

from benchmarks.servers import ROOT
from tests.helpers.api_document import tried_examples
from tests.helpers.browser import Page, chromium
from tests.helpers.other_clients import run_client
from tests.helpers.servers import KEY, call, get, metric, send, serving
from tests.support import MINILM, close_to, eventually

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, TEXTS = "What do pandas eat?", ["The zoo opened in 1932.", "Pandas eat bamboo."]
RANKED = {"query": QUERY, "texts": TEXTS}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}
RESPONSE = {"input": "Hi", "max_output_tokens": 3, "temperature": 0}


def access_line(server, request_id):
    return eventually(lambda: next((x for x in server.log.splitlines() if "status=" in x and request_id in x), None))


def test_a_request_with_no_model_goes_to_the_one_that_can_answer(several):
    assert call(several, {"input": "tea"}, "/v1/embeddings").json["model"] == "embedder"
    assert call(several, {"query": QUERY, "documents": TEXTS}, "/v1/rerank").json["model"] == "reranker"
    assert call(several, {"query": QUERY, "documents": TEXTS}, "/v2/rerank").json["model"] == "reranker"
    for body, path in ((CHAT, "/v1/chat/completions"), (CHAT, "/v1/messages"), (RESPONSE, "/v1/responses")):
        assert call(several, body, path).json["model"] == "chat"
    assert [each["index"] for each in call(several, RANKED, "/rerank").json] == [1, 0]
    refused = call(several, {"prompt": "A cat"}, "/v1/images/generations")
    assert (refused.status, "HF_TASK=text-to-image" in refused.json["error"]["message"]) == (400, True)


def test_a_conversation_is_tokenized_by_the_chat_model_and_a_text_by_the_default(several):
    count, said = call(several, CHAT, "/v1/chat/completions").json["usage"]["prompt_tokens"], CHAT["messages"]
    assert call(several, {"messages": said}, "/tokenize").json["count"] == count
    assert call(several, {"messages": said}, "/v1/messages/count_tokens").json["input_tokens"] == count
    assert call(several, {"input": "Hi"}, "/v1/responses/input_tokens").json["input_tokens"] == count
    assert call(several, {"prompt": "tea"}, "/tokenize").json["tokens"] == [101, 5572, 102]


def test_a_models_path_has_its_own_document_and_each_example_works(several):
    for name in ("reranker", "chat"):
        assert get(several, f"/models/{name}/info").json["models"] == {name: "loaded"}
    ranking = {"/", "/rerank", "/v1/rerank", "/v2/rerank", "/v1/score", "/tokenize", "/detokenize"}
    assert tried_examples(several, "/models/reranker") == ranking
    chat = {"/", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages/count_tokens"}
    assert tried_examples(several, "/models/chat") > chat


def test_a_models_path_has_the_servers_routes_and_shows_no_other_model(several):
    stored = call(several, RESPONSE, "/models/chat/v1/responses").json["id"]
    paths = f"""/ /health /ping /healthz /livez /readyz /metrics /stats /execution-parameters /ui /ui/icon.svg /docs
        /static_content/swagger-ui.css /v1/files /v1/batches /v1/models/chat /v1/responses/{stored}"""
    assert [path for path in paths.split() if get(several, f"/models/chat{path}").status != 200] == []
    assert [each["id"] for each in get(several, "/models/chat/v1/models").json["data"]] == ["chat"]
    for body, path in ((None, "/v1/models/reranker"), (None, "/info?model=reranker"), (RANKED, "/models/reranker")):
        answer = call(several, body, f"/models/chat{path}")
        assert (answer.status, b"the path is for the model chat" in answer.body) == (404, True)


def test_a_browser_gets_the_pages_under_any_name_without_the_key(several):
    for page in ("ui", "docs", "ui/playground.js"):
        found = {httpx.get(f"{several.url}{prefix}/{page}").text for prefix in ("", "/models/chat", "/models/a/b")}
        assert found == {get(several, f"/{page}").body.decode()}
    assert {httpx.get(f"{several.url}/models/chat{path}").status_code for path in ("/docs.json", "/info", "")} == {401}
    assert httpx.post(f"{several.url}/models/chat/ui").status_code == 401
    bare = httpx.get(f"{several.url}/models/chat", headers={**several.headers, "Accept": "text/html"})
    assert bare.next_request.url == f"{several.url}/models/chat/"


@pytest.mark.slow
def test_the_playground_under_a_models_path_is_that_models(several):
    with chromium() as driver:
        page = Page(driver, several, "/models/reranker/ui")
        page.fill("#key input", KEY)
        page.one("#key button").click()
        eventually(lambda: page.texts("#about")[0].startswith("reranker · sentence-ranking"))
        assert (page.send(), page.all("#choice")[0].is_displayed()) == ("", False)
        assert f"{several.url}/models/reranker/" in page.texts("#snippets")[0]


def test_inference_client_takes_a_models_path(several, smol_reference):
    client = InferenceClient(f"{several.url}/models/chat", api_key=KEY)
    answer = client.chat_completion(**CHAT)
    assert (answer.model, answer.choices[0].message.content) == ("chat", smol_reference.text(CHAT["messages"], 3))
    # The library refuses the other two calls itself, unless it is given this provider.
    client = InferenceClient(client.model, provider="hf-inference", api_key=KEY)
    info = client.get_endpoint_info()
    assert (info["model_id"], info["task"], client.health_check()) == ("chat", "text-generation", True)


def test_the_path_outranks_a_vendors_name_but_not_a_listed_one(several):
    path, body = "/models/reranker/v1/rerank", {"query": QUERY, "documents": TEXTS}
    for name in ("rerank-v3.5", "reranker"):
        assert call(several, {**body, "model": name}, path).json["model"] == "reranker"
    refused = call(several, {**body, "model": "embedder"}, path)
    assert (refused.status, "the request names embedder" in refused.json["error"]["message"]) == (400, True)
    assert call(several, {**body, "model": "rerank-v3.5"}, "/v1/rerank").status == 404


def test_errors_under_a_models_path_have_their_routes_shape(several):
    for path, status, words in (
        ("/models/a/b/v1/chat/completions", 404, "there is no model 'a/b'"),
        ("/models/chat/v1/nothing", 404, "there is no route"),
        ("/models/chat/v1/models", 405, "there is no route"),
    ):
        answer = call(several, {}, path)
        assert (answer.status, words in answer.json["error"]["message"]) == (status, True)
    assert call(several, {}, "/models/other/v1/messages").json["error"]["type"] == "not_found_error"
    assert "there is no model" in call(several, {}, "/models/other/v2/rerank").json["message"]
    assert "there is no model 'other'" in get(several, "/models/other/health").json["error"]
    # Without the key, a listed name looks like any other.
    assert {httpx.get(f"{several.url}/models/{name}/health").status_code for name in ("chat", "other")} == {401}
    assert "API key" in httpx.post(f"{several.url}/models/chat/v1/completions").json()["error"]["message"]


def test_a_redirect_keeps_the_models_path(several):
    answer = httpx.post(f"{several.url}/models/reranker/rerank/", json=RANKED, headers=several.headers)
    assert (answer.status_code, answer.headers["Location"]) == (307, f"{several.url}/models/reranker/rerank")


def test_metrics_and_stats_count_each_model_apart(several):
    def counts():
        items = [metric(several, "tiffin_batch_items_sum", f'model="{name}"') for name in ("reranker", "embedder")]
        stats = [get(several, f"{path}/stats").json["requests"] for path in ("/models/reranker", "/models/chat", "")]
        return [*items, *stats, metric(several, "tiffin_requests_total", 'model="reranker",status="200"')]

    before = counts()
    assert call(several, RANKED, "/rerank").status == 200
    eventually(lambda: [now - then for now, then in zip(counts(), before, strict=True)] == [2, 0, 1, 0, 1, 1])


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_access_line_ends_with_the_model_and_the_tokens(several, stream):
    usage = call(several, CHAT, "/v1/chat/completions").json["usage"]
    note = f"model=chat,input_tokens={usage['prompt_tokens']},output_tokens={usage['completion_tokens']}"
    for body, path in ((CHAT, "/v1/chat/completions"), (CHAT, "/v1/messages"), (RESPONSE, "/v1/responses")):
        request_id = call(several, {**body, "stream": stream}, path).headers["X-Request-Id"]
        assert f"ms ({note}) (request_id=" in access_line(several, request_id), path


def test_a_stream_that_is_left_has_its_tokens_so_far_in_the_log(several):
    body = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 900, "min_new_tokens": 900}, "stream": True}
    connection = send(several, body, "/models/chat")
    with connection.getresponse() as response:
        response.readline()
    connection.close()
    line = access_line(several, response.headers["X-Request-Id"])
    assert 0 < int(re.search(r"\(model=chat,input_tokens=4,output_tokens=(\d+)\)", line)[1]) < 900


def test_a_callers_text_cannot_forge_an_access_line(several):
    for body, path in (({"inputs": "a", "model": 'x")\nforged'}, "/embed"), ({}, "/models/x%22)%0Aforged/embed")):
        line = access_line(several, call(several, body, path).headers["X-Request-Id"])
        assert json.loads(re.search(r'reason=(".*")\) \(request_id', line)[1]).startswith("there is no model '...'")
    assert "\nforged" not in several.log


def test_the_dashboard_names_only_metrics_and_labels_that_exist(several):
    assert call(several, CHAT, "/v1/chat/completions").status == 200
    eventually(lambda: metric(several, "tiffin_output_tokens_total"))
    labels = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(get(several, "/metrics").body.decode()):
        for sample in family.samples:
            own = labels[sample.name]
            for name, value in sample.labels.items():
                own[name].add(value)
    assert [name for name in labels if name.startswith("tiffin_") and "model" not in labels[name]] == []

    board = json.loads((ROOT / "deploy/grafana.json").read_text())
    queries = [(x["expr"], x["legendFormat"]) for panel in board["panels"] for x in panel.get("targets", ())]
    variable = re.fullmatch(r"label_values\((\w+), (\w+)\)", board["templating"]["list"][1]["query"])
    assert "chat" in labels[variable[1]][variable[2]] and len(queries) > 20
    for query, legend in queries:
        grouped = {name for names in re.findall(r"by \((.*?)\)", query) for name in names.split(", ")}
        matchers = re.findall(r'(\w+)(=~?)"(.*?)"', query)
        bare = re.sub(r"by \(.*?\)|\{.*?\}|\[.*?\]|\w+(?= by|\()", "", query)
        names = re.findall(r"[a-z]\w+", bare)
        assert names and set(re.findall(r"\{\{(\w+)\}\}", legend)) <= grouped
        for name in names:
            assert name in labels and grouped | {each[0] for each in matchers} <= labels[name].keys(), query
            assert all(value in labels[name][label] for label, sign, value in matchers if sign == "="), query


@pytest.mark.slow
def test_llamaindex_embeds_and_reranks_on_one_server():
    script = """
        import json, os
        from llama_index.core import Document, VectorStoreIndex
        from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
        from llama_index.postprocessor.tei_rerank import TextEmbeddingInference as Reranker

        url, query, texts = os.environ["URL"], os.environ["QUERY"], json.loads(os.environ["TEXTS"])
        embedder = TextEmbeddingsInference("all-MiniLM-L6-v2", base_url=url)
        index = VectorStoreIndex.from_documents([Document(text=text) for text in texts], embed_model=embedder)
        found = Reranker(base_url=url).postprocess_nodes(index.as_retriever().retrieve(query), query_str=query)
        print(json.dumps([embedder.get_text_embedding_batch(texts), [[x.text, x.score] for x in found]]))
    """
    with serving("", TIFFIN_MODELS=f"{MINILM},{RERANKER}") as server:
        vectors, ranked = run_client(script, URL=server.url, QUERY=QUERY, TEXTS=json.dumps(TEXTS))
    scores = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS], activation_fn=Sigmoid())
    assert vectors == close_to(SentenceTransformer(MINILM, device="cpu").encode(TEXTS).tolist())
    assert ranked == close_to([[TEXTS[at], float(scores[at])] for at in (1, 0)])
