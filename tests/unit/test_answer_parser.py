"""A chat model's text is split into reasoning, text and tool calls, wherever the stream was cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.answers import FAMILIES, TOOLS, joined
from tiffin.engines.generation.answers.markup import markup_of
from tiffin.engines.generation.answers.parser import AnswerParser, AnswerRules


def parsed(pieces, template="", tools=TOOLS, start="open", **rules):
    parser = AnswerParser(AnswerRules(markup_of(template), tools, **rules), start)
    return joined([*(part for piece in pieces for part in parser.feed(piece)), *parser.feed("", is_last=True)])


CALL = '{"name": "weather", "arguments": {"city": "Zürich </tool_call>"}}'
ARGUMENTS = '{"city": "Zürich </tool_call>"}'
MADE = ("weather", ARGUMENTS)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", [MADE, MADE]),
        (f"Let me look. <tool_call>{CALL}</tool_call> Done.", [("text", "Let me look. "), MADE, ("text", "Done.")]),
        (f"Wait.\n\n<tool_call>{CALL}", [("text", "Wait."), MADE]),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", [MADE, MADE]),
        (f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", [MADE, MADE]),
        (f"<|python_tag|>{CALL}; {CALL}", [MADE, MADE]),
        (f" [{CALL}]", [MADE]),
        (f'{{"arguments": {ARGUMENTS}, "name": "weather"}}', [MADE]),
        (f'{{"type": "function", "function": {CALL}}}', [MADE]),
        (json.dumps({"name": "weather", "arguments": ARGUMENTS}), [MADE]),
        ('{"name": "weather"}', [("weather", "{}")]),
        (f"[1] <tool_call> is it: <tool_call>{CALL}", [("text", "[1] <tool_call> is it: "), MADE]),
        ('<tool_call>{"name": "weather", "arguments": {"a": 1</tool_call>', [("weather", '{"a": 1')]),
        ('<|tool_call>call:weather{city:"A, b",n:None}<tool_call|>', [("weather", '{"city": "A, b", "n": null}')]),
        (f"<think>\nSay <tool_call>{CALL}\n</think>\n\nNo", [("reasoning", f"Say <tool_call>{CALL}"), ("text", "No")]),
        ("<think>\n\n</think>\n\n Yes", [("text", "Yes")]),
        ("<think>Hm, </thi", [("reasoning", "Hm, </thi")]),
        *(
            (text, [("text", text)])
            for text in (
                "a < b <tool", ' {"name": "Ann", "arguments": {}}', "<tool_call>{", "[1] It", "Write <think>a</think>",
                "<tool_call><function=ann></function></tool_call>", '{"city": {"name": "weather"}}',
                "[weather]{}", "\n",
            )
        ),
    ],
)  # fmt: skip
def test_what_models_write(text, wanted):
    assert parsed([text]) == parsed(text) == wanted


def test_without_tools_a_call_is_text():
    assert parsed([f"<think>a</think><tool_call>{CALL}"], tools={}) == [
        ("reasoning", "a"),
        ("text", f"<tool_call>{CALL}"),
    ]


def test_only_the_first_call_is_kept_if_one_was_asked_for():
    assert parsed([f"<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>"], max_calls=1) == [MADE]


@pytest.mark.parametrize(
    ("template", "prompt_end", "continued", "text", "wanted"),
    [
        ("<think>", "assistant\n<think>\n", None, "a</think>b", [("reasoning", "a"), ("text", "b")]),
        ("<think>", "<think>\n\n</think>\n\n", None, "a</think>b", [("text", "a</think>b")]),
        ("<think>", "", "<think>So", "a</think>b", [("reasoning", "a"), ("text", "b")]),
        ("<think>", "", "It is", " <think>a", [("text", " <think>a")]),
        ("<|channel>", "<|channel>thought\n", None, "a<channel|>b", [("reasoning", "a"), ("text", "b")]),
        ("<|channel|>", "", "It is", " so<|end|>", [("text", " so")]),
        ("<|channel|>", "<|start|>assistant", None, "<|channel|>anal", []),
        ("<|channel|>", "<|start|>assistant", None, "No header", [("text", "No header")]),
        ("<|channel|>", "<|start|>assistant", None, " to=functions.weather<|channel|>commentary json<|message|>{}",
         [("weather", "{}")]),
    ],
)  # fmt: skip
def test_a_prompt_may_have_begun_the_answer(template, prompt_end, continued, text, wanted):
    assert parsed(text, template, start=markup_of(template).start(prompt_end, continued)) == wanted


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n  007\n\n", "  007\n"),
        ({"type": "integer"}, "\n7\n", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "null"]}, "None", None),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": "number"}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["1", "2"]}}}}
    ((_, arguments),) = parsed(f"<tool_call><function=f><parameter=a>{text}</parameter></function>", tools=tools)
    assert json.loads(arguments) == {"a": value}


words = st.text('ab é🎉\n"\\{}[]<>|,:/', max_size=12)
values = st.recursive(
    st.integers() | st.booleans() | st.none() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b c"]), inner),
    max_leaves=5,
)
calls = st.fixed_dictionaries({"city": words}, optional={"days": st.integers(), "more": st.lists(values, max_size=2)})


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(thought=words, made=st.lists(calls, min_size=1, max_size=2), cuts=st.sets(st.integers(0, 400)))
def test_a_stream_cut_anywhere_parses_as_the_whole_text(family, thought, made, cuts):
    template, write_thought, write_calls = FAMILIES[family]
    text = (write_thought(thought) if write_thought else "") + write_calls(made)
    whole = parsed([text], template)
    wanted = [("reasoning", thought.strip())] if write_thought and thought.strip() else []
    assert whole[: len(wanted)] == wanted
    assert [(name, json.loads(each)) for name, each in whole[len(wanted) :]] == [("weather", each) for each in made]
    assert parsed([text[start:end] for start, end in pairwise([0, *sorted(cuts), None])], template) == whole
    assert parsed(text, template) == whole
    for end in sorted(cuts)[:5]:  # A token limit may end the text anywhere too.
        assert parsed(text[:end], template) == parsed([text[:end]], template)


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_before_the_call_ends(family):
    template, _, write_calls = FAMILIES[family]
    text = write_calls([{"city": "Oslo and Pune"}])
    parser = AnswerParser(AnswerRules(markup_of(template), TOOLS), "open")
    assert joined(parser.feed(text[: text.index(" and")])) == [("weather", '{"city": "Oslo')]


MARKS = [
    *'{}[]"\\:, \n', "<tool_call>", "<|tool_call>", "[TOOL_CALLS]", "call:", "weather", "<function=", ">", "[ARGS]",
    "<parameter=", "</parameter>", '<|"|>', "<think>", "</think>", '"name": "weather"', '"arguments": ', "<|message|>",
    "<|end|>", "to=", "<|channel|>analysis",
]  # fmt: skip


@given(st.lists(st.sampled_from(MARKS)), st.sampled_from(["", "<|channel|>"]))
def test_any_jumble_of_markers_parses_the_same_whole_and_in_pieces(pieces, template):
    text = "".join(pieces)
    assert parsed(text, template) == parsed(pieces, template) == parsed([text], template)
