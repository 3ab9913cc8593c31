"""Generated text fits its schema or pattern, and no schema holds up the other requests."""

import json
import re
import threading
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.helpers.completions import choices, completion, user
from tests.helpers.language import tiny_language_model
from tests.support import Loaded, refusal
from tiffin.engines.generation import grammar
from tiffin.errors import BadInput


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_language_model(tmp_path_factory.mktemp("model"), "LlamaForCausalLM", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return Loaded(folder, tiffin_engine="torch")


def held_to(rule):
    return {"grammar": {"type": "regex" if isinstance(rule, str) else "json", "value": rule}}


def generated(model, rule, count=60, **options):
    (choice,) = choices(model, [completion("a", count, **held_to(rule), **options)])
    return choice.text, choice.finish


def token(model, text):
    (only,) = model.handler.tokenizer.encode(text)
    return only


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "enum": [1234567890123456789]},
        {"const": -(2**53) - 1},
        {"properties": {"default": {"const": {"ids": [2**53 + 1]}}}},
        {"$ref": "#/$defs/enum", "$defs": {"enum": {"enum": ["a", 10**30 + 1]}}},
    ],
)
def test_a_number_that_would_be_rounded_is_refused(model, schema):
    assert "enum or const" in refusal(model, "a", **held_to(schema))
    assert "enum or const" in refusal(model, "a", grammar={"type": "json", "value": json.dumps(schema)})


def test_large_numbers_stay_within_their_bounds(model):
    assert generated(model, {"const": 2**53 - 1}) == ("9007199254740991", "stop")
    assert "cannot be enforced" in refusal(
        model, "a", **held_to({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1})
    )
    for bounds in (
        {"minimum": 1234567890123456789, "maximum": 1234567890123459900},
        {"exclusiveMinimum": -1234567890123459900, "exclusiveMaximum": -1234567890123456789},
        {"minimum": -(2**63), "maximum": 2**63 - 1},
    ):
        for digits in ("0123456789", "9876543210"):  # These favour the lowest digits, and then the highest.
            bias = {token(model, digit): 100 - 10 * at for at, digit in enumerate(digits)}
            schema = {"type": "integer", **bounds}
            jsonschema.validate(json.loads(generated(model, schema, logit_bias=bias)[0]), schema)


def test_one_of_is_enforced_or_refused(model):
    assert "write anyOf" in refusal(model, "a", **held_to({"oneOf": [{"type": "integer"}, {"type": "number"}]}))
    kinds = [{"type": "object", "properties": {"kind": {"const": each}}, "required": ["kind"]} for each in "ab"]
    schema = {"oneOf": [each | {"additionalProperties": False} for each in kinds]}
    jsonschema.validate(json.loads(generated(model, schema)[0]), schema)


def test_a_union_whose_tags_have_defaults(model):
    def kind(tag):
        return pydantic.create_model(tag, __config__={"extra": "forbid"}, kind=(Literal[tag], tag))

    adapter = pydantic.TypeAdapter(Annotated[kind("cat") | kind("dog"), pydantic.Field(discriminator="kind")])
    text, _ = generated(model, adapter.json_schema(), logit_bias={token(model, "}"): 100})
    assert adapter.validate_json(text).kind in ("cat", "dog")


def test_a_stop_leaves_no_half_value(model):
    value = {"a": "x, y"}
    for stops in ({"stop_token_ids": [token(model, ",")]}, {"stop": [",", '"', "}"]}, {"stop_strings": ["x"]}):
        assert generated(model, {"const": value}, **stops) == (json.dumps(value), "stop")
    clock = {"type": "function", "function": {"name": "clock"}}
    (choice,) = choices(model, [completion(user("a"), 60, tools=[clock], tool_choice="required", stop=",")])
    assert [part.name for part in choice.parts] == ["clock"]


def test_a_stop_counts_where_the_text_is_whole(model):
    comma = token(model, ",")
    options = {"logit_bias": {comma: 100}}
    for stops in ({"stop": ","}, {"stop_token_ids": [comma]}):
        assert generated(model, "a,b(,c)*", **stops, **options) == ("a,b", "stop")
    assert generated(model, "a,b,(c,)*", stop=",", include_stop_str_in_output=True) == ("a,b,", "stop")
    assert generated(model, "7+", stop_token_ids=[comma], **options) == ("7", "stop")


def calling(count, arguments="{}"):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}]


@pytest.mark.parametrize(
    ("inputs", "options", "limit"),
    [
        ("a", held_to({"properties": {str(at): True for at in range(10_000)}}), "2500 properties"),
        ("a", held_to({"required": [str(at) for at in range(20_000)]}), "2500 required"),
        ("a", held_to("((a{100}){100}){100}"), "repeats"),
        ("a", held_to({"items": {"pattern": r"b(([)]{100}|c){100,}){100}"}}), "repeats"),
        (calling(50_000), {}, "may have 10000"),
        (user("") * 50_000, {}, "may have 10000"),
        (calling(3, json.dumps([0] * 100_000)), {}, "JSON values"),
        (user("a"), {"tools": [{"function": {"name": "f", "parameters": {"enum": [0] * 10**6}}}]}, "JSON values"),
    ],
)
def test_what_would_stall_the_others_is_refused(model, inputs, options, limit):
    assert limit in refusal(model, inputs, **options)


def test_ordinary_patterns_are_taken(model):
    for pattern in (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", r"a/b\.\x{100}{2}\n", "a\nb(c{0,9000}){0,9000}d"):
        text, finish = generated(model, pattern, logit_bias={token(model, "d"): 100})
        assert finish == "stop" and re.fullmatch(pattern.replace(r"\x{100}", "\u0100"), text)


def test_a_long_stretch_with_no_choice_is_not_computed_ahead(model):
    schema = {"type": "array", "items": {"const": "a" * 9000}, "minItems": 9000}
    assert "no_forcing" in grammar.json_grammar(schema, {})
    assert "no_forcing" not in grammar.json_grammar({**schema, "items": {"const": "a"}, "minItems": 2}, {})
    assert generated(model, schema, 5)[0] == '["aaa'


def test_others_go_on_while_a_schema_compiles(model, monkeypatch):
    compile_now, may_compile = grammar.LLMatcher, threading.Event()

    class Slow:
        grammar_from_lark = staticmethod(compile_now.grammar_from_lark)

        def __new__(cls, *given, **options):
            assert may_compile.wait(10)
            return compile_now(*given, **options)

    monkeypatch.setattr(grammar, "LLMatcher", Slow)
    work, replies = model.work()
    for number, rule in enumerate(({"const": 1}, {"type": "cat"}, {"const": 2})):
        work.submit(number, replace(completion("a", 5, **held_to(rule)), stream=number == 1))
    work.submit(3, completion("b", 2))
    work.cancel(2)
    for _ in range(3):
        work.step()
    assert list(replies) == [3]
    may_compile.set()
    while work.delay() is not None:
        work.step()
    assert (replies[0][0].result[0].text, type(replies[1][0].error), 2 in replies) == ("1", BadInput, False)


def test_response_format_among_the_toolkits_parameters(model):
    shape = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": {"a": 1}}}}
    options = {"response_format": shape, "max_completion_tokens": 20, "return_full_text": False}
    assert model.ask("a", **options) == [{"generated_text": '{"a": 1}'}]
    assert "cannot be combined" in refusal(model, "a", num_beams=2, **options)
    assert "cannot be combined" in refusal(model, "a", **held_to("b"), **options)
