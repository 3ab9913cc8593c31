"""Cohere's client and LiteLLM, on their default settings, call a real server of several models."""

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import quantize_embeddings
from torch.nn import Sigmoid

from tests.helpers.other_clients import run_client
from tests.helpers.servers import KEY
from tests.support import MARCO, MINILM, close_to

pytestmark = pytest.mark.slow

QUERY, TEXTS = "What do pandas eat?", ["It opened in 1932.", "Pandas eat bamboo.", "Bears eat fish."]


@pytest.fixture(scope="module")
def best_two():
    ranked = CrossEncoder(MARCO, device="cpu").rank(QUERY, TEXTS, top_k=2, activation_fn=Sigmoid())
    return close_to([[each["corpus_id"], float(each["score"])] for each in ranked], 1e-4)


def test_coheres_client(several, best_two):
    script = f"""
        import json, cohere
        client = cohere.ClientV2({KEY!r}, base_url={several.url!r})
        ranked = client.rerank(model="reranker", query={QUERY!r}, documents={TEXTS}, top_n=2, max_tokens_per_doc=4096)
        plain = client.embed(model="embedder", texts={TEXTS}, input_type="search_document")
        packed = client.embed(model="embedder", texts={TEXTS}, input_type="search_query", embedding_types=["ubinary"])
        try:
            client.embed(model="embedder", texts=["tea " * 300], input_type="search_query", truncate="NONE")
        except cohere.BadRequestError as error:
            refusal = error.body["message"]
        results = [[each.index, each.relevance_score] for each in ranked.results]
        tokens = plain.meta.billed_units.input_tokens
        print(json.dumps([results, plain.embeddings.float_, packed.embeddings.ubinary, tokens, refusal]))
    """
    results, floats, bits, tokens, refusal = run_client(script)
    reference = SentenceTransformer(MINILM, device="cpu")
    wanted = reference.encode(TEXTS)
    assert (results, floats, bits) == (best_two, close_to(wanted), quantize_embeddings(wanted, "ubinary").tolist())
    assert tokens == sum(map(len, reference.tokenizer(TEXTS)["input_ids"])) and "302 tokens" in refusal


def test_litellms_rerank(several, best_two):
    providers = ["hosted_vllm", "cohere"]  # They call /rerank and /v2/rerank.
    script = f"""
        import json, litellm
        given = dict(query={QUERY!r}, documents={TEXTS}, top_n=2, api_base={several.url!r}, api_key={KEY!r})
        answers = [litellm.rerank(model=f"{{each}}/reranker", **given).results for each in {providers}]
        print(json.dumps([[[x["index"], x["relevance_score"]] for x in each] for each in answers]))
    """
    assert run_client(script) == [best_two] * len(providers)
