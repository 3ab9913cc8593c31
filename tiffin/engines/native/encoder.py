"""Runs a text encoder that export.py has written. This imports neither torch nor transformers."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiffin.engines.encoder import Floats, TokenEncoder, sigmoid
from tiffin.engines.exports.texts import read_text_side
from tiffin.engines.model import ModelSource
from tiffin.engines.native.design import Design
from tiffin.engines.native.encoding import Encoding, Sequences
from tiffin.engines.native.matrices import Array, merge
from tiffin.engines.native.program import Linear
from tiffin.engines.native.stack import Stack
from tiffin.engines.tokens import Tokens

NETWORK = "network.json"

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x * 0.5**0.5)) / 2,
    "Normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.sum(axis=0) / len(states),
    "max": lambda states: states.max(axis=0),
}


@dataclass(frozen=True)
class Ends:
    """What comes before and after the stack."""

    reads: str  # "first" token, "every" token, or one of POOLINGS
    steps: Sequence[str]  # each one of FUNCTIONS, or the name of a linear layer
    padding_id: int | None = None  # if positions count from it, and skip it
    scored_by: str | None = None  # one of FUNCTIONS, whose scores then come before the logits


@dataclass
class NativeEncoder(TokenEncoder):
    network: "_Network"

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        return self.network.run(batch)


class _Files(Mapping[str, Array]):
    """Mapped, so that only the words that callers use take memory. Each holds a descriptor, so none is kept here."""

    def __init__(self, folder: Path) -> None:
        self._paths = {path.stem: path for path in folder.glob("*.npy")}

    def __getitem__(self, name: str) -> Array:
        return np.asarray(np.load(self._paths[name], "r"))

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class _Network:
    def __init__(self, folder: Path, threads: int, quantized: bool, uses_types: bool) -> None:
        stored = json.loads((folder / NETWORK).read_text())
        design, self._ends = Design(**stored["design"]), Ends(**stored["ends"])
        tensors = _Files(folder)
        self._words, self._positions = tensors["words.weight"], tensors["positions.weight"]
        self._types = tensors.get("types.weight")
        self._uses_types = uses_types
        self._encoding = Encoding(Stack(design, tensors, threads, quantized, narrows=self._ends.reads == "first"))
        # On one thread, and never as int8: they are small.
        self._steps = [FUNCTIONS.get(name) or Linear(merge(tensors, [name]).whole, 1) for name in self._ends.steps]

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        ends, sequences = self._ends, Sequences([len(each.ids) for each in batch], list(map(_unpadded, batch)))
        x = self._encoding.run(self._embedded(batch, sequences), sequences)
        starts = sequences.starts.tolist()
        if pool := POOLINGS.get(ends.reads):
            unpadded = (x[at + start : at + stop] for at, (start, stop) in zip(starts, sequences.seen, strict=True))
            x = np.stack([pool(states) for states in unpadded])
        for step in self._steps:
            x = step(x)
        if ends.scored_by:
            x = np.stack([FUNCTIONS[ends.scored_by](x), x], axis=1)
        # Copies, so that a long request's rows do not keep their neighbours' alive.
        return [own.copy() for own in (np.split(x, starts[1:]) if ends.reads == "every" else x)]

    def _embedded(self, batch: Sequence[Tokens], sequences: Sequences) -> Array:
        ids, padding = np.array([token for each in batch for token in each.ids]), self._ends.padding_id
        positions = sequences.positions if padding is None else _positions_after(padding, ids, sequences)
        embedded = self._words[ids]
        if self._types is not None:
            embedded += self._types[[kind for each in batch for kind in each.types] if self._uses_types else 0]
        x = self._encoding.stack.rows(len(ids))
        np.add(embedded, self._positions[positions], out=x[:, : embedded.shape[1]])
        return x


def _positions_after(padding_id: int, ids: Array, sequences: Sequences) -> Array:
    """RoBERTa's: each sequence's tokens count on from the padding's id, and padding stays at it."""
    counted = ids != padding_id
    counts = counted.cumsum()
    before = counts[sequences.starts] - counted[sequences.starts]
    return (counts - before.repeat(sequences.lengths)) * counted + padding_id


def _unpadded(tokens: Tokens) -> tuple[int, int]:
    """A caller may have asked for padding, on either side."""
    count = tokens.mask.count(1)
    start = tokens.mask.index(1) if count else 0
    return start, start + (count or len(tokens.mask))


def open_native(folder: Path, source: ModelSource) -> NativeEncoder:
    facts, tokenizer = read_text_side(folder, source)
    network = _Network(folder, source.threads, source.quantized, tokenizer.layout.uses_types)
    return NativeEncoder(facts, "numba", tokenizer, network)
