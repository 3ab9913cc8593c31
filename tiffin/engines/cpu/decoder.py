"""Runs a language model's packed step with the native engine."""

from typing import Any

import torch

from tiffin.engines.architectures.spec import Dense, Spec
from tiffin.engines.cpu.embedders import TokenEmbedder
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import pack
from tiffin.engines.cpu.shared_weights import copy_other_parameters, share
from tiffin.engines.cpu.stack import Stack
from tiffin.engines.encoder import Floats
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.tensors import ModelTensors

assert BLOCK_TOKENS == LANES


class NativeDecoder:
    def __init__(self, model: Any, spec: Spec, layout: CacheLayout, threads: int, quantized: bool) -> None:
        """Packs the model's weights. Afterwards the torch model computes in float32 from those same weights."""
        tensors, (head,) = ModelTensors(model), spec.head.steps
        assert isinstance(head, Dense) and spec.embeddings.words
        self._stack = stack = Stack(spec, tensors, threads, quantized, True, [each.layers for each in layout.groups])
        table = tensors.find(spec.embeddings.words)
        tied = table.weight is tensors.find(head.name).weight
        words = stack.matrices[head.name] if tied else pack([(table.weight, None)], quantized)
        share(table, words, threads, spec.embeddings.scale)
        for name, matrix in stack.matrices.items():
            share(tensors.find(name), matrix, threads)
        copy_other_parameters(model)
        self._embedder = TokenEmbedder(spec.embeddings, tensors, words.look_up)
        self._cache = stack.new_cache(layout.blocks)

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
            x[step.images.places, : stack.spec.hidden] = torch.cat(step.images.rows).numpy()
            given["horizons"] = step.images.horizons
        return stack.run(x=x, spans=spans, wanted_spans=spans, cache=self._cache, **given)
