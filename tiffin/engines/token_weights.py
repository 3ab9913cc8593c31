"""The query side of an inference-free sparse model, which only looks up a weight for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tiffin.engines.encoder import Floats, TokenEncoder
from tiffin.engines.exports.texts import read_text_side, write_text_side
from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.tokens import Tokens

_FILE = "token_weights.npy"


@dataclass
class TokenWeights(TokenEncoder):
    weights: Floats
    library_tokenizer: Any = None

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        vectors = [np.zeros_like(self.weights) for _ in batch]
        for vector, tokens in zip(vectors, batch, strict=True):
            vector[tokens.ids] = self.weights[tokens.ids]
        return vectors

    def write(self, folder: Path) -> None:
        write_text_side(self, self.library_tokenizer, folder)
        np.save(folder / _FILE, self.weights)


def read_token_weights(folder: Path, source: ModelSource) -> TokenWeights | None:
    """Returns the encoder, or None if the export holds a network."""
    if not (folder / _FILE).is_file():
        return None
    facts, tokenizer = read_text_side(folder, source)
    return TokenWeights(facts, "numpy", tokenizer, np.load(folder / _FILE))
