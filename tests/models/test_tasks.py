"""Trained classifiers, embedders and rerankers give the reference library's answers for each parameter."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from transformers import pipeline

from tests.support import MARCO, MINILM, SST2, TEXTS, close_to
from tiffin.errors import BadInput
from tiffin.messages import Request

PAIRS = [["what is for lunch?", text] for text in TEXTS if text]
engines = pytest.mark.parametrize("engine", ["auto", pytest.param("onnx", marks=pytest.mark.slow), "torch"])


@pytest.fixture(scope="module")
def classify():
    return pipeline("text-classification", SST2, device="cpu")


@pytest.fixture(scope="module")
def extract():
    return pipeline("feature-extraction", MINILM, device="cpu")


@pytest.fixture(scope="module")
def sentences():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture
def cross():
    return CrossEncoder(MARCO, device="cpu")


@engines
@pytest.mark.parametrize("inputs", [TEXTS[1], TEXTS, [], {"text": "Good?", "text_pair": "No."}, [[["Good?", "No."]]]])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"top_k": 1},
        {"top_k": None, "function_to_apply": "SIGMOID"},
        {"top_k": 5, "function_to_apply": "none", "truncation": True, "max_length": 6, "batch_size": 1},
        {"padding": "max_length", "max_length": 128},
        {"padding": True, "max_length": 4},
        {"max_length": 4},
    ],
)
def test_classification(loaded, classify, engine, inputs, parameters):
    wanted = classify(inputs, **parameters) if inputs else []
    assert loaded(SST2, tiffin_engine=engine).ask(inputs, **parameters) == close_to(wanted)


@engines
@pytest.mark.parametrize("inputs", ["Green tea", TEXTS[:4]])
@pytest.mark.parametrize(
    "tokenize_kwargs",
    [{}, {"truncation": True, "max_length": 3}, {"padding": "max_length", "max_length": 8}],
)
def test_feature_extraction(loaded, extract, engine, inputs, tokenize_kwargs):
    model = loaded(MINILM, "feature-extraction", tiffin_engine=engine)
    assert model.ask(inputs, tokenize_kwargs=tokenize_kwargs) == close_to(
        extract(inputs, tokenize_kwargs=tokenize_kwargs)
    )


@engines
@pytest.mark.parametrize(
    "parameters", [{}, {"truncate_dim": 32}, {"truncate_dim": 32, "normalize_embeddings": True}, {"prompt": "query: "}]
)
def test_embeddings(loaded, sentences, engine, parameters):
    texts = [*TEXTS, "far too long " * 200]
    got = loaded(MINILM, tiffin_engine=engine).ask(texts, **parameters)
    assert got == close_to({"embeddings": sentences.encode(texts, **parameters)})


@pytest.mark.parametrize("precision", ["int8", "uint8", "binary", "ubinary"])
def test_quantized_embeddings(loaded, sentences, precision):
    got = np.array(loaded(MINILM, tiffin_engine="auto").ask(TEXTS, precision=precision)["embeddings"])
    wanted = sentences.encode(TEXTS, precision=precision)
    # A value on the edge of a level may fall on either side of it.
    assert np.mean(np.abs(got - wanted) <= ("int8" in precision)) > 0.98


@pytest.mark.parametrize(("model", "rows"), [(SST2, [["a", "b"]]), (MINILM, [["a", "b"]]), (MARCO, ["a", "b"])])
def test_texts_in_rows_are_never_mistaken_for_a_pair(loaded, model, rows):
    [reply] = loaded(model, tiffin_engine="auto").replies([Request(rows, rows=True)])
    assert "inputs[0] must be" in str(reply.error)


def test_similarity(loaded, sentences):
    model = loaded(MINILM, "sentence-similarity")
    wanted = util.cos_sim(sentences.encode(TEXTS[1]), sentences.encode(TEXTS))[0]
    got = model.ask([{"source_sentence": TEXTS[1], "sentences": some} for some in (TEXTS, [], TEXTS[0])])
    assert got == close_to([{"similarities": some} for some in (wanted, [], wanted[:1])])


@engines
def test_ranking(loaded, cross, engine):
    model = loaded(MARCO, tiffin_engine=engine)
    assert model.ask(PAIRS) == close_to({"scores": cross.predict(PAIRS)})
    query, texts = PAIRS[0][0], [text for _, text in PAIRS] + ["rice and beans " * 400]
    ranked = cross.rank(query, texts, top_k=3, return_documents=True)
    wanted = [{"index": each["corpus_id"], "score": float(each["score"]), "text": each["text"]} for each in ranked]
    assert model.ask({"query": query, "texts": texts, "return_documents": True}, top_k=3) == close_to(wanted)
    squashed = cross.predict(PAIRS, activation_fn=torch.nn.Sigmoid())
    assert model.ask(PAIRS, activation_fn="sigmoid") == close_to({"scores": squashed}, 1e-5)


@pytest.mark.parametrize(
    ("model", "task", "inputs", "parameters", "cause"),
    [
        (SST2, "text-classification", ["a", 1], {}, r"inputs\[1\] must be a string"),
        (SST2, "text-classification", "a", {"top_k": "many"}, "top_k"),
        (SST2, "text-classification", "a", {"trust_remote_code": True}, "unknown parameter 'trust_remote_code'"),
        (SST2, "text-classification", "a", {"max_length": 2}, "no room"),
        (MINILM, "feature-extraction", None, {}, "a string or a list of strings, but is null"),
        (MINILM, "feature-extraction", "a", {"padding": "max_length", "max_length": 10**9}, "limit of 512"),
        (MINILM, "sentence-embeddings", [[1, 2]], {}, "must be a string"),
        (MINILM, "sentence-embeddings", "a", {"truncate_dim": 385}, "has 384"),
        (MINILM, "sentence-embeddings", "a", {"precision": "int8"}, "needs several"),
        (MINILM, "sentence-embeddings", "a", {"prompt_name": "nope"}, "unknown prompt_name 'nope'"),
        (MINILM, "sentence-similarity", "a", {}, "source_sentence and sentences"),
        (MARCO, "sentence-ranking", ["a", "b", "c"], {}, "pair of strings"),
        (MARCO, "sentence-ranking", {"query": "a"}, {}, "query and texts"),
        (MARCO, "sentence-ranking", {"query": "a", "texts": "b"}, {}, "list of strings"),
        (MARCO, "sentence-ranking", [["a", "b"]], {"top_k": 1}, "top_k needs"),
    ],
)
def test_a_mistake_is_named(loaded, model, task, inputs, parameters, cause):
    with pytest.raises(BadInput, match=cause):
        loaded(model, task).ask(inputs, **parameters)
