"""Under Triton's interpreter, encoders on the Triton engine give their libraries' answers."""

import pytest
from transformers import pipeline

from tests.helpers.encoders import INPUTS, saved
from tests.helpers.families import DECODER_FAMILIES
from tests.support import Loaded, close_to

pytest.importorskip("triton")

from tiffin.engines.cuda import ops


def on_triton(folder, task=None, **settings):
    model = Loaded(folder, task, tiffin_engine="triton", **settings)
    assert model.info["engine"] == "triton", model.info["engine_reason"]
    return model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma3Text", {"use_bidirectional_attention": True}),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in DECODER_FAMILIES),
        pytest.param("EuroBert", {"classifier_pooling": "late"}, marks=pytest.mark.slow),
        pytest.param("ModernBert", {"classifier_pooling": "mean", "norm_bias": True}, marks=pytest.mark.slow),
        pytest.param("Qwen3", {"is_causal": False, "pad_token_id": 3}, marks=pytest.mark.slow),
    ],
)
def test_classifiers(tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr(ops, "_HEAD_ROWS", 50)  # Some sequences then lie in several parts of a head's rows.
    folder = saved(tmp_path / "model", f"{family}ForSequenceClassification", num_labels=3, **changes)
    model, reference = on_triton(folder), pipeline("text-classification", folder, device="cpu")
    inputs, raw = [*INPUTS, {"text": "Good?", "text_pair": "No."}], {"top_k": None, "function_to_apply": "none"}
    assert model.ask(inputs, **raw) == close_to([reference(x, **raw) for x in inputs], 1e-4)
    assert [(each.items, each.padding) for each in model.passes] == [(len(inputs), 0)]
    assert model.ask(inputs[0], **raw) == close_to(reference(inputs[0], **raw), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "NomicBert"])
def test_masked_language_models(tmp_path, family):
    folder, texts = saved(tmp_path / "model", f"{family}ForMaskedLM"), ["a [UNK] b", "x y z " * 20 + "[UNK] or [UNK]"]
    wanted = list(map(pipeline("fill-mask", folder, device="cpu"), texts))
    assert on_triton(folder).ask(texts) == close_to(wanted, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ModernBert", "Qwen3"])
def test_taggers(tmp_path, family):
    folder = saved(tmp_path / "model", f"{family}ForTokenClassification", num_labels=3)
    wanted = pipeline("token-classification", folder, device="cpu")(texts := INPUTS[1::3])
    assert on_triton(folder).ask(texts) == close_to(
        [[{**x, "score": float(x["score"])} for x in y] for y in wanted], 1e-4
    )
