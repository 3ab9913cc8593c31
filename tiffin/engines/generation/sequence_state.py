"""One sequence's state on the host: turns its tokens into pieces of text, and knows when it ends."""

import secrets
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from tiffin.engines.generation.batcher import Logprobs, PlacedImages, Sample, Sampling, Sequence
from tiffin.engines.generation.grammar import Guide
from tiffin.engines.generation.text import Detokenizer, StopMatcher
from tiffin.engines.generation.tool_calls import MARKERS, ToolCallReader
from tiffin.engines.generation.vocabulary import Vocabulary
from tiffin.messages import Choice, Token


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_tokens: int  # This limits the generated tokens, and 0 only scores the prompt.
    min_tokens: int = 0
    echo: str = ""
    media: dict[str, Any] = field(default_factory=dict)
    placed: PlacedImages = field(default_factory=PlacedImages)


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
    tools: tuple[str, ...] = ()
    max_tool_calls: int | None = None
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
        self._guide = options.guide.result().copy() if options.guide else None
        # A stop string can begin within a token, so another guide follows the text that is let through.
        self._shown_guide = self._guide.copy() if self._guide and options.stop else None
        self._may_end = True  # While this is false, a guide reads an end token as plain text.
        hidden = vocabulary.special if options.skip_special_tokens else frozenset()
        hidden -= vocabulary.ids_of(MARKERS) if options.tools else set()
        self._detokenizer = Detokenizer(vocabulary.decode, prompt.ids, hidden)
        self._stops = StopMatcher(options.stop)
        self._tools = ToolCallReader(options.tools) if options.tools else None
        self._scored = [vocabulary.token(prompt.ids[0], None)] if options.prompt_logprobs else []
        self._constrain()

    def take(self, sample: Sample) -> Choice | None:
        """Returns the piece of text for a new token. For a token of the prompt, it only records the score."""
        _, position, token, logprobs = sample
        is_new = position == len(self.sequence.tokens)
        if is_new and not self._prompt.max_tokens and len(self._scored) in (0, position):
            return self._end(self._piece(), "length")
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
        if self._guide and not ended:
            self._guide.take(token)
        done = ended or bool(self._guide and self._guide.done)
        last = done or self.generated >= self._prompt.max_tokens

        text = "" if ended and (self._guide or not options.shows_end) else self._detokenizer.push(token)
        piece.text, stop = self._clear_of_stops(text + (self._detokenizer.flush() if last else ""))
        if stop:
            piece.text += stop if options.include_stop else ""
        elif last:
            piece.text += self._stops.held
        piece.stopped_by = stop or (token if ended else None)
        if self._tools:
            piece.text = self._tools.feed(piece.text)
        if stop or last:
            return self._end(piece, "stop" if stop or done else "length")
        self._constrain()
        return piece

    def _constrain(self) -> None:
        """Sets which tokens may come next."""
        ends, early = self._options.end_ids, self.generated < self._prompt.min_tokens
        if self._guide:
            self.sequence.allowed, self._may_end = self._guide.allowed(ends, early)
        else:
            self.sequence.banned = ends if early else ()

    def _clear_of_stops(self, text: str) -> tuple[str, str | None]:
        """Splits text at a stop string. One is ignored before `min_tokens`, or where a guide's text is unfinished."""
        clear, skipped = "", ""
        while True:
            more, stop = self._stops.feed(text)
            clear, text = clear + skipped + more, ""
            included = stop if stop and self._options.include_stop else ""
            whole = not self._shown_guide or self._shown_guide.is_whole_after(more + included)
            if not stop or (whole and self.generated > self._prompt.min_tokens):
                return clear, stop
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

    def _end(self, piece: Choice, finish: Any) -> Choice:
        if self._tools:
            rest, calls = self._tools.end()
            piece.text += rest
            piece.tool_calls = calls[: self._options.max_tool_calls]
        piece.finish = "tool_calls" if piece.tool_calls and finish == "stop" else finish
        return piece

    def _scored_token(self, token: int, logprobs: Logprobs) -> Token:
        top = tuple(self._vocabulary.token(each, value, (), rank) for rank, (each, value) in enumerate(logprobs.top, 1))
        return self._vocabulary.token(token, logprobs.logprob, top, logprobs.rank)
