"""Reasoning is kept apart from the answer, and a schema binds only the answer."""

import copy
import json

import jsonschema
import pytest

from tests.helpers.answers import FAMILIES, TOOLS, joined
from tests.helpers.completions import choices, completion, user
from tests.helpers.language import byte_tokenizer
from tests.helpers.scripted import GREETING, GREETING_THOUGHT, THOUGHT
from tests.support import Loaded
from tiffin.engines.generation.answers.calls import CALL_MARKERS
from tiffin.engines.generation.answers.markup import markup_of
from tiffin.engines.generation.answers.parser import AnswerRules
from tiffin.engines.generation.grammar import Guide
from tiffin.engines.generation.sequence_state import Options, Prompt, SequenceState
from tiffin.engines.generation.vocabulary import Vocabulary

SCHEMA = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": TOOLS["weather"]}}
ARGUMENTS = {"city": "Zoë's 🎉 town", "days": 3, "more": [{"a": True}]}


@pytest.fixture(scope="module")
def vocabulary():
    """Has a token for each byte, and each family's markers as special tokens, which are hidden by default."""
    tokenizer = copy.deepcopy(byte_tokenizer())
    markups = [markup_of(template) for template, _, _ in FAMILIES.values()]
    marks = ["<think>", "</think>", "[THINK]", "[/THINK]", "<channel|>", "<|end|>", *CALL_MARKERS]
    tokenizer.add_tokens([*marks, *(mark for each in markups for mark in each.special_tokens)], special_tokens=True)
    return Vocabulary(tokenizer, len(tokenizer))


def generated(vocabulary, text, rules, start="open", **options):
    """Feeds the text's tokens as if they had been sampled, and fails on one that the mask forbids."""
    ids, end = vocabulary.encode_markup(text), vocabulary.ids_of(("<|im_end|>",)).pop()
    state = SequenceState(Prompt([5], 1000, start=start), Options(end_ids=(end,), answer=rules, **options), vocabulary)
    pieces = []
    for token in (*ids, end):
        allowed, banned = state.sequence.allowed, state.sequence.banned
        if token in banned or not (allowed is None or allowed[token // 8] >> token % 8 & 1):
            raise PermissionError(vocabulary.decode([token]))
        pieces.append(state.push(token))
        if pieces[-1].finish:
            return joined(part for piece in pieces for part in piece.parts), pieces[-1].finish
    raise AssertionError("the end token did not end the text")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_that_comes_byte_by_byte(vocabulary, family):
    template, write_thought, write_calls = FAMILIES[family]
    text = (write_thought("Zoë? 🎉") if write_thought else "") + write_calls([ARGUMENTS])
    (*thoughts, (name, arguments)), finish = generated(vocabulary, text, AnswerRules(markup_of(template), TOOLS))
    assert thoughts == ([("reasoning", "Zoë? 🎉")] if write_thought else [])
    assert (name, json.loads(arguments), finish) == ("weather", ARGUMENTS, "tool_calls")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4"])
def test_transformers_parser_reads_the_same(vocabulary, family):
    fallbacks = pytest.importorskip("transformers.cli.serving.utils")._RESPONSE_TEMPLATE_FALLBACKS
    own = next(each for types, each in fallbacks.items() if family in types)
    template, write_thought, write_calls = FAMILIES[family]
    text = write_thought("Hm.") + "I will look." + write_calls([ARGUMENTS, {"city": "Oslo"}])

    def read(text, **rules):
        parts, _ = generated(vocabulary, text, AnswerRules(markup_of(template), TOOLS, **rules))
        return [(kind, json.loads(text) if kind == "weather" else text.strip()) for kind, text in parts]

    calls = [("weather", ARGUMENTS), ("weather", {"city": "Oslo"})]
    assert read(text) == read(text, response_template=own) == [("reasoning", "Hm."), ("text", "I will look."), *calls]
    unknown = write_calls([{}]).replace("weather", "ann")
    assert read(unknown, response_template=own) == [("text", unknown)]


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "mistral", "gpt_oss"])
def test_a_schema_binds_only_the_answer(vocabulary, family):
    template, write_thought, _ = FAMILIES[family]
    markup, thought = markup_of(template), ("reasoning", "No } STOP")
    guide = Guide.compile_calls(SCHEMA, TOOLS, (), vocabulary)

    def read(text, start="open"):
        return generated(vocabulary, text, AnswerRules(markup, TOOLS), start, guide=guide, stop=("STOP",))

    before, answer, call = (
        write_thought(thought[1]),
        markup.before_answer + '{"ok": 1}',
        '{"name": "weather", "arguments": {}}',
    )
    assert read(answer) == ([("text", '{"ok": 1}')], "stop")
    assert read(before + answer) == read(before.removeprefix(markup.opener) + answer, "reasoning")
    assert read(before + answer) == ([thought, ("text", '{"ok": 1}')], "stop")
    assert read(before + markup.before_call + call) == ([thought, ("weather", "{}")], "tool_calls")
    for wrong in (before + "Yes", before + before, markup.opener + "Hm", before, markup.before_call + '{"ok": 1}'):
        with pytest.raises(PermissionError):
            read(wrong)
    with pytest.raises(PermissionError):
        read(before + answer, "after_reasoning")


@pytest.mark.parametrize("key", ["name", "note", "n"])
def test_tools_shut_out_no_answer_that_fits_the_schema(vocabulary, key):
    guide = Guide.compile_calls({"properties": {key: {"type": "string"}}, "required": [key]}, TOOLS, (), vocabulary)
    rules, answer = AnswerRules(markup_of(""), TOOLS), json.dumps({key: "we"})
    assert generated(vocabulary, answer, rules, guide=guide)[1] == "stop"
    assert generated(vocabulary, '{"name": "weather", "arguments": {}}', rules, guide=guide)[1] == "tool_calls"


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4", "mistral", "gpt_oss"])
def test_stop_strings_are_looked_for_only_in_the_answers_text(vocabulary, family):
    template, write_thought, write_calls = FAMILIES[family]
    markup, thought = markup_of(template), ("reasoning", "Hm.\nSo")
    stops = ("\n", "think", "THINK", "thought", "assistant", "final", "sl", "Wait!")

    def read(text):
        return generated(vocabulary, write_thought(thought[1]) + text, AnswerRules(markup, TOOLS), stop=stops)

    assert read(markup.before_answer + "Yes.\nNo.") == ([thought, ("text", "Yes.")], "stop")
    assert read(markup.before_answer + "Wait") == ([thought, ("text", "Wait")], "stop")
    call = ("weather", '{"city": "Oslo"}')
    assert read(write_calls([{"city": "Oslo"}])) == ([thought, call], "tool_calls")
    if not markup.has_channels:
        assert read("Wait" + write_calls([{"city": "Oslo"}])) == ([thought, ("text", "Wait"), call], "tool_calls")


@pytest.mark.parametrize("close", [{"close": "(/)"}, {"close": ["(/", "(/)"]}, {"close_pattern": r"\(/\)"}])
def test_a_budget_ends_reasoning_as_the_response_template_does(vocabulary, close):
    pytest.importorskip("transformers.utils.chat_parsing")
    fields = {"reasoning_content": {"open": "(r)", "content": "text", **close}, "content": {"content": "text"}}
    own = {"start_anchor": "(start)", "fields": fields}
    rules = AnswerRules(markup_of(""), max_reasoning_tokens=2, response_template=own)
    assert generated(vocabulary, "(r)ab(/)Yes", rules) == ([("reasoning", "ab"), ("text", "Yes")], "stop")
    if "close" in close:
        with pytest.raises(PermissionError):
            generated(vocabulary, "(r)abc(/)Yes", rules)


def test_a_model_that_reasons(scripted):
    def ask(count=40, **parameters):
        (choice,) = choices(scripted, [completion(user("Hi"), count, **parameters)])
        return joined(choice.parts), choice.finish

    greeting = [("reasoning", GREETING_THOUGHT), ("text", GREETING)]
    assert ask() == ask(reasoning_effort="high") == ask(stop=["hello"]) == (greeting, "stop")
    assert (
        ask(reasoning_effort="none") == ask(chat_template_kwargs={"enable_thinking": False}) == (greeting[1:], "stop")
    )
    assert ask(2) == (greeting[:1], "length")
    call = [("reasoning", THOUGHT), ("weather", '{"city": "Oslo"}')]
    for options in ({}, {"tool_choice": "required"}, {"response_format": FORMAT}):
        assert ask(tools=[WEATHER], **options) == (call, "tool_calls")
    assert ask(tools=[WEATHER], thinking_token_budget=1) == ([("reasoning", "I need"), call[1]], "tool_calls")


def test_a_pattern_that_cannot_be_enforced_spoils_no_other_tool(scripted):
    schema = {"properties": {"to": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.com$"}}}

    def reply(**function):
        tools = [WEATHER, {"function": {"name": "mail", "parameters": schema, **function}}]
        return scripted.replies([completion(user("Hi"), 40, tools=tools, tool_choice="required")])[0]

    assert joined(reply().result[0].parts)[-1] == ("weather", '{"city": "Oslo"}')
    assert all(word in str(reply(strict=True).error) for word in ("'mail'", "look-around"))
    assert all(word in str(reply(parameters={"not": {"const": 1}}).error) for word in ("'mail'", "not"))


def test_vllms_structured_outputs(scripted):
    def text(**given):
        return choices(scripted, [completion("Hi", 40, structured_outputs=given)])[0].text

    assert text(choice=["a.(b) c+"]) == "a.(b) c+"
    assert text(regex="x{3}") == "xxx"
    jsonschema.validate(json.loads(text(json=SCHEMA)), SCHEMA)


def test_a_models_own_response_template_reads_a_format_that_we_lack(scripted):
    pytest.importorskip("transformers.utils.chat_parsing")
    fields = {"reasoning_content": {"open": "Hello", "close": ",", "content": "text"}, "content": {"content": "text"}}
    model = Loaded(scripted.settings.hf_model_id, tiffin_engine="torch")
    tokenizer = model.handler.tokenizer
    tokenizer.response_template = {"start_anchor": "(greet)", "fields": fields}
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "invoke>").replace("| tojson", "| string")
    (choice,) = choices(model, [completion(user("Hi"), 9, chat_template_kwargs={"enable_thinking": False})])
    assert joined(choice.parts) == [("reasoning", "there"), ("text", "Zoë.")]
