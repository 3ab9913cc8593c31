"""Constrains a text to a JSON schema, a regular expression or a tool call, with llguidance."""

import json
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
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
    without_look_around,
)
from tiffin.engines.generation.vocabulary import Vocabulary
from tiffin.errors import BadInput, quoted

Tools = dict[str, dict[str, Any]]  # Each tool's name has the schema of its arguments.

# Given free white space, a model may generate nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Where the text has no choice, llguidance reads ahead to its end, within one step, to tokenize it canonically.
_NO_READING_AHEAD = '%llguidance {"no_forcing": true}\n'
_OVERLAPPING_ONE_OF = "a value could fit several branches of a oneOf; write anyOf, or require a const in each branch"

_compilers = ThreadPoolExecutor(2, "grammar")  # llguidance releases the GIL.


def json_grammar(schema: dict[str, Any] | None, tools: Tools) -> str:
    """Makes a grammar for a value of the schema or a call of one tool."""
    schemas = [*tools.values(), *([] if schema is None else [schema])]
    require_small(schemas)
    # This is a copy, because the prompt shows the tools as the caller wrote them.
    schemas = json.loads(json.dumps(schemas))
    for each in schemas:
        make_exact(each)
        require_discriminators(each)
    # The lexer is greedy, so a call's start is cut where JSON's is. One literal would shut out the schema's objects.
    starts = (("{", '"name"', ": ", json.dumps(name), ", ", '"arguments"', ": ") for name in tools)
    calls = [" ".join(map(json.dumps, lexemes)) for lexemes in starts]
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
        self.calls: Guide | None = None  # This takes over once the model has begun a tool call in its own markup.
        self._mask = mask  # This is the next token's mask, once it is known.

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary) -> "Future[Guide]":
        """Compiles the grammar and its first mask on another thread, while the engine goes on."""
        return _in_background(vocabulary, partial(cls._compiled, grammar, vocabulary))

    @classmethod
    def compile_calls(
        cls, schema: dict[str, Any] | None, tools: Tools, strict: Collection[str], vocabulary: Vocabulary
    ) -> "Future[Guide]":
        """Compiles a guide for a value of the schema or a call. The tools named in `strict` keep all their patterns."""

        def compiled(grammar: str, tools: Tools) -> Guide:
            guide = cls._compiled(grammar, vocabulary)
            guide.calls = guide.copy() if schema is None else cls._compiled(json_grammar(None, tools), vocabulary)
            return guide

        def compiled_or_eased(grammar: str) -> Guide:
            try:
                return compiled(grammar, tools)
            except BadInput:
                eased = {name: _eased(name, each, name in strict, vocabulary) for name, each in tools.items()}
                return compiled(json_grammar(schema, eased), eased)

        return _in_background(vocabulary, partial(compiled_or_eased, json_grammar(schema, tools)))

    @classmethod
    def _compiled(cls, grammar: str, vocabulary: Vocabulary, subject: str = "the schema or pattern") -> "Guide":
        matcher = LLMatcher(vocabulary.guided, grammar, log_level=0)
        guide = cls(matcher, vocabulary, matcher.compute_bitmask())
        guide._require_valid(subject)
        return guide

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

    def _require_valid(self, subject: str = "the schema or pattern") -> None:
        if self._matcher.is_error():
            # Further lines quote the grammar, except for the one that says what is wrong with a pattern.
            first, *others = self._matcher.get_error().strip().splitlines()
            reason = " ".join([first, *(line.removeprefix("error: ") for line in others if line.startswith("error: "))])
            reason = _OVERLAPPING_ONE_OF if "coerce_one_of" in reason else reason[:300]
            raise BadInput(f"{subject} cannot be enforced: {reason}")


def _in_background(vocabulary: Vocabulary, compiled: Callable[[], Guide]) -> Future[Guide]:
    if not vocabulary.guided:
        raise BadInput("this model's tokenizer cannot be held to a schema or a pattern")
    return _compilers.submit(compiled)


def _eased(name: str, schema: dict[str, Any], is_strict: bool, vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns a tool's schema without the patterns that llguidance lacks, or names the tool and what is wrong."""
    schema = schema if is_strict else without_look_around(schema)
    Guide._compiled(json_grammar(None, {name: schema}), vocabulary, f"the schema of the tool {quoted(name, 128)}")
    return schema
