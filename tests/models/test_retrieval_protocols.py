"""Cohere's and vLLM's forms of ranking and embedding give sentence-transformers' answers."""

import base64

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import quantize_embeddings
from torch.nn import Identity, Sigmoid

from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import MARCO, MINILM, close_to

QUERY, TEXTS = "What do pandas eat?", ["It opened in 1932.", "Pandas eat bamboo.", "Bears eat fish."]
LONG = "Pandas eat bamboo. " * 200 + "The zoo opened in spring. " * 100
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def reranker(loaded):
    with front(loaded(MARCO)) as server:
        yield server


@pytest.fixture(scope="module")
def embedder(loaded):
    with front(loaded(MINILM)) as server:
        yield server


@pytest.fixture(scope="module")
def scores():
    reference = CrossEncoder(MARCO, device="cpu")

    def predict(query, texts, limit=512, activation=Sigmoid):
        reference.max_seq_length = limit
        return reference.predict([(query, text) for text in texts], activation_fn=activation()).tolist()

    return predict


@pytest.fixture(scope="module")
def vectors():
    reference = SentenceTransformer(MINILM, device="cpu")

    def encode(texts, limit=256, side="right", **options):
        reference.max_seq_length, reference.tokenizer.truncation_side = limit, side
        return reference.encode(texts, normalize_embeddings=True, **options)

    return encode


def in_order(answer):
    found = answer.json.get("results") or answer.json["data"]
    return [x.get("relevance_score", x.get("score")) for x in sorted(found, key=lambda each: each["index"])]


@pytest.mark.parametrize(("path", "echoes"), [("/rerank", True), ("/v1/rerank", True), ("/v2/rerank", False)])
def test_documents_are_ranked(reranker, scores, path, echoes):
    wanted = [{"index": at, "relevance_score": score} for at, score in enumerate(scores(QUERY, TEXTS))]
    wanted.sort(key=lambda each: -each["relevance_score"])
    shown = [each | {"document": {"text": TEXTS[each["index"]]}} for each in wanted]
    body = {"model": "any", "query": QUERY, "documents": TEXTS, "top_n": 0, "priority": 1, "rank_fields": ["text"]}
    assert call(reranker, body, path).json["results"] == close_to(shown if echoes else wanted)
    other = call(reranker, body | {"top_n": 2, "return_documents": not echoes}, path).json
    assert other["results"] == close_to((wanted if echoes else shown)[:2])
    assert in_order(call(reranker, body | {"documents": TEXTS[1]}, path)) == close_to(scores(QUERY, TEXTS[1:2]))


def test_a_small_body_cannot_stand_for_huge_pairs(reranker):
    answer = call(reranker, {"queries": "a" * 70_000, "documents": ["b"] * 1000}, "/v1/score")
    assert answer.status == 413 and "once for each document" in answer.json["error"]["message"]


@pytest.mark.parametrize("names", ["queries documents", "queries items", "data_1 data_2", "text_1 text_2"])
def test_each_spelling_of_a_score_request(reranker, scores, names):
    body = dict(zip(names.split(), (QUERY, TEXTS), strict=True)) | {"use_activation": False}
    assert in_order(call(reranker, body, "/v1/score")) == close_to(scores(QUERY, TEXTS, activation=Identity))


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank", "/v1/score"])
def test_the_limits_on_a_pair_and_on_each_of_its_texts(reranker, scores, path):
    body = {"queries" if "score" in path else "query": QUERY, "documents": [LONG, "Tea"], "use_activation": False}

    def ask(**limits):
        answer = call(reranker, body | limits, path)
        return in_order(answer), answer.headers["X-Truncated"]

    def raw(*arguments):
        return close_to(scores(*arguments, activation=Identity))

    assert call(reranker, body, path).status == (200 if path == "/v2/rerank" else 400)
    assert ask(truncate_prompt_tokens=-1) == (raw(QUERY, [LONG, "Tea"]), "1")
    assert ask(truncate_prompt_tokens=20, max_tokens_per_doc=4096) == (raw(QUERY, [LONG, "Tea"], 20), "1")
    # "pandas" is two tokens.
    assert ask(max_tokens_per_doc=3, max_tokens_per_query=0) == (raw(QUERY, ["Pandas eat", "Tea"]), "1")
    assert ask(max_tokens_per_doc=1, max_tokens_per_query=3) == (raw("What do panda", ["Panda", "Tea"]), "2")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/rerank", {"query": "a", "texts": ["b"], "documents": ["b"]}, "exactly one of"),
        ("/rerank", {"query": "a", "documents": []}, "'documents'"),
        ("/rerank", {"query": "a", "texts": ["b"], "truncate_prompt_tokens": 513}, "limit of 512"),
        ("/v1/score", {"queries": "a", "documents": "b", "truncate_prompt_tokens": 0}, "must be -1, or from 1"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries for 1 documents"),
        ("/v1/score", {"queries": "a", "text_1": "b", "documents": "c"}, "text_1"),
        ("/v1/score", {"queries": "a"}, "'documents' is required"),
        ("/v2/rerank", {"query": "a", "documents": [{"text": "b"}], "rank_fields": ["title"]}, "rank_fields"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "relevant_spans": {}}, "relevant_spans"),
        ("/v2/embed", {"texts": ["a"]}, "HF_TASK=sentence-embeddings"),
    ],
)
def test_a_mistake_in_ranking_is_named(reranker, path, body, cause):
    answer = call(reranker, body, path)
    assert answer.status == 400 and cause in str(answer.json["message" if "v2" in path else "error"])


def test_each_of_coheres_types_of_embedding(embedder, vectors):
    kinds = ["float", "int8", "uint8", "binary", "ubinary", "base64"]
    body = {"texts": TEXTS, "input_type": "clustering", "embedding_types": kinds, "output_dimension": 256}
    answer, wanted = call(embedder, body, "/v2/embed").json, vectors(TEXTS, truncate_dim=256)
    found = answer["embeddings"]
    assert (answer["texts"], list(found), found["float"]) == (TEXTS, kinds, close_to(wanted))
    assert [np.frombuffer(base64.b64decode(x), "<f4").tolist() for x in found["base64"]] == close_to(wanted)
    for kind in ("binary", "ubinary"):
        assert found[kind] == quantize_embeddings(wanted, kind).tolist()
    assert found["int8"] == close_to(127 * wanted, 0.501) and found["uint8"] == close_to(127 * wanted + 128, 0.501)
    alone = {"inputs": [{"content": [{"type": "text", "text": TEXTS[1]}]}], "texts": None}
    assert call(embedder, body | alone, "/v2/embed").json["embeddings"]["int8"] == found["int8"][1:2]


@pytest.mark.parametrize(
    ("options", "limit", "side"),
    [({}, 256, "right"), ({"truncate": "START"}, 256, "left"), ({"truncate": "END", "max_tokens": 9}, 9, "right")],
)
def test_coheres_embeddings_cut_a_long_text(embedder, vectors, options, limit, side):
    answer = call(embedder, {"texts": [LONG], **options}, "/v2/embed")
    assert answer.json["embeddings"] == {"float": close_to(vectors([LONG], limit, side))}
    assert (answer.json["meta"]["billed_units"]["input_tokens"], answer.headers["X-Truncated"]) == (limit, "1")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"texts": [LONG], "truncate": "NONE"}, "limit of 256"),
        ({"texts": [LONG], "truncate": "NONE", "max_tokens": 999}, "limit of 256"),
        ({"texts": [QUERY], "truncate": "NONE", "max_tokens": 4}, "more than max_tokens=4"),
        ({"texts": []}, "exactly one of"),
        ({"texts": ["a"], "images": ["b"]}, "exactly one of"),
        ({"inputs": [{"content": [IMAGE]}]}, "only text can be embedded"),
        ({"inputs": [{"content": [{"type": "text", "text": "a"}, IMAGE]}]}, "inputs[0] has 2 parts"),
        ({"texts": ["a"], "embedding_types": ["int4"]}, "embedding_types"),
        ({"texts": ["a"], "output_dimension": 1024}, "has 384"),
        ({"texts": ["a"], "precision": "int8"}, "unknown field 'precision'"),
    ],
)
def test_a_mistake_in_embedding_comes_in_coheres_envelope(embedder, body, cause):
    answer = call(embedder, body, "/v2/embed")
    assert (answer.status, list(answer.json)) == (400, ["id", "message"]) and cause in answer.json["message"]


@pytest.mark.parametrize(("given", "limit", "side"), [(-1, 256, "right"), (7, 7, "left")])
def test_openais_embeddings_take_vllms_truncation(embedder, vectors, given, limit, side):
    body = {"input": LONG, "truncate_prompt_tokens": given, "truncation_side": side, "request_id": "a"}
    answer = call(embedder, body, "/v1/embeddings").json
    assert [answer["data"][0]["embedding"]] == close_to(vectors([LONG], limit, side))
    assert answer["usage"]["prompt_tokens"] == limit
