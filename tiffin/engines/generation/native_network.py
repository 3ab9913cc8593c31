"""Runs a packed step with the native engine."""

from typing import Any

import numpy as np

from tiffin.engines.generation.batcher import Floats
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.paged import Packed
from tiffin.engines.native.blueprints import of_language_model
from tiffin.engines.native.cpu import LANES
from tiffin.engines.native.lending import keep_the_rest, lend
from tiffin.engines.native.matrices import pack
from tiffin.engines.native.stack import Stack

assert BLOCK_TOKENS == LANES


class NativeNetwork:
    def __init__(self, model: Any, blocks: int, threads: int, quantized: bool) -> None:
        """Afterwards the model computes in float32, from the same memory."""
        blueprint, embeddings, body = of_language_model(model), model.get_input_embeddings(), model.base_model
        self._stack = stack = Stack(blueprint.design, blueprint.tensors, threads, quantized, narrows=True)
        tied = embeddings.weight is model.get_output_embeddings().weight
        self._embeddings = stack.matrices["head"] if tied else pack([(embeddings.weight, None)], quantized)
        lend(embeddings, self._embeddings, threads)
        for name, matrix in stack.matrices.items():
            lend(blueprint.modules[name], matrix, threads)
        keep_the_rest(model)
        if stack.design.rotates:
            self._frequencies = body.rotary_emb.inv_freq.float().numpy()
            self._amplitude = float(body.rotary_emb.attention_scaling)
        else:
            self._learned_positions = body.wpe.weight.detach().numpy()
        self._cache = stack.new_cache(blocks)

    def forward(self, packed: Packed) -> Floats:
        stack = self._stack
        given = {name: getattr(packed, name).astype(np.int32) for name in ("positions", "slots", "tables")}
        x = stack.rows(len(packed.ids))
        x[:, : stack.design.hidden] = self._embeddings.look_up(packed.ids)
        if stack.design.rotates:
            angles = packed.positions[:, None].astype(np.float32) * self._frequencies
            given["angles"] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._amplitude
        else:
            x[:, : stack.design.hidden] += self._learned_positions[packed.positions]
        ends, width = packed.counts.cumsum(), packed.tables.shape[1]
        lengths = packed.positions[ends - 1] + 1
        chunks = enumerate(zip(ends.tolist(), packed.counts.tolist(), lengths.tolist(), strict=True))
        spans = stack.spans((end - count, count, at * width, 0, length) for at, (end, count, length) in chunks)
        wanted = packed.wanted.astype(np.int32)[:, None]
        return stack.run(x=x, spans=spans, last_spans=spans, wanted=wanted, cache=self._cache, **given)
