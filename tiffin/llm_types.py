"""vLLM's sampling parameters and outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray


@dataclass(kw_only=True)
class SamplingParams:
    """Options with vLLM's defaults. Temperature 0 is greedy, and `max_tokens=None` allows the rest of the context."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class SparseEmbeddingOutput:
    indices: list[int]
    values: list[float]


@dataclass
class PoolingOutput:
    data: NDArray[np.float32]  # It has a row for each token.


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    finished: bool = True


Output = TypeVar("Output")


@dataclass
class EmbeddingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    _tokenize: Callable[[], list[int]] = field(repr=False, compare=False)
    finished: bool = True

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        """Tokenizes the prompt on first use, and truncates it at the same limit as the text that was embedded."""
        return self._tokenize()
