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
from tests.helpers.other_clients import run_client
from tests.helpers.servers import KEY, call, get, metric, serving
from tests.support import MINILM, close_to, eventually

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, TEXTS = "What do pandas eat?", ["The zoo opened in 1932.", "Pandas eat bamboo."]
RANKED = {"query": QUERY, "texts": TEXTS}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}


def test_a_request_with_no_model_goes_to_the_one_that_can_answer(several):
    assert call(several, {"input": "tea"}, "/v1/embeddings").json["model"] == "embedder"
    assert call(several, {"query": QUERY, "documents": TEXTS}, "/v1/rerank").json["model"] == "reranker"
    assert call(several, CHAT, "/v1/chat/completions").json["model"] == "chat"
    assert [each["index"] for each in call(several, RANKED, "/rerank").json] == [1, 0]
    refused = call(several, {"prompt": "A cat"}, "/v1/images/generations")
    assert (refused.status, "HF_TASK=text-to-image" in refused.json["error"]["message"]) == (400, True)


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
    request_id = call(several, {**CHAT, "stream": stream}, "/v1/chat/completions").headers["X-Request-Id"]
    note = f"model=chat,input_tokens={usage['prompt_tokens']},output_tokens={usage['completion_tokens']}"
    eventually(lambda: request_id in several.log)
    assert f"ms ({note}) (request_id={request_id}" in several.log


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
