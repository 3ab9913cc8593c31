"""An encoder answers each text in one forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.model import Facts
from tiffin.engines.tokenization.tokens import Text, Tokenizer, TokenOptions, Tokens

Floats = NDArray[np.float32]
Batch = dict[str, NDArray[np.int64]]


class Encoded(NamedTuple):
    data: Any
    size: int
    key: Hashable
    truncated: bool


class Encoder(Protocol):
    facts: Facts
    engine: str

    def encode(self, text: Text, options: TokenOptions) -> Encoded: ...

    def run(self, batch: Sequence[Any]) -> list[Floats]:
        """Runs one batch, given the `data` of inputs whose keys are equal."""


@dataclass
class TokenEncoder(ABC):
    """An encoder whose texts we tokenize ourselves. Each engine's subclass runs the network."""

    facts: Facts
    engine: str
    tokenizer: Tokenizer

    def encode(self, text: Text, options: TokenOptions) -> Encoded:
        tokens = self.tokenizer.encode(text, options)
        size = max(1, len(tokens.ids))
        return Encoded(tokens, size, self.facts.batching_key(size), tokens.truncated)

    @abstractmethod
    def run(self, batch: Sequence[Tokens]) -> list[Floats]: ...


@dataclass
class PaddedEncoder(TokenEncoder):
    forward: Callable[[Batch], Floats]

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        output = self.forward(self.pad(batch))
        ends = (len(tokens.ids) if self.facts.per_token else None for tokens in batch)
        return [own_rows(row[:end], tokens.kept) for row, end, tokens in zip(output, ends, batch, strict=True)]

    def pad(self, batch: Sequence[Tokens]) -> Batch:
        # Padding always goes on the right, where it moves no token's position.
        layout = self.tokenizer.layout
        ids, mask, types = np.zeros((3, len(batch), max(len(tokens.ids) for tokens in batch)), np.int64)
        ids.fill(layout.pad_id)
        for row, tokens in enumerate(batch):
            end = len(tokens.ids)
            ids[row, :end], mask[row, :end], types[row, :end] = tokens.ids, tokens.mask, tokens.types
        layout.require_embedded(ids, types)
        inputs = {"input_ids": ids, "attention_mask": mask}
        return {**inputs, "token_type_ids": types} if layout.uses_types else inputs


def own_rows(output: Floats, kept: list[int] | None) -> Floats:
    """Copies one input's output, so that a long request does not keep the whole batch's alive."""
    return output.copy() if kept is None else output[kept]


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))  # This form does not overflow.


def unit_length(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def run_together(encoder: Encoder, texts: Sequence[Text], options: TokenOptions | None = None) -> list[Floats]:
    """Runs the texts in as few batches as the encoder allows."""
    encoded = [encoder.encode(text, options or TokenOptions()) for text in texts]
    outputs: dict[int, Floats] = {}
    for key in {each.key for each in encoded}:
        rows = [row for row, each in enumerate(encoded) if each.key == key]
        outputs.update(zip(rows, encoder.run([encoded[row].data for row in rows]), strict=True))
    return [outputs[row] for row in range(len(texts))]


def run_apart(encoder: Encoder, texts: Sequence[Text], options: TokenOptions | None = None) -> list[Floats]:
    return [run_together(encoder, [text], options)[0] for text in texts]
