"""Turns token ids, or a spectrogram, into the rows that a stack starts from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tiffin.engines.architectures.positions import table_rows
from tiffin.engines.architectures.spec import Embeddings
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.matrices import Array, floats, pack
from tiffin.engines.cpu.program import Linear


class TokenEmbedder:
    def __init__(
        self, embeddings: Embeddings, tensors: Mapping[str, Any], words: Callable[[Array], Array] | None = None
    ) -> None:
        """If given, `words` looks ids up in an embedding table that is packed already."""
        self._embeddings = embeddings
        self._words = words or floats(tensors[f"{embeddings.words}.weight"]).__getitem__
        self._positions = floats(tensors[embeddings.positions]) if embeddings.positions else None
        self._types = floats(tensors[f"{embeddings.types}.weight"]) if embeddings.types else None

    def embed(self, ids: Array, positions: Array, lengths: Array, types: Array = 0) -> Array:
        embedded = self._words(ids)
        if self._embeddings.scale != 1:
            embedded *= np.float32(self._embeddings.scale)
        if self._types is not None:
            embedded += self._types[types if np.any(types) else 0]
        if self._positions is not None:
            embedded += self._positions[table_rows(self._embeddings, ids, positions, lengths)]
        return embedded


class SoundEmbedder:
    """Runs Whisper's two convolutions as products of three frames side by side."""

    def __init__(self, embeddings: Embeddings, tensors: Mapping[str, Any], threads: int) -> None:
        assert embeddings.positions
        layers = [(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in embeddings.convolutions]
        matrices = (
            pack([(floats(weight).transpose(0, 2, 1).reshape(len(weight), -1), bias)]) for weight, bias in layers
        )
        self._layers = [Linear(matrix, threads, codes.GELU) for matrix in matrices]
        self._positions = floats(tensors[embeddings.positions])

    def embed(self, features: Array) -> Array:
        x = np.ascontiguousarray(features.T)
        for stride, layer in enumerate(self._layers, 1):
            frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, axis=0)[::stride]
            x = layer(frames.transpose(0, 2, 1).reshape(len(frames), -1))
        return x + self._positions
