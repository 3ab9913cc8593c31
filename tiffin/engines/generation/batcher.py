"""The interface between the engine and whatever runs the model. A step takes sequences and returns their tokens."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]  # This has a bit for each token of the vocabulary, lowest first.

_arrivals = itertools.count()


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 means greedy decoding.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0  # This penalty counts the prompt too, and the next two do not.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image, or a tile of one, whose rows from the tower take the place of some of a prompt's tokens."""

    places: list[int]
    digest: bytes
    inputs: dict[str, Any]
    two_way: bool = False  # If set, its tokens all attend to each other, so no chunk may end among them.

    @property
    def start(self) -> int:
        return self.places[0]

    @property
    def end(self) -> int:
        return self.places[-1] + 1


class PlacedImages(NamedTuple):
    images: tuple[PromptImage, ...] = ()
    rotary: NDArray[np.int32] | None = None  # With M-RoPE, each of the prompt's tokens has a position on three axes.


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A prompt, the tokens decoded after it, and the rules for the next one."""

    tokens: list[int]
    max_length: int = 1 << 62  # This counts the prompt and the answer together.
    sampling: Sampling = Sampling()
    seed: tuple[int, int] = (0, 0)  # This pairs the request's seed with the number of this draw from the prompt.
    logprobs: int | None = None  # Each token's logprob comes with this many alternatives.
    scores_prompt: bool = False  # If set, every position needs its logprob, until the first new token.
    banned: tuple[int, ...] = ()
    allowed: Bits | None = None
    media: dict[str, Any] = field(default_factory=dict)  # These are the processor's other tensors.
    placed: PlacedImages = field(default_factory=PlacedImages)  # The paged paths read this in place of `media`.
    cache_salt: str = ""  # Only sequences with the same salt share KV cache blocks.

    owner: Hashable = None  # Owners share the places of a batch evenly.
    background: bool = False
    number: int = field(default_factory=_arrivals.__next__)
    reused: int = 0  # This counts the prompt's tokens that were found in the prefix cache.
    in_flight: int = 0  # While the next token is only on the device, this numbers it among the step's draws, from 1.
    encoded: dict[PromptImage, Any] = field(default_factory=dict)  # These rows from the tower await their prefill.
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + bool(self.in_flight)

    def images_in(self, start: int, end: int) -> list[PromptImage]:
        images = self.placed.images if start < self.prompt_length else ()
        return [image for image in images if image.start < end and start < image.end]

    def send_to_background(self) -> None:
        """Puts the sequence behind all others, even later ones. All background sequences count as one owner."""
        self.background, self.owner, self.number = True, "background", self.number + (1 << 62)


class LogitsRow(NamedTuple):
    """Says what a row of logits predicts: a token of the prompt, which is scored, or a new one, which is drawn."""

    sequence: Sequence
    position: int

    @property
    def draws(self) -> bool:
        return self.position >= len(self.sequence.tokens)


class Logprobs(NamedTuple):
    """A token's logprob, rank and alternatives, as the model gave them before any sampling parameter."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


class Sample(NamedTuple):
    sequence: Sequence
    position: int
    token: int | Exception
    logprobs: Logprobs | None = None


class Sampler(Protocol):
    def sample(self, logits: Any, rows: list[LogitsRow | None]) -> Callable[[], list[Sample]]:
        """Starts the work, and returns a function that waits for it. It may overwrite the rows that it samples."""


Announce = Callable[[list[Sequence]], None]


def announce_nothing(_: list[Sequence]) -> None:
    """Ignores the announcement of a pass, for a caller that does not need it."""


class StepResult(NamedTuple):
    samples: list[Sample]
    computed: list[Sequence]  # This includes sequences in the middle of prefill, which get no sample.
    sequences: int
    tokens: int
    padding: int = 0
    drafted: int = 0
    accepted: int = 0  # This counts the tokens of earlier drafts that were right.


class Occupancy(NamedTuple):
    running: int
    waiting: int
    cache_used: float  # This is a fraction from 0 to 1.
    preemptions: int  # This is the total since the start.


class Batcher(Protocol):
    sampler: Sampler

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self, announce: Announce = announce_nothing) -> StepResult:
        """Runs a step. Before the next, each sequence that got a new token must have it appended, or be removed.

        A pass's sequences are announced before it starts, so that a crash in it can be attributed to them.
        """

    def occupancy(self) -> Occupancy: ...
