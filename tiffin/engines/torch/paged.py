"""Paged attention in plain torch, for any device. It copies each sequence's keys and values out of the cache."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.torch.modules import AttentionCall, ModuleNetwork

_MAX_GATHERED_TOKENS = 1 << 16


@dataclass
class _ChunkGroup:
    """Chunks of equal length, whose contexts are about as long."""

    rows: torch.Tensor  # The axes are chunk and token.
    slots: torch.Tensor  # The axes are chunk and context.
    distances: torch.Tensor  # The axes are chunk, 1, token and context.
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, heads: int) -> torch.Tensor:
        if window not in self.masks:
            seen = (self.distances >= 0) & (self.distances < (window or 1 << 30))
            self.masks[window] = seen.repeat(1, 1, heads, 1)
        return self.masks[window]


class TorchDecoder(ModuleNetwork):
    def _prepare(self, step: PackedStep) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        self._new_slots, self._groups = self._tensor(step.slots), self._grouped(step)
        return self._tensor(step.ids), self._tensor(step.positions), self._tensor(step.wanted)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.device, torch.long)

    def _grouped(self, step: PackedStep) -> list[_ChunkGroup]:
        ends, lengths = step.counts.cumsum(), step.lengths
        alike = defaultdict(list)
        for chunk, (count, length) in enumerate(zip(step.counts.tolist(), lengths.tolist(), strict=True)):
            alike[count, max(length, 128).bit_length()].append(chunk)
        groups = []
        for (count, bits), members in alike.items():
            most = max(1, _MAX_GATHERED_TOKENS >> bits)
            for chunks in (members[at : at + most] for at in range(0, len(members), most)):
                rows = ends[chunks, None] + np.arange(-count, 0)
                context = np.arange(lengths[chunks].max())
                # A shorter context repeats its last token, behind the mask: other slots may hold NaN.
                index, offset = np.divmod(np.minimum(context, lengths[chunks, None] - 1), BLOCK_TOKENS)
                slots = step.tables[step.table_starts[chunks, None] + index] * BLOCK_TOKENS + offset
                distances = self._tensor(step.positions[rows]).int()[:, None, :, None] - self._tensor(context).int()
                groups.append(_ChunkGroup(self._tensor(rows), self._tensor(slots), distances))
        return groups

    def _attend(self, call: AttentionCall) -> torch.Tensor:
        if call.soft_cap or call.sinks is not None:
            raise Unsupported(f"torch's paged attention has no {'soft cap' if call.soft_cap else 'sinks'}")
        keys, values = call.cache
        kv_heads, size = keys.shape[1:]
        keys[self._new_slots] = call.keys.view(-1, kv_heads, size)
        values[self._new_slots] = call.values.view(-1, kv_heads, size)
        queries = call.queries.unflatten(1, (kv_heads, -1, size))
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in self._groups:
            # The query heads of one key head count as more tokens, which every attention kernel can do.
            mixed = torch.nn.functional.scaled_dot_product_attention(
                queries[group.rows].permute(0, 2, 3, 1, 4).flatten(2, 3),
                keys[group.slots].transpose(1, 2),
                values[group.slots].transpose(1, 2),
                group.mask(call.window, queries.shape[2]),
                scale=call.scale,
            )
            out[group.rows] = mixed.unflatten(2, (queries.shape[2], -1)).permute(0, 3, 1, 2, 4)
        return out
