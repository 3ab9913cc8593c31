"""Triton's paged attention inside transformers' own modules, for a language model that has no description."""

from typing import Any

import torch

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.cuda.kernels.attention import Heads, Scoring, attend
from tiffin.engines.cuda.kernels.kv_write import Positioning, write_kv
from tiffin.engines.cuda.steps import fill_in_flight, upload_step
from tiffin.engines.cuda.support import require_heads
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.memory import kv_width
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.torch.modules import AttentionCall, ModuleNetwork


class TritonModules(ModuleNetwork):
    def __init__(self, model: Any, drawn: torch.Tensor, layout: CacheLayout) -> None:
        super().__init__(model, layout)
        config, self._drawn = model.config, drawn
        count = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // count
        self._heads = Heads(count, kv_width(config) // size, size)
        require_heads(*self._heads)

    def _prepare(self, step: PackedStep) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        self._batches = upload_step(step, self._heads, next(self._model.parameters()))
        batch = self._batches[0]
        return fill_in_flight(batch.ids, self._drawn), batch.layout.positions, batch.wanted[: len(step.wanted)]

    def _attend(self, call: AttentionCall) -> torch.Tensor:
        batch = self._batches[call.group]
        heads, layout, cache = self._heads, batch.layout, call.cache.flatten(2)
        if call.queries.shape[1] != heads.queries * heads.size or call.cache.shape[2:] != heads[1:]:
            raise Unsupported("the model's heads differ between its layers")
        qkv = (call.queries, call.keys, call.values)
        write_kv(qkv, cache, batch.slots, layout.positions, heads, Positioning())
        scoring = Scoring(call.scale, call.window - 1 if call.window else None, 0, call.soft_cap, call.sinks)
        return attend(call.queries, cache[0], cache[1], heads, layout, scoring)
