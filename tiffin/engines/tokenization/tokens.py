"""Turns a text or a pair into a model's token ids.

The model's own tokenizer splits the text. Cutting and framing are done here, so that we know when an input was
cut, and read no more of a huge text than the model will see.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import StringConstraints

from tiffin.engines.tokenization.templates import SECOND_TEXT, Filled, fill, template_key
from tiffin.errors import BadInput
from tiffin.messages import TokenIds

Text = str | tuple[str, str] | TokenIds
Side = Literal["left", "right"]
Role = Literal["query", "document"]
# A Split turns text into ids, without special tokens. Its flag says to read "[SEP]" and the like as ordinary text.
Split = Callable[[str, bool], list[int]]
# Each slot is a token id, FIRST or SECOND, with its token type.
FrameTemplate = list[tuple[int, int]]
FIRST, SECOND = -1, -2
UNPOOLED = 2  # In a mask, this marks a prompt's token that the model reads and the pooling leaves out.
# A stored path of a class may come with a model's files, so it can name only a tokenizer of the library's own.
TOKENIZER_PATH = r"^transformers(\.models\.\w+)?\.tokenization_\w+:\w+$"
TokenizerPath = Annotated[str, StringConstraints(pattern=TOKENIZER_PATH)]

MAX_CHARACTERS_READ = 1 << 20
# Tokens next to a cut in the text may differ from the whole text's. WordPiece's longest word is 100.
_CUT_MARGIN = 128
_CHARACTERS_PER_TOKEN = 8  # Few texts have more characters for each token.
_PARALLEL_TEXTS = 64


class Expansion(NamedTuple):
    """ColBERT pads a query with a token of its own, and those places get vectors too."""

    length: int
    token: int
    attended: bool
    side: Side


class SkipList(NamedTuple):
    """Says which tokens of a multi-vector model get no vector."""

    ids: list[int]
    roles: list[str]
    only_ids: list[int]  # If there are any, a document keeps no other tokens.

    def kept(self, ids: list[int], role: Role | None) -> list[int]:
        skipped = set(self.ids if (role or "document") in self.roles else ())
        allowed = set(self.only_ids if self.only_ids and role != "query" else ids) - skipped
        return [at for at, token in enumerate(ids) if token in allowed]


@dataclass(frozen=True)
class TokenLayout:
    """Says how a model wants its tokens framed, cut and padded."""

    single: FrameTemplate
    pair: FrameTemplate
    vocab_size: int
    pad_id: int
    uses_types: bool
    default_limit: int  # This is the tokenizer's limit, which `truncation: true` means. The model may take more.
    truncation_side: Side = "right"
    padding_side: Side = "right"
    strips: bool = False
    # These are the rows of the model's own tables, which a tokenizer may outgrow. 0 is unknown.
    embedded_tokens: int = 0
    embedded_types: int = 0
    # The rest is for sentence-transformers' models.
    limits: dict[str, int] = field(default_factory=dict)  # This is the limit of each role, if they differ.
    templates: dict[str, str] = field(default_factory=dict)  # A chat template takes the place of the frames.
    expansion: Expansion | None = None
    skip_list: SkipList | None = None
    pools_prompt: bool = True
    special_ids: list[int] = field(default_factory=list)  # Only a pooling that leaves out the prompt needs these.
    takes_empty: bool = False

    @property
    def takes_pairs(self) -> bool:
        if self.templates:
            return SECOND_TEXT in self.templates[""]
        return not self.uses_types or not 0 < self.embedded_types <= max(kind for _, kind in self.pair)

    @property
    def masks_queries(self) -> bool:
        """Says whether a query with a prompt has a mask that no plain text has, so that a check must try one."""
        return bool(self.expansion) or not self.pools_prompt

    def require_embedded(self, ids: Any, types: Any) -> None:
        """Refuses ids or types that have no embedding. On a GPU, an index past a table would end the process."""
        highest = ids.max()
        if 0 < self.embedded_tokens <= highest:
            raise BadInput(
                f"an input has token {highest}, which the tokenizer knows and the model has no embedding for"
            )
        if self.uses_types and 0 < self.embedded_types <= types.max():
            raise BadInput("this model has no token type for the second text of a pair")


@dataclass(frozen=True)
class TokenOptions:
    # None cuts only what the model cannot take.
    truncation: Literal["longest_first", "only_first", "only_second", "do_not_truncate"] | None = None
    max_length: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool = True
    split_special_tokens: bool = False
    token_types: bool = True
    prompt: str = ""
    role: Role | None = None
    pad_to: int | Literal["default_limit"] = 0
    pad_to_multiple_of: int | None = None
    padding_side: Side | None = None

    def limit(self, max_tokens: int, default_limit: int) -> int:
        if self.truncation == "do_not_truncate":
            return max_tokens
        return min(max_tokens, self.max_length or (default_limit if self.truncation else max_tokens))


@dataclass(slots=True)
class Tokens:
    ids: list[int]
    types: list[int]
    mask: list[int]
    truncated: bool = False
    kept: list[int] | None = None  # If this is set, only the tokens at these places have a row in the output.


class RustSplit:
    def __init__(self, backend: Any) -> None:
        """Takes over a `tokenizers.Tokenizer`."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend

    def __call__(self, text: str, specials_as_text: bool) -> list[int]:
        self._backend.encode_special_tokens = specials_as_text
        return self._backend.encode(text, add_special_tokens=False).ids

    def encoding(self, text: str, add_special_tokens: bool) -> Any:
        self._backend.encode_special_tokens = False
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def in_parallel(self, texts: list[str], specials_as_text: bool) -> list[list[int]]:
        self._backend.encode_special_tokens = specials_as_text
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def library_split(tokenizer: Any) -> Split:
    """Returns a Split that works with any transformers tokenizer."""

    def split(text: str, specials_as_text: bool) -> list[int]:
        options = {"split_special_tokens": True} if specials_as_text else {}
        return tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    return split


def too_long(limit: int, length: int, whole: bool = True) -> BadInput:
    """Makes the error for a long input. A huge text is not read to its end, so its length is then a lower bound."""
    count = length if whole else f"at least {length}"
    return BadInput(
        f"it has {count} tokens, which is longer than the model's limit of {limit} tokens. "
        "To have it cut, set the parameter truncation to true, or start the server with TIFFIN_AUTO_TRUNCATE=1"
    )


class Tokenizer:
    def __init__(self, split: Split, layout: TokenLayout, max_tokens: int) -> None:
        self._split = functools.lru_cache(maxsize=2)(split)  # A ranking repeats its query in every pair.
        self.rust = split if isinstance(split, RustSplit) else None
        self.layout = layout
        self._max_tokens = max_tokens

    def encode_all(self, texts: Iterable[Text], options: TokenOptions) -> Iterator[Tokens]:
        """Splits a few texts at a time on all cores, which a GPU leaves free."""
        texts, most = iter(texts), _CHARACTERS_PER_TOKEN * options.limit(self._max_tokens, self.layout.default_limit)
        while group := list(islice(texts, _PARALLEL_TEXTS)):
            parts = {part for text in group if not isinstance(text, TokenIds) for part in self._parts(text, options)}
            short, known = [part for part in parts if len(part) <= most], {}  # A longer text is read only in part.
            if self.rust and len(short) > 1:
                known = dict(zip(short, self.rust.in_parallel(short, options.split_special_tokens), strict=True))
            yield from (self.encode(text, options, known) for text in group)

    def encode(self, text: Text, options: TokenOptions, known: Mapping[str, list[int]] | None = None) -> Tokens:
        """`known` holds texts that have been split already."""
        layout = self.layout
        most = layout.limits.get(options.role or "", self._max_tokens)
        limit = options.limit(most, layout.default_limit)
        tokens = (self._templated if layout.templates else self._framed)(text, options, limit, known or {})
        if not tokens.ids and not layout.takes_empty:
            raise BadInput("it is empty, and this model needs at least one token")
        if options.prompt and not layout.pools_prompt:
            self._mark_prompt(tokens, options)
        if (expansion := layout.expansion) and options.role == "query":
            _pad(tokens, expansion.length, expansion.side, expansion.token, int(expansion.attended))
        if layout.skip_list:
            tokens.kept = layout.skip_list.kept(tokens.ids, options.role)
        return self._padded(tokens, options)

    def _framed(self, text: Text, options: TokenOptions, limit: int, known: Mapping[str, list[int]]) -> Tokens:
        layout = self.layout
        template = layout.pair if isinstance(text, tuple) else layout.single
        if not options.add_special_tokens:
            template = [slot for slot in template if slot[0] < 0]
        room = limit - sum(token >= 0 for token, _ in template)
        if room < 1:
            raise BadInput(f"max_length={limit} leaves no room beside the model's special tokens")

        side = options.truncation_side or layout.truncation_side
        if isinstance(text, TokenIds):
            parts, whole = [self._given_ids(text.ids, options)], True
        else:
            parts, whole = self._read(self._parts(text, options), room, side, options, known)
        truncated = not whole or sum(map(len, parts)) > room
        if truncated and options.truncation == "do_not_truncate":
            raise too_long(limit, limit - room + sum(map(len, parts)), whole)
        if truncated:
            kept = _kept_lengths([len(part) for part in parts], room, options, limit)
            parts = [p[:n] if side == "right" else p[len(p) - n :] for p, n in zip(parts, kept, strict=True)]

        ids: list[int] = []
        types: list[int] = []
        for token, token_type in template:
            piece = [token] if token >= 0 else parts[token == SECOND]
            ids += piece
            types += [token_type if options.token_types else 0] * len(piece)
        return Tokens(ids, types, [1] * len(ids), truncated)

    def _templated(self, text: Text, options: TokenOptions, limit: int, known: Mapping[str, list[int]]) -> Tokens:
        """Cuts a long input at the end of its last text. The template's end stays, as the model answers there."""
        if isinstance(text, TokenIds):
            raise BadInput("this model takes text, not token ids")
        if options.truncation_side == "left" or options.truncation == "only_first":
            raise BadInput("this model has a template, so only the end of its last text can be cut")
        filled = self._filled(text, options)
        (ids,), whole = self._read(["".join(filled)], limit, "right", options, known)
        if truncated := not whole or len(ids) > limit:
            if options.truncation == "do_not_truncate":
                raise too_long(limit, len(ids), whole)
            ending = self._split(filled.ending, False)
            room = limit - len(ending)
            if room < 1 or len(self._read([filled.opening], room, "right", options, {})[0][0]) >= room:
                raise BadInput(f"what comes before its last text fills the limit of {limit} tokens")
            ids = ids[:room] + ending
        return Tokens(list(ids), [0] * len(ids), [1] * len(ids), truncated)

    def _filled(self, text: str | tuple[str, str], options: TokenOptions) -> Filled:
        if isinstance(text, tuple) and not self.layout.takes_pairs:
            raise BadInput("this model's template takes one text, not a pair")
        texts = [part.strip() if self.layout.strips else part for part in ((text,) if isinstance(text, str) else text)]
        return fill(self.layout.templates[template_key(options.role, options.prompt)], options.prompt, texts)

    def _mark_prompt(self, tokens: Tokens, options: TokenOptions) -> None:
        """Counts the prompt's tokens as sentence-transformers does: framed alone, less a special token at the end."""
        alone = self._framed("", replace(options, truncation=None), self._max_tokens, {}).ids
        count = len(alone) - any(token in self.layout.special_ids for token in alone[-1:])
        if count >= len(tokens.ids):
            raise BadInput("it has no token after the prompt, which this model's pooling leaves out")
        tokens.mask[:count] = [UNPOOLED] * count

    def _parts(self, text: str | tuple[str, str], options: TokenOptions) -> list[str]:
        if self.layout.templates:
            return ["".join(self._filled(text, options))]
        first, *second = (text,) if isinstance(text, str) else text
        return [part.strip() if self.layout.strips else part for part in (options.prompt + first, *second)]

    def _read(
        self, texts: list[str], room: int, side: Side, options: TokenOptions, known: Mapping[str, list[int]]
    ) -> tuple[list[list[int]], bool]:
        """Returns each text's ids, as far as is needed to cut them exactly, and whether that was to the end."""
        reach = _CHARACTERS_PER_TOKEN * (room + _CUT_MARGIN)
        while True:
            pieces = (text[:reach] if side == "right" else text[-reach:] for text in texts)
            parts = [known.get(piece) or self._split(piece, options.split_special_tokens) for piece in pieces]
            cut = [len(part) for part, text in zip(parts, texts, strict=True) if len(text) > reach]
            if not cut:
                return parts, True
            # Of a pair, the longer text gets the odd token, so we must know which that is.
            shorter = min(map(len, parts)) if len(parts) == 2 else 0
            if min(cut) >= max(room, shorter) + _CUT_MARGIN or reach >= MAX_CHARACTERS_READ:
                return parts, False
            reach = min(4 * reach, MAX_CHARACTERS_READ)

    def _given_ids(self, ids: list[int], options: TokenOptions) -> list[int]:
        size = self.layout.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise BadInput(
                f"its token ids are outside this model's vocabulary of {size}, so another tokenizer made them. "
                "Send text: with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        # Callers send ids with and without the special tokens. The template puts them back.
        frame = [token for token, _ in self.layout.single]
        before, after = frame[: frame.index(FIRST)], frame[frame.index(FIRST) + 1 :]
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        return self._split(options.prompt, False) + ids if options.prompt else ids

    def _padded(self, tokens: Tokens, options: TokenOptions) -> Tokens:
        """Adds the padding that the caller asked for, which shows in an answer with a row for each token."""
        length = max(
            len(tokens.ids), self.layout.default_limit if options.pad_to == "default_limit" else options.pad_to
        )
        if options.pad_to_multiple_of:
            length += -length % options.pad_to_multiple_of
        if length > self._max_tokens:
            raise BadInput(f"padding to {length} tokens passes the model's limit of {self._max_tokens}")
        _pad(tokens, length, options.padding_side or self.layout.padding_side, self.layout.pad_id, 0)
        return tokens


def _pad(tokens: Tokens, length: int, side: Side, token: int, seen: int) -> None:
    if (extra := length - len(tokens.ids)) > 0:
        at = 0 if side == "left" else len(tokens.ids)
        for values, filler in ((tokens.ids, token), (tokens.types, 0), (tokens.mask, seen)):
            values[at:at] = [filler] * extra


def _kept_lengths(lengths: list[int], room: int, options: TokenOptions, limit: int) -> list[int]:
    """Returns how many tokens of each text to keep, by transformers' truncation strategies."""
    strategy = options.truncation
    if strategy in ("only_first", "only_second"):
        index = int(strategy == "only_second")
        if index == len(lengths) or sum(lengths) - lengths[index] >= room:
            raise BadInput(f"truncation={strategy} cannot fit it into {limit} tokens")
        kept = list(lengths)
        kept[index] -= max(0, sum(lengths) - room)
        return kept
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
