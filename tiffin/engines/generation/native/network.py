"""Runs a packed step with the compiled kernels."""

from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.batcher import Floats
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.native.crew import Crew
from tiffin.engines.generation.native.intrinsics import TILE_ROWS
from tiffin.engines.generation.native.layouts import take_weights
from tiffin.engines.generation.native.matrices import aligned, pack
from tiffin.engines.generation.native.step import FINAL_PHASES, PHASES_PER_LAYER, Batch, Cache, run_step
from tiffin.engines.generation.paged import Packed

_QUERIES_PER_TASK = 4 * TILE_ROWS


class NativeNetwork:
    def __init__(self, model: Any, blocks: int, threads: int) -> None:
        self._crew = Crew(threads)
        _check_product(model.dtype, self._crew)
        self._shape, self._weights = take_weights(model, self._crew)
        self._embeddings = model.get_input_embeddings().matrix
        self._vocabulary = model.get_output_embeddings().matrix.columns
        if self._shape.like_gpt2:
            self._learned_positions = model.base_model.wpe.weight.detach().numpy()
            self._frequencies, self._amplitude = np.zeros(0, np.float32), 1.0
        else:
            rotary = model.base_model.rotary_emb
            self._frequencies, self._amplitude = rotary.inv_freq.float().numpy(), float(rotary.attention_scaling)
        leading, size = (len(self._weights.qkv), self._shape.key_heads, blocks), self._shape.head_size
        self._cache = Cache(
            aligned((*leading, size, BLOCK_TOKENS), np.float32), aligned((*leading, BLOCK_TOKENS, size), np.float32)
        )

    def forward(self, packed: Packed) -> Floats:
        shape, weights, tokens = self._shape, self._weights, len(packed.ids)
        group, hidden = shape.heads // shape.key_heads, weights.norms.shape[1]

        def scratch(*sizes: int) -> Floats:
            return np.empty(sizes, np.float32)

        x = np.zeros((tokens, weights.out_bias.shape[1]), np.float32)
        x[:, :hidden] = self._embeddings.look_up(packed.ids)
        if shape.like_gpt2:
            x[:, :hidden] += self._learned_positions[packed.positions]
        angles = packed.positions[:, None].astype(np.float32) * self._frequencies
        ends = (packed.counts.cumsum() * group).tolist()
        spans = [
            (start, min(start + _QUERIES_PER_TASK, end), table)
            for table, (first, end) in enumerate(zip([0, *ends], ends, strict=False))
            for start in range(first, end, _QUERIES_PER_TASK)
        ]
        batch = Batch(
            slots=packed.slots,
            cosines=np.cos(angles) * self._amplitude,
            sines=np.sin(angles) * self._amplitude,
            tables=packed.tables,
            spans=np.array(spans),
            query_positions=packed.positions.repeat(group),
            wanted=packed.wanted,
            x=x,
            normed=scratch(tokens, hidden),
            projected=scratch(tokens, weights.qkv_bias.shape[1]),
            queries=scratch(shape.key_heads, tokens * group, shape.head_size),
            mixed=scratch(shape.key_heads, tokens * group, shape.head_size),
            attended=scratch(tokens, shape.heads * shape.head_size),
            inner=scratch(tokens, weights.up_bias.shape[1]),
            scores=scratch(self._crew.threads, _QUERIES_PER_TASK, packed.tables.shape[1] * BLOCK_TOKENS),
            logits=scratch(len(packed.wanted), weights.head_bias.shape[1]),
        )
        phases = len(weights.qkv) * PHASES_PER_LAYER + FINAL_PHASES
        self._crew.run(run_step, phases, shape, weights, self._cache, batch)
        return batch.logits[:, : self._vocabulary]


def _check_product(dtype: torch.dtype, crew: Crew) -> None:
    """The later check of a whole step is against modules that use this very kernel."""
    layer: Any = torch.nn.Linear(37, 70).to(dtype)
    x = torch.rand(11, 37)
    wanted = x @ layer.weight.float().T + layer.bias.float()
    pack([[layer]], dtype, crew)
    if not torch.allclose(layer(x), wanted, atol=1e-4):
        raise ArithmeticError("the compiled matrix product disagrees with torch")
