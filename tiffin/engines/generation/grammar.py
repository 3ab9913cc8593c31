"""Constrains a text to a JSON schema, a regular expression or a tool call, with llguidance."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from llguidance import LLMatcher, regex_to_lark

from tiffin.engines.generation.batcher import Bits
from tiffin.engines.generation.schemas import (
    make_exact,
    may_force_much,
    require_discriminators,
    require_small,
    require_small_pattern,
)
from tiffin.engines.generation.vocabulary import Vocabulary
from tiffin.errors import BadInput

# Given free white space, a model may generate nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Where the text has no choice, llguidance reads ahead to its end, within one step, to tokenize it canonically.
_NO_READING_AHEAD = '%llguidance {"no_forcing": true}\n'
_OVERLAPPING_ONE_OF = "a value could fit several branches of a oneOf; write anyOf, or require a const in each branch"

_compilers = ThreadPoolExecutor(2, "grammar")  # llguidance releases the GIL.


def json_grammar(schema: dict[str, Any] | None, tools: dict[str, dict[str, Any]]) -> str:
    """Makes a grammar for a value of the schema or a call of one tool. `tools` maps names to argument schemas."""
    schemas = [*tools.values(), *([] if schema is None else [schema])]
    require_small(schemas)
    # This is a copy, because the prompt shows the tools as the caller wrote them.
    schemas = json.loads(json.dumps(schemas))
    for each in schemas:
        make_exact(each)
        require_discriminators(each)
    calls = [json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools]
    choices = [f'{calls[at]} value{at} "}}"' if at < len(calls) else f"value{at}" for at in range(len(schemas))]
    # Each schema is a grammar of its own, so that its $ref still finds its $defs.
    rules = [f"value{at}: %json {json.dumps({**each, 'x-guidance': _JSON_STYLE})}" for at, each in enumerate(schemas)]
    lark = "\n".join([f"start: {' | '.join(choices)}", *rules])
    return LLMatcher.grammar_from_lark(_NO_READING_AHEAD * may_force_much(lark, schemas, []) + lark)


def regex_grammar(pattern: str) -> str:
    require_small_pattern(pattern)
    lark = f"start: /{regex_to_lark(pattern, '')}/"
    return LLMatcher.grammar_from_lark(_NO_READING_AHEAD * may_force_much(lark, [], [pattern]) + lark)


class Guide:
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, mask: bytes | None = None) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._mask = mask  # This is the next token's mask, once it is known.

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary) -> "Future[Guide]":
        """Compiles the grammar and its first mask on another thread, while the engine goes on."""
        if not vocabulary.guided:
            raise BadInput("this model's tokenizer cannot be held to a schema or a pattern")

        def compiled() -> Guide:
            matcher = LLMatcher(vocabulary.guided, grammar, log_level=0)
            guide = cls(matcher, vocabulary, matcher.compute_bitmask())
            guide._require_valid()
            return guide

        return _compilers.submit(compiled)

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._vocabulary, self._mask)

    def allowed(self, ends: tuple[int, ...], early: bool) -> tuple[Bits, bool]:
        """Returns the next token's mask, and whether the text may end. If `early`, it ends only when it has to."""
        self._mask = self._mask or self._matcher.compute_bitmask()
        self._require_valid()
        bits = np.frombuffer(self._mask, np.uint8)[: -(-self._vocabulary.size // 8)].copy()
        for token in self._vocabulary.guided.eos_tokens:
            bits[token // 8 : token // 8 + 1] &= 0xFF ^ 1 << token % 8
        may_end = self._matcher.is_accepting() and (not early or not bits.any())
        for token in ends if may_end else ():
            bits[token // 8] |= 1 << token % 8
        return bits, may_end

    @property
    def done(self) -> bool:
        return self._matcher.is_stopped()

    def take(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)
        self._require_valid()

    def is_whole_after(self, text: str) -> bool:
        """Takes more text and says if it is complete. Use it on a copy that follows the output and gives no masks."""
        if text:
            self._matcher.consume_tokens(self._vocabulary.guided.greedy_tokenize(text))
        return self._matcher.is_accepting()

    def _require_valid(self) -> None:
        if self._matcher.is_error():
            # Further lines quote the grammar.
            reason = self._matcher.get_error().strip().splitlines()[0][:300]
            reason = _OVERLAPPING_ONE_OF if "coerce_one_of" in reason else reason
            raise BadInput(f"the schema or pattern cannot be enforced: {reason}")
