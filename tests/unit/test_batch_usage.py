"""A stored batch adds up its answers' tokens."""

import json
from contextlib import closing

import pytest
from openai.types import BatchUsage

from tiffin.jobs.calls import Answer, refusal
from tiffin.jobs.journal import Journal
from tiffin.jobs.usage import batch_usage

CHAT = {
    "prompt_tokens": 20,
    "prompt_tokens_details": {"cached_tokens": 16},
    "completion_tokens": 7,
    "completion_tokens_details": {"reasoning_tokens": 3},
}
RESPONSE = {name.replace("prompt", "input").replace("completion", "output"): value for name, value in CHAT.items()}


def usage_of(folder, endpoint, body):
    with closing(Journal(folder)) as journal:
        answer = Answer(200, json.dumps(body).encode())
        journal.save([(0, answer), (1, refusal("a bad row")), (2, answer)])
        return batch_usage(endpoint, journal)


@pytest.mark.parametrize(("endpoint", "usage"), [("/v1/chat/completions", CHAT), ("/v1/responses", RESPONSE)])
def test_both_of_openais_shapes_are_added_up(tmp_path, endpoint, usage):
    assert BatchUsage.model_validate(usage_of(tmp_path, endpoint, {"usage": usage})).to_dict() == {
        "input_tokens": 40,
        "input_tokens_details": {"cached_tokens": 32},
        "output_tokens": 14,
        "output_tokens_details": {"reasoning_tokens": 6},
        "total_tokens": 54,
    }


@pytest.mark.parametrize(("endpoint", "body"), [("/predict", {"usage": "daily"}), ("/v1/images/generations", {})])
def test_a_batch_that_counts_no_tokens_has_no_usage(tmp_path, endpoint, body):
    assert usage_of(tmp_path, endpoint, body) is None
