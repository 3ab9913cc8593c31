"""What the engine asks of whatever runs the model."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_arrivals = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """A prompt and what has been written after it."""

    tokens: list[int]
    owner: Hashable = None  # owners share the places evenly
    scores_prompt: bool = False  # it needs the logits of every position, until its first new token
    media: dict[str, Any] = field(default_factory=dict)  # the processor's other tensors
    reused: int = 0  # the prompt's tokens that were found in the cache
    number: int = field(default_factory=_arrivals.__next__)
    background: bool = False

    def send_to_background(self) -> None:
        """Behind all others, whenever they come, and with one share of the places for all that are."""
        self.background, self.owner, self.number = True, "background", self.number + (1 << 62)


class Logits(NamedTuple):
    sequence: Sequence
    start: int  # the position of the first row
    rows: Floats | Exception


class Stepped(NamedTuple):
    logits: list[Logits]
    sequences: int
    tokens: int
    padding: int = 0


class Load(NamedTuple):
    running: int
    waiting: int
    cache_used: float  # from 0 to 1
    preemptions: int  # so far


class Batcher(Protocol):
    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> Stepped:
        """Each sequence whose last position gets logits must be given a token, or removed, before the next step."""

    def load(self) -> Load: ...
