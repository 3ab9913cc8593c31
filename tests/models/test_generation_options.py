"""A request's generation options are honoured or refused."""

import transformers

from tests.helpers.completions import choices, completion, user
from tests.support import GPT2, Loaded, refusal
from tiffin.errors import BadInput
from tiffin.messages import Request


def test_each_request_samples_its_own_way(loaded, gpt2_reference):
    model, long = loaded(GPT2), "It was a quiet day. " * 20
    seeded = {"seed": 7, "temperature": 1.3, "top_p": 0.95, "presence_penalty": 1}
    cases = [
        ("I like", {"do_sample": False, "repetition_penalty": 1.5}),
        (long, {"do_sample": False}),
        ("It is the end of the", {"do_sample": False, "eos_token_id": 13, "min_new_tokens": 5}),
    ]
    requests = [completion(text, 16, **options) for text, options in cases]
    requests += [completion("I like", 16, **{**seeded, "seed": seed}) for seed in (7, 8)]
    *greedy, seven, eight = choices(model, requests)
    assert [each.text for each in greedy] == [gpt2_reference.text(text, 16, **options) for text, options in cases]
    assert seven.text == choices(model, [completion("I like", 16, **seeded)])[0].text != eight.text


def test_the_toolkits_options(loaded, gpt2_reference):
    reference = transformers.pipeline("text-generation", gpt2_reference.model, tokenizer=gpt2_reference.tokenizer)
    for inputs, options in [
        ("the sea", {"prefix": "Once upon a time, "}),
        ("One day", {"return_tensors": True}),
        ("", {}),
        ("It was late and", {"no_repeat_ngram_size": 2, "bad_words_ids": [[262]]}),
        (["Hi", "The train leaves at nine and"], {"num_beams": 3, "num_return_sequences": 2}),
    ]:
        options |= {"do_sample": False, "max_new_tokens": 7}
        wanted = reference(inputs or "<|endoftext|>", **options)
        wanted = wanted if inputs else [{"generated_text": wanted[0]["generated_text"].removeprefix("<|endoftext|>")}]
        assert loaded(GPT2).ask(inputs, **options) == wanted


def test_lengths(loaded):
    model, long = loaded(GPT2), "word " * 1100
    assert "1101 tokens" in refusal(model, long) and "1024" in refusal(model, long)
    assert "past the model's context" in refusal(model, "a b " * 500_000)
    assert "leaves no room" in refusal(model, "one two three", max_length=2)
    assert "no chat template" in refusal(model, user("Hi"))
    assert "vocabulary" in refusal(model, "a", logit_bias={"60000": 1})
    assert "needs as many num_beams" in refusal(model, "a", num_beams=2, n=3)
    assert "cannot be combined with details" in refusal(model, "a", num_beams=2, details=True)
    (reply,) = model.replies([completion(long, 100, truncate=1020, ignore_eos=True)])
    assert (len(reply.result[0].ids), reply.truncated, reply.unfinished) == (4, 1, 1)
    # Its task_specific_params say max_length 50.
    assert len(choices(model, [Request("one two", {"ignore_eos": True}, detailed=True)])[0].ids) == 48


def chained(links, depth):
    def link(at):
        schema = {"$ref": f"#/$defs/d{at + 1}"}
        for _ in range(depth):
            schema = {"type": "array", "items": schema}
        return schema

    return {"$ref": "#/$defs/d0", "$defs": {**{f"d{at}": link(at) for at in range(links)}, f"d{links}": {}}}


def test_what_would_stall_or_crash_the_runner_is_refused(loaded):
    model = loaded(GPT2)
    for schema in (chained(2000, 1), {"properties": {str(at): {} for at in range(10_000)}}, {"enum": ["a" * 10**6]}):
        assert "schemas may have" in refusal(model, "a", grammar={"type": "json", "value": schema})
    assert "nested" in refusal(model, "a", grammar={"type": "json", "value": '{"items":' * 900 + "{}" + "}" * 900})
    assert "would take" in refusal(Loaded(GPT2, tiffin_kv_cache_mb=20), "a " * 200, num_beams=8)
    assert "ignore_eos" in refusal(model, "a", num_beams=2, ignore_eos=True)
    for schema in (chained(745, 1), chained(29, 50), chained(1490, 0)):  # These are the deepest that are allowed.
        (reply,) = model.replies([completion("a", 1, grammar={"type": "json", "value": schema})])
        assert reply.result or isinstance(reply.error, BadInput)


def test_a_minimum_length_holds_under_a_pattern(loaded):
    options = {"grammar": {"type": "regex", "value": "a+"}, "min_tokens": 5, "logit_bias": {50256: 100}}
    assert len(choices(loaded(GPT2), [completion("b", 9, **options)])[0].ids) == 6
