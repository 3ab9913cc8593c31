"""OpenAI's client gets embeddings and the list of models."""

import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.helpers.openai_client import client_of
from tests.support import MINILM, close_to

TEXTS = ["Green tea", "How do I reset my password?"]


@pytest.fixture(scope="module")
def client(embedder):
    return client_of(embedder)


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM, device="cpu")


def vectors(client, given, **options):
    return [each.embedding for each in client.embeddings.create(model="any", input=given, **options).data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "me"}])
def test_embeddings(client, reference, options):
    answer = client.embeddings.create(model="text-embedding-3-small", input=TEXTS, **options)
    assert [each.embedding for each in answer.data] == close_to(reference.encode(TEXTS))
    assert [each.index for each in answer.data] == [0, 1]
    tokens = sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (MINILM, tokens, tokens)


def test_fewer_dimensions_keep_unit_length(client, reference):
    wanted = reference.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    assert vectors(client, TEXTS[0], dimensions=8) == close_to(wanted)


def test_token_ids(client, reference):
    ids = reference.tokenizer(TEXTS, add_special_tokens=False)["input_ids"]
    own = {"model_token_ids": True}
    assert vectors(client, ids, extra_body=own) == close_to(reference.encode(TEXTS))
    assert vectors(client, ids[0], extra_body=own) == close_to(reference.encode(TEXTS[:1]))


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ([[9906, 100257]], {}, "check_embedding_ctx_length=False"),
        ([-1], {"extra_body": {"model_token_ids": True}}, "vocabulary"),
        ([], {}, "non-empty"),
        ([1.5], {}, "token ids"),
        ("a", {"dimensions": 1536}, "has 384"),
        ("a", {"encoding_format": "hex"}, "encoding_format"),
        ("a", {"extra_body": {"colour": 1}}, "colour"),
    ],
)
def test_a_mistake_comes_in_openais_envelope(client, given, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        vectors(client, given, **options)
    assert refused.value.type == "invalid_request_error"


def test_a_classifier_says_that_it_does_not_embed(classifier):
    with pytest.raises(openai.BadRequestError, match="HF_TASK=sentence-embeddings"):
        vectors(client_of(classifier), "a")


def test_models(client):
    assert [model.id for model in client.models.list()] == [MINILM]
    assert client.models.retrieve(MINILM).id == MINILM
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")
