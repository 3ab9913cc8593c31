"""Holds a text to a JSON schema, a regular expression or a call of a tool, with llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher

from tiffin.engines.generation.batcher import Bits
from tiffin.engines.generation.vocabulary import Vocabulary
from tiffin.errors import BadInput, TooLarge

_MAX_OBJECTS = 1500
_MAX_CHARACTERS = 250_000
_MAX_DEPTH = 64
_MAX_PATTERN_CHARACTERS = 10_000
# Given free white space, a model may write nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def json_grammar(schema: dict[str, Any] | None, tools: dict[str, dict[str, Any]]) -> str:
    """Either a value of the schema, or a call of one of the tools, given by name with their arguments' schemas."""
    schemas = [*tools.values(), *([] if schema is None else [schema])]
    _require_small(schemas)
    calls = [json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools]
    choices = [f'{calls[at]} value{at} "}}"' if at < len(calls) else f"value{at}" for at in range(len(schemas))]
    # Each schema is a grammar of its own, so that its $ref still finds its $defs.
    rules = [f"value{at}: %json {json.dumps({**each, 'x-guidance': _JSON_STYLE})}" for at, each in enumerate(schemas)]
    return LLMatcher.grammar_from_lark("\n".join([f"start: {' | '.join(choices)}", *rules]))


def regex_grammar(pattern: str) -> str:
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise TooLarge(f"a pattern may have {_MAX_PATTERN_CHARACTERS} characters")
    return LLMatcher.grammar_from_regex(pattern)


def _require_small(schemas: list[dict[str, Any]]) -> None:
    """Compiling holds up every stream, and a long chain of references would overflow llguidance's stack."""
    level: list[Any] = schemas
    objects = size = 0
    for _ in range(_MAX_DEPTH):
        objects += sum(isinstance(each, dict) for each in level)
        size += sum(len(each) if isinstance(each, str) else 4 for each in level)
        if objects > _MAX_OBJECTS or size > _MAX_CHARACTERS:
            limits = f"{_MAX_OBJECTS} JSON objects and {_MAX_CHARACTERS} characters"
            raise TooLarge(f"a request's schemas may have {limits}")
        members = ((*x, *x.values()) if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        level = [member for some in members for member in some]
    if level:
        raise BadInput(f"a schema is nested more than {_MAX_DEPTH} levels deep")


class Guide:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary) -> "Guide":
        if not vocabulary.guided:
            raise BadInput("this model's tokenizer cannot be held to a schema or a pattern")
        guide = cls(LLMatcher(vocabulary.guided, grammar, log_level=0), vocabulary)
        guide._require_sound()
        return guide

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._vocabulary)

    def allowed(self, ends: tuple[int, ...], early: bool) -> Bits:
        """An end token is allowed only where the text is whole and, if it is `early`, nothing else is."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: -(-self._vocabulary.size // 8)].copy()
        self._require_sound()
        for token in self._vocabulary.guided.eos_tokens:
            bits[token // 8 : token // 8 + 1] &= 0xFF ^ 1 << token % 8
        if self._matcher.is_accepting() and (not early or not bits.any()):
            for token in ends:
                bits[token // 8] |= 1 << token % 8
        return bits

    @property
    def done(self) -> bool:
        return self._matcher.is_stopped()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_sound()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            # Further lines quote the grammar.
            reason = self._matcher.get_error().strip().splitlines()[0][:300]
            raise BadInput(f"the schema or pattern cannot be enforced: {reason}")
