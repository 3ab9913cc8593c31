"""By default a model refuses or cuts a long text as the server that it replaces does."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer, models
from transformers import pipeline

from tests.helpers import tiny_models
from tests.helpers.encoders import saved
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import MINILM, SST2, Loaded, close_to, refusal
from tiffin.messages import Request

LONG = "good " * 998


def test_a_long_text_is_cut_for_a_classifier_only_if_someone_asks(loaded):
    model, wanted = loaded(SST2), pipeline("text-classification", SST2, device="cpu")(LONG, truncation=True)
    assert "1000 tokens, which is longer than the model's limit of 512" in refusal(model, LONG)
    assert "at least" in refusal(model, LONG * 100)
    assert model.ask(LONG, truncation=True) == model.ask(LONG, max_length=512) == close_to(wanted)
    assert Loaded(SST2, tiffin_auto_truncate=True).ask(LONG) == close_to(wanted)


@pytest.mark.parametrize(
    ("class_name", "task"), [("BertModel", "feature-extraction"), ("BertForMaskedLM", "fill-mask")]
)
def test_other_encoders_tasks_refuse_a_long_text_as_their_pipelines_do(tmp_path, class_name, task):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    model, text = (
        Loaded(tiny_models.save(tmp_path, class_name, tokenizer), task, tiffin_engine="torch"),
        "[MASK]" + " a" * 97,
    )
    assert "100 tokens, which is longer than the model's limit of 96" in refusal(model, text)
    assert model.replies([Request(text, {"truncation": True})])[0].truncated == 1


def test_a_cut_reaches_vertex_ais_callers():
    with front(Loaded(MINILM, aip_mode="PREDICTION", aip_health_route="/h", aip_predict_route="/p")) as server:
        predictions = call(server, {"instances": ["tea", LONG]}, "/p").json["predictions"]
    assert [each.get("truncated") for each in predictions] == [None, True]


def test_a_file_is_not_embedded_as_text(loaded):
    assert "data: URI" in refusal(loaded(MINILM), "data:image/png;base64,iVBORw0KGgo=")
    assert loaded(MINILM).ask("data:image/png;base64, is how such a URI begins.")


def test_openais_vectors_have_unit_length_unless_the_caller_says_otherwise(tmp_path):
    modules = [models.Transformer(saved(tmp_path / "base", "BertModel")), models.Pooling(48)]
    (reference := SentenceTransformer(modules=modules, device="cpu")).save(str(tmp_path / "model"))
    with front(Loaded(tmp_path / "model", tiffin_engine="torch")) as server:
        got = [
            call(server, {"input": "tea", **x}, "/v1/embeddings").json["data"][0] for x in ({}, {"normalize": False})
        ]
    vector = reference.encode("tea")
    assert [each["embedding"] for each in got] == close_to([vector / np.linalg.norm(vector), vector])
