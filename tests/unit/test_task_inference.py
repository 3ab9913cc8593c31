"""A model's files tell its task, or the start says why they do not."""

import json

import pytest

from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.task import infer_task
from tiffin.runner.load import load_handler

CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
ONE_SCORE = {**CLASSIFIER, "id2label": {"0": "LABEL_0"}}
BARE = {"architectures": ["BertModel"]}


@pytest.mark.parametrize(
    ("name", "config", "card", "modules", "task"),
    [
        ("a/b", CLASSIFIER, None, False, "text-classification"),
        ("a/stars", ONE_SCORE, None, False, "text-classification"),
        ("a/base-reranker", ONE_SCORE, "text-classification", False, "sentence-ranking"),
        ("a/b", {**ONE_SCORE, "sentence_transformers": {}}, None, False, "sentence-ranking"),
        ("a/b", CLASSIFIER, "zero-shot-classification", False, "zero-shot-classification"),
        ("a/b", BARE, None, False, "feature-extraction"),
        ("a/b", BARE, "feature-extraction", True, "sentence-embeddings"),
        ("a/b", BARE, '"sentence-similarity"', False, "sentence-embeddings"),
        ("a/b", {"architectures": ["MPNetForMaskedLM"]}, None, True, "sentence-embeddings"),
        ("a/b", {"architectures": ["GPT2LMHeadModel"]}, None, False, "text-generation"),
    ],
)
def test_the_files_tell_the_task(tmp_path, name, config, card, modules, task):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    if card:
        (tmp_path / "README.md").write_bytes(f"---\r\npipeline_tag: {card}\r\n---\r\npipeline_tag: no".encode())
    if modules:
        (tmp_path / "modules.json").write_text("[]")
    assert infer_task(tmp_path, name) == task


def test_a_bad_byte_in_the_cards_prose_does_not_hide_its_task(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BARE))
    (tmp_path / "README.md").write_bytes(b"\xef\xbb\xbf---\npipeline_tag: sentence-similarity\n---\nCaf\xe9")
    assert infer_task(tmp_path, "a/b") == "sentence-embeddings"


def test_files_that_do_not_tell_ask_for_hf_task(tmp_path):
    with pytest.raises(StartupError, match="set HF_TASK"):
        infer_task(tmp_path, "a/b")


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "sparse-embeddings"),
        ("config_sentence_transformers.json", {"model_type": "MultiVectorEncoder"}, "multi-vector-embeddings"),
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}, "multi-vector-embeddings"),
        ("config.json", {"architectures": ["HF_ColBERT"]}, "multi-vector-embeddings"),
        ("modules.json", [{"type": "sentence_transformers.sparse_encoder.models.SpladePooling"}], "sparse-embeddings"),
    ],
)
def test_sparse_and_multi_vector_models_never_give_dense_vectors(tmp_path, name, content, task):
    (tmp_path / name).write_text(json.dumps(content))
    assert infer_task(tmp_path, "a/b") == task
    for wrong in ("sentence-embeddings", "feature-extraction"):
        with pytest.raises(StartupError, match=f"set HF_TASK={task}"):
            load_handler(Settings(hf_model_dir=tmp_path, hf_task=wrong))


@pytest.mark.parametrize("task", [None, "sentence-embeddings", "feature-extraction", "sentence-ranking"])
def test_a_sentence_model_of_an_unknown_type_stops_the_start(tmp_path, task):
    (tmp_path / "config_sentence_transformers.json").write_text('{"model_type": "NextYearsEncoder"}')
    with pytest.raises(StartupError, match="of the type 'NextYearsEncoder'"):
        load_handler(Settings(hf_model_dir=tmp_path, hf_task=task))


def test_a_gguf_file_is_only_for_text_generation(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match="only for text-generation"):
        load_handler(Settings(hf_model_dir=tmp_path, hf_task="sentence-embeddings"))
