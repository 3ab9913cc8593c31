"""These write reasoning and tool calls in each family's format, as its published chat template does."""

import json

from tiffin.messages import add_part

TOOLS = {
    "weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "array"}}}
}


def joined(parts):
    """Returns a pair for each whole part: a call's name and arguments, or another part's kind and text."""
    whole = []
    for part in parts:
        add_part(whole, part)
    return [(part.name or part.kind, part.text) for part in whole]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _each(write, gap=""):
    return lambda calls: gap.join(map(write, calls))


def _call(arguments, key="arguments"):
    return _json({"name": "weather", key: arguments})


def _tagged(arguments):
    values = {key: _json(each) if isinstance(each, list) else each for key, each in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _think(text):
    return f"<think>\n{text}\n</think>\n\n"


# Each family has the sign in its template, a writer of reasoning if it reasons, and a writer of calls of `weather`.
FAMILIES = {
    "qwen3": ("<think><tool_call>", _think, _each(lambda x: f"<tool_call>\n{_call(x)}\n</tool_call>", "\n")),
    "qwen3_5": ("<think><tool_call>", _think, _each(_tagged, "\n")),
    "gemma4": (
        "<|channel><|tool_call>",
        "<|channel>thought\n{}<channel|>".format,
        _each(lambda x: f"<|tool_call>call:weather{_gemma(x)}<tool_call|>"),
    ),
    "mistral": (
        "[THINK][TOOL_CALLS]",
        "[THINK]{}[/THINK]".format,
        _each(lambda x: f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_json(x)}"),
    ),
    "llama3": ("", None, _each(lambda x: _call(x, "parameters"), "; ")),
    "phi4": ("", _think, lambda calls: f"<|tool_call|>[{', '.join(map(_call, calls))}]<|/tool_call|>"),
    "gpt_oss": (
        "<|channel|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant".format,
        _each(
            lambda x: f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_json(x)}<|call|>",
            "<|start|>assistant",
        ),
    ),
}
