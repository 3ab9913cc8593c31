"""One text being written: from its logits to its pieces, and when it ends."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiffin.choices import Choice, Token
from tiffin.engines.generation.batcher import Floats, Sequence
from tiffin.engines.generation.grammar import Guide
from tiffin.engines.generation.sampling import Sampler, Sampling, log_probabilities
from tiffin.engines.generation.text import Detokenizer, Needles
from tiffin.engines.generation.tool_calls import MARKERS, ToolCallReader
from tiffin.engines.generation.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_tokens: int  # to write; 0 only scores the prompt
    min_tokens: int = 0
    echo: str = ""
    media: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    end_ids: tuple[int, ...] = ()
    shows_end: bool = False  # an end token may be plain text, such as a full stop
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives come with each token's
    prompt_logprobs: bool = False
    guide: Guide | None = None
    tools: tuple[str, ...] = ()
    max_tool_calls: int | None = None


class Writer:
    def __init__(self, prompt: Prompt, options: Options, vocabulary: Vocabulary, index: int = 0, draw: int = 0) -> None:
        """`index` numbers a request's texts, and `draw` those of one prompt."""
        self.sequence = Sequence(list(prompt.ids), scores_prompt=options.prompt_logprobs, media=prompt.media)
        self.index = index
        self.written = 0
        self._prompt = prompt
        self._options = options
        self._vocabulary = vocabulary
        self._seed = secrets.randbits(53) if options.seed is None else options.seed
        self._sampler = Sampler(options.sampling, prompt.ids, [self._seed % 2**64, draw])
        self._guide = options.guide and options.guide.copy()
        hidden = vocabulary.special if options.skip_special_tokens else frozenset()
        hidden -= vocabulary.ids_of(MARKERS) if options.tools else set()
        self._detokenizer = Detokenizer(vocabulary.decode, prompt.ids, hidden)
        self._stops = Needles(options.stop)
        self._tools = ToolCallReader(options.tools) if options.tools else None
        self._scored = [vocabulary.token(prompt.ids[0], None)] if options.prompt_logprobs else []

    def read(self, start: int, rows: Floats) -> Choice | None:
        """Takes the logits of consecutive positions. Those of the last position make a piece."""
        tokens = self.sequence.tokens
        for position, logits in enumerate(rows, start + 1):
            if position == len(tokens):
                return self._write(logits)
            if position == len(self._scored):  # and not again after a preemption
                self._scored.append(self._score(tokens[position], logits))
        return None

    def _write(self, logits: Floats) -> Choice:
        if not self._prompt.max_tokens:
            return self._end(self._piece(), "length")
        ends = list(self._options.end_ids)
        early = ends if self.written < self._prompt.min_tokens else None
        token = self._sampler.pick(logits, self._guide.banned(ends, bool(early)) if self._guide else early)
        piece = self.push(token)
        if self._options.logprobs is not None:
            piece.tokens = [self._score(token, logits)._replace(text=piece.text)]
        return piece

    def push(self, token: int) -> Choice:
        piece, options = self._piece(), self._options
        piece.ids = [token]
        self.sequence.tokens.append(token)
        self.written += 1
        ended = token in options.end_ids
        if self._guide and not ended:
            self._guide.take(token)
        done = ended or bool(self._guide and self._guide.done)
        last = done or self.written >= self._prompt.max_tokens

        text = "" if ended and not options.shows_end else self._detokenizer.push(token)
        piece.text, stop = self._clear_of_stops(text + (self._detokenizer.flush() if last else ""))
        if stop:
            piece.text += stop if options.include_stop else ""
        elif last:
            piece.text += self._stops.held
        piece.stopped_by = stop or (token if ended else None)
        if self._tools:
            piece.text = self._tools.feed(piece.text)
        return self._end(piece, "stop" if stop or done else "length") if stop or last else piece

    def _clear_of_stops(self, text: str) -> tuple[str, str | None]:
        clear, stop = self._stops.feed(text)
        while stop and self.written <= self._prompt.min_tokens:
            more, following = self._stops.feed("")
            clear, stop = clear + stop + more, following
        return clear, stop

    def _piece(self) -> Choice:
        seed = self._seed if self._options.sampling.temperature else None
        piece = Choice(self.index, len(self._prompt.ids), seed, self.sequence.reused)
        if not self.written:
            piece.prompt_ids, piece.echo, piece.prompt = self._prompt.ids, self._prompt.echo, self._scored
            self.sequence.scores_prompt, self._scored = False, []
        return piece

    def _end(self, piece: Choice, finish: Any) -> Choice:
        if self._tools:
            rest, calls = self._tools.end()
            piece.text += rest
            piece.tool_calls = calls[: self._options.max_tool_calls]
        piece.finish = "tool_calls" if piece.tool_calls and finish == "stop" else finish
        return piece

    def _score(self, token: int, logits: Floats) -> Token:
        logprobs, count = np.maximum(log_probabilities(logits), -9999), min(self._options.logprobs or 0, len(logits))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        best.sort(key=lambda each: -logprobs[each])
        top = tuple(self._vocabulary.token(each, float(logprobs[each]), (), at) for at, each in enumerate(best, 1))
        rank = 1 + int(np.count_nonzero(logprobs > logprobs[token]))
        return self._vocabulary.token(token, float(logprobs[token]), top, rank)
