"""One sequence's state on the host: turns its tokens into pieces of text, and knows when it ends."""

import secrets
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from tiffin.engines.generation.answers.library import LibraryParser
from tiffin.engines.generation.answers.markup import Start
from tiffin.engines.generation.answers.parser import AnswerParser, AnswerRules, StreamParser
from tiffin.engines.generation.answers.preamble import Preamble, bits_of
from tiffin.engines.generation.batcher import Logprobs, PlacedImages, Sample, Sampling, Sequence
from tiffin.engines.generation.grammar import Guide
from tiffin.engines.generation.text import Detokenizer, StopMatcher
from tiffin.engines.generation.vocabulary import Vocabulary
from tiffin.messages import Choice, Part, Token, add_part


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_tokens: int  # This limits the generated tokens, and 0 only scores the prompt.
    min_tokens: int = 0
    echo: str = ""
    media: dict[str, Any] = field(default_factory=dict)
    placed: PlacedImages = field(default_factory=PlacedImages)
    start: Start = "answer"


@dataclass(frozen=True)
class Options:
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    end_ids: tuple[int, ...] = ()
    shows_end: bool = False  # An end token may be plain text, such as a full stop.
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # Each token's logprob comes with this many alternatives.
    prompt_logprobs: bool = False
    guide: Future[Guide] | None = None
    answer: AnswerRules | None = None  # With these, the text is parsed into reasoning, text and tool calls.
    cache_salt: str = ""


class SequenceState:
    def __init__(self, prompt: Prompt, options: Options, vocabulary: Vocabulary, index: int = 0, draw: int = 0) -> None:
        """`index` numbers the texts of a request, and `draw` numbers those of one prompt."""
        self.index = index
        self.generated = 0
        self._prompt = prompt
        self._options = options
        self._vocabulary = vocabulary
        self._seed = secrets.randbits(53) if options.seed is None else options.seed
        self.sequence = Sequence(
            list(prompt.ids),
            max_length=len(prompt.ids) + prompt.max_tokens,
            sampling=options.sampling,
            seed=(self._seed % 2**64, draw),
            logprobs=options.logprobs,
            scores_prompt=options.prompt_logprobs,
            media=prompt.media,
            placed=prompt.placed,
            cache_salt=options.cache_salt,
        )
        self._may_end = True  # While this is false, a guide reads an end token as plain text.
        self._stops = StopMatcher(options.stop)
        self._parser: StreamParser | None = None
        self._preamble: Preamble | None = None
        self._reasoning_tokens = 0
        self._closing: list[int | None] = []  # These tokens are forced, to end reasoning that has spent its budget.
        self._has_calls = False
        hidden = vocabulary.special if options.skip_special_tokens else frozenset()
        guide = options.guide.result() if options.guide else None
        if (rules := options.answer) and rules.response_template and not guide:
            self._parser, hidden = LibraryParser(rules, vocabulary.decode(prompt.ids)), hidden & set(options.end_ids)
        elif rules:
            self._parser, hidden = AnswerParser(rules, prompt.start), hidden - vocabulary.ids_of(rules.markers)
            if guide and prompt.start != "answer":
                self._preamble, guide = Preamble(rules.markup, prompt.start, guide, vocabulary), None
        self._bind(guide)
        self._detokenizer = Detokenizer(vocabulary.decode, prompt.ids, hidden)
        self._scored = [vocabulary.token(prompt.ids[0], None)] if options.prompt_logprobs else []
        self._constrain()

    def take(self, sample: Sample) -> Choice | None:
        """Returns the piece of text for a new token. For a token of the prompt, it only records the score."""
        _, position, token, logprobs = sample
        is_new = position == len(self.sequence.tokens)
        if is_new and not self._prompt.max_tokens and len(self._scored) in (0, position):
            return replace(self._piece(), finish="length")
        if isinstance(token, Exception):
            raise token
        if not is_new:
            if logprobs and position == len(self._scored):  # A preempted sequence scores some positions again.
                self._scored.append(self._scored_token(token, logprobs))
            return None
        piece = self.push(token)
        if logprobs:
            piece.tokens = [self._scored_token(token, logprobs)._replace(text=piece.text)]
        return piece

    def push(self, token: int) -> Choice:
        piece, options = self._piece(), self._options
        piece.ids = [token]
        self.sequence.tokens.append(token)
        self.generated += 1
        ended = self._may_end and token in options.end_ids
        if self._preamble and (ended or not self._preamble.claims(token)):
            self._bind(self._preamble.answer)
        if self._guide and not ended:
            self._guide.take(token)
        done = ended or bool(self._guide and self._guide.done)
        last = done or self.generated >= self._prompt.max_tokens

        text = "" if ended and (self._guide or not options.shows_end) else self._detokenizer.push(token)
        text += self._detokenizer.flush() if last else ""
        if self._parser:
            stop = self._parse(self._parser, piece, text, last)
        else:
            piece.text, stop = self._up_to_stop(text)
            piece.text += self._stops.release() if last and not stop else ""
        piece.stopped_by = stop or (token if ended else None)
        if stop or last:
            piece.finish = "length" if not (stop or done) else "tool_calls" if self._has_calls else "stop"
        else:
            self._constrain()
        return piece

    def _bind(self, guide: Guide | None) -> None:
        """Holds the rest of the text to the guide."""
        self._guide = guide.copy() if guide else None
        # A stop string can begin within a token, so another guide follows the text that is let through.
        self._shown_guide = guide.copy() if guide and self._options.stop else None
        if guide:
            self._preamble = None

    def _parse(self, parser: StreamParser, piece: Choice, text: str, is_last: bool) -> str | None:
        """Fills in the piece's parts, and returns any stop string. Markup, reasoning and calls cannot hold one."""
        was_reasoning, stop = parser.is_reasoning, None
        for part in parser.feed(text, is_last):
            if part.kind == "text":
                part.text, stop = self._up_to_stop(part.text)
            else:
                add_part(piece.parts, Part("text", self._stops.release()))
            add_part(piece.parts, part)
            if stop:
                break
        if is_last and not stop:
            add_part(piece.parts, Part("text", self._stops.release()))
        piece.text = "".join(part.text for part in piece.parts if part.kind == "text")
        piece.reasoning_tokens = int(was_reasoning or parser.is_reasoning)
        self._reasoning_tokens += was_reasoning
        self._has_calls = self._has_calls or any(part.id for part in piece.parts)
        if self._preamble and was_reasoning and not parser.is_reasoning:
            self._preamble.end_reasoning()
        return stop

    def _constrain(self) -> None:
        """Sets which tokens may come next."""
        sequence, ends, early = self.sequence, self._options.end_ids, self.generated < self._prompt.min_tokens
        if self._preamble:
            self._bind(self._preamble.chosen)
        sequence.allowed, sequence.banned, self._may_end = None, (), True
        if (forced := self._closing_token()) is not None:
            sequence.allowed, self._may_end = bits_of([forced], self._vocabulary.size), False
        elif steering := self._guide or self._preamble:
            sequence.allowed, self._may_end = steering.allowed(ends, early)
            sequence.banned = ends if sequence.allowed is None else ()  # An answer must follow the reasoning.
        elif early:
            sequence.banned = ends

    def _closing_token(self) -> int | None:
        rules, parser = self._options.answer, self._parser
        if not (rules and parser and parser.is_reasoning) or rules.max_reasoning_tokens is None or self._guide:
            self._closing.clear()
            return None
        if not self._closing and self._reasoning_tokens >= rules.max_reasoning_tokens:
            # A free token follows, since transformers' parser may need it to see that the reasoning has ended.
            self._closing = [*self._vocabulary.encode_markup(parser.closer), None]
        return self._closing.pop(0) if self._closing else None

    def _up_to_stop(self, text: str) -> tuple[str, str | None]:
        """Splits text at a stop string. One is ignored before `min_tokens`, or where a guide's text is unfinished."""
        clear, skipped = "", ""
        while True:
            more, stop = self._stops.feed(text)
            clear, text = clear + skipped + more, ""
            included = stop if stop and self._options.include_stop else ""
            whole = not self._shown_guide or self._shown_guide.is_whole_after(more + included)
            if not stop or (whole and self.generated > self._prompt.min_tokens):
                return clear + included, stop
            if self._shown_guide and not included:
                self._shown_guide.is_whole_after(stop)
            skipped = stop

    def _piece(self) -> Choice:
        seed = self._seed if self._options.sampling.temperature else None
        piece = Choice(self.index, len(self._prompt.ids), seed, self.sequence.reused)
        if not self.generated:
            piece.prompt_ids, piece.echo, piece.prompt = self._prompt.ids, self._prompt.echo, self._scored
            self.sequence.scores_prompt, self._scored = False, []
        return piece

    def _scored_token(self, token: int, logprobs: Logprobs) -> Token:
        top = tuple(self._vocabulary.token(each, value, (), rank) for rank, (each, value) in enumerate(logprobs.top, 1))
        return self._vocabulary.token(token, logprobs.logprob, top, logprobs.rank)
