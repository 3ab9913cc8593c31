"""Runs a packed step through transformers' own modules, with our attention and KV cache in the place of its own."""

import inspect
import weakref
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.cuda.transfers import Section, upload_sections
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.layout import CacheLayout
from tiffin.engines.generation.memory import kv_width
from tiffin.engines.generation.paged import PackedStep
from tiffin.engines.torch.delta_net import DeltaNetStates, delta_nets

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_KNOWN_OPTIONS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout", "position_ids", "cache_position"}


class AttentionCall(NamedTuple):
    """The inputs of one layer's attention. The tensors have a row for each token, with its heads side by side."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    cache: torch.Tensor  # The axes are keys or values, slot, head, and feature.
    group: int  # The layer uses this group's slots and block tables.
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: torch.Tensor | None


def require_pageable(model: Any) -> None:
    """Raises Unsupported unless we can run all that mixes tokens. The start's check proves what this cannot."""
    config, recurrent = model.config, delta_nets(model)
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _PLAIN_LAYERS - ({"linear_attention"} if recurrent else set()):
        raise Unsupported(f"the model has {min(others)} layers, which the paged path lacks")
    if getattr(model, "_is_stateful", False) and not recurrent:
        raise Unsupported(f"{config.model_type} models have recurrent layers that the paged path lacks")
    if config.get_text_config(decoder=True) is not config:
        raise Unsupported(f"the paged path cannot run the text model inside {config.model_type} models")
    if not recurrent and not getattr(model.base_model, "_supports_attention_backend", False):
        raise Unsupported(f"{config.model_type} models take no attention but their own")
    # These act only far into a text, where the check does not look.
    if getattr(config, "attn_temperature_tuning", False):
        raise Unsupported("the model's attention has a temperature that grows with the position")
    if getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("the model attends both ways")


def attention_windows(model: Any) -> dict[int, int | None]:
    """Says how many tokens before itself a token sees in each attention layer. None means all of them."""
    config = model.config
    every = "sliding_attention" if getattr(config, "use_sliding_window", True) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [every] * config.num_hidden_layers
    windows = {
        at: kind == "sliding_attention" and getattr(config, "sliding_window", None) for at, kind in enumerate(kinds)
    }
    return {at: window - 1 if window else None for at, window in windows.items() if kinds[at] in _PLAIN_LAYERS}


class ModuleNetwork(ABC):
    def __init__(self, model: Any, layout: CacheLayout) -> None:
        require_pageable(model)
        self._model = model
        self._layout, self._places, self._backs = layout, layout.places, attention_windows(model)
        self._states = DeltaNetStates(model, layout.states)
        self._caches: dict[int, torch.Tensor] = {}  # The key is a layer's place in its group.
        self._checked: set[int] = set()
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
            with self._states.running(step):
                return self._model(**self._inputs(step, ids, positions), use_cache=False, **options).logits[0]
        finally:
            config._attn_implementation = default

    def _inputs(self, step: PackedStep, ids: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
        def uploaded(values: Any) -> torch.Tensor:
            return upload_sections([Section(values.ravel())], ids.device, None)[0].long()

        inputs = {"position_ids": positions[None] if step.rotary is None else uploaded(step.rotary).view(3, 1, -1)}
        if not step.images:
            return {"input_ids": ids[None], **inputs}
        embedded, places = self._model.get_input_embeddings()(ids), uploaded(step.images.places)
        rows, *added = torch.cat(step.images.rows).to(embedded.dtype).split(embedded.shape[1], dim=1)
        inputs["inputs_embeds"] = embedded.index_copy_(0, places, rows)[None]
        if not added:
            return inputs
        is_image = torch.zeros_like(ids, dtype=torch.bool).index_fill_(0, places, True)
        return {**inputs, "visual_pos_masks": is_image[None], "deepstack_visual_embeds": added}

    def _called(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        layer, (heads, tokens, size) = module.layer_idx, query.shape[1:]
        if layer not in self._checked:
            self._require_plain(layer, key, value, {**options, "mask": attention_mask})
            self._checked.add(layer)
        group, place = self._places[layer]
        if place not in self._caches:
            self._caches[place] = value.new_empty(2, self._layout.blocks * BLOCK_TOKENS, key.shape[1] * size)
        if layer in self._attended:
            raise Unsupported("the model attends more than once in a layer")
        self._attended.add(layer)
        rows = (each[0].transpose(0, 1).reshape(tokens, -1).to(value.dtype) for each in (query, key, value))
        queries, keys, values = (each.contiguous() for each in rows)
        settings = (options.get("sliding_window") or None, options.get("softcap"), options.get("s_aux"))
        cache = self._caches[place].unflatten(2, (-1, size))
        call = AttentionCall(queries, keys, values, cache, group, options.get("scaling") or size**-0.5, *settings)
        return self._attend(call).view(1, tokens, heads, size), None

    def _require_plain(self, layer: int, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> None:
        """Refuses any option that we would not compute, because a short check might not show its absence."""
        config = self._model.config
        for name in sorted(options.keys() - _KNOWN_OPTIONS):
            if isinstance(options[name], torch.Tensor | float):
                raise Unsupported(f"the model's attention takes a {name}")
        if key.shape != value.shape or key.shape[1] * key.shape[3] != kv_width(config):
            raise Unsupported("the model's keys and values have unusual shapes")
        window = options.get("sliding_window")
        if (window - 1 if window else None) != self._backs[layer]:
            raise Unsupported("the model puts its window only in its mask")
