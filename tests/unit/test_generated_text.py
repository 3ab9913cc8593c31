"""Stop strings and tool calls are found in streamed text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.text import StopMatcher
from tiffin.engines.generation.tool_calls import ToolCallReader


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stops):
    whole, matcher, clear, found = "".join(pieces), StopMatcher(stops), "", None
    for piece in pieces:
        text, found = matcher.feed(piece)
        clear += text
        if found:
            break
    ends = [end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))]
    assert clear + (found or matcher.held) == whole[: ends[0] if ends else None]
    assert bool(found) == bool(ends)


CALL = '{"name": "weather", "arguments": {"city": "Zürich </tool_call>"}}'
ARGUMENTS = {"city": "Zürich </tool_call>"}


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "", 2),
        (f"Let me look. <tool_call>{CALL}</tool_call> Done.", "Let me look. Done.", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]weather[ARGS]{json.dumps(ARGUMENTS)}", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (f"[1] <tool_call> is it: <tool_call>{CALL} and <tool_call>{CALL}", "[1] <tool_call> is it: and ", 2),
        (json.dumps({"name": "weather", "arguments": json.dumps(ARGUMENTS)}), "", 1),
        (*['{"name": "weather", "arguments": {"x": 1e999}}'] * 2, 0),
        *((text, text, 0) for text in ("a < b <tool", ' {"name": "Ann", "arguments": {}}', "<tool_call>{", "[1] It")),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_tool_calls_are_read_however_the_text_is_cut(text, content, calls, size):
    reader = ToolCallReader(["weather"])
    passed = "".join(reader.feed(text[at : at + size]) for at in range(0, len(text), size))
    rest, found = reader.end()
    assert passed + rest == content
    assert [(call.name, json.loads(call.arguments)) for call in found] == [("weather", ARGUMENTS)] * calls
