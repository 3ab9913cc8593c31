"""Runs a described text encoder on the device, without padding between its sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tiffin.engines.architectures.forward import forward
from tiffin.engines.architectures.positions import table_rows
from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cuda.graphs import Graphs
from tiffin.engines.cuda.kernels.attention import SPAN_WORDS, BatchLayout, make_spans
from tiffin.engines.cuda.ops import HEAD_FUNCTIONS, CudaOps, DeviceBatch, heads_of
from tiffin.engines.cuda.transfers import Section, download, upload_sections
from tiffin.engines.cuda.weights import DeviceWeights
from tiffin.engines.encoder import Encoded, Floats, TokenEncoder
from tiffin.engines.packed import PackedTokens, pack_tokens
from tiffin.engines.tokenization.tokens import Text, TokenOptions, Tokens

# A larger pass needs no graph, because the device takes longer to run it than the host takes to launch it.
_GRAPH_TOKENS = (16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
_INTERPRETED_GRAPH_TOKENS = (16, 32)
_LEAST_MEAN_LENGTH = 4  # A graph has room for as many sequences as fill it at this length.


@dataclass
class TritonEncoder(TokenEncoder):
    network: "CudaTextNetwork"

    def encode_all(self, texts: Iterable[Text], options: TokenOptions) -> Iterator[Encoded]:
        for tokens in self.tokenizer.encode_all(texts, options):
            yield Encoded(tokens, len(tokens.ids), None, tokens.truncated)

    def launch(self, batch: Sequence[Tokens]) -> Callable[[], list[Floats]]:
        return self.network.launch(pack_tokens(batch, self.tokenizer.layout, self.network.spec.head))

    def run(self, batch: Sequence[Tokens]) -> list[Floats]:
        return self.launch(batch)()


class CudaTextNetwork:
    def __init__(self, spec: Spec, weights: DeviceWeights) -> None:
        self.precision = str(weights.dtype).removeprefix("torch.")
        self.graph_tokens = _GRAPH_TOKENS if weights.device.type == "cuda" else _INTERPRETED_GRAPH_TOKENS
        self.spec, self._weights, self._heads = spec, weights, heads_of(spec.layers[0].mixer)
        self._tile = self._heads.tile_queries(weights.dtype, decodes=False)
        most = self.graph_tokens[-1]
        self._inputs = torch.zeros(6 * most + SPAN_WORDS * self._spans(most), dtype=torch.int32, device=weights.device)
        self._graphs, zero = Graphs(weights.device), np.zeros(1, np.int32)
        lone = PackedTokens(zero, zero, zero, zero, zero + 1, [(0, 1)], zero)
        for tokens in reversed(self.graph_tokens):
            self._graphs.capture(tokens, partial(self._run, self._upload(lone, tokens)))

    def launch(self, packed: PackedTokens) -> Callable[[], list[Floats]]:
        needed = max(len(packed.ids), _LEAST_MEAN_LENGTH * len(packed.lengths))
        tokens = next((size for size in self.graph_tokens if size >= needed), 0)
        batch = self._upload(packed, tokens)
        output = self._graphs.replay(tokens) if tokens else self._run(batch)
        wait = download(output[: len(packed.ids if self.spec.head.pooling == "none" else packed.lengths)])

        def result() -> list[Floats]:
            (rows,) = wait()
            if not np.isfinite(rows).all():
                raise ArithmeticError(f"the model overflowed in {self.precision}; TIFFIN_PRECISION=float32 may help")
            return packed.split(rows, self.spec.head)

        return result

    def _spans(self, tokens: int) -> int:
        """Returns a graph's most spans. Each sequence, and the padding after the last, may end in a partial tile."""
        return tokens * self._heads.group // self._tile + tokens // _LEAST_MEAN_LENGTH + 1

    def _upload(self, packed: PackedTokens, tokens: int) -> DeviceBatch:
        """Uploads a batch. For a graph it is padded to `tokens`, with one more sequence that sees no keys."""
        sequences, seen = tokens // _LEAST_MEAN_LENGTH, np.array(packed.seen, np.int32)
        counts = np.append(packed.lengths, max(0, tokens - len(packed.ids)))
        spans = make_spans(
            counts, [np.append(each, 0) for each in (packed.starts, *seen.T)], self._heads.group, self._tile
        )
        ranges = np.tile(np.array([0, 1], np.int32), (max(sequences, len(seen)), 1))
        ranges[: len(seen)] = packed.ranges
        rows = table_rows(self.spec.embeddings, packed.ids, packed.positions, packed.lengths)
        sections = [Section(each, tokens) for each in (packed.ids, packed.types, packed.positions, rows)]
        sections += [Section(packed.wanted, sequences), Section(ranges.ravel())]
        sections += [Section(spans, SPAN_WORDS * self._spans(tokens) if tokens else 0)]
        uploaded = upload_sections(sections, self._weights.device, self._inputs if tokens else None)
        ids, types, positions, learned, wanted, pooled, tiles = uploaded
        return DeviceBatch(ids, learned, BatchLayout(tiles, positions, None, False), wanted, types=types, ranges=pooled)

    def _run(self, batch: DeviceBatch) -> torch.Tensor:
        head = self.spec.head
        x = forward(self.spec, CudaOps(self._weights, batch), wanted_only=head.reads_one_token).values
        return torch.stack([HEAD_FUNCTIONS[head.scores](x), x], dim=1) if head.scores else x
