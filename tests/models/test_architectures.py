"""These models differ from BERT in a way that could make a batch, an export or a shortcut wrong."""

import json
import shutil

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import pipeline

from tests.helpers import tiny_models
from tests.support import TEXTS, Loaded, close_to
from tiffin.errors import BadInput, StartupError
from tiffin.messages import Request

SHORT = [text for text in TEXTS if 0 < len(text) < 50] + ["no"]


def assert_classifies_as_the_pipeline(model, folder, **options):
    reference = pipeline("text-classification", str(folder), device="cpu", **options)
    assert model.ask(SHORT, top_k=None) == close_to([reference(text, top_k=None) for text in SHORT])


def sentence_model(folder, pooling, **options):
    words = models.Transformer(str(tiny_models.save(folder / "base", "BertModel")), max_seq_length=80)
    modules = [words, pooling, models.Dense(32, 12), models.Normalize()]
    prompts = {"query": "Find: ", "passage": "Text: "}
    SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="passage", **options).save(str(folder))
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("class_name", "changes", "sharing"),
    [
        ("BertForSequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}, "any"),
        ("BertForSequenceClassification", {"num_labels": 1, "problem_type": "regression"}, "any"),
        ("BertForSequenceClassification", {"num_labels": 1}, "any"),
        ("ConvBertForSequenceClassification", {"embedding_size": 32}, "equal"),  # It convolves over padding.
        ("GPT2ForSequenceClassification", {"own_tokenizer": tiny_models.tokenizer(framed=False)}, "none"),
    ],
)
def test_a_batch_never_changes_an_answer(tmp_path, class_name, changes, sharing):
    model = Loaded(tiny_models.save(tmp_path, class_name, **changes), "text-classification", tiffin_engine="torch")
    assert model.info["batch_sharing"] == sharing
    assert_classifies_as_the_pipeline(model, tmp_path)


def test_robertas_reserved_positions_are_left_out_of_the_limit(tmp_path):
    model = Loaded(tiny_models.save(tmp_path, "RobertaForSequenceClassification"), tiffin_engine="torch")
    reference = pipeline("text-classification", str(tmp_path), device="cpu")
    wanted = reference("a b " * 200, truncation=True, max_length=tiny_models.POSITIONS - 2)
    assert model.ask("a b " * 200, truncation=True) == close_to(wanted)


@pytest.mark.slow
def test_a_python_tokenizer_works_with_an_export(tmp_path):
    folder = tiny_models.save(tmp_path / "model", "DistilBertForSequenceClassification", transformers.ByT5Tokenizer())
    assert_classifies_as_the_pipeline(Loaded(folder, tiffin_engine="onnx", tiffin_cache_dir=tmp_path), folder)


def test_a_bfloat16_checkpoint_runs_in_float32_on_a_cpu(tmp_path):
    tiny_models.save(tmp_path, "BertForSequenceClassification")
    transformers.BertForSequenceClassification.from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path)
    assert_classifies_as_the_pipeline(Loaded(tmp_path, tiffin_engine="torch"), tmp_path, dtype="float32")


def test_a_device_map_places_the_model(tiny_classifier):
    model = Loaded(tiny_classifier, hf_device="auto", hf_device_map="cpu")
    assert (model.info["engine"], model.info["engine_reason"]) == ("torch", "HF_DEVICE_MAP is set")
    assert_classifies_as_the_pipeline(model, tiny_classifier)


@pytest.mark.parametrize(
    ("pooling", "engine"),
    [
        pytest.param({"pooling_mode": "cls"}, "onnx", marks=pytest.mark.slow),
        ({"pooling_mode": "max"}, "torch"),
        ({"pooling_mode": "lasttoken"}, "torch"),
        ({"pooling_mode": "mean", "include_prompt": False}, "torch"),
    ],
)
def test_pooling_dense_normalize_and_prompts_are_honoured(tmp_path, pooling, engine):
    reference = sentence_model(tmp_path / "model", models.Pooling(32, **pooling))
    model = Loaded(tmp_path / "model", tiffin_engine=engine, tiffin_cache_dir=tmp_path)
    choices = [{}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "Own: ", "truncate_dim": 4}]
    replies = model.replies([Request(TEXTS, parameters) for parameters in choices])
    for parameters, reply in zip(choices, replies, strict=True):
        assert reply.result["embeddings"].tolist() == close_to(reference.encode(TEXTS, **parameters))
        assert reply.truncated == 1
    with pytest.raises(BadInput, match="limit of 80 tokens"):
        model.ask(TEXTS, truncation=False)


@pytest.mark.slow
def test_static_embeddings_are_served_by_their_library(tmp_path):
    reference = SentenceTransformer(modules=[models.StaticEmbedding(tiny_models.tokenizer(), embedding_dim=8)])
    reference.save(str(tmp_path / "model"))
    model = Loaded(tmp_path / "model", tiffin_cache_dir=tmp_path)
    assert model.info["engine"] == "torch"
    assert "only sentence-transformers itself" in model.info["engine_reason"]
    assert model.ask(TEXTS) == close_to({"embeddings": reference.encode(TEXTS)})


@pytest.mark.parametrize("labels", [1, 3])
def test_a_cross_encoder_keeps_its_activation(tmp_path, labels):
    tiny_models.save(tmp_path, "BertForSequenceClassification", num_labels=labels)
    model = Loaded(tmp_path, "sentence-ranking", tiffin_engine="torch")
    reference, pairs = CrossEncoder(str(tmp_path), device="cpu"), [["why?", text] for text in SHORT]
    assert model.ask(pairs) == close_to({"scores": reference.predict(pairs)})
    if labels > 1:
        wanted = reference.predict(pairs, apply_softmax=True)
        assert model.ask(pairs, apply_softmax=True) == close_to({"scores": wanted})
    raw = reference.predict(pairs, activation_fn=torch.nn.Identity())
    assert model.ask(pairs, raw_scores=True) == close_to({"scores": raw})


@pytest.mark.parametrize("task", ["text-classification", "sentence-ranking"])
def test_a_model_without_the_tasks_head_is_refused(tmp_path, task):
    with pytest.raises(StartupError, match="check HF_TASK"):
        Loaded(tiny_models.save(tmp_path, "BertModel"), task, tiffin_engine="torch")


@pytest.mark.parametrize("task", ["text-classification", "sentence-embeddings"])
def test_a_folder_without_its_tokenizer_is_refused(tiny_classifier, tmp_path, task):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_classifier / name, tmp_path)
    # transformers 4 refuses it by itself.
    with pytest.raises(StartupError if transformers.__version__ >= "5" else (TypeError, ValueError)):
        Loaded(tmp_path, task, tiffin_engine="torch")


REMOTE_MODEL = """
from transformers import BertConfig, BertForSequenceClassification
class OwnConfig(BertConfig):
    model_type = "own"
class OwnModel(BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_trusted(tmp_path):
    tiny_models.save(tmp_path, "BertForSequenceClassification")
    wanted = pipeline("text-classification", str(tmp_path), device="cpu")(SHORT)
    (tmp_path / "own.py").write_text(REMOTE_MODEL)
    config = json.loads((tmp_path / "config.json").read_text())
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "own", "auto_map": auto_map}))
    with pytest.raises(StartupError, match="HF_TRUST_REMOTE_CODE=1"):
        Loaded(tmp_path, tiffin_engine="torch")
    model = Loaded(tmp_path, hf_trust_remote_code=True)
    assert model.info["engine_reason"] == "the model has remote code"
    assert model.ask(SHORT) == close_to(wanted)


def test_a_remote_sentence_module_is_not_imported_unless_trusted(tmp_path):
    sentence_model(tmp_path, models.Pooling(32))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[-1]["type"] = "own.Module"
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match="HF_TRUST_REMOTE_CODE=1"):
        Loaded(tmp_path, tiffin_engine="torch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_larger_models_take_the_tuned_path(name):
    model = Loaded(f"sentence-transformers/{name}")
    assert model.info["engine"] == "numba"
    reference = SentenceTransformer(f"sentence-transformers/{name}", device="cpu")
    assert model.ask(TEXTS) == close_to({"embeddings": reference.encode(TEXTS)})
