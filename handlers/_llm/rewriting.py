"""Rewrites the messages and tools that a chat template would drop or refuse, in a form that it shows."""

import hashlib
import json
from typing import Any

from .template import ChatTemplate, Message

_TOOLS_INTRODUCTION = (
    "You can call these functions:\n{}\n"
    'To call one, reply with <tool_call>\n{{"name": its name, "arguments": a JSON object}}\n</tool_call>'
)
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def rewritten(turns: list[Message], tools: list[Any], template: ChatTemplate) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages, and the tools as an argument of apply_chat_template if the template takes them so."""
    options = {}
    if tools and template.shows_tools:
        filler = {} if template.shows_bare_tools else _EMPTY_FUNCTION
        options["tools"] = [tool | {"function": filler | tool["function"]} for tool in tools]
    if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
        if not (template.shows_calls if options else template.shows_calls_without_tools):
            _write_calls_as_text(turns)
        else:
            turns = _with_calls_shown(turns, template)
    turns = _with_roles_alternating(_with_system_shown(turns, template), template)
    if tools and not options:
        functions = [tool["function"] for tool in tools]
        if template.shows_system_tools:
            turns = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
            turns[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        else:  # The tools are listed in the first message, because some templates refuse a system message.
            listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
            turns[0]["content"] = _joined([turns[0]["content"], _TOOLS_INTRODUCTION.format(listed)])
    return turns, options


def _with_system_shown(turns: list[Message], template: ChatTemplate) -> list[Message]:
    """Joins the system messages, which agent frameworks send several of. Without that role, the user says them."""
    system = [turn for turn in turns if turn["role"] == "system"]
    others = [turn for turn in turns if turn["role"] != "system"]
    is_only_first = len(system) == 1 and system[0] is turns[0]
    has_results = any(turn["role"] == "tool" for turn in turns)
    is_shown = template.shows_system_before_result if has_results else template.shows_system
    if not system or (is_shown and (is_only_first or template.shows_later_system)):
        return turns
    content = _joined([turn["content"] for turn in system])
    if is_shown:
        return [system[0] | {"content": content}, *others]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined([content, others[0]["content"]])}, *others[1:]]
    return [{"role": "user", "content": content}, *others]


def _with_roles_alternating(turns: list[Message], template: ChatTemplate) -> list[Message]:
    """Joins the messages that Gemma's and Mistral's templates refuse in a row. Anthropic's clients send such."""
    runs: list[list[Message]] = []
    for turn in turns:
        roles = runs[-1][0]["role"] if runs else None, turn["role"]
        if roles == ("tool", "user"):
            joins = not template.shows_user_after_result
        else:
            is_repeat = roles in (("user", "user"), ("assistant", "assistant")) and "tool_calls" not in runs[-1][-1]
            joins = is_repeat and not template.shows_repeated_roles
        if not joins:
            runs.append([])
        runs[-1].append(turn)
    return [
        run[-1] | run[0] | {"content": _joined([each["content"] for each in run])} if run[1:] else run[0]
        for run in runs
    ]


def _with_calls_shown(turns: list[Message], template: ChatTemplate) -> list[Message]:
    if not template.takes_any_call_id:
        for turn in turns:
            for holder, key in ((turn, "tool_call_id"), *((call, "id") for call in turn.get("tool_calls", ()))):
                if key in holder and not (len(given := str(holder[key])) == 9 and given.isalnum()):
                    holder[key] = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
    return turns if template.shows_parallel_calls else _one_call_a_turn(turns)


def _one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Gives each call a message of its own, which its result follows. Llama 3 and gpt-oss show only one."""
    ordered: list[Message] = []
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            ordered.append(turn)
            continue
        places, first = {str(call.get("id")): place for place, call in enumerate(calls)}, at
        rounds = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        rounds[0][0] = turn | {"tool_calls": calls[:1]}
        while at < len(turns) and turns[at]["role"] == "tool":
            place = places.get(str(turns[at].get("tool_call_id", "")), min(at - first, len(calls) - 1))
            rounds[place].append(turns[at])
            at += 1
        ordered += (each for messages in rounds for each in messages)
    return ordered


def _write_calls_as_text(turns: list[Message]) -> None:
    def tagged(tag: str, content: Any) -> Any:
        return _joined([f"<{tag}>", content, f"</{tag}>"], "\n")

    kept: list[Message] = []
    for at, turn in enumerate(turns):
        written = (json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", ()))
        if calls := [tagged("tool_call", each) for each in written]:
            turn["content"] = _joined([turn["content"], *calls])
        if turn["role"] != "tool":
            kept.append(turn)
        elif at and turns[at - 1]["role"] == "tool":  # Some templates refuse two messages of the user's in a row.
            kept[-1]["results"].append(tagged("tool_response", turn["content"]))
        else:
            kept.append({"role": "user", "results": [tagged("tool_response", turn["content"])]})
    turns[:] = [each if "content" in each else {"role": "user", "content": _joined(each["results"])} for each in kept]


def _joined(contents: list[Any], gap: str = "\n\n") -> Any:
    """Joins contents, each of which is a text or a list of parts."""
    if all(isinstance(each, str) for each in contents):
        return gap.join(filter(None, contents))
    listed = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents if each)
    return [part for parts in listed for part in parts]
