"""Runs a language model's packed step with the native engine."""

from typing import Any

import numpy as np

from tiffin.engines.architectures.spec import Dense, Spec
from tiffin.engines.cpu.embedders import TokenEmbedder
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import in_small_pages, pack, table_bits
from tiffin.engines.cpu.stack import Stack
from tiffin.engines.encoder import Floats
from tiffin.engines.exports.checkpoint import CheckpointTensors
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.gguf.tensors import GgufTensors
from tiffin.engines.tensors import ModelTensors

assert BLOCK_TOKENS == LANES


class NativeDecoder:
    def __init__(
        self,
        tensors: ModelTensors | CheckpointTensors | GgufTensors,
        spec: Spec,
        layout: CacheLayout,
        threads: int,
        bits: int,
    ) -> None:
        (head,), table = spec.head.steps, f"{spec.embeddings.words}.weight"
        assert isinstance(head, Dense)
        if isinstance(tensors, GgufTensors):
            tensors.log_unpacked(by_native_engine=True)
        self._stack = stack = Stack(spec, tensors, threads, bits, True, [each.layers for each in layout.groups])
        tied = tensors.are_tied(table, f"{head.name}.weight")
        self._words = words = stack.matrices[head.name] if tied else pack([(tensors[table], None)], table_bits(bits))
        self._threads = threads
        self._embedder = TokenEmbedder(spec.embeddings, tensors, words.look_up)
        self._cache = stack.new_cache(layout.blocks, in_small_pages)

    def share_weights(self, model: Any) -> None:
        """Makes the library's model drop its own weights, and compute in float32 from the packed ones."""
        from tiffin.engines.cpu.shared_weights import copy_other_parameters, share

        tensors, embeddings = ModelTensors(model), self._stack.spec.embeddings
        assert embeddings.words
        share(tensors.find(embeddings.words), self._words, self._threads, embeddings.scale)
        for name, matrix in self._stack.matrices.items():
            share(tensors.find(name), matrix, self._threads)
        copy_other_parameters(model)

    def forward(self, step: PackedStep) -> Floats:
        stack = self._stack
        x = stack.rows(len(step.ids))
        x[:, : stack.spec.hidden] = self._embedder.embed(step.ids, step.positions, step.counts)
        columns = (step.counts.cumsum() - step.counts, step.counts, step.table_starts, 0 * step.counts, step.lengths)
        spans = stack.spans(zip(*(each.tolist() for each in columns), strict=True))
        given = {
            "positions": step.positions,
            "slots": step.slots,
            "tables": step.tables,
            "wanted": step.wanted[:, None],
        }
        if step.images:
            x[step.images.places, : stack.spec.hidden] = np.concatenate(step.images.rows)
            given["horizons"] = step.images.horizons
        return stack.run(x=x, spans=spans, wanted_spans=spans, cache=self._cache, **given)
