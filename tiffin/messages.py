"""What the front, the model service and the runner say to each other."""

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
LENGTH = struct.Struct("<Q")  # before each message of a series
# Light calls that the front keeps in flight for each model worker. Later requests wait and travel together, which
# saves a call's overhead for each of them. Several are needed, or the dispatcher would have nothing to merge.
CALLS_PER_WORKER = 12
ANSWER_BYTES = "tiffin.answer_bytes"  # in a request's state, the size of the result that is being sent
MAX_INPUTS = 100_000
MAX_BODY_BYTES = 64 << 20
MAX_MEDIA_BODY_BYTES = 256 << 20
MAX_RESULT_BYTES = 256 << 20

Json = dict[str, Any]
PackedRequest = tuple[
    int, int, bytes
]  # a request as it travels: a number of its own, its count of inputs, and itself, packed
Readiness = Literal["loading", "ready", "unavailable"]


class Target(NamedTuple):
    """Which runner a request is for. Empty stands for the default model, and for a model's own task."""

    model: str = ""
    task: str = ""


@dataclass(slots=True)
class Request:
    """One caller's work, free of any protocol."""

    inputs: Any
    parameters: dict[str, Any] = field(default_factory=dict)
    task: str | None = None  # None is the task that the model was loaded for
    rows: bool = False  # the inputs are a file's rows, so two of them are never a pair
    heavy: bool = False  # set at admission: it takes turns with other heavy ones, and keeps out of light ones' way
    background: bool = False  # a batch job's, which gives way to all others
    extras: dict[str, Any] = field(default_factory=dict)  # the body's other keys
    accept: str = JSON  # the media type of the answer
    compat: bool = False  # answer in the shapes that huggingface_hub's InferenceClient reads
    # For OpenAI's routes: a transcript with its scores, n different images as base64, or Choices.
    detailed: bool = False
    stream: bool = False
    cuts_long_input: bool = True  # whether the server that the route replaces does so unasked
    model_defaults: bool = True  # whether the model's generation config fills in what the parameters leave open
    max_context: int | None = None  # in tokens, if less than the model's
    reads_tool_calls: bool = True  # otherwise they stay in the text
    id: str = ""  # for the log
    suspect: bool = False  # a runner has died over it, so each of its items gets a pass of its own


@dataclass(slots=True)
class Blob:
    """Bytes that only the runner reads or writes: an image, a recording, or a body for custom code."""

    data: bytes
    media_type: str = ""

    @property
    def nbytes(self) -> int:
        return len(self.data)


class FetchedUrl(str):
    """To a task that wants a file, what the URL held. To one that wants text, still the URL."""

    data: bytes


@dataclass(slots=True)
class TokenIds:
    """An input that the caller has tokenized."""

    ids: list[int]


class Token(NamedTuple):
    id: int
    text: str  # for a written token, what it let through of the choice's text
    raw: bytes
    special: bool
    logprob: float | None  # the model's own, before any option; None for a prompt's first token
    top: tuple["Token", ...] = ()
    rank: int = 0  # 1 is the likeliest


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Choice:
    """One text, or a piece of one. A whole one is nothing but its pieces joined."""

    index: int
    prompt_tokens: int
    seed: int | None = None
    cached_tokens: int = 0
    text: str = ""
    ids: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # if logprobs were asked for
    # In the first piece; the last two only if asked for.
    prompt_ids: list[int] = field(default_factory=list)
    echo: str = ""
    prompt: list[Token] = field(default_factory=list)
    # In the last piece.
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stopped_by: str | int | None = None  # a stop string, or the id of an end token

    def extend(self, piece: "Choice") -> None:
        self.text += piece.text
        self.ids += piece.ids
        self.tokens += piece.tokens
        self.tool_calls, self.finish, self.stopped_by = piece.tool_calls, piece.finish, piece.stopped_by

    @property
    def nbytes(self) -> int:
        """About what it takes in memory."""
        scored = sum(1 + len(token.top) for token in (*self.tokens, *self.prompt))
        return len(self.text) + len(self.echo) + 40 * len(self.ids) + 8 * len(self.prompt_ids) + 200 * scored


@dataclass(slots=True)
class Reply:
    """A result or an error. Errors travel as values, so that one cannot fail a whole batch."""

    result: Any = None
    error: TiffinError | None = None
    tokens: int = 0
    truncated: int = 0  # how many of the request's items were cut
    unfinished: int = 0  # how many of its outputs a token limit stopped
    output_bytes: int = 0
    batch_size: int = 0  # the largest forward pass that held one of its items
    compute_seconds: float = 0.0  # all the passes that held one
    more: bool = False  # in a stream, this is not the last
    # What those passes had to do, for the latency guard.
    passes: int = 0
    pass_tokens: int = 0
    pass_output_bytes: int = 0  # the largest output, because a pass that writes lasts as long as its longest text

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
    # Since the last report.
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token_times: list[float] = field(default_factory=list)
    token_gaps: list[float] = field(default_factory=list)


@dataclass(slots=True)
class Status:
    """The model service's account of itself."""

    model_id: str
    workers: int
    max_batch_size: int
    max_wait_ms: float
    state: Readiness = "loading"
    loaded: dict[str, Any] | None = None  # the default model's description, once it has been loaded
    listed: dict[str, str] = field(default_factory=dict)  # with TIFFIN_MODELS, each model's state
    computing: int = 0  # the requests in the running passes
