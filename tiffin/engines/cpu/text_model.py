"""Runs a text encoder that export.py has written. This imports neither torch nor transformers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiffin.engines.cpu.bidirectional import BidirectionalPass, Sequences
from tiffin.engines.cpu.embedders import TokenEmbedder
from tiffin.engines.cpu.export import SPEC_FILE, STORED_SPEC
from tiffin.engines.cpu.head import CpuHead
from tiffin.engines.cpu.matrices import Array
from tiffin.engines.cpu.stack import Stack
from tiffin.engines.encoder import Floats, TokenEncoder
from tiffin.engines.exports.texts import read_text_side
from tiffin.engines.model import ModelSource
from tiffin.engines.packed import pack_tokens
from tiffin.engines.tokenization.tokens import TokenLayout, Tokens


@dataclass
class NativeEncoder(TokenEncoder):
    network: "_ExportedNetwork"

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        return self.network.run(batch)


class _MappedTensors(Mapping[str, Array]):
    """An export's tensors, mapped so that only the parts in use take memory. No map is kept, as each holds a file."""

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


class _ExportedNetwork:
    def __init__(self, folder: Path, threads: int, bits: int, layout: TokenLayout) -> None:
        spec, tensors = STORED_SPEC.validate_json((folder / SPEC_FILE).read_bytes()), _MappedTensors(folder)
        self._head, self._layout = CpuHead(spec.head, tensors, threads), layout
        self._embedder = TokenEmbedder(spec.embeddings, tensors)
        self._pass = BidirectionalPass(Stack(spec, tensors, threads, bits, spec.head.reads_one_token))

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        stack = self._pass.stack
        packed = pack_tokens(batch, self._layout, stack.spec.head)
        x = stack.rows(len(packed.ids))
        x[:, : stack.spec.hidden] = self._embedder.embed(packed.ids, packed.positions, packed.lengths, packed.types)
        x = self._pass.run(x, Sequences(packed.lengths.tolist(), packed.seen), packed.wanted)
        return packed.split(self._head.run(x, packed.ranges), stack.spec.head)


def open_native(folder: Path, source: ModelSource) -> NativeEncoder:
    facts, tokenizer = read_text_side(folder, source)
    network = _ExportedNetwork(folder, source.threads, source.bits, tokenizer.layout)
    return NativeEncoder(facts, "numba", tokenizer, network)
