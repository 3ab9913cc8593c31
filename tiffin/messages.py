"""The messages that the front, the model service and the runner send each other."""

import struct
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tiffin.errors import TiffinError

JSON = "application/json"
ANY_TYPE = "*/*"
IMAGE_TYPES = {
    "image/png": "PNG", "image/jpeg": "JPEG", "image/jpg": "JPEG", "image/webp": "WEBP", "image/gif": "GIF",
    "image/bmp": "BMP", "image/tiff": "TIFF", "image/x-image": "PNG",
}  # fmt: skip
AUDIO_TYPES = {
    "audio/wav": "wav", "audio/x-wav": "wav", "audio/wave": "wav", "audio/flac": "flac", "audio/x-flac": "flac",
    "audio/mpeg": "mp3", "audio/mp3": "mp3", "audio/x-mpeg-3": "mp3", "audio/ogg": "opus", "audio/aac": "aac",
    "audio/pcm": "pcm",
}  # fmt: skip
LENGTH = struct.Struct("<Q")  # In a series of messages, each follows its length.
ANSWER_BYTES = "tiffin.answer_bytes"  # This key of the ASGI state holds the size of the result being sent.
MAX_INPUTS = 100_000
MAX_BODY_BYTES = 64 << 20
MAX_MEDIA_BODY_BYTES = 256 << 20
MAX_RESULT_BYTES = 256 << 20

Json = dict[str, Any]
# A request travels as a number of its own, its count of inputs, and its packed bytes.
PackedRequest = tuple[int, int, bytes]
Readiness = Literal["loading", "ready", "unavailable"]


class Target(NamedTuple):
    """Names the runner that a request is for. An empty name means the default model, or the model's own task."""

    model: str = ""
    task: str = ""


@dataclass(slots=True)
class Request:
    """One caller's work, free of any protocol."""

    inputs: Any
    parameters: dict[str, Any] = field(default_factory=dict)
    task: str | None = None  # None means the task that the model was loaded for.
    rows: bool = False  # The inputs are a file's rows, so two of them are never a pair.
    holds_files: bool = False  # A job knows that its inputs are files, which as base64 could pass for text.
    heavy: bool = False  # A heavy request takes turns with others, and keeps out of the light ones' way.
    background: bool = False  # A batch job's request gives way to all others.
    extras: dict[str, Any] = field(default_factory=dict)  # These are the body's other keys.
    accept: str = JSON  # This is the media type of the answer.
    compat: bool = False  # The answer takes the shapes that huggingface_hub's InferenceClient reads.
    # OpenAI's routes need more: a transcript with its scores, n different images as base64, or Choices.
    detailed: bool = False
    stream: bool = False
    cuts_long_input: bool = True  # This is false if the server that the route replaces refuses long input.
    model_defaults: bool = True  # The model's generation config fills in what the parameters leave open.
    max_context: int | None = None  # A caller may allow fewer tokens than the model does.
    reads_tool_calls: bool = True  # If this is false, tool calls and reasoning stay in the text.
    id: str = ""  # The log shows this.
    suspect: bool = False  # A runner has died while it worked on this, so each item runs alone.


@dataclass(slots=True)
class Blob:
    """Bytes that only the runner reads or writes: an image, a recording, or a body for custom code."""

    data: bytes
    media_type: str = ""

    @property
    def nbytes(self) -> int:
        return len(self.data)


class FetchedUrl(str):
    """A URL with what it held. A task that wants a file reads the data, and one that wants text reads the URL."""

    data: bytes


@dataclass(slots=True)
class TokenIds:
    """An input that the caller has tokenized."""

    ids: list[int]


class Token(NamedTuple):
    id: int
    text: str  # For a generated token, this is the part of the choice's text that it completed.
    raw: bytes
    special: bool
    logprob: float | None  # It is taken before any sampling option, and a prompt's first token has none.
    top: tuple["Token", ...] = ()
    rank: int = 0  # The likeliest token has rank 1.


@dataclass(slots=True)
class Part:
    """A stretch of an answer's reasoning, of its text, or of the JSON arguments of a tool call."""

    kind: Literal["reasoning", "text", "call"]
    text: str
    # Only the part that begins a call has these.
    name: str = ""
    id: str = ""


def add_part(parts: list[Part], part: Part) -> None:
    """Adds a part, and joins it to the last one if it continues that."""
    if parts and parts[-1].kind == part.kind and not part.id:
        parts[-1].text += part.text
    elif part.text or part.id:
        parts.append(part)


@dataclass(slots=True)
class Choice:
    """One generated text, or a piece of one in a stream. A whole text is its pieces joined."""

    index: int
    prompt_tokens: int
    seed: int | None = None
    cached_tokens: int = 0
    text: str = ""
    ids: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # It stays empty unless logprobs were asked for.
    # A chat's answer is parsed into parts. `text` then has only the text parts.
    parts: list[Part] = field(default_factory=list)
    reasoning_tokens: int = 0
    # Only the first piece has these, and it has the last two only if they were asked for.
    prompt_ids: list[int] = field(default_factory=list)
    echo: str = ""
    prompt: list[Token] = field(default_factory=list)
    # Only the last piece has these.
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stopped_by: str | int | None = None  # This is a stop string, or the id of an end token.

    def extend(self, piece: "Choice") -> None:
        self.text += piece.text
        self.ids += piece.ids
        self.tokens += piece.tokens
        for part in piece.parts:
            add_part(self.parts, part)
        self.reasoning_tokens += piece.reasoning_tokens
        self.finish, self.stopped_by = piece.finish, piece.stopped_by

    @property
    def nbytes(self) -> int:
        """Estimates the memory that this takes."""
        scored = sum(1 + len(token.top) for token in (*self.tokens, *self.prompt))
        return len(self.text) + len(self.echo) + 40 * len(self.ids) + 8 * len(self.prompt_ids) + 200 * scored


@dataclass(slots=True)
class Reply:
    """A result or an error. Errors travel as values, so that one cannot fail a whole batch."""

    result: Any = None
    error: TiffinError | None = None
    tokens: int = 0  # This counts the tokens of the inputs.
    output_tokens: int = 0  # This counts those that a language model's engine generated.
    truncated: int = 0  # This counts the request's items that were cut.
    unfinished: int = 0  # This counts the outputs that a token limit stopped.
    output_bytes: int = 0
    batch_size: int = 0  # This is the size of the largest batch that held one of the request's items.
    compute_seconds: float = 0.0  # This adds up all the batches that held one.
    more: bool = False  # A stream's replies set this, all but the last.
    # The latency guard needs to know how much work those batches were.
    passes: int = 0
    pass_tokens: int = 0
    pass_output_bytes: int = 0  # A batch that generates lasts as long as its longest output, so the largest counts.

    def count(self, forward: "ForwardPass", output_bytes: int = 0) -> None:
        self.batch_size = max(self.batch_size, forward.items)
        self.compute_seconds += forward.seconds
        self.passes += 1
        self.pass_tokens += forward.tokens + forward.padding
        self.pass_output_bytes = max(self.pass_output_bytes, output_bytes)


@dataclass(slots=True)
class ForwardPass:
    items: int
    requests: int
    tokens: int
    padding: int
    seconds: float


@dataclass(slots=True)
class GenerationReport:
    running: int = 0
    waiting: int = 0
    cache_used: float = 0.0
    # These count from the last report.
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_times: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)


@dataclass(slots=True)
class Status:
    """The state of the model service, which the front polls."""

    model_id: str
    workers: int
    max_batch_size: int
    max_wait_ms: float
    state: Readiness = "loading"
    loaded: dict[str, Any] | None = None  # This describes the default model, once it has been loaded.
    listed: dict[str, str] = field(default_factory=dict)  # With TIFFIN_MODELS, this has each model's state.
    computing: int = 0  # This counts the requests in the running batches.
    keys: dict[str, str] = field(default_factory=dict)  # A file's models are asked for by these, not by their names.

    @property
    def names(self) -> list[str]:
        return list(self.listed) or [self.model_id]

    def key(self, name: str) -> str:
        return self.keys.get(name, name)
