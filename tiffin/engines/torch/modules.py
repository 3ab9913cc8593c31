"""Runs a packed step through transformers' own modules, with our attention and KV cache in the place of its own."""

import inspect
import weakref
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.memory import kv_width
from tiffin.engines.generation.paged import PackedStep

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_KNOWN_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "position_ids", "cache_position"}


class AttentionCall(NamedTuple):
    """The inputs of one layer's attention. The tensors have a row for each token, with its heads side by side."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    cache: torch.Tensor  # The axes are keys or values, slot, head, and feature.
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: torch.Tensor | None


def require_pageable(model: Any) -> None:
    """Raises Unsupported unless only attention mixes tokens. The start's check proves what the configuration cannot."""
    config = model.config
    takes_ours = getattr(model, "_supports_attention_backend", False) and not getattr(model, "_is_stateful", False)
    if not takes_ours or config.get_text_config(decoder=True) is not config:
        raise Unsupported(f"{config.model_type} models take no attention but their own")
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise Unsupported(f"the model has {min(others)} layers")
    # These act only far into a text, where the check does not look.
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("the model's attention is unusual")


class ModuleNetwork(ABC):
    def __init__(self, model: Any, blocks: int) -> None:
        require_pageable(model)
        self._model = model
        self._slots = blocks * BLOCK_TOKENS
        self._caches: dict[int, torch.Tensor] = {}
        self._attended: set[int] = set()
        self._takes_cache_position = "cache_position" in inspect.signature(model.forward).parameters
        self._name = f"tiffin_{id(self)}"
        # The library's table lasts for ever, and must not keep the cache alive.
        AttentionInterface.register(self._name, partial(ModuleNetwork._called, weakref.proxy(self)))

    @abstractmethod
    def _prepare(self, step: PackedStep) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the ids, the positions and the wanted rows on the model's device."""

    @abstractmethod
    def _attend(self, call: AttentionCall) -> torch.Tensor:
        """Writes the keys and values to the KV cache, and then attends."""

    @torch.no_grad()
    def forward(self, step: PackedStep) -> torch.Tensor:
        ids, positions, wanted = (each.long() for each in self._prepare(step))
        options = {"logits_to_keep": wanted, **({"cache_position": positions} if self._takes_cache_position else {})}
        config = self._model.config
        default, config._attn_implementation = config._attn_implementation, self._name
        self._attended.clear()
        try:
            return self._model(input_ids=ids[None], position_ids=positions[None], use_cache=False, **options).logits[0]
        finally:
            config._attn_implementation = default

    def _called(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        layer, (heads, tokens, size) = module.layer_idx, query.shape[1:]
        if layer not in self._caches:
            self._require_plain(layer, key, value, {**options, "mask": attention_mask})
            self._caches[layer] = value.new_empty(2, self._slots, key.shape[1], size)
        if layer in self._attended:
            raise Unsupported("the model attends more than once in a layer")
        self._attended.add(layer)
        rows = (each[0].transpose(0, 1).reshape(tokens, -1).to(value.dtype) for each in (query, key, value))
        queries, keys, values = (each.contiguous() for each in rows)
        settings = (options.get("sliding_window") or None, options.get("softcap"), options.get("s_aux"))
        call = AttentionCall(
            queries, keys, values, self._caches[layer], options.get("scaling") or size**-0.5, *settings
        )
        return self._attend(call).view(1, tokens, heads, size), None

    def _require_plain(self, layer: int, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> None:
        """Refuses any option that we would not compute, because a short check might not show its absence."""
        config = self._model.config
        for name in sorted(options.keys() - _KNOWN_OPTIONS):
            if isinstance(options[name], torch.Tensor | float):
                raise Unsupported(f"the model's attention takes a {name}")
        if key.shape != value.shape or key.shape[1] * key.shape[3] != kv_width(config):
            raise Unsupported("the model's keys and values have unusual shapes")
        kinds = getattr(config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else getattr(config, "use_sliding_window", True)
        if (options.get("sliding_window") or 0) != ((slides and getattr(config, "sliding_window", None)) or 0):
            raise Unsupported("the model puts its window only in its mask")
