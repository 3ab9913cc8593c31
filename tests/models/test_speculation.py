"""Drafts save passes, and change no token and no logprob."""

import pytest

from tests.helpers.completions import user
from tests.support import SMOL, Loaded
from tiffin.messages import Request

PASSAGE = "The ferry leaves the north pier at seven, calls at two islands, and is back in the harbour before dark."
PROMPT = f"Copy the line.\n{PASSAGE}\n{PASSAGE}\nThe ferry"
SCHEMA = {"type": "object", "properties": {"line": {"const": PASSAGE}}, "required": ["line"]}
CASES = [
    (PROMPT, {"do_sample": False, "details": True, "top_n_tokens": 3}),
    (PROMPT, {"do_sample": True, "seed": 7, "temperature": 0.9, "top_p": 0.95, "details": True, "top_n_tokens": 1}),
    (PROMPT, {"do_sample": True, "seed": 8, "frequency_penalty": 0.2, "repetition_penalty": 1.1}),
    (PROMPT, {"do_sample": False, "stop": ["two isl"]}),
    (
        user(PASSAGE),
        {"do_sample": False, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
]


@pytest.fixture(scope="module")
def plain():
    return Loaded(SMOL, tiffin_speculate=False)


def answers(model, cases):
    requests = [Request(prompt, {"max_new_tokens": 36, **own}, detailed=True) for prompt, own in cases]
    choices = [reply.result[0] for reply in model.replies(requests)]
    return [(each.ids, each.text, each.finish, each.tokens) for each in choices]


def test_answers_are_the_same_alone_and_together(loaded, plain, smol_reference):
    model, wanted = loaded(SMOL), answers(plain, CASES)
    assert wanted[0][0] == smol_reference.tokens(PROMPT, 36) and not plain.handler.engine.report().drafted_tokens
    for case, own in zip(CASES, wanted, strict=True):
        model.handler.engine.report()
        assert answers(model, [case]) == [own]
        assert model.handler.engine.report().accepted_tokens >= 3, case
    assert answers(model, CASES) == wanted
