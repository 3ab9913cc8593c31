"""Reads one tool call in any family's format, and writes its arguments as JSON while they arrive."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tiffin.engines.generation.answers.parts import PartWriter, as_json
from tiffin.engines.generation.answers.scanner import SPACE, Reading, Scanner

# Qwen and Hermes write the first, then come Mistral, Granite and Phi-4, Llama 3, and Gemma 4.
OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>", "<|tool_call>")
CLOSERS = ("</tool_call>", "<|/tool_call|>", "<tool_call|>")
_GEMMA_QUOTE = '<|"|>'
CALL_MARKERS = (*OPENERS, *CLOSERS, _GEMMA_QUOTE, "[ARGS]", "[CALL_ID]")

_NAME = re.compile(r"[\w.-]*")
_FIRST_KEYS = tuple(f'"{key}"' for key in ("name", "type", "id", "function", "arguments", "parameters"))
_BEFORE_ARGUMENTS = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)
_PARAMETER_ENDS = ("\n</parameter>", "</parameter>")
_GEMMA_SIGNS = (
    *"{}[],:",
    '"',
    '<|"',
    "<tool_call|>",
)  # Gemma's quote is found by its start, since it holds a plain one.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print values as Python does.
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class CallReader:
    def __init__(self, scanner: Scanner, writer: PartWriter, tools: Mapping[str, dict[str, Any]]) -> None:
        self._scanner = scanner
        self._writer = writer
        self._tools = tools

    def read(self) -> Reading[bool]:
        """Reads what follows an opener, and says whether it was a call. Once a listed tool is named, it is one."""
        scanner = self._scanner
        yield from scanner.span(SPACE)
        marker = yield from scanner.accept("<function=", "call:", "[")
        yield from scanner.span(SPACE)
        if not (name := (yield from scanner.span(_NAME))):
            return (yield from scanner.peek()) == "{" and (yield from self._json_call())
        if marker == "<function=":
            if not ((yield from scanner.accept(">")) and self._writer.begin_call(name)):
                return False
            yield from self._tagged_arguments(self._tools[name])
            return True
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.span(_NAME)
        yield from scanner.accept("[ARGS]")
        yield from scanner.span(SPACE)
        if marker == "[" or (yield from scanner.peek()) != "{" or not self._writer.begin_call(name):
            return False
        yield from self._gemma_arguments() if marker else scanner.json_value(self._writer.arguments)
        return True

    def _json_call(self) -> Reading[bool]:
        """Streams the arguments if the name comes before them. Otherwise the call is read whole."""
        scanner = self._scanner
        held = [scanner.take(), (yield from scanner.span(SPACE)), (yield from scanner.accept(*_FIRST_KEYS))]
        if not held[-1]:  # An answer in JSON is let through at once.
            return False
        is_whole = yield from scanner.json_value(held.append, 1, pauses_within=1)
        if not is_whole and (yield from scanner.peek()) == "{":
            if (named := _BEFORE_ARGUMENTS.fullmatch("".join(held))) and self._writer.begin_call(named[1]):
                if (yield from scanner.json_value(self._writer.arguments)):
                    yield from scanner.json_value(lambda _: None, 1)
                return True
            yield from scanner.json_value(held.append, 1)
        try:
            return self._writer.whole_call(json.loads("".join(held)))
        except (ValueError, RecursionError):
            return False

    def _tagged_arguments(self, schema: dict[str, Any]) -> Reading[None]:
        """Reads Qwen3.5's parameters. A string has no quotes there, so only the schema tells "1" from 1."""
        scanner, write, separator = self._scanner, self._writer.arguments, ""
        write("{")
        while True:
            yield from scanner.span(SPACE)
            if (marker := (yield from scanner.accept("<parameter=", "</function>", "</tool_call>"))) != "<parameter=":
                return write("}" * bool(marker))
            key, _ = yield from scanner.before((">",))
            write(f"{separator}{as_json(key)}: ")
            yield from scanner.accept("\n")  # Any further white space belongs to the value, as in a line of code.
            properties, separator = schema.get("properties"), ", "
            types = set(_types(properties.get(key) if isinstance(properties, dict) else None, schema, set()))
            if types == {"string"}:
                yield from self._string(_PARAMETER_ENDS)
            else:
                text, marker = yield from scanner.before(_PARAMETER_ENDS)
                write(_typed(text, types) if marker else "")

    def _gemma_arguments(self) -> Reading[None]:
        """Reads Gemma 4's object, whose keys are bare and whose strings lie between two special tokens."""
        scanner, write, depth = self._scanner, self._writer.arguments, 0
        while True:
            word, sign = yield from scanner.before(_GEMMA_SIGNS)
            if not sign or sign in CLOSERS:
                return
            if word := word.strip():
                write(as_json(word) if sign == ":" else _typed(word, set()))
            if sign == '<|"':
                yield from scanner.accept("|>")
                yield from self._string((_GEMMA_QUOTE,))
                continue
            write(sign + " " * (sign in ",:"))
            if sign == '"':
                yield from scanner.json_string(write)
            if not (depth := depth + (sign in "{[") - (sign in "}]")):
                return

    def _string(self, ends: tuple[str, ...]) -> Reading[None]:
        """Writes plain text as a JSON string. One that is cut short stays open, so that it cannot pass for whole."""
        write = self._writer.arguments
        write('"')
        if (yield from self._scanner.until(ends, lambda text: write(as_json(text)[1:-1]))):
            write('"')


def _types(schema: Any, root: dict[str, Any], seen: set[str]) -> Iterator[str]:
    """Yields the JSON types that a schema names. An integer counts as a number."""
    if not isinstance(schema, dict):
        return
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen and len(seen) < 64:
        seen.add(reference)
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _types(target, root, seen)
    names = [*_as_list(schema.get("type")), *(["null"] if schema.get("nullable") else [])]
    yield from ("number" if name == "integer" else name for name in names if isinstance(name, str))
    for value in (*_as_list(schema.get("enum")), *([schema["const"]] if "const" in schema else [])):
        yield _JSON_TYPES.get(type(value), "null")
    for keyword in ("anyOf", "oneOf", "allOf"):
        for branch in _as_list(schema.get(keyword)):
            yield from _types(branch, root, seen)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for a value that has no quotes. It is a string unless it reads as another allowed type."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        kind = _JSON_TYPES.get(type(value), "null")
        if kind != "string" and (kind in types or "string" not in types):
            return as_json(value)
    return as_json(text)
