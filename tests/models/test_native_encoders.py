"""Every architecture and head that the native engine runs gives its library's answers."""

import functools
import pickle
import resource
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from unittest.mock import Mock

import psutil
import pytest
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from benchmarks.servers import ROOT
from tests.helpers import tiny_models
from tests.helpers.damage import zero_second_half
from tests.helpers.encoders import INPUTS, saved
from tests.helpers.families import DECODER_FAMILIES, FAMILIES
from tests.support import SST2, TEXTS, Loaded, close_to
from tiffin.engines import choice
from tiffin.engines.architectures import bert
from tiffin.engines.cpu import support
from tiffin.engines.exports import cache, main
from tiffin.engines.onnx import session
from tiffin.samples.texts import distinct_texts


@pytest.fixture(autouse=True)
def exporting_here(monkeypatch):
    """Exports in this process, because a new one takes seconds to start."""
    monkeypatch.setattr(cache, "_run_exporter", main._verdict)


def native(folder, task=None, **settings):
    model = Loaded(folder, task, tiffin_cache_dir=f"{folder}-cache", **settings)
    assert model.info["engine"] == "numba", model.info["engine_reason"]
    return model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in (*FAMILIES, *DECODER_FAMILIES)),
        *(("EuroBert", {"classifier_pooling": pooling}) for pooling in ("bos", "mean")),
        ("ModernBert", {"classifier_pooling": "mean", "norm_bias": True, "classifier_bias": True, "mlp_bias": True}),
        ("Gemma3Text", {"use_bidirectional_attention": True}),
        ("Qwen3", {"is_causal": False}),
        ("Qwen3", {"pad_token_id": 3}),  # The classifier passes over the last token.
    ],
)
def test_classifiers(tmp_path, family, changes):
    folder = saved(tmp_path / "model", f"{family}ForSequenceClassification", num_labels=3, **changes)
    model, reference = native(folder), pipeline("text-classification", folder, device="cpu")
    inputs, raw = [*INPUTS, {"text": "Good?", "text_pair": "No."}], {"top_k": None, "function_to_apply": "none"}
    together = model.ask(inputs, **raw)
    assert together == close_to([reference(x, **raw) for x in inputs], 1e-4)
    assert [(each.items, each.padding) for each in model.passes] == [(len(inputs), 0)]
    assert together == [model.ask(x, **raw) for x in inputs]


@pytest.mark.parametrize("family", ["Bert", "MPNet", "Roberta", "ModernBert", "Qwen3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_features_with_the_padding_that_a_caller_asks_for(tmp_path, family, side):
    folder = saved(tmp_path / "model", f"{family}Model")
    asked = {"tokenize_kwargs": {"padding": "max_length", "max_length": 60, "padding_side": side}}
    wanted = pipeline("feature-extraction", folder, device="cpu")(INPUTS, **asked)
    assert native(folder, "feature-extraction").ask(INPUTS, **asked) == close_to(wanted, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_masked_language_models(tmp_path, family):
    folder, texts = saved(tmp_path / "model", f"{family}ForMaskedLM"), ["a [UNK] b", "x y z " * 60 + "[UNK] or [UNK]"]
    wanted = list(map(pipeline("fill-mask", folder, device="cpu"), texts))
    assert native(folder).ask(texts) == close_to(wanted, 1e-4)


@pytest.mark.parametrize("family", ["EuroBert", "GPT2", "Gte", "JinaEmbeddingsV3", "ModernBert", "NomicBert", "Qwen3"])
def test_taggers(tmp_path, family):
    folder, texts = saved(tmp_path / "model", f"{family}ForTokenClassification", num_labels=3), INPUTS[1::3]
    wanted = pipeline("token-classification", folder, device="cpu")(texts)
    assert native(folder).ask(texts) == close_to([[{**x, "score": float(x["score"])} for x in y] for y in wanted], 1e-4)


def test_an_adapter_is_merged_into_the_export(tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(saved(tmp_path / "base", "BertForSequenceClassification"))
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    tokenizer, raw = AutoTokenizer.from_pretrained(tmp_path / "base"), {"top_k": None, "function_to_apply": "none"}
    wanted = pipeline("text-classification", adapted, tokenizer=tokenizer, device="cpu")(INPUTS, **raw)
    assert native(tmp_path / "adapter").ask(INPUTS, **raw) == close_to(wanted, 1e-4)
    assert native(tmp_path / "base").ask(INPUTS, **raw) != close_to(wanted, 1e-2)


@pytest.mark.parametrize("pooling", ["cls", "mean", "max"])
def test_sentence_models(tmp_path, pooling):
    words = models.Transformer(saved(tmp_path / "base", "BertModel"))
    modules = [words, models.Pooling(48, pooling), models.Dense(48, 12), models.Normalize()]
    (reference := SentenceTransformer(modules=modules, device="cpu")).save(str(tmp_path / "model"))
    assert native(tmp_path / "model").ask(INPUTS) == close_to({"embeddings": reference.encode(INPUTS)}, 1e-4)


def test_a_model_that_only_its_library_can_run_is_exported_once(tmp_path, monkeypatch):
    modules = [models.StaticEmbedding(tiny_models.tokenizer(), embedding_dim=8)]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path / "model"))
    monkeypatch.setattr(cache, "_run_exporter", exporter := Mock(wraps=main._verdict))
    for _ in range(2):
        info = Loaded(tmp_path / "model", tiffin_cache_dir=tmp_path / "cache").info
        assert info["engine"] == "torch" and "StaticEmbedding module" in info["engine_reason"]
        assert exporter.call_count == 1


@pytest.mark.parametrize("labels", [1, 3])
def test_cross_encoders(tmp_path, labels):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", num_labels=labels)
    pairs = [["why?", text] for text in INPUTS]
    wanted = CrossEncoder(folder, device="cpu").predict(pairs)
    assert native(folder, "sentence-ranking").ask(pairs) == close_to({"scores": wanted}, 1e-4)


def spoil_the_head(monkeypatch, _):
    monkeypatch.setattr(bert, "POOLER", replace(bert.POOLER, steps=bert.POOLER.steps[::2]))


def break_numba(monkeypatch, _):
    monkeypatch.setattr(support, "_products_are_right", functools.cache(lambda: pickle.loads(b"half")))


@pytest.mark.parametrize(
    ("changes", "harm", "reason"),
    [
        ({"hidden_act": "mish"}, None, "no kernel computes this model's activation"),
        ({"num_attention_heads": 4}, None, "lacks this model's head size"),
        ({}, break_numba, "the kernels failed with UnpicklingError"),
        ({}, spoil_the_head, "answers differ from torch's"),
    ],
)
def test_onnx_runtime_takes_over_and_info_says_why(tmp_path, monkeypatch, caplog, changes, harm, reason):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", **changes)
    if harm:
        harm(monkeypatch, tmp_path / "model")
    stand_in = Loaded(folder, tiffin_engine="torch").handler.encoder  # A real export takes half a minute.
    stand_in.engine = "onnx"
    monkeypatch.setattr(choice, "open_onnx", lambda *given: (given[2] is session.open_export and stand_in, None))
    caplog.set_level("INFO", "tiffin")
    info = Loaded(folder, tiffin_cache_dir=f"{folder}-cache", tiffin_precision="int8").info
    assert (info["engine"], info["precision"]) == ("onnx", "auto")
    assert reason in info["engine_reason"] and "TIFFIN_PRECISION is not used" in caplog.text
    assert f"Serving with onnx: {info['engine_reason']}" in caplog.messages


def test_a_cached_tensor_that_is_half_zeros_is_exported_again(tmp_path, caplog):
    folder = saved(tmp_path / "model", "BertForSequenceClassification")
    native(folder)
    zero_second_half(next(tmp_path.rglob("encoder.layer.0.output.dense.weight.npy")))
    assert native(folder).ask(TEXTS[:3]) == close_to(pipeline("text-classification", folder)(TEXTS[:3]), 1e-4)
    assert "dense.weight.npy is damaged" in caplog.text


def test_a_deep_model_needs_few_open_files(tmp_path):
    folder = saved(tmp_path / "model", "BertForSequenceClassification", num_hidden_layers=24, initializer_range=0.02)
    default = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, default[1]))
    try:
        native(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, default)


def test_a_cached_export_loads_without_torch(loaded):
    loaded(SST2)
    program = f"""
import sys
from tiffin.runner.load import load_handler
from tiffin.config.settings import Settings
engine = load_handler(Settings(hf_model_id={SST2!r}))[1]["engine"]
print(engine, *{{"torch", "transformers", "onnxruntime"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == ["numba"]


@pytest.mark.slow
def test_a_real_modernbert_fills_masks():
    name, texts = "answerdotai/ModernBERT-base", ["Paris is the [MASK] of France.", TEXTS[5] * 9 + "It [MASK] again."]
    model = Loaded(name)
    assert model.info["engine"] == "numba"
    assert model.ask(texts) == close_to(list(map(pipeline("fill-mask", name, device="cpu", dtype="float32"), texts)))


@pytest.mark.slow
def test_a_real_modernbert_embeds_a_text_that_fills_its_context():
    name, texts = "ibm-granite/granite-embedding-small-english-r2", [*TEXTS, " ".join(islice(distinct_texts(0), 500))]
    model, reference = Loaded(name), SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"})
    assert model.info["engine"] == "numba"
    assert model.ask(texts) == close_to({"embeddings": reference.encode(texts, batch_size=1)})
    assert max(each.tokens for each in model.passes) == 8192
