"""Paged attention in plain torch, for any device. It copies each sequence's keys and values out of the cache."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.torch.modules import AttentionCall, ModuleNetwork

_MAX_GATHERED_TOKENS = 1 << 16


@dataclass
class _ChunkGroup:
    """Chunks of equal length, whose contexts are about as long."""

    rows: torch.Tensor  # The axes are chunk and token.
    slots: torch.Tensor  # The axes are chunk and context.
    mask: torch.Tensor  # The axes are chunk, 1, query and context.


class TorchDecoder(ModuleNetwork):
    def _prepare(self, step: PackedStep) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        self._step, self._new_slots = step, self._tensor(step.slots)
        self._groups: dict[tuple[int, int | None, int], list[_ChunkGroup]] = {}
        return self._tensor(step.ids), self._tensor(step.positions), self._tensor(step.wanted)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.device, torch.long)

    def _grouped(self, layers: int, window: int | None, heads: int) -> list[_ChunkGroup]:
        """Finds what the chunks read in one group of layers. Blocks before the window may belong to others by now."""
        step, reach = self._step, window or 1 << 30
        ends, lengths = step.counts.cumsum(), step.lengths
        firsts = np.maximum(lengths - step.counts - reach + 1, 0)
        horizons = step.images.horizons if step.images else step.positions
        alike = defaultdict(list)
        for chunk, (count, length) in enumerate(zip(step.counts.tolist(), (lengths - firsts).tolist(), strict=True)):
            alike[count, max(length, 128).bit_length()].append(chunk)
        groups = []
        for (count, bits), members in alike.items():
            most = max(1, _MAX_GATHERED_TOKENS >> bits)
            for chunks in (members[at : at + most] for at in range(0, len(members), most)):
                rows = ends[chunks, None] + np.arange(-count, 0)
                context = firsts[chunks, None] + np.arange((lengths - firsts)[chunks].max())
                # A shorter context repeats its last token, behind the mask: other slots may hold NaN.
                index, offset = np.divmod(np.minimum(context, lengths[chunks, None] - 1), BLOCK_TOKENS)
                slots = step.tables[layers, step.table_starts[chunks, None] + index] * BLOCK_TOKENS + offset
                own, last = (self._tensor(each[rows])[:, None, :, None] for each in (step.positions, horizons))
                keys = self._tensor(context)[:, None, None]
                seen = (keys <= last) & (keys > own - reach)
                groups.append(_ChunkGroup(self._tensor(rows), self._tensor(slots), seen.repeat(1, 1, heads, 1)))
        return groups

    def _attend(self, call: AttentionCall) -> torch.Tensor:
        keys, values = call.cache
        kv_heads, size = keys.shape[1:]
        keys[self._new_slots[call.group]] = call.keys.view(-1, kv_heads, size)
        values[self._new_slots[call.group]] = call.values.view(-1, kv_heads, size)
        queries = call.queries.unflatten(1, (kv_heads, -1, size))
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        if (kind := (call.group, call.window, queries.shape[2])) not in self._groups:
            self._groups[kind] = self._grouped(*kind)
        for group in self._groups[kind]:
            # The query heads of one key head count as more tokens, which every attention kernel can do.
            own = queries[group.rows].permute(0, 2, 3, 1, 4).flatten(2, 3)
            mixed = _mixed(
                own, keys[group.slots].transpose(1, 2), values[group.slots].transpose(1, 2), group.mask, call
            )
            out[group.rows] = mixed.unflatten(2, (queries.shape[2], -1)).permute(0, 3, 1, 2, 4)
        return out


def _mixed(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, call: AttentionCall
) -> torch.Tensor:
    """Attends with torch's fused kernel, unless the scores have a soft cap or sinks, which it lacks."""
    if not call.soft_cap and call.sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=call.scale)
    scores = (queries @ keys.mT).float() * call.scale
    if call.soft_cap:
        scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
    totals = scores.masked_fill_(~mask, -torch.inf).logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        sinks = call.sinks.float().view(keys.shape[1], -1, 1)
        totals = torch.logaddexp(totals, sinks.repeat_interleave(queries.shape[2] // sinks.shape[1], dim=1))
    return (scores - totals).exp().to(values.dtype) @ values
