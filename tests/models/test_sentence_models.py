"""Dense, sparse and multi-vector models, and rerankers, give sentence-transformers' answers on each engine."""

import functools
import logging
import subprocess
import sys

import pytest
import sentence_transformers as st
import torch
from sentence_transformers import models

from benchmarks.servers import ROOT
from tests.helpers import sentence_models
from tests.helpers.encoders import saved
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import SPARSE, TEXTS, Loaded, as_json, close_to, refusal
from tiffin.engines.exports import cache, main
from tiffin.errors import StartupError
from tiffin.messages import Request

INPUTS = [*TEXTS[:5], "x, y. z " * 60]  # The last is past every window and limit.
ROLES = {None: "encode", "query": "encode_query", "document": "encode_document"}


def on(*quick):
    """Runs a test on each engine. Those that are not named are left to the slow tier."""
    engines = [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in ("numba", "triton", "torch")]
    return pytest.mark.parametrize("engine", engines)


@pytest.fixture(autouse=True)
def exporting_here(monkeypatch):
    monkeypatch.setattr(cache, "_run_exporter", main._verdict)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda name: sentence_models.build(name, tmp_path_factory.mktemp(name)))


@functools.cache
def served(folder, engine="numba", task=None):
    chosen = "auto" if engine == "numba" else engine
    model = Loaded(folder, task, tiffin_engine=chosen)
    assert model.info["engine"] == engine, model.info["engine_reason"]
    assert not hasattr(model.handler.encoder, "reason"), model.handler.encoder.reason
    return model


def assert_embeds(model, wanted, **parameters):
    """Each role gets the wanted vectors, alone and in one batch with the other roles."""
    requests = [Request(list(INPUTS), {"input_type": role, **parameters}) for role in wanted]
    assert [as_json(each)["embeddings"] for each in model.replies(requests)] == close_to(list(wanted.values()), 2e-4)
    assert max(each.items for each in model.passes) > 1
    for role, vectors in wanted.items():
        assert model.ask(INPUTS[1], input_type=role, **parameters)["embeddings"] == close_to(vectors[1], 2e-4)


def sparse(vectors):
    rows = [each.coalesce() for each in vectors]
    return [{"indices": each.indices()[0].tolist(), "values": each.values().tolist()} for each in rows]


@on("numba")
@pytest.mark.parametrize(
    "name",
    ["qwen3_embedding", "embedding_gemma", "nomic", "unpooled_prompt", "templated_embedder", "router", "adapter"],
)
def test_dense_models(built, name, engine):
    model, reference = served(built(name), engine), st.SentenceTransformer(built(name), device="cpu")
    wanted = {role: getattr(reference, method)(INPUTS, batch_size=1) for role, method in ROLES.items()}
    assert model.info["task"] == "sentence-embeddings" and wanted["query"].tolist() != close_to(wanted["document"])
    assert_embeds(model, wanted)


def test_each_clients_word_for_a_query_picks_the_route(built):
    model, reference = served(built("router")), st.SentenceTransformer(built("router"), device="cpu")
    wanted = close_to(reference.encode_query(["tea"]))
    with front(model) as server:
        for word in ({"input_type": "search_query"}, {"prompt_name": "query"}, {"task": "retrieval.query"}):
            assert call(server, {"inputs": "tea", **word}, "/embed").json == wanted
            assert [call(server, {"input": "tea", **word}, "/v1/embeddings").json["data"][0]["embedding"]] == wanted
        compared = Request({"source_sentence": "tea", "sentences": ["milk"]}, task="sentence-similarity")
    cosine = reference.similarity(reference.encode("tea"), reference.encode("milk"))[0]
    assert as_json(model.replies([compared])[0]) == close_to({"similarities": cosine})
    assert "input_type" in refusal(model, "tea", input_type="clustering")


def test_a_router_with_no_default_asks_for_the_role(tmp_path):
    routes = [[models.Dense(48, 8)] for _ in range(2)]
    router = models.Router.for_query_document(*routes, default_route=None, allow_empty_key=False)
    reference = sentence_models.chain(sentence_models.words(tmp_path / "base"), models.Pooling(48), router)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    model = served(str(tmp_path / "model"))
    assert "input_type must be document or query" in refusal(model, "tea")
    assert_embeds(model, {role: getattr(reference, ROLES[role])(INPUTS) for role in ("query", "document")})


@on("numba", "torch")
def test_a_causal_reranker(built, engine):
    model, reference = served(built("qwen3_reranker"), engine), st.CrossEncoder(built("qwen3_reranker"), device="cpu")
    pairs = [["Why no tea?", text] for text in INPUTS]
    assert model.info["task"] == "sentence-ranking"
    for prompt in (None, "Is it rude?"):
        wanted = reference.predict(pairs, prompt=prompt, batch_size=1, activation_fn=torch.nn.Identity())
        (reply,) = model.replies([Request(pairs, {"instruction": prompt, "raw_scores": True})])
        assert (as_json(reply), reply.truncated) == (close_to({"scores": wanted}, 2e-4), 1)
    assert model.ask(pairs[1]) == close_to({"scores": float(reference.predict(pairs[1]))}, 1e-4)
    assert "longer than the model's limit of 200" in refusal(model, pairs[-1], truncation=False)
    with front(model) as server:
        body = {"query": pairs[1][0], "documents": pairs[1][1:], "instruction": prompt}
        (result,) = call(server, body, "/v1/rerank").json["results"]
        assert result["relevance_score"] == close_to(torch.tensor(wanted[1]).sigmoid(), 1e-4)
    assert "fills the limit" in refusal(model, pairs[-1][::-1])


def test_a_causal_reranker_is_known_by_its_template_and_refused_without_it(tmp_path):
    sentence_models.build("qwen3_reranker", tmp_path)
    folder = (tmp_path / "base").rename(tmp_path / "Qwen3-Reranker")
    assert Loaded(folder, tiffin_engine="torch").info["task"] == "sentence-ranking"
    (folder / "chat_template.jinja").write_text('{{ messages | selectattr("role", "eq", "user") | list }}')
    with pytest.raises(StartupError, match="leaves out the roles"):
        Loaded(folder, "sentence-ranking", tiffin_engine="torch")


@on("numba")
@pytest.mark.parametrize("family", ["ModernBert", "Gte"])
def test_rotary_rerankers(tmp_path, family, engine):
    folder = saved(tmp_path / "reranker", f"{family}ForSequenceClassification", num_labels=1)
    pairs = [["why?", text] for text in INPUTS]
    wanted = st.CrossEncoder(folder, device="cpu").predict(pairs)
    assert served(folder, engine).ask(pairs) == close_to({"scores": wanted}, 1e-4)


@on("numba")
@pytest.mark.parametrize("name", ["splade", "summed_splade", "inference_free", "masked_lm"])
def test_sparse_models(built, name, engine):
    model = served(built(name), engine, "sparse-embeddings" if name == "masked_lm" else None)
    reference = st.SparseEncoder(built(name), device="cpu")
    wanted = {role: sparse(getattr(reference, method)(INPUTS)) for role, method in ROLES.items()}
    assert 0 < len(wanted["document"][0]["indices"]) < model.info["dimensions"]
    assert_embeds(model, wanted)
    few = sparse(reference.encode(INPUTS, max_active_dims=3))
    assert model.ask(INPUTS, max_active_dims=3) == close_to({"embeddings": few})


def test_teis_sparse_route(built):
    model, reference = served(built("splade")), st.SparseEncoder(built("splade"), device="cpu")
    entries = (zip(each["indices"], each["values"], strict=True) for each in sparse(reference.encode_query(INPUTS)))
    wanted = [[{"index": index, "value": value} for index, value in each] for each in entries]
    with front(model) as server:
        assert call(server, {"inputs": INPUTS, "prompt_name": "query"}, "/embed_sparse").json == close_to(wanted)
        assert call(server, {"inputs": INPUTS[0], "input_type": "query"}, "/embed_sparse").json == close_to(wanted[:1])
        for path in ("/embed", "/v1/embeddings"):
            refused = call(server, {"input" if "v1" in path else "inputs": "tea"}, path)
            assert refused.status == 400 and b"use /embed_sparse" in refused.body
    with front(served(built("nomic"))) as server:
        assert "use /embed," in call(server, {"inputs": "tea"}, "/embed_sparse").json["error"]


@on("numba")
@pytest.mark.parametrize("name", ["pylate", "stanford_colbert", "multi_vector"])
def test_multi_vector_models(built, name, engine):
    model, reference = served(built(name), engine), st.MultiVectorEncoder(built(name), device="cpu")
    queries, documents = reference.encode_query(INPUTS), reference.encode_document(INPUTS)
    assert_embeds(model, {None: documents, "query": queries, "document": documents})
    short = reference.encode_document(INPUTS[1], truncate_dim=4)
    assert model.ask(INPUTS[1], dimensions=4) == close_to({"embeddings": short})

    assert as_json(model.replies([Request(INPUTS[1], compat=True)])[0]) == close_to(documents[1])

    scores = reference.similarity(queries[:2], documents).tolist()
    best_first = [
        sorted(({"index": at, "score": x} for at, x in enumerate(y)), key=lambda x: -x["score"]) for y in scores
    ]
    assert model.ask([{"query": query, "texts": INPUTS} for query in INPUTS[:2]]) == close_to(best_first)


def test_coheres_input_type_picks_the_prompt(built):
    model, reference = served(built("nomic"), "numba"), st.SentenceTransformer(built("nomic"), device="cpu")
    with front(model) as server:
        for kind, role in (("search_query", "query"), ("search_document", "document"), ("classification", None)):
            wanted = getattr(reference, ROLES[role])(TEXTS[:2], normalize_embeddings=True)
            answer = call(server, {"texts": TEXTS[:2], "input_type": kind}, "/v2/embed").json
            assert answer["embeddings"]["float"] == close_to(wanted, 2e-4)


def test_the_ranking_routes_give_maxsim(built):
    model, reference = served(built("pylate")), st.MultiVectorEncoder(built("pylate"), device="cpu")
    queries, texts = ["tea?", "rain"], TEXTS[:2]
    scores = reference.similarity(reference.encode_query(queries), reference.encode_document(texts))
    with front(model) as server:
        ranked = call(server, {"query": queries[0], "texts": texts}, "/rerank").json
        assert {each["index"]: each["score"] for each in ranked} == close_to(dict(enumerate(scores[0].tolist())))
        (best,) = call(server, {"query": queries[0], "documents": texts, "top_n": 1}, "/v1/rerank").json["results"]
        assert best["relevance_score"] == close_to(scores[0].max())
        paired = call(server, {"text_1": queries, "text_2": texts}, "/v1/score").json["data"]
        assert [each["score"] for each in paired] == close_to(scores.diagonal())
        counts = [len(reference.tokenizer.tokenize(text)) for text in ("rain", texts[0])]
        limits = {"max_tokens_per_query": counts[0], "max_tokens_per_doc": counts[1]}
        cut = call(server, {"queries": "rain, rain", "documents": texts[0] + ", go" * 99, **limits}, "/v1/score")
        assert (cut.json["data"][0]["score"], cut.headers["X-Truncated"]) == (close_to(scores[1, 0]), "2")
        long = call(server, {"text_1": ["a", TEXTS[1]], "text_2": texts}, "/v1/score")
        assert long.status == 400 and b"the query of input 1" in long.body
        assert b"a vector for each token: use POST /" in call(server, {"input": "tea"}, "/v1/embeddings").body
    assert served(built("pylate"), task="text-ranking").ask([queries[0], texts[1]]) == close_to(
        {"scores": float(scores[0, 1])}
    )


@pytest.mark.parametrize("task", ["sparse-embeddings", "multi-vector-embeddings"])
def test_no_layer_of_random_numbers_is_added(built, task):
    with pytest.raises(StartupError, match=f"has no trained layers for {task}"):
        Loaded(built("nomic"), task)


def test_the_library_serves_a_module_that_we_lack_and_one_line_names_it(tmp_path, caplog):
    from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling

    reference = sentence_models.multi_vector(tmp_path / "base")
    reference.append(HierarchicalTokenPooling(2)).save(str(tmp_path / "model"), create_model_card=False)
    with caplog.at_level(logging.INFO, "tiffin"):
        model = Loaded(tmp_path / "model")
    assert model.info["engine"] == "torch" and "HierarchicalTokenPooling module" in model.info["engine_reason"]
    assert [line for line in caplog.messages if "Serving" in line] == [
        f"Serving with torch: {model.info['engine_reason']}"
    ]
    assert_embeds(model, {role: getattr(reference, ROLES[role])(INPUTS) for role in ("query", "document")})


def test_the_library_serves_a_template_that_changes_its_texts(tmp_path):
    reference = sentence_models.qwen3_reranker(tmp_path / "base")
    reference.tokenizer.chat_template = sentence_models.TEMPLATE.replace("first }}", "first | lower }}")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    model, pairs = Loaded(tmp_path / "model"), [["Tea?", x] for x in INPUTS]
    assert "this model's chat template" in model.info["engine_reason"]
    (reply,) = model.replies([Request(pairs)])
    assert (as_json(reply), reply.truncated) == (close_to({"scores": reference.predict(pairs)}), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_reranker", "pylate", "inference_free", "unpooled_prompt"])
def test_onnx_runtime_gives_the_same_answers(built, name):
    inputs, parameters = ([["why?", x] for x in INPUTS], {}) if "rank" in name else (INPUTS, {"input_type": "query"})
    wanted = served(built(name)).ask(inputs, **parameters)
    assert served(built(name), "onnx").ask(inputs, **parameters) == close_to(wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SPARSE, "SparseEncoder"),
        ("colbert-ir/colbertv2.0", "MultiVectorEncoder"),
        ("ibm-granite/granite-embedding-small-english-r2", "SentenceTransformer"),
    ],
)
def test_trained_models(name, kind):
    model = served(name)
    reference = getattr(st, kind)(model.info["model_dir"], device="cpu", model_kwargs={"dtype": "float32"})
    # A value of a millionth comes and goes with the library's own batch, so only the larger ones are compared.
    options = {"max_active_dims": 50} if name == SPARSE else {}
    wanted = {role: getattr(reference, ROLES[role])(INPUTS, **options) for role in ("query", "document")}
    assert_embeds(model, {role: sparse(each) if options else each for role, each in wanted.items()}, **options)


def test_a_second_start_needs_no_torch(built):
    folders = [built(name) for name in ("qwen3_reranker", "router", "inference_free", "pylate", "adapter")]
    program = f"""
import sys
from tiffin.runner.load import load_handler
from tiffin.config.settings import Settings
for folder in {folders!r}:
    print(load_handler(Settings(hf_model_id=folder))[1]["engine"])
print(*{{"torch", "transformers"}} & set(sys.modules))
"""
    engines = [served(folder).info["engine"] for folder in folders]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == engines


def test_a_prompt_with_the_very_name_of_the_input_type(tmp_path):
    modules = sentence_models.words(tmp_path / "base"), models.Pooling(48, "mean")
    (library := sentence_models.chain(*modules, prompts={"passage": "P: "})).save(str(tmp_path / "model"))
    wanted = library.encode(INPUTS[1], prompt_name="passage")
    assert served(tmp_path / "model", "torch").ask(INPUTS[1], input_type="passage") == close_to({"embeddings": wanted})


def test_a_module_with_tasks_of_its_own_starts_and_refuses_ours(built, monkeypatch):
    encode = st.SentenceTransformer.encode

    def choosy(self, texts, task=None, **options):
        if task:
            raise ValueError(f"Unsupported task {task}")
        return encode(self, texts, **options)

    monkeypatch.setattr(st.SentenceTransformer, "encode", choosy)
    model, wanted = Loaded(built("nomic"), tiffin_engine="torch"), st.SentenceTransformer(built("nomic")).encode("a")
    assert model.ask("a") == close_to({"embeddings": wanted})
    assert "no task named query" in refusal(model, "a", input_type="query")


def test_a_limit_in_the_processing_options_is_a_cut_that_shows(tmp_path):
    first = models.Transformer(saved(tmp_path / "base", "BertModel"), processing_kwargs={"text": {"max_length": 20}})
    (library := sentence_models.chain(first, models.Pooling(48, "mean"))).save(str(tmp_path / "model"))
    (reply,) = Loaded(tmp_path / "model", tiffin_engine="torch").replies([Request("a b " * 20, {})])
    assert (as_json(reply), reply.truncated) == (close_to({"embeddings": library.encode("a b " * 20)}), 1)


@pytest.mark.parametrize(
    ("name", "task"), [("qwen3_reranker", "sentence-ranking"), ("masked_lm", "sentence-embeddings")]
)
def test_vllms_pooling_is_whichever_task_suits(built, name, task):
    assert Loaded(built(name), "pooling", tiffin_engine="torch").info["task"] == task
