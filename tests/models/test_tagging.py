"""Entities are those of transformers' pipeline, for each strategy and kind of tokenizer."""

import random

import pytest
from transformers import AutoTokenizer, pipeline

from tests.helpers import tiny_models
from tests.support import SMOL, Loaded, close_to

LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "DATE", "B-WORK-OF-ART", "I-WORK-OF-ART"]))
WORDS = ["Ada", "Oslo", "Zoë", "tea", "in", "x", "U.S.", "don't", "42", "🎉", "a-b", ",", " ", "unbelievable"]


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("kind", ["WordPiece", "BPE"])
def test_random_texts_get_the_pipelines_entities(tmp_path, kind):
    tokenizer = AutoTokenizer.from_pretrained(SMOL) if kind == "BPE" else None
    folder = tiny_models.save(tmp_path, "BertForTokenClassification", tokenizer, id2label=LABELS, num_attention_heads=2)
    ours, reference, rng = Loaded(folder), pipeline("token-classification", folder, device="cpu"), random.Random(0)
    texts = ["Ada " + " ".join(rng.choices(WORDS, k=rng.randrange(6))) for _ in range(25)]
    for strategy in ("none", "simple", "first", "average", "max"):
        options = {"aggregation_strategy": strategy, "ignore_labels": []}
        assert ours.ask(texts, **options) == close_to(reference(texts, **options)), strategy
