"""TIFFIN_PRECISION=int8 stays near the libraries' float32, and an answer still does not depend on its batch."""

import pytest

from benchmarks import quality
from tests.helpers.completions import choices, completion
from tests.support import MINILM, SMOL, SST2, T5, TEXTS, Loaded


def test_embeddings_stay_close():
    assert 0.99 <= quality.cosines(MINILM, 100, ["int8"])[0].min() < 0.9999


@pytest.mark.slow
def test_labels_stay_the_same():
    assert quality.equal_labels(SST2, 1000, ["int8"])[0] >= 0.99


@pytest.mark.slow
def test_perplexity_stays_within_two_percent():
    theirs, (ours,) = quality.perplexities(SMOL, ["int8"])
    assert ours == pytest.approx(theirs, rel=0.02) and ours != pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(("name", "task"), [(SST2, None), (T5, "translation_en_to_de")])
def test_an_answer_is_the_same_alone_and_in_a_batch(name, task):
    model, texts = Loaded(name, task, tiffin_precision="int8"), TEXTS[:3] + TEXTS[4:]
    assert model.info["precision"] == "int8"
    together = model.ask(texts)
    assert max(each.items for each in model.passes) > 2
    assert together == [model.ask(text)[0] for text in texts]


def test_a_text_is_the_same_alone_and_in_a_batch():
    model = Loaded(SMOL, tiffin_precision="int8")
    assert model.info["precision"] == "int8"
    prompts = ["The capital of France is", *TEXTS[:3], TEXTS[5]]
    together = [each.tokens for each in choices(model, [completion(x, 20, details=True) for x in prompts])]
    assert together == [choices(model, [completion(x, 20, details=True)])[0].tokens for x in prompts]
    assert model.ask(prompts[0], max_new_tokens=2, num_beams=2)[0]["generated_text"].startswith(prompts[0] + " Paris")
