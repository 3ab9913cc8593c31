"""Runs a packed step through transformers' own modules, on any device. Only the attention is ours."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from tiffin.engines.generation.batcher import Floats
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.paged import Ints, Packed

# Their attention is causal, perhaps in a window, and nothing else mixes tokens. The tests check each.
MODEL_TYPES = (
    "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "phi", "phi3",
    "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_MAX_GATHERED_TOKENS = 1 << 16


@dataclass
class _Group:
    """Chunks of equal length, whose contexts are about as long."""

    rows: torch.Tensor  # chunk, token
    slots: torch.Tensor  # chunk, context
    distances: torch.Tensor  # chunk, 1, token, context
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, heads: int) -> torch.Tensor:
        if window not in self.masks:
            seen = (self.distances >= 0) & (self.distances < (window or 1 << 30))
            self.masks[window] = seen.repeat(1, 1, heads, 1)
        return self.masks[window]


class TorchNetwork:
    def __init__(self, model: Any, blocks: int) -> None:
        self._model = model
        self._slots = blocks * BLOCK_TOKENS
        self._cache: dict[int, torch.Tensor] = {}  # each layer's keys and values
        self._name = f"tiffin_{id(self)}"
        # The library's table lasts for ever, and must not keep the cache alive.
        AttentionInterface.register(self._name, partial(TorchNetwork._attend, weakref.proxy(self)))

    @torch.no_grad()
    def forward(self, packed: Packed) -> Floats:
        self._written, self._groups = self._tensor(packed.slots), self._grouped(packed)
        config = self._model.config
        usual, config._attn_implementation = config._attn_implementation, self._name
        try:
            output = self._model(
                input_ids=self._tensor(packed.ids[None]),
                position_ids=self._tensor(packed.positions[None]),
                logits_to_keep=self._tensor(packed.wanted),
                use_cache=False,
            )
        finally:
            config._attn_implementation = usual
        return output.logits[0].cpu().float().numpy()

    def _tensor(self, values: Ints) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.device)

    def _grouped(self, packed: Packed) -> list[_Group]:
        ends = packed.counts.cumsum()
        lengths = packed.positions[ends - 1] + 1
        alike = defaultdict(list)
        for chunk, (count, length) in enumerate(zip(packed.counts.tolist(), lengths.tolist(), strict=True)):
            alike[count, max(length, 128).bit_length()].append(chunk)
        groups = []
        for (count, bits), members in alike.items():
            most = max(1, _MAX_GATHERED_TOKENS >> bits)
            for chunks in (members[at : at + most] for at in range(0, len(members), most)):
                rows = ends[chunks, None] + np.arange(-count, 0)
                context = np.arange(lengths[chunks].max())
                # A shorter context repeats its last token, behind the mask: other slots may hold NaN.
                index, offset = np.divmod(np.minimum(context, lengths[chunks, None] - 1), BLOCK_TOKENS)
                slots = np.take_along_axis(packed.tables[chunks], index, 1) * BLOCK_TOKENS + offset
                distances = self._tensor(packed.positions[rows]).int()[:, None, :, None] - self._tensor(context).int()
                groups.append(_Group(self._tensor(rows), self._tensor(slots), distances))
        return groups

    def _attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        heads, tokens, size = query.shape[1:]
        key_heads, scale = key.shape[1], options.get("scaling")
        if module.layer_idx not in self._cache:
            self._cache[module.layer_idx] = value.new_empty(2, self._slots, key_heads, size)
        keys, values = self._cache[module.layer_idx]
        keys[self._written], values[self._written] = key[0].transpose(0, 1).to(keys), value[0].transpose(0, 1)
        queries = query[0].transpose(0, 1).unflatten(1, (key_heads, -1)).to(keys)
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups:
            # The query heads of one key head count as more tokens, which every attention kernel can do.
            mixed = torch.nn.functional.scaled_dot_product_attention(
                queries[group.rows].permute(0, 2, 3, 1, 4).flatten(2, 3),
                keys[group.slots].transpose(1, 2),
                values[group.slots].transpose(1, 2),
                group.mask(options.get("sliding_window"), heads // key_heads),
                scale=scale,
            )
            out[group.rows] = mixed.unflatten(2, (heads // key_heads, -1)).permute(0, 3, 1, 2, 4)
        return out.view(1, tokens, heads, size), None
